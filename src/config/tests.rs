use std::io::Write;

use log::LevelFilter;
use proptest::prelude::*;

use super::Policy::{Prefer, Require, Tcp};
use super::Role::{Client, Server};
use super::*;

fn load_as(names: &ProgramNames, privileged: bool, environment: &[(&str, &str)]) -> Settings {
    let defaults = [(variables::LIBSDP_CONFIG_FILE, "/dev/null")];
    Settings::load(names, privileged, &|name| {
        let mut pairs = environment.iter().chain(&defaults);
        pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
    })
}

fn load(environment: &[(&str, &str)]) -> Settings {
    let names = ProgramNames::new("nginx", "/usr/sbin/nginx");
    load_as(&names, false, environment)
}

fn with_file_and(contents: impl AsRef<[u8]>, environment: &[(&str, &str)]) -> Settings {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(contents.as_ref()).unwrap();
    let path = (variables::LIBSDP_CONFIG_FILE, file.path().to_str().unwrap());
    load(&[environment, &[path]].concat())
}

fn with_file(contents: impl AsRef<[u8]>) -> Settings {
    with_file_and(contents, &[])
}

fn client(settings: &Settings, address: &str) -> Policy {
    settings.policy(Client, address.parse().unwrap())
}

/// Checks that the program stays on TCP, and gives the one message that says why.
fn only_problem(settings: &Settings) -> String {
    assert_eq!(client(settings, "10.0.0.1:80"), Tcp);
    assert_eq!(settings.transports, []);
    assert_eq!(settings.problems.len(), 1, "{:?}", settings.problems);
    settings.problems[0].to_string()
}

#[test]
fn defaults_accelerate_everything_and_fall_back() {
    let settings = load(&[]);
    assert!(settings.listed);
    assert_eq!(settings.transports, [Transport::Shm, Transport::Rdma]);
    assert_eq!(settings.upgrade, Upgrade::Auto);
    assert_eq!(settings.output.level, LevelFilter::Warn);
    assert_eq!(client(&settings, "10.0.0.1:80"), Prefer);
}

#[test]
fn allowlist_takes_globs_lists_and_windows_names() {
    for (list, listed) in [
        ("nginx", true),
        (" redis* ; ng?nx ", true),
        ("a,NGINX.EXE", true),
        ("\"a;nginx\"\r", true),
        ("*.exe", true),
        ("ngin", false),
        ("", false),
        (" ; ", false),
    ] {
        for variable in [variables::APPS, variables::SDP_APPLICATIONS] {
            let settings = load(&[(variable, list)]);
            assert_eq!(settings.listed, listed, "{list:?}");
            assert_eq!(client(&settings, "10.0.0.1:80") == Prefer, listed);
        }
    }
    assert!(!load(&[("SDPX_APPS", ""), ("SdpApplications", "*")]).listed);
}

#[test]
fn a_program_goes_by_the_names_that_users_know() {
    for (argv0, path, name, shown) in [
        ("-bash", "/bin/sh", "bash", "bash"),
        ("/usr/bin/python3", "./serve.py", "serve.py", "python3"),
        ("/usr/bin/python3", "./serve.py", "python3", "python3"),
        ("sshd: /usr/sbin/x -D", "/proc/self/exe", "sshd", "sshd"),
        ("", "/bin/cat", "cat", "cat"),
    ] {
        let names = ProgramNames::new(argv0, path);
        let settings = load_as(&names, false, &[("SDPX_APPS", name)]);
        assert!(settings.listed, "{argv0:?}");
        assert_eq!(settings.program, shown);
    }
}

