//! `sdpx ls`, `top` and `metrics`.

use sdpx_tests::{Host, Meter, Process, Reason, StreamRecord, Transport};

use crate::{assert_has, sdpx};

/// Exchanges messages with itself for as long as it runs.
const BUSY: &str = "import itertools, socket
listener = socket.create_server(('127.0.0.1', 7000))
client = socket.create_connection(('127.0.0.1', 7000))
server, _ = listener.accept()
fast = 0
for _ in itertools.count():
    for sender, receiver in (client, server), (server, client):
        sender.sendall(bytes(16384))
        receiver.recv(16384, socket.MSG_WAITALL)
    fast += all(end.getsockopt(0x5344, 1) for end in (client, server))
    if fast == 500: print('ready', flush=True)
    if fast >= 500: __import__('time').sleep(0.01)";

/// Sends itself five bytes, and waits.
const IDLE: &str = "import signal, socket
listener = socket.create_server(('127.0.0.1', 7000))
client = socket.create_connection(('127.0.0.1', 7000))
server, _ = listener.accept()
client.sendall(b'hello')
server.recv(5)
print('ready', flush=True)
signal.pause()";

fn start(command: sdpx_tests::Command) -> Process {
    let process = command.sdpx().spawn();
    process.wait_for_text("ready");
    process
}

fn python(host: &Host, script: &str) -> sdpx_tests::Command {
    host.command("python3").args(["-c", script])
}

fn about(host: &Host, arguments: &str, process: &Process) -> sdpx_tests::Output {
    sdpx(host, arguments).arg(process.pid().to_string()).run()
}

/// The server's end, then the client's.
fn list(host: &Host, process: &Process) -> [StreamRecord; 2] {
    serde_json::from_str(&about(host, "ls --json", process).stdout).unwrap()
}

#[test]
fn a_busy_stream_shows_its_transport_in_every_view() {
    let host = Host::local();
    let meter = Meter::start(Transport::Shm, &[&host]);
    let process = start(python(&host, BUSY));
    let [server, client] = list(&host, &process);
    assert_eq!((server.local.port(), server.peer), (7000, client.local));
    assert_eq!(
        (client.transport, client.pid),
        (Transport::Shm, process.pid())
    );
    assert!(client.sent.shm >= 499 * 16384, "{client:?}");
    let claimed = client.sent.shm + client.sent.tcp + server.sent.shm + server.sent.tcp;
    meter.assert_carried(claimed, 499.0 * 16384.0 / claimed as f64);

    let table = about(&host, "ls", &process).stdout;
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    let (pid, peer) = (process.pid().to_string(), server.peer.to_string());
    assert_eq!(row[..5], ["python3", &pid, "127.0.0.1:7000", &peer, "shm"]);

    let metrics = about(&host, "metrics --per-stream", &process).stdout;
    assert_has(
        &metrics,
        "\nsdpx_streams{program=\"python3\",transport=\"shm\"} 2\n",
    );
    assert_has(
        &metrics,
        "\nsdpx_stream_bytes_total{program=\"python3\",direction=\"sent\"",
    );

    let top = about(&host, "top -n 1", &process).stdout;
    assert!(
        top.starts_with("2 streams   shm ") && !top.contains("shm 0 B/s"),
        "{top}"
    );
}

#[test]
fn idle_streams_come_from_the_kernel_with_a_reason() {
    for (apps, reason) in [("*", Reason::NotBusy), ("other", Reason::Settings)] {
        let host = Host::local();
        let process = start(python(&host, IDLE).env("SDPX_APPS", apps));
        let [server, client] = list(&host, &process);
        assert_eq!(
            (client.sent.tcp, server.received.tcp, server.sent.tcp),
            (5, 5, 0)
        );
        assert_eq!(
            (client.transport, client.reason),
            (Transport::Tcp, Some(reason.to_string()))
        );
    }
}

#[test]
fn a_process_without_the_library_is_left_out() {
    let host = Host::local();
    let process = python(&host, IDLE).spawn();
    process.wait_for_text("ready");
    assert_eq!(about(&host, "ls --json", &process).stdout, "[]\n");
}

#[test]
fn a_stopped_process_is_named_and_does_not_hang_the_command() {
    let host = Host::local();
    let process = start(python(&host, BUSY));
    process.signal("STOP");
    let threads = format!(
        "cat /proc/{}/task/*/status | grep ^State: | sort -u",
        process.pid()
    );
    sdpx_tests::wait_until("it has stopped", || {
        host.sh(&threads) == "State:\tT (stopped)\n"
    });
    let notice = format!("python3[{}] does not answer", process.pid());
    assert_has(&about(&host, "ls", &process).stderr, &notice);
    process.signal("CONT");
    assert_eq!(list(&host, &process)[0].local.port(), 7000);
}

#[test]
fn another_process_cannot_answer_in_a_programs_name() {
    let host = Host::local();
    let process = start(python(&host, IDLE));
    let [real, _] = list(&host, &process);
    let forged = serde_json::to_string(&StreamRecord {
        transport: Transport::Rdma,
        ..real.clone()
    });
    let script = "import socket, sys
listener = socket.socket(socket.AF_UNIX)
listener.bind('\\0sdpx/status/' + sys.argv[1])
listener.listen()
print('ready', flush=True)
caller, _ = listener.accept()
print('called', flush=True)
caller.sendall(sys.argv[2].encode())";
    let stand_in = python(&host, script)
        .args([process.pid().to_string(), forged.unwrap()])
        .spawn();
    stand_in.wait_for_text("ready");
    assert_eq!(list(&host, &process)[0], real);
    stand_in.wait_for_text("called");
}

#[test]
fn a_programs_name_stays_inert_text() {
    let host = Host::local();
    let name = "a\x1b[2J\"\n\\b";
    let bash =
        host.command("bash")
            .args(["-c", r#"exec -a "$0" /usr/bin/python3 -c "$1""#, name, IDLE]);
    let process = start(bash);
    assert_eq!(list(&host, &process)[0].program, name);
    for view in ["ls", "top -n 1 -d 0.01"] {
        assert_has(
            &about(&host, view, &process).stdout,
            "\na\\u{1b}[2J\"\\n\\b  ",
        );
    }
    let label = r#"sdpx_streams{program="a\\u{1b}[2J\"\\n\\b",transport="tcp"} 2"#;
    assert_has(&about(&host, "metrics", &process).stdout, label);
}
