//! Redis, which also stands for the typical server in the tests of a whole cluster.

use std::collections::HashSet;

use sdpx_tests::{Command, Host, Lab, Meter, Pair, Process, Transport, wait_until};

use crate::support::{KIB, MIB, MOST, NEARLY_ALL, finish_long_run, number_after, sized};

const PORT: u16 = 6379;

pub fn server_command(host: &Host) -> Command {
    let options = "--protected-mode no --enable-debug-command yes --repl-diskless-sync-delay 0";
    let server = host.command("redis-server").words(options);
    server.args(["--save", "", "--dir", &host.private_dir()])
}

pub fn start(server: Command) -> Process {
    let server = server.spawn();
    server.wait_for_text("Ready to accept connections");
    server
}

/// Asks over plain TCP, on the server's own host.
fn ask(host: &Host, port: u16, request: &str) -> String {
    let request = format!("-e -p {port} {request}");
    host.command("redis-cli").words(&request).run().stdout
}

/// The bytes that the server itself has read and written.
fn bytes_served(host: &Host) -> u64 {
    let stats = ask(host, PORT, "info stats");
    number_after(&stats, "total_net_input_bytes") + number_after(&stats, "total_net_output_bytes")
}

fn benchmark(pair: &Pair, options: &str) -> Command {
    let options = format!("-q -h {} {options}", pair.server.address());
    pair.client
        .command("redis-benchmark")
        .words(&options)
        .sdpx()
}

fn serve_benchmark(pair: &Pair, clients: u64, share: f64) {
    let limited = |command: Command| command.unprivileged().memlock(8 * MIB);
    let server = start(limited(server_command(&pair.server).sdpx()));
    ask(&pair.server, PORT, "setrange key:__rand_int__ 1023 x");
    let meter = pair.meter();
    let requests = sized(pair, 300_000, 100_000_000);
    let load = limited(benchmark(
        pair,
        &format!("-t get -c {clients} -n {requests}"),
    ));
    let output = finish_long_run(pair, load.spawn(), &meter, share);
    assert_eq!(output.stderr, "");
    let stats = ask(&pair.server, PORT, "info stats");
    assert!(number_after(&stats, "keyspace_hits") > 0);
    assert_eq!(number_after(&stats, "total_error_replies"), 0);
    meter.assert_carried(bytes_served(&pair.server), share);
    server.terminate().success();
}

on_both_transports!(benchmark_unprivileged_with_8_mib_of_memlock);
fn benchmark_unprivileged_with_8_mib_of_memlock(pair: &Pair) {
    serve_benchmark(pair, 8, NEARLY_ALL);
}