#[test]
fn leaving_out_tcp_requires_a_fast_transport_at_once() {
    let settings = load(&[("SDPX_TRANSPORTS", " RDMA, shm,rdma")]);
    assert_eq!(settings.transports, [Transport::Rdma, Transport::Shm]);
    assert_eq!(settings.upgrade, Upgrade::Eager);
    assert_eq!(client(&settings, "10.0.0.1:80"), Require);

    let rules = "use tcp client * *:22\nuse both client * *:80";
    let settings = with_file_and(rules, &[("SDPX_TRANSPORTS", "shm")]);
    assert_eq!(client(&settings, "10.0.0.1:22"), Tcp);
    assert_eq!(client(&settings, "10.0.0.1:80"), Require);
}

#[test]
fn tcp_alone_overrides_every_rule() {
    let settings = with_file_and("use sdp client * *:*", &[("SDPX_TRANSPORTS", "tcp")]);
    assert_eq!(client(&settings, "10.0.0.1:80"), Tcp);
}

#[test]
fn a_bad_variable_is_named_once_and_means_tcp() {
    for (variable, value, cause) in [
        ("SDPX_TRANSPORTS", "shm,ib", "unknown transport \"ib\""),
        ("SDPX_TRANSPORTS", ",", "the transport is missing"),
        ("SDPX_UPGRADE", "now", "auto, eager"),
        ("SDPX_LOG", "loud", "unknown level \"loud\""),
        ("SDPX_LOG_FILE", "/dev/stdout", "standard output"),
        ("SDPX_LOG_FILE", "/no/such/log", "no such folder"),
        ("SDPX_REPORT", "/", "it is a folder"),
        ("SDPX_APPS", "/usr/sbin/nginx", "leave out the directory"),
        ("LIBSDP_CONFIG_FILE", "/no/such.conf", "No such file"),
        ("LIBSDP_CONFIG_FILE", "/", "not a regular file"),
        ("LIBSDP_CONFIG_FILE", "/dev/zero", "limit of 1 MiB"),
    ] {
        let message = only_problem(&load(&[(variable, value)]));
        assert!(message.starts_with(variable), "{message}");
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn an_unlisted_program_hears_of_no_problem() {
    let settings = load(&[("SDPX_APPS", "other"), ("SDPX_UPGRADE", "now")]);
    assert_eq!(settings.problems, []);
}

#[test]
fn a_privileged_program_takes_no_file_from_the_environment() {
    let files = ["SDPX_LOG_FILE", "SDPX_REPORT", "SDPX_SUMMARY"].map(|name| (name, "/tmp/x"));
    let settings = load_as(&ProgramNames::new("su", "/bin/su"), true, &files);
    assert_ne!(settings.output.log, LogDestination::File("/tmp/x".into()));
    assert_eq!(settings.output.report, None);
    assert_eq!(settings.output.summary, None);
    assert_ne!(settings.rules_file, Some("/dev/null".into()));
}

#[test]
fn relative_paths_are_fixed_at_start_up() {
    let report = load(&[("SDPX_REPORT", "streams")]).output.report;
    assert_eq!(
        report,
        Some(std::env::current_dir().unwrap().join("streams"))
    );
}

#[test]
fn simple_libsdp_skips_the_file() {
    for variable in ["SIMPLE_LIBSDP", "ALWAYS_USE_SDP"] {
        let settings = with_file_and("nonsense", &[(variable, "1")]);
        assert_eq!(client(&settings, "10.0.0.1:80"), Require);
        assert_eq!(client(&load(&[(variable, "0")]), "10.0.0.1:80"), Prefer);
    }
}

const RULES: &str = "# Site rules
use tcp client redis* *:*
use tcp connect nginx 10.1.2.3/16:5000-5010
use sdp client * 10.0.0.0/8:*
use sdp listen ngin* *:443
use tcp client * fd00::/8:80
use tcp client * 0.0.0.0/0:22
";

fn assert_means_rules(settings: &Settings) {
    assert_eq!(settings.problems, []);
    for (role, address, policy) in [
        (Client, "10.1.9.9:5000", Tcp),
        (Client, "[::ffff:10.1.9.9]:5010", Tcp),
        (Client, "10.1.9.9:5011", Require),
        (Client, "10.2.0.1:5000", Require),
        (Client, "11.0.0.1:443", Prefer),
        (Server, "0.0.0.0:443", Require),
        (Server, "10.1.9.9:5000", Prefer),
        (Client, "[fd12::1]:80", Tcp),
        (Client, "[fe80::1]:80", Prefer),
        (Client, "192.168.0.1:22", Tcp),
    ] {
        let found = settings.policy(role, address.parse().unwrap());
        assert_eq!(found, policy, "{role:?} {address}");
    }
}

#[test]
fn files_as_people_save_them_mean_the_same() {
    for text in [
        RULES.to_owned(),
        RULES.replace('\n', "\r\n"),
        RULES.replace('\n', "\r"),
        RULES.replace('\n', " # why\n\n  "),
        RULES.replace('\n', "#why\n\u{feff}"),
        RULES.replace(' ', "\t \t"),
        RULES.replace(' ', "\u{a0}"),
        RULES.replace(":5000-", " : 5000 - "),
        RULES.replace("nginx", "\"nginx\""),
        RULES.replace("fd00::", "[fd00::]"),
        RULES.replace("10.0.0.0/8", "::ffff:10.0.0.0/104"),
        RULES.to_uppercase(),
        RULES.trim_end().to_owned(),
        format!("\u{feff}{RULES}"),
    ] {
        assert_means_rules(&with_file(text));
    }
    assert_means_rules(&with_file([b"# caf\xe9\n", RULES.as_bytes()].concat()));
}

#[test]
fn a_bad_line_is_located_and_accelerates_nothing() {
    for (line, cause) in [
        ("uses tcp client * *:*", "unknown statement \"uses\""),
        ("use tpc client * *:*", "unknown family \"tpc\""),
        ("use tcp both * *:*", "unknown role \"both\""),
        ("use tcp client", "too few words"),
        ("use tcp client *:*", "expected ADDRESS:PORT"),
        ("use tcp client other db1:*", "\"db1\" is not an IPv4"),
        ("use tcp client * 10.0.0.0/33:*", "from 0 to 32"),
        ("use tcp client * *:65536", "\"65536\" is not a port"),
        ("use tcp client * *:80 90", "\"80 90\" is not a port"),
        ("use tcp client * *:90-80", "runs backwards"),
        ("log min-level 10", "not from 1 to 9"),
        ("log destination", "destination is missing"),
        ("log destination file", "name is missing"),
    ] {
        let message = only_problem(&with_file(format!("#\r\n{line}\r\nuse sdp client * *:*")));
        assert!(message.contains(":2: "), "{message}");
        assert!(message.contains(cause), "{message}");
    }
    let utf16: Vec<u8> = RULES.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(only_problem(&with_file(utf16)).contains("UTF-8"));
}

#[test]
fn the_log_statement_applies_unless_a_variable_overrides_it() {
    let statement = "log destination file /var/log/Sdp.log min-level 7";
    let output = with_file(statement).output;
    assert_eq!(output.level, LevelFilter::Info);
    assert_eq!(output.log, LogDestination::File("/var/log/Sdp.log".into()));

    let overrides = [("SDPX_LOG", "Debug"), ("SDPX_LOG_FILE", "syslog")];
    let output = with_file_and(statement, &overrides).output;
    assert_eq!(output.level, LevelFilter::Debug);
    assert_eq!(output.log, LogDestination::Syslog);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_line_is_read_or_refused_with_tcp(
        line in r"(use (tcp|sdp) client \PC{1,4} [0-9a-f:.*/\[\] -]{0,24}|log \PC{0,20}|\PC{0,200})",
    ) {
        let settings = with_file(format!("use tcp client * *:80\n{line}"));
        prop_assert_eq!(client(&settings, "10.0.0.1:80"), Tcp);
        prop_assert_eq!(settings.problems.is_empty(), !settings.transports.is_empty());
    }
}
