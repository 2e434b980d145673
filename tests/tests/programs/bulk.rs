//! Programs that move many bytes: iperf3, sockperf, socat, scp and rsync.

use std::time::Duration;

use sdpx_tests::{Pair, Process};

use crate::support::{Content, MIB, MOST, NEARLY_ALL, finish_long_run, number_after, sized};

fn iperf3_with(pair: &Pair, emulated_mebibytes: u64, options: &str) {
    let server = pair.server.command("iperf3").words("-s -1").sdpx().spawn();
    server.wait_for_port(5201);
    let meter = pair.meter();
    let (to, bytes) = (
        pair.server.address(),
        sized(pair, 8192, emulated_mebibytes) * MIB,
    );
    let arguments = format!("-c {to} -n {bytes} --json {options}");
    let client = pair.client.command("iperf3").words(&arguments).sdpx().run();
    server.wait().success();
    let result: serde_json::Value = serde_json::from_str(&client.stdout).unwrap();
    let received = result["end"]["sum_received"]["bytes"].as_u64().unwrap();
    // iperf3 stops counting when the sender is done, with buffers still full.
    assert!(received > bytes / 10 * 9, "{received} of {bytes} bytes");
    meter.assert_carried(received, NEARLY_ALL);
}

on_both_transports!(iperf3);
fn iperf3(pair: &Pair) {
    iperf3_with(pair, 1024, "");
}

on_both_transports!(iperf3_reversed_parallel_sendfile, #[ignore = "long: emulated"]);
fn iperf3_reversed_parallel_sendfile(pair: &Pair) {
    iperf3_with(pair, 2048, "--reverse --parallel 4 --zerocopy");
}

on_both_transports!(sockperf);
fn sockperf(pair: &Pair) {
    const MESSAGE: u64 = 4096;
    let endpoint = format!("--tcp -i {} -p 11111", pair.server.address());
    let server = pair.server.command("sockperf").arg("server");
    let server = server.words(&endpoint).sdpx().spawn();
    server.wait_for_port(11111);
    let meter = pair.meter();
    let (seconds, rate) = (sized(pair, 5, 300), sized(pair, 1_000_000, 500));
    let arguments = format!("-t {seconds} --mps {rate} -m {MESSAGE} --data-integrity");
    let client = pair
        .client
        .command("sockperf")
        .arg("ping-pong")
        .words(&endpoint);
    let client = client.words(&arguments).sdpx().spawn();
    let client = finish_long_run(pair, client, &meter, NEARLY_ALL).success();
    for fault in ["dropped", "duplicated", "out-of-order"] {
        assert_eq!(
            number_after(&client.stdout, &format!("# {fault} messages")),
            0
        );
    }
    let round_trips = number_after(&client.stdout, "ReceivedMessages=");
    meter.assert_carried(2 * MESSAGE * round_trips, NEARLY_ALL);
}

/// Prints `content` into a connection to the server's port 9000, and returns the answer.
fn send_with_socat(pair: &Pair, content: &Content) -> String {
    let (print, to) = (&content.print, pair.server.address());
    let script = format!("{print} | socat -b 131072 -t 600 - TCP:{to}:9000");
    let client = pair.client.shell(&script).sdpx();
    client.deadline(Duration::from_secs(600)).run().stdout
}

fn socat_server(pair: &Pair, listen_options: &str, program: &str) -> Process {
    let arguments = format!("-b 131072 -t 600 TCP-LISTEN:9000{listen_options} {program}");
    let server = pair.server.command("socat").words(&arguments).sdpx();
    let server = server.deadline(Duration::from_secs(600)).spawn();
    server.wait_for_port(9000);
    server
}

on_both_transports!(checksummed_gibibyte);
fn checksummed_gibibyte(pair: &Pair) {
    let content = Content::new(&pair.client, 1024);
    let server = socat_server(pair, "", "EXEC:md5sum");
    let meter = pair.meter();
    assert_eq!(send_with_socat(pair, &content), content.digest);
    server.wait().success();
    meter.assert_carried(content.bytes, NEARLY_ALL);
}

on_both_transports!(socat_fork, #[ignore = "long: emulated"]);
fn socat_fork(pair: &Pair) {
    let content = Content::new(&pair.client, 256);
    let _server = socat_server(pair, ",fork", "EXEC:md5sum");
    let meter = pair.meter();
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| assert_eq!(send_with_socat(pair, &content), content.digest));
        }
    });
    meter.assert_carried(2 * content.bytes, MOST);
}