on_both_transports!(fifty_clients, #[ignore = "long: emulated"]);
fn fifty_clients(pair: &Pair) {
    serve_benchmark(pair, 50, MOST);
}

on_both_transports!(snapshots_and_a_replica, #[ignore = "long: emulated"]);
fn snapshots_and_a_replica(pair: &Pair) {
    let (primary, replica) = (&pair.server, &pair.client);
    let _primary = start(server_command(primary).sdpx());
    let meter = pair.meter();
    let requests = sized(pair, 100_000, 40_000);
    let options = format!("-t set -c 4 -n {requests} -r 500 -d 4096");
    let follow = format!(
        "--port 6380 --dbfilename replica.rdb --replicaof {} {PORT}",
        primary.address()
    );
    let follower = start(server_command(replica).words(&follow).sdpx());
    follower.wait_for_text("Finished with success");

    let finish_saving = || {
        let state = || ask(primary, PORT, "info persistence");
        wait_until("the snapshot is written", || {
            state().contains("rdb_bgsave_in_progress:0")
        });
        assert!(state().contains("rdb_last_bgsave_status:ok"));
    };
    finish_saving();

    let load = benchmark(pair, &options).spawn();
    let mut snapshots = 0;
    while load.is_running() {
        assert!(ask(primary, PORT, "bgsave").contains("started"));
        finish_saving();
        snapshots += 1;
    }
    load.wait().success();
    assert!(snapshots > 1, "no snapshot fell inside the load");

    let digest = ask(primary, PORT, "debug digest");
    wait_until("the replica holds the same data", || {
        ask(replica, 6380, "debug digest") == digest
    });
    let full_syncs = number_after(&ask(primary, PORT, "info stats"), "sync_full");
    assert_eq!(full_syncs, 1, "the replica lost its stream");
    meter.assert_carried(bytes_served(primary), MOST);
}

/// A client that has the server digest one value over and over, on one connection.
pub struct Digester {
    client: Process,
    digest: String,
}

impl Digester {
    const VALUE_BYTES: u64 = 64 * KIB;

    pub fn start(host: &Host, server: &Host, adjust: impl Fn(Command) -> Command) -> Self {
        let make = format!(
            "head -c {} /dev/urandom | tee value | sha1sum",
            Self::VALUE_BYTES
        );
        let digest = host.sh(&make)[..40].to_owned();
        let client = format!(
            "exec redis-cli -h {} -r -1 -i 0.02 -x eval 'return redis.sha1hex(ARGV[1])' 0 <value",
            server.address()
        );
        let client = adjust(host.shell(&client)).spawn();
        Self { client, digest }
    }

    /// The bytes that the server has digested, all of them rightly.
    pub fn bytes(&self) -> u64 {
        assert!(self.client.is_running());
        let answers = self.client.stdout();
        let whole = &answers[..answers.rfind('\n').unwrap_or(0)];
        assert!(whole.lines().all(|answer| answer == self.digest));
        whole.lines().count() as u64 * Self::VALUE_BYTES
    }

    pub fn wait_for(&self, goal: u64) {
        wait_until("the client has got further", || self.bytes() >= goal);
    }
}

#[test]
fn one_server_serves_rdma_same_host_and_plain_clients_at_once() {
    let lab = Lab::acquire();
    let server = start(server_command(&lab.a).sdpx());
    let remote = Digester::start(&lab.b, &lab.a, Command::sdpx);
    let neighbour = Digester::start(&lab.a, &lab.a, Command::sdpx);
    let plain = Digester::start(&lab.c, &lab.a, |command| command);
    let clients = [&remote, &neighbour, &plain];
    let all_get_further = || {
        let goals = clients.map(|client| client.bytes() + 8 * MIB);
        for (client, goal) in clients.iter().zip(goals) {
            client.wait_for(goal);
        }
    };
    all_get_further();

    // The clients stand still while the counters are read, so that both tell of the same bytes.
    let signal_all = |name| clients.iter().for_each(|c| c.client.signal(name));
    signal_all("STOP");
    let before = clients.map(Digester::bytes);
    let meter = Meter::start(Transport::Rdma, &[&lab.a]);
    signal_all("CONT");
    all_get_further();
    signal_all("STOP");
    let [by_rdma, by_shm, by_tcp] = [0, 1, 2].map(|i| (clients[i].bytes() - before[i]) as f64);
    let seen = meter.read();
    let all = format!("rdma {by_rdma}, shm {by_shm}, tcp {by_tcp}: {seen:?}");
    assert!(seen.rdma_octets as f64 >= NEARLY_ALL * by_rdma, "{all}");
    assert!(seen.rdma_octets as f64 <= by_rdma + by_shm / 2.0, "{all}");
    let beyond_the_plain_client = seen.tcp_octets as f64 - by_tcp;
    let slack = 0.02 * by_tcp + (1.0 - MOST) * by_rdma.min(by_shm);
    assert!(beyond_the_plain_client.abs() <= slack, "{all}");

    signal_all("CONT");
    server.terminate().success();
    let served = lab
        .a
        .report()
        .into_iter()
        .filter(|s| s.local.port() == PORT);
    let served: HashSet<_> = served
        .map(|s| format!("{} {:?}", s.peer.ip(), s.transport))
        .collect();
    let expected = ["198.18.0.2 Rdma", "198.18.0.1 Shm", "198.18.0.3 Tcp"];
    assert_eq!(served, expected.map(String::from).into());
}
