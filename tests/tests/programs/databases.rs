//! PostgreSQL, which forks for each connection, and memcached, which hands each to a thread.

use sdpx_tests::{Host, Pair};

use crate::support::{MOST, number_after, sized};

const POSTGRES: &str = "/usr/lib/postgresql/15/bin";

/// The statements of one pgbench transaction and their answers come to more than this.
const TRANSACTION_BYTES: u64 = 500;

on_both_transports!(postgresql, #[ignore = "long: emulated"]);
fn postgresql(pair: &Pair) {
    let tool = |host: &Host, name: &str| host.command(format!("{POSTGRES}/{name}"));
    let data = format!("{}/data", pair.server.private_dir());
    let initdb = format!("-D {data} -U test -A trust --no-sync --no-locale");
    tool(&pair.server, "initdb")
        .words(&initdb)
        .unprivileged()
        .run();
    (pair.server).sh(&format!(
        "echo 'host all all all trust' >>{data}/pg_hba.conf"
    ));
    let options = format!("-D {data} -h * -k {data} -F -c dynamic_shared_memory_type=mmap");
    let server = tool(&pair.server, "postgres").words(&options);
    let server = server.unprivileged().sdpx().spawn();
    server.wait_for_text("ready to accept connections");

    let database = format!("-h {} -U test postgres", pair.server.address());
    let client = |name: &str| tool(&pair.client, name).sdpx();
    client("pgbench").words("-i -q").words(&database).run();
    let meter = pair.meter();
    let each = sized(pair, 2000, 1000);
    let load = format!("-n -c 4 -j 2 -t {each} {database}");
    let result = client("pgbench").words(&load).run().stdout;
    assert_eq!(number_after(&result, "actually processed"), 4 * each);
    meter.assert_carried(4 * each * TRANSACTION_BYTES, MOST);

    let books = "select count(*), sum(delta) = (select sum(abalance) from pgbench_accounts) \
                 from pgbench_history";
    let books = client("psql").args(["-XAtc", books]).words(&database).run();
    assert_eq!(books.stdout, format!("{}|t\n", 4 * each));
    let log = server.terminate().success();
    assert!(!log.stderr.contains("could not"), "{log}");
}

on_both_transports!(memcached, #[ignore = "long: emulated"]);
fn memcached(pair: &Pair) {
    let server = pair
        .server
        .command("memcached")
        .words("-u nobody -t 4 -m 512");
    let server = server.sdpx().spawn();
    server.wait_for_port(11211);
    let meter = pair.meter();
    let (to, requests) = (pair.server.address(), sized(pair, 100_000, 60_000));
    let mix = "key\n64 64 1\nvalue\n2048 2048 1\ncmd\n0 0.1\n1 0.9\n";
    pair.client.write("mix", mix);
    let load = format!("-s {to}:11211 -F mix -T 2 -c 8 -x {requests} --verify=1.0");
    let result = pair
        .client
        .command("memcaslap")
        .words(&load)
        .sdpx()
        .run()
        .stdout;
    assert!(number_after(&result, "cmd_get") > requests / 2, "{result}");
    for fault in ["get_misses", "verify_misses", "verify_failed"] {
        assert_eq!(number_after(&result, fault), 0, "{result}");
    }
    let payload = number_after(&result, "written_bytes") + number_after(&result, "read_bytes");
    meter.assert_carried(payload, MOST);
    server.terminate().success();
}