on_both_transports!(socat_exec_nofork, #[ignore = "long: emulated"]);
/// md5sum gets the socket itself and reads it through stdio, so TCP is the right transport.
fn socat_exec_nofork(pair: &Pair) {
    let content = Content::new(&pair.client, 32);
    let _server = socat_server(pair, ",fork", "EXEC:md5sum,nofork");
    assert_eq!(send_with_socat(pair, &content), content.digest);
}

on_both_transports!(scp, #[ignore = "long: emulated"]);
/// Where the tests run as root, sshd sandboxes its login process and then changes user.
fn scp(pair: &Pair) {
    let (server, client) = (&pair.server, &pair.client);
    let content = Content::new(client, 256);
    let source = content.store(client);
    let keys = server.dir().display();
    server.sh("for key in host user; do ssh-keygen -q -t ed25519 -N '' -f $key; done");
    let user = match server.is_root() {
        true => server.sh("mkdir -p /run/sshd; echo daemon"),
        false => server.sh("id -un"),
    };
    let configuration = format!(
        "Port 2222\nHostKey {keys}/host\nAuthorizedKeysFile {keys}/user.pub\nStrictModes no\n\
         PidFile none\nPasswordAuthentication no\nSubsystem sftp internal-sftp\n"
    );
    let configuration = server.write("sshd_config", configuration);
    let sshd = server.command("/usr/sbin/sshd").words("-D -e -f");
    let sshd = sshd.arg(configuration).sdpx().spawn();
    sshd.wait_for_port(2222);

    let meter = pair.meter();
    let (user, to) = (user.trim(), server.address());
    let remote = format!("{user}@{to}:{}/uploaded", server.private_dir());
    let back = format!("{}/downloaded", client.private_dir());
    let options = format!(
        "-B -F none -P 2222 -i {keys}/user -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null"
    );
    for ends in [[&source, &remote], [&remote, &back]] {
        client
            .command("scp")
            .words(&options)
            .args(ends)
            .sdpx()
            .run();
    }
    content.assert_is_in(client, &back);
    meter.assert_carried(2 * content.bytes, MOST);
}

on_both_transports!(rsync_daemon, #[ignore = "long: emulated"]);
/// The receiving side forks: one process reads the socket while the other writes it.
fn rsync_daemon(pair: &Pair) {
    let (server, client) = (&pair.server, &pair.client);
    let content = Content::new(client, 256);
    let source = content.store(client);
    // A chroot hides the RDMA device and libraries.
    let (folder, chroot) = (server.private_dir(), server.is_root() && !server.is_guest());
    let configuration = format!(
        "port = 8873\nlog file = /dev/stderr\nreverse lookup = no\n\
         [files]\npath = {folder}\nread only = no\nuse chroot = {chroot}\n"
    );
    let configuration = server.write("rsyncd.conf", configuration);
    let daemon = server
        .command("rsync")
        .words("--daemon --no-detach --config");
    let daemon = daemon.arg(configuration).sdpx().spawn();
    daemon.wait_for_port(8873);

    let remote = format!("rsync://{}:8873/files/uploaded", server.address());
    let back = format!("{}/downloaded", client.private_dir());
    let meter = pair.meter();
    for ends in [[&source, &remote], [&remote, &back]] {
        client.command("rsync").args(ends).sdpx().run();
    }
    content.assert_is_in(client, &back);
    meter.assert_carried(2 * content.bytes, MOST);
}
