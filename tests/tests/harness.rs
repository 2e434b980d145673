//! The harness itself: a proof that cannot fail would prove nothing.

use std::io::{Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use sdpx_tests::{Host, Lab, Meter, Pair, Transport, wait_until};

fn runs_programs(host: &Host) {
    let script = "echo \"$WORD\"; echo oops >&2; exit 3";
    let output = host.shell(script).env("WORD", "it's\n$x").output();
    assert_eq!(output.code, 3);
    assert_eq!(output.stdout, "it's\n$x\n");
    assert_eq!(output.stderr, "oops\n");

    let sleep = host.command("sleep").arg("100");
    let deadline = Duration::from_secs(1);
    assert_eq!(sleep.clone().deadline(deadline).output().code, 124);
    assert_eq!(sleep.clone().spawn().terminate().code, 128 + 15);
    let pid = sleep.spawn().pid();
    wait_until("a dropped process is gone", || {
        let alive = format!("grep -q 'State:.[^Z]' /proc/{pid}/status");
        host.shell(&alive).output().code != 0
    });

    let mut cat = host.command("cat").piped().spawn();
    let (mut input, mut output) = cat.pipes();
    let mut echo = [0; 3];
    input.write_all(b"\0\xff\n").unwrap();
    output.read_exact(&mut echo).unwrap();
    assert_eq!(&echo, b"\0\xff\n");
    drop(input);
    cat.wait().success();
}

fn tcp_is_not_taken_for(pair: &Pair) {
    const BYTES: u64 = 4 << 20;
    let server = pair.server.command("socat");
    let server = server.words("-u TCP-LISTEN:9000 /dev/null").spawn();
    server.wait_for_port(9000);
    let (fast, tcp) = (pair.meter(), Meter::start(Transport::Tcp, &[&pair.server]));
    let to = pair.server.address();
    (pair.client).sh(&format!("head -c {BYTES} /dev/zero >/dev/tcp/{to}/9000"));
    server.wait().success();
    tcp.assert_carried(BYTES, 1.0);
    assert!(catch_unwind(AssertUnwindSafe(|| fast.assert_carried(BYTES, 0.1))).is_err());
}

#[test]
fn local_host_runs_programs() {
    runs_programs(&Host::local());
}

#[test]
fn lab_hosts_run_programs() {
    let lab = Lab::acquire();
    runs_programs(&lab.a);
    runs_programs(&lab.c);
    // QEMU 7.2 gets this instruction wrong, and the kernel uses it if it is there.
    assert!(!lab.a.sh("cat /proc/cpuinfo").contains("cx16"));
}

#[test]
#[ignore = "long: boots the lab again"]
fn a_guest_that_dies_fails_its_command_and_is_replaced() {
    let lab = Lab::acquire();
    let crash = lab.a.shell("echo c >/proc/sysrq-trigger");
    assert_eq!(crash.output().code, 255);
    drop(lab);
    assert_eq!(Lab::acquire().a.sh("echo up"), "up\n");
}

#[test]
fn tcp_is_not_taken_for_shared_memory() {
    tcp_is_not_taken_for(&Pair::new(Transport::Shm));
}

#[test]
fn lab_counters_tell_tcp_from_rdma() {
    let pair = Pair::new(Transport::Rdma);
    tcp_is_not_taken_for(&pair);

    let pingpong = |host: &Host| {
        host.command("ibv_rc_pingpong")
            .words("-e -g 1 -s 65536 -n 16")
    };
    let server = pingpong(&pair.server).spawn();
    server.wait_for_port(18515);
    let meter = pair.meter();
    let address = pair.server.address().to_string();
    pingpong(&pair.client).arg(address).run();
    server.wait().success();
    meter.assert_carried(2 * 16 * 65536, 0.99);
}
