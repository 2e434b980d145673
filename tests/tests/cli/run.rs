//! `sdpx run` and `sdpx env`.

use std::os::unix::process::ExitStatusExt;

use sdpx_tests::{Host, library, wait_until};

use crate::{assert_has, compile, sdpx};

const BOTH_WAYS: [&str; 2] = ["run", "run --summary"];

#[test]
fn the_program_gets_the_library_its_settings_and_its_own_arguments() {
    let host = Host::local();
    let script = r#"grep -q libsdpx_preload /proc/$$/maps
        echo "$LD_PRELOAD|$SDPX_UPGRADE|$SDPX_REPORT|$0 $1""#;
    let output = sdpx(&host, "run --upgrade eager --report out.json sh -ec")
        .args([script, "--summary", "--help"])
        .env("LD_PRELOAD", "libm.so.6")
        .run();
    let library = library().canonicalize().unwrap();
    let (library, folder) = (library.display(), host.dir().display());
    let expected = format!("libm.so.6:{library}|eager|{folder}/out.json|--summary --help\n");
    assert_eq!((output.stdout, output.stderr), (expected, String::new()));
}

#[test]
fn the_status_is_the_programs() {
    let host = Host::local();
    host.write("text", "");
    for run in BOTH_WAYS {
        assert_eq!(
            sdpx(&host, run).args(["sh", "-c", "exit 42"]).output().code,
            42
        );
        assert_eq!(sdpx(&host, run).arg("./text").output().code, 126);
        let missing = sdpx(&host, run).arg("no-such-program").output();
        assert_eq!(missing.code, 127);
        assert_has(&missing.stderr, "cannot run no-such-program");

        let killed = std::process::Command::new(sdpx_tests::sdpx())
            .args(run.split(' '))
            .args(["sh", "-c", "kill -USR1 $$"])
            .output();
        assert_eq!(killed.unwrap().status.signal(), Some(libc::SIGUSR1));
    }
}

#[test]
fn signals_reach_the_program() {
    let host = Host::local();
    let script =
        "trap 'echo hup' HUP; trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done";
    for run in BOTH_WAYS {
        let program = sdpx(&host, run).args(["sh", "-c", script]).spawn();
        program.wait_for_text("ready");
        program.signal("HUP");
        program.wait_for_text("hup");
        assert_eq!(program.terminate().code, 7);
    }
}

#[test]
fn killing_a_summary_kills_its_program() {
    let host = Host::local();
    let run = sdpx(&host, "run --summary sh -c").arg("echo $$; exec sleep 1000");
    let run = run.env("TMPDIR", host.dir()).spawn();
    run.wait_for_text("\n");
    let link = format!("/proc/{}/exe", run.stdout().trim());
    assert!(std::fs::read_link(&link).is_ok());
    run.signal("KILL");
    wait_until("the program has ended", || {
        std::fs::read_link(&link).is_err()
    });
}

#[test]
fn ignored_and_blocked_signals_are_inherited_unchanged() {
    let host = Host::local();
    let show = ["grep", "^Sig[IB]", "/proc/self/status"];
    for inherited in ["", "--ignore-signal=PIPE,CHLD --block-signal=USR2"] {
        let env = host.command("env").words(inherited);
        let expected = env.clone().args(show).run().stdout;
        for run in BOTH_WAYS {
            let through = env.clone().arg(sdpx_tests::sdpx()).words(run).args(show);
            assert_eq!(through.run().stdout, expected, "{run}");
        }
    }
}

#[test]
fn a_program_that_the_library_cannot_reach_is_pointed_out() {
    let host = Host::local();
    let main = "int main(void) { return 0; }";
    let go = format!(r#"__attribute__((section(".go.buildinfo"))) char mark[32] = "Go"; {main}"#);
    compile(&host, "plain", main, "");
    compile(&host, "fixed", main, "-static");
    compile(&host, "movable", main, "-static-pie");
    compile(&host, "gopher", &go, "");
    host.sh("echo '#!./fixed' >script; chmod +x script");
    for (program, notice) in [
        ("./fixed", "is statically linked"),
        ("./movable", "is statically linked"),
        ("./script", "is statically linked"),
        ("./gopher", "is a Go program"),
    ] {
        assert_has(&sdpx(&host, "run").arg(program).run().stderr, notice);
    }
    assert_eq!(sdpx(&host, "run ./plain").run().stderr, "");
    assert_eq!(sdpx(&host, "run --apps other ./fixed").run().stderr, "");

    // Root would gain nothing from /bin/mount, so it needs a file that belongs to another user.
    let setuid = match host.is_root() {
        true => host.sh("chown 65534 plain; chmod u+s plain; echo ./plain"),
        false => "/bin/mount --version".to_owned(),
    };
    assert_has(&sdpx(&host, "run").words(&setuid).run().stderr, "is setuid");
}

#[test]
fn a_bad_option_is_refused_with_the_choices() {
    let output = sdpx(&Host::local(), "run --transports shm,ib true").output();
    assert_eq!(output.code, 2);
    assert_has(
        &output.stderr,
        r#"unknown transport "ib" (expected one of: shm, rdma, tcp)"#,
    );
}

#[test]
fn env_quotes_for_the_shell_and_for_systemd() {
    let host = Host::local();
    let apps = r#"a b;$(touch x)'"\%n*"#;
    let script = r#"eval "$("$SDPX" env --apps "$APPS")"
        grep -q libsdpx_preload /proc/self/maps; printenv SDPX_APPS"#;
    let shell = host.shell(script).env("SDPX", sdpx_tests::sdpx());
    assert_eq!(shell.env("APPS", apps).run().stdout, format!("{apps}\n"));

    let unit = sdpx(&host, "env --systemd --apps").arg(apps).run().stdout;
    assert_has(&unit, "Environment=\"LD_PRELOAD=/");
    assert_has(&unit, r#"Environment="SDPX_APPS=a b;$(touch x)'\"\\%%n*""#);
}
