//! Each way of installing gives a working `sdpx run` outside the checkout.

use std::path::{Path, PathBuf};
use std::process::Command;

use sdpx_tests::{Host, build_dir, project_dir};

use crate::assert_has;

/// A copy of the command alone, which any user can run.
fn lone_copy(host: &Host) -> PathBuf {
    host.command("cp").arg(sdpx_tests::sdpx()).arg(".").run();
    host.dir().join("sdpx")
}

/// The library that a program really maps under this command.
fn mapped_library(command: sdpx_tests::Command) -> PathBuf {
    let output = command
        .words("run grep -m1 libsdpx_preload /proc/self/maps")
        .run();
    assert_eq!(output.stderr, "");
    let start = output.stdout.find('/').unwrap();
    output.stdout[start..].trim_end().into()
}

#[track_caller]
fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

fn package(host: &Host, format: &str) {
    succeed(
        Command::new(project_dir().join("packaging/build"))
            .arg(format)
            .env("SDPX_BUILD_DIR", build_dir())
            .env("SDPX_PACKAGE_DIR", host.dir()),
    );
}

fn assert_complete(host: &Host, prefix: &Path) {
    let library = mapped_library(host.command(prefix.join("bin/sdpx")));
    assert_eq!(library, prefix.join("lib/sdpx/libsdpx_preload.so"));
    let share = prefix.join("share");
    let page = host
        .command("zcat")
        .arg(share.join("man/man1/sdpx-run.1.gz"));
    assert_has(&page.run().stdout, r"\-\-summary");
    let complete = "source bash-completion/completions/sdpx
        COMP_WORDS=(sdpx doc) COMP_CWORD=1; _sdpx sdpx doc sdpx; echo ${COMPREPLY[*]}";
    assert_eq!(
        host.sh(&format!("cd {}; {complete}", share.display())),
        "doctor\n"
    );
    assert!(prefix.join("include/sdpx.h").exists() && share.join("doc/sdpx/LICENSE-MIT").exists());
}

#[test]
fn the_tarball_works_wherever_it_is_put() {
    let host = Host::local();
    package(&host, "tarball");
    host.sh("tar xf sdpx-*.tar.gz; mv sdpx-*-linux moved");
    assert_complete(&host, &host.dir().join("moved"));

    // LD_PRELOAD cannot name this folder.
    host.sh("mv moved 'My Tools'");
    let command = host
        .command("./My Tools/bin/sdpx")
        .env("XDG_DATA_HOME", host.dir());
    assert!(mapped_library(command).starts_with(host.dir().join("sdpx")));
}

#[test]
fn the_debian_package_holds_everything() {
    let host = Host::local();
    package(&host, "deb");
    assert_has(&host.sh("dpkg-deb -f sdpx_*.deb Depends"), "libc6 (>= ");
    host.sh("dpkg-deb -x sdpx_*.deb root");
    assert_complete(&host, &host.dir().join("root/usr"));
}

#[test]
fn the_command_alone_unpacks_its_library_and_repairs_it() {
    let host = Host::local();
    let command = host.command(lone_copy(&host)).unprivileged();
    let library = mapped_library(command.clone());
    assert!(library.starts_with(host.dir().join(".local/share/sdpx")));
    let built = std::fs::read(sdpx_tests::library()).unwrap();
    assert!(std::fs::read(&library).unwrap() == built);

    std::fs::write(&library, "an older version").unwrap();
    assert_eq!(mapped_library(command), library);
    assert!(std::fs::read(&library).unwrap() == built);
}

#[test]
fn the_library_goes_nowhere_that_others_can_write() {
    let host = Host::local();
    host.sh("mkdir -m 777 open");
    let home = host.dir().join("open");
    let command = host
        .command(lone_copy(&host))
        .unprivileged()
        .env("HOME", &home);
    let output = command.words("run true").output();
    assert_eq!(output.code, 1);
    assert_has(
        &output.stderr,
        &format!("other users can write {}", home.display()),
    );
    assert_eq!(host.sh("ls -A open"), "");
}

#[test]
#[ignore = "long: a whole release build of the last commit"]
fn cargo_install_from_git_leaves_a_working_command() {
    let host = Host::local();
    succeed(
        Command::new(env!("CARGO"))
            .args(["install", "--locked", "sdpx", "--git"])
            .arg(format!("file://{}", project_dir().display()))
            .arg("--root")
            .arg(host.dir())
            .env_remove("CARGO_TARGET_DIR"),
    );
    let library = mapped_library(host.command("bin/sdpx").env("XDG_DATA_HOME", host.dir()));
    assert!(library.starts_with(host.dir()));
    assert_eq!(host.sh("ls bin"), "sdpx\n");
}
