//! `sdpx explain`.

use sdpx_tests::Host;

use crate::{assert_has, sdpx};

#[test]
fn the_deciding_rule_is_shown_for_each_role() {
    let host = Host::local();
    let file = host.write(
        "rules",
        "# Site\r\nuse tcp client ps* 10.0.0.0/8:5432 # slow\r\n",
    );
    let output = sdpx(&host, "explain --config rules /usr/bin/psql 10.1.2.3:5432").run();
    let file = file.display();
    let expected = format!(
        "psql connecting to 10.1.2.3:5432: tcp only\n  \
           decided by {file}:2: use tcp client ps* 10.0.0.0/8:5432\n\
         psql listening on 10.1.2.3:5432: shm or rdma once busy, else tcp\n  \
           decided by the default: no rule in {file} matches\n"
    );
    assert_eq!(output.stdout, expected);
}

#[test]
fn a_deciding_variable_is_named() {
    let host = Host::local();
    for (variable, value, outcome) in [
        ("SDPX_APPS", "redis*", "tcp only"),
        ("SdpApplications", "", "tcp only"),
        (
            "SDPX_TRANSPORTS",
            "rdma",
            "rdma from the start, else the stream fails",
        ),
        (
            "SIMPLE_LIBSDP",
            "1",
            "shm or rdma from the start, else the stream fails",
        ),
    ] {
        let explain = sdpx(&host, "explain --server nginx *:80").env(variable, value);
        let expected = format!("nginx listening on 0.0.0.0:80: {outcome}\n  decided by {variable}");
        assert_has(&explain.run().stdout, &expected);
    }
}

#[test]
fn bad_lines_and_addresses_fail_with_their_cause() {
    let host = Host::local();
    host.write(
        "rules",
        "use sdp client * *:*\nuse tcp client * *:http\nlog loud\n",
    );
    let output = sdpx(&host, "explain --config rules curl [::1]:80").output();
    assert_eq!(output.code, 1);
    assert_has(&output.stderr, r#"rules:2: "http" is not a port"#);
    assert_has(&output.stderr, r#"rules:3: unknown log option "loud""#);
    assert_has(&output.stdout, "curl connecting to [::1]:80: tcp only");

    let output = sdpx(&host, "explain curl 10.0.0.1").output();
    assert_eq!(output.code, 1);
    assert_has(&output.stderr, r#""10.0.0.1" is not an ADDRESS:PORT"#);
}
