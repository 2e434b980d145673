//! The settings, the log and the report, from inside a real program.

use sdpx_tests::{Command, Host, Lab, Reason, StreamRecord, Transport};

use crate::{assert_has, compile, sdpx};

const MEGABYTES: u64 = 32;

/// Python that sends itself the bytes over one connection, then runs `after`.
fn transfer(before: &str, after: &str) -> String {
    format!(
        "import os, socket, threading
{before}
listener = socket.create_server(('127.0.0.1', 7000))
client = socket.create_connection(('127.0.0.1', 7000))
def receive():
    server, _ = listener.accept()
    assert len(server.makefile('rb').read()) == {MEGABYTES} << 20
thread = threading.Thread(target=receive)
thread.start()
for _ in range({MEGABYTES}): client.sendall(bytes(1 << 20))
client.shutdown(socket.SHUT_WR)
thread.join()
client.close()
{after}"
    )
}

fn python(host: &Host, script: &str) -> Command {
    host.command("python3").args(["-c", script]).sdpx()
}

fn assert_all_on_tcp(host: &Host) {
    assert!(host.traffic().tcp_octets >= MEGABYTES << 20);
}

#[test]
fn a_bad_setting_gets_one_message_and_the_program_runs_on_tcp() {
    for (variable, value) in [
        ("SDPX_TRANSPORTS", "shm,ib"),
        ("LIBSDP_CONFIG_FILE", "rules"),
    ] {
        let host = Host::local();
        host.write("rules", "use sdp client * *:*\nuse tpc client * *:7000\n");
        let program = python(&host, &transfer("", "print('done')")).env("SDPX_LOG", "warn");
        let output = program
            .env(variable, value)
            .env("SDPX_UPGRADE", "eager")
            .run();
        assert_eq!(output.stdout, "done\n");
        assert_eq!(output.stderr.lines().count(), 1, "{output}");
        assert_has(
            &output.stderr,
            if value == "rules" {
                "rules:2: "
            } else {
                variable
            },
        );
        assert_all_on_tcp(&host);
    }
}

#[test]
fn an_unlisted_program_prints_and_reports_nothing() {
    let host = Host::local();
    let program = python(&host, &transfer("", "")).env("SdpApplications", "redis*;nginx.exe");
    assert_eq!(program.env("SDPX_UPGRADE", "soon").run().stderr, "");
    assert_eq!(host.report(), []);
    assert_all_on_tcp(&host);
}

#[test]
fn a_tcp_rule_for_either_role_keeps_the_stream_on_tcp() {
    for role in ["client", "server"] {
        let host = Host::local();
        host.write(
            "rules",
            format!("USE\tTCP {role} python* 127.0.0.0/8:7000 # no\r\n"),
        );
        python(&host, &transfer("", ""))
            .env("LIBSDP_CONFIG_FILE", "rules")
            .run();
        assert_all_on_tcp(&host);
        let reasons: Vec<_> = host.report().into_iter().filter_map(|r| r.reason).collect();
        assert!(
            reasons.contains(&Reason::Settings.to_string()),
            "{reasons:?}"
        );
    }
}

#[test]
fn a_script_is_listed_by_its_own_name_and_reports_where_it_started() {
    let host = Host::local();
    host.write(
        "serve.py",
        format!("#!/usr/bin/python3\n{}", transfer("os.chdir('/')", "")),
    );
    host.sh("chmod +x serve.py");
    let meter = sdpx_tests::Meter::start(Transport::Shm, &[&host]);
    let program = host
        .command("./serve.py")
        .sdpx()
        .env("SDPX_APPS", "serve.py");
    program
        .env("SDPX_REPORT", "relative")
        .env("SDPX_UPGRADE", "eager")
        .run();
    meter.assert_carried(MEGABYTES << 20, 0.8);
    let report = host.sh("cat relative");
    let records = report
        .lines()
        .map(|line| serde_json::from_str::<StreamRecord>(line).unwrap());
    let sent: u64 = records
        .map(|record| record.sent.shm + record.sent.tcp)
        .sum();
    assert_eq!(sent, MEGABYTES << 20);
}

#[test]
fn the_summary_says_what_carried_the_bytes_and_why() {
    let host = Host::local();
    let script = transfer("", "socket.create_connection(('127.0.0.1', 7000)).close()");
    let meter = sdpx_tests::Meter::start(Transport::Shm, &[&host]);
    host.sh("mkdir scratch");
    let run = sdpx(&host, "run --summary --report mine python3 -c").arg(script);
    let output = run.env("TMPDIR", host.dir().join("scratch")).run();
    meter.assert_carried(MEGABYTES << 20, 0.25);
    assert_has(
        &output.stderr,
        "sdpx: 3 streams, 64.0 MiB sent and received, ",
    );
    assert_has(&output.stderr, "% over shm");
    assert_has(&output.stderr, &Reason::NotBusy.to_string());
    assert_eq!(host.sh("wc -l <mine; ls scratch"), "3\n");
}

