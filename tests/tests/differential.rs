//! Drives the `differential` program, which holds the cases, on each transport.

use std::time::Duration;

use sdpx_tests::{Command, Host, Lab, library};

const PROGRAM: &str = env!("CARGO_BIN_EXE_differential");
const QUICK: Duration = Duration::from_secs(600);
const LONG: Duration = Duration::from_secs(3 * 3600);

/// `differential ACTION` with both ends on `host`: on RDMA in a guest, else on shared memory.
fn differential(host: &Host, action: &str, address: &str) -> Command {
    let transport = if host.is_guest() { "rdma" } else { "shm" };
    let command =
        host.command(PROGRAM)
            .args([action, "--transport", transport, "--address", address]);
    command.arg("--library").arg(library()).deadline(QUICK)
}

fn compare(host: &Host) -> Command {
    differential(host, "compare", &host.address().to_string())
}

fn with_library(host: &Host, words: &str) -> Command {
    differential(host, "with", &host.address().to_string()).words(words)
}

#[test]
fn the_model_agrees_with_the_kernel() {
    for shape in ["sequence", "threads"] {
        Host::local()
            .command(PROGRAM)
            .args(["random", shape, "--seeds", "20"])
            .run();
    }
}

/// Guards the suite itself: with nothing preloaded, no case may pass for fast.
#[test]
fn cases_fail_without_the_library() {
    let command = Host::local()
        .command(PROGRAM)
        .args(["compare", "--library", ""]);
    let output = command.arg("transfer::read_and_write").output();
    assert!(
        output.stdout.contains("1 cases, 1 differ"),
        "{}",
        output.stdout
    );
}

mod shm {
    use super::*;

    #[test]
    fn cases() {
        compare(&Host::local()).run();
    }

    #[test]
    fn cases_over_ipv6_upgrading_eagerly() {
        differential(&Host::local(), "compare", "::1")
            .env("SDPX_UPGRADE", "eager")
            // Upgrading before the first raw write is `limits::raw_write_after_an_upgrade`.
            .words("--except past_libc::raw_writes_now_and_then")
            .run();
    }

    #[test]
    fn cases_under_other_allocators() {
        for allocator in ["libjemalloc.so.2", "libtcmalloc_minimal.so.4"] {
            let host = Host::local();
            let loaded = host
                .command("cat")
                .arg("/proc/self/maps")
                .env("LD_PRELOAD", allocator)
                .run();
            assert!(
                loaded.stdout.contains(allocator),
                "{allocator} is not installed"
            );
            compare(&host)
                .args(["--beside", allocator])
                .words("runtime fork exec signals")
                .run();
        }
    }

    #[test]
    fn random_calls() {
        with_library(&Host::local(), "random sequence --seeds 60").run();
        with_library(&Host::local(), "random threads --seeds 60").run();
    }

    #[test]
    fn ten_thousand_streams() {
        with_library(&Host::local(), "load streams 10000").run();
    }

    #[test]
    fn two_hundred_peers() {
        with_library(&Host::local(), "load peers 200").run();
    }

    #[test]
    fn churn() {
        with_library(&Host::local(), "load churn 200").run();
    }

    #[test]
    #[ignore = "long: thousands of seeds"]
    fn many_random_calls() {
        for shape in ["sequence", "threads"] {
            with_library(&Host::local(), "random --seeds 5000")
                .arg(shape)
                .deadline(LONG)
                .run();
        }
    }

    #[test]
    #[ignore = "long: a soak"]
    fn soak() {
        with_library(&Host::local(), "load churn 50000")
            .deadline(LONG)
            .run();
    }
}

mod rdma {
    use super::*;

    /// Those in which RDMA's own frames, delays and limits matter most.
    const SELECTION: &str = "transfer::read_and_write transfer::peek transfer::wait_for_all \
        transfer::sendfile_offsets options::bytes_waiting options::receive_timeout \
        closing::close_delivers_the_tail closing::half_close closing::both_half_close \
        closing::close_with_unread_bytes_resets closing::linger_zero closing::write_to_a_closed_peer \
        descriptors::every_duplicate poll::each_call_wakes epoll::edge_sees_the_end epoll::level \
        signals::read_ runtime::cancel_blocked_calls switching::return_by \
        switching::upgrade_under switching::upgrade_with switching::upgrade_after \
        fork::child_writes fork::fork_per_connection fork::passed_to_a_worker exec::exec_in_place \
        sandbox::setuid_after faults::exit_with faults::killed_while_idle \
        faults::input_stays faults::close_after limits";

    /// Runs `command` with only Soft-RoCE's provider in sight. Each case is a new process, and
    /// loading all the providers in an emulated guest would take longer than the case.
    fn compare_in(guest: &Host, words: &str, deadline: Duration) {
        let script = format!(
            "mount -t tmpfs tmpfs /etc/libibverbs.d && echo driver rxe >/etc/libibverbs.d/rxe.driver && \
             exec \"$0\" compare --library \"$1\" --transport rdma --address {} --jobs 2 {words}",
            guest.address()
        );
        let command = guest
            .command("unshare")
            .args(["-m", "sh", "-c", &script, PROGRAM]);
        command.arg(library()).deadline(deadline).run();
    }

    #[test]
    fn selected_cases() {
        compare_in(&Lab::acquire().a, SELECTION, QUICK);
    }

    #[test]
    #[ignore = "long: every case in an emulated guest"]
    fn cases() {
        compare_in(&Lab::acquire().a, "", LONG);
    }

    #[test]
    #[ignore = "long: megabytes a seed in an emulated guest"]
    fn random_calls() {
        let lab = Lab::acquire();
        for shape in ["sequence", "threads"] {
            with_library(&lab.a, "random --seeds 300")
                .arg(shape)
                .deadline(LONG)
                .run();
        }
    }
}
