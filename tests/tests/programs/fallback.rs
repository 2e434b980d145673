//! Peers that cannot upgrade see the program's bytes, no others, and no delay.

use sdpx_tests::{Command, Host, Lab, Meter, Pair, Reason, Transport, library};

use crate::echo::{self, Echo};
use crate::support::{NEARLY_ALL, number_after};

const ROUNDS: u64 = 200;

/// Waiting for a host without RDMA takes over a minute. A busy machine's hiccup is far below this.
const HICCUP_MS: u64 = 10_000;

/// The server tells how much it got, and the client checks every byte that it returns.
#[track_caller]
fn exchange_over_tcp(server: Command, client: Command, server_host: &Host) {
    let server = echo::start(server);
    let meter = Meter::start(Transport::Tcp, &[server_host]);
    let output = client.run();
    let sent = echo::payload(ROUNDS) / 2;
    server.wait_for_text("received");
    assert_eq!(number_after(&server.stdout(), "received"), sent);
    meter.assert_carried(sent, 1.0);
    assert!(
        number_after(&output.stdout, "longest wait") < HICCUP_MS,
        "{output}"
    );
    assert_eq!(output.stderr + &server.stderr(), "");
}

fn server_on(host: &Host) -> Command {
    Echo::python(host).server()
}

fn client_on(host: &Host, server: &Host) -> Command {
    Echo::python(host).client(server, ROUNDS)
}

on_both_transports!(plain_peers_get_only_the_programs_bytes);
fn plain_peers_get_only_the_programs_bytes(Pair { server, client, .. }: &Pair) {
    exchange_over_tcp(server_on(server), client_on(client, server).sdpx(), server);
    exchange_over_tcp(server_on(server).sdpx(), client_on(client, server), server);
}

#[test]
fn an_eager_program_sends_a_plain_peer_no_extra_byte() {
    let host = &Host::local();
    let eager = |command: Command| command.sdpx().env("SDPX_UPGRADE", "eager");
    exchange_over_tcp(server_on(host), eager(client_on(host, host)), host);
    exchange_over_tcp(eager(server_on(host)), client_on(host, host), host);
}

#[test]
fn a_host_without_rdma_is_reached_without_delay() {
    let Lab { a, c, .. } = &Lab::acquire();
    exchange_over_tcp(server_on(c), client_on(a, c).sdpx(), c);
    exchange_over_tcp(server_on(c).sdpx(), client_on(a, c).sdpx(), c);
    exchange_over_tcp(server_on(a).sdpx(), client_on(c, a).sdpx(), a);
}

/// The exact form of "no delay": a short connection gives sdpx nothing to wait for.
#[test]
fn a_short_connection_starts_no_thread_and_opens_no_socket() {
    let host = Host::local();
    let _server = crate::redis::start(crate::redis::server_command(&host));
    let calls_of_a_ping = |preload: &str| {
        let watched = "socket,connect,clone,clone3,memfd_create,futex,nanosleep,clock_nanosleep";
        let trace = format!("-f -qq -e {watched} -E LD_PRELOAD={preload} redis-cli ping");
        let output = host.command("strace").words(&trace).run();
        assert_eq!(output.stdout, "PONG\n");
        let calls = output
            .stderr
            .lines()
            .filter(|call| !call.contains("FUTEX_WAKE"));
        let names = calls.map(|call| call.split('(').next().unwrap().to_owned());
        names.collect::<Vec<_>>()
    };
    let bare = calls_of_a_ping("");
    assert!(bare.contains(&"connect".into()));
    assert_eq!(calls_of_a_ping(library().to_str().unwrap()), bare);
}

#[test]
fn the_library_links_only_to_the_c_runtime() {
    let dynamic = Host::local()
        .command("readelf")
        .arg("-d")
        .arg(library())
        .run();
    let needed: Vec<_> = dynamic
        .stdout
        .lines()
        .filter(|l| l.contains("NEEDED"))
        .collect();
    assert!(!needed.is_empty());
    for line in needed {
        let allowed = ["[libc.so", "[libm.so", "[libgcc_s.so", "[ld-linux"];
        assert!(allowed.iter().any(|name| line.contains(name)), "{line}");
    }
}

/// The Python echo, in a mount namespace whose RDMA libraries cannot be loaded.
fn without_rdma_libraries(host: &Host) -> Echo {
    let hide = r#"for library in /usr/lib/*/lib{ibverbs,rdmacm}.so.1; do
        mount --bind /dev/null "$library"; done; exec /usr/bin/python3 "$@""#;
    let unshare = host
        .command("unshare")
        .arg(if host.is_root() { "-m" } else { "-rm" });
    let script = crate::support::fixture("echo.py");
    Echo(
        unshare
            .args(["bash", "--norc", "-ec", hide, "-"])
            .arg(script),
    )
}

#[test]
fn shared_memory_needs_no_rdma_libraries() {
    let pair = Pair::new(Transport::Shm);
    let _server = echo::start(server_on(&pair.server).sdpx());
    let meter = pair.meter();
    without_rdma_libraries(&pair.client)
        .client(&pair.server, 4000)
        .sdpx()
        .run();
    meter.assert_carried(echo::payload(4000), NEARLY_ALL);
}

#[test]
fn missing_rdma_libraries_are_the_reported_reason() {
    let Lab { a, b, .. } = &Lab::acquire();
    let client = without_rdma_libraries(b).client(a, ROUNDS).sdpx();
    exchange_over_tcp(server_on(a).sdpx(), client, a);
    let reasons: Vec<_> = b.report().into_iter().map(|stream| stream.reason).collect();
    assert_eq!(reasons, [Some(Reason::NoRdmaLibraries.to_string())]);
}