/// Starts `true` with a bad setting, so that it logs one line, on the descriptors that `setup` gives.
fn log_once(host: &Host, setup: &str, after: &str) -> String {
    let script = format!(
        "import os, socket, subprocess, sys
env = dict(LD_PRELOAD=sys.argv[1], SDPX_UPGRADE='soon\\x1b[2J')
{setup}
print(subprocess.run(['/bin/true'], env=env, stderr=theirs).returncode)
{after}"
    );
    let python = host.command("python3").args(["-c", &script]);
    python.arg(sdpx_tests::library()).run().stdout
}

#[test]
fn the_log_goes_to_no_socket_but_the_journal() {
    let host = Host::local();
    let pair = "ours, theirs = socket.socketpair()";
    let read = "theirs.close(); print(ours.recv(1000).decode(), end='')";
    assert_eq!(log_once(&host, pair, read), "0\n");

    let journal = "s = os.fstat(theirs.fileno()); env['JOURNAL_STREAM'] = f'{s.st_dev}:{s.st_ino}'";
    let logged = log_once(&host, &format!("{pair}\n{journal}"), read);
    assert_has(
        &logged,
        r#"error: SDPX_UPGRADE: unknown mode "soon\u{1b}[2J""#,
    );
}

#[test]
fn a_broken_or_full_pipe_neither_kills_nor_stops_the_program() {
    let host = Host::local();
    assert_eq!(
        log_once(&host, "ours, theirs = os.pipe(); os.close(ours)", ""),
        "0\n"
    );
    let full = "ours, theirs = os.pipe(); os.write(theirs, bytes(65536))";
    assert_eq!(log_once(&host, full, ""), "0\n");
}

#[test]
fn the_log_keeps_out_of_a_file_that_took_descriptor_2() {
    let host = Host::local();
    let script = transfer(
        "os.close(2); data = open('data', 'w'); assert data.fileno() == 2",
        "",
    );
    // An unwritable report draws a warning as the stream ends.
    let program = |script: &str| python(&host, script).env("SDPX_REPORT", "/dev/full");
    assert_has(
        &program(&transfer("", "")).run().stderr,
        "SDPX_REPORT: cannot write",
    );
    program(&script).run();
    assert_eq!(host.sh("cat data"), "");
}

#[test]
fn the_log_file_takes_the_place_of_standard_error() {
    let host = Host::local();
    let program = host.command("true").sdpx().env("SDPX_UPGRADE", "soon");
    assert_eq!(program.env("SDPX_LOG_FILE", "log").run().stderr, "");
    assert_has(&host.sh("cat log"), " sdpx: true[");
}

#[test]
fn the_log_can_go_to_syslog() {
    let host = Host::local();
    let script = "import socket, subprocess, sys
subprocess.run(['mount', '-t', 'tmpfs', 'none', '/dev'], check=True)
daemon = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
daemon.bind('/dev/log')
env = dict(LD_PRELOAD=sys.argv[1], SDPX_UPGRADE='soon', SDPX_LOG_FILE='syslog')
subprocess.run(['/bin/true'], env=env, check=True)
print(daemon.recv(1000, socket.MSG_DONTWAIT).decode())";
    let unshare = host.command("unshare").words("-rm python3 -c").arg(script);
    let output = unshare.arg(sdpx_tests::library()).run();
    assert!(output.stdout.starts_with("<11>sdpx: true["), "{output}");
    assert_eq!(output.stderr, "");
}

#[test]
fn a_setuid_program_writes_no_file_that_the_environment_names() {
    let host = match Host::local() {
        host if host.is_root() => host,
        _ => Lab::acquire().a,
    };
    // The loader ignores LD_PRELOAD there, so the program is linked with the library.
    let library = host.dir().join("libsdpx_preload.so");
    std::fs::copy(sdpx_tests::library(), &library).unwrap();
    let options = format!("-Wl,--no-as-needed {}", library.display());
    let program = compile(&host, "linked", "int main(void) { return 0; }", &options);
    let run = |user: &str, file: &str| {
        let setpriv = host.command("setpriv").args(["--euid", user]).arg(&program);
        let setpriv = setpriv.env("SDPX_UPGRADE", "soon");
        setpriv.env("SDPX_LOG_FILE", file).run().stderr
    };
    assert_eq!(run("0", "plain.log"), "");
    assert_has(&run("65534", "setuid.log"), "SDPX_UPGRADE");
    assert_eq!(host.sh("ls *.log"), "plain.log\n");
}
