//! The `sdpx` command and the settings, as a user meets them.

mod doctor;
mod explain;
mod install;
mod run;
mod settings;
mod sockets;
mod streams;

use std::path::PathBuf;

use sdpx_tests::{Command, Host};

/// The built command, with these arguments.
fn sdpx(host: &Host, arguments: &str) -> Command {
    host.command(sdpx_tests::sdpx()).words(arguments)
}

/// Builds a C program in the host's folder.
fn compile(host: &Host, name: &str, source: &str, options: &str) -> PathBuf {
    let source = host.write(&format!("{name}.c"), source);
    let program = source.with_extension("");
    let include = sdpx_tests::project_dir().join("include");
    let status = std::process::Command::new("cc")
        .args(["-Wall", "-Wextra", "-Werror", "-I"])
        .args([&include, &source, &"-o".into(), &program])
        .args(options.split_whitespace())
        .status();
    assert!(status.unwrap().success());
    program
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}
