//! Tells the command where the preload library will be, so that it can carry a copy:
//! `cargo install` keeps nothing but the executable.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::UNIX_EPOCH;

const LIBRARY: &str = "libsdpx_preload.so";

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    for source in ["../src", "../cdylib-shim", "../Cargo.toml", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={source}");
    }
    // An incremental build would otherwise keep the old copy: rustc does not track `.incbin`.
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    println!("cargo::rustc-env=SDPX_LIBRARY_STAMP={now}");

    // The library is a dependency, so cargo builds it before the command, in PROFILE/deps. Stable
    // cargo cannot be asked for that path; where its folders are laid out otherwise, build a copy.
    let dependencies = (out.ancestors().nth(2))
        .filter(|folder| folder.ends_with("build"))
        .map(|folder| folder.with_file_name("deps"));
    let folder = match dependencies {
        Some(folder) if folder.is_dir() => folder,
        _ => build_copy(&out),
    };
    let library = folder.join(LIBRARY);
    // Quoted for the assembler.
    let quoted = (library.display().to_string())
        .replace('\\', "\\\\")
        .replace('"', "\\\"");
    println!("cargo::rustc-env=SDPX_LIBRARY_TO_CARRY={quoted}");
}

fn build_copy(out: &Path) -> PathBuf {
    let target = env::var("TARGET").expect("cargo sets TARGET");
    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        .args(["build", "--release", "--package", "sdpx-preload"])
        .args(["--target", &target])
        .env("CARGO_TARGET_DIR", out)
        .env("CARGO_BUILD_BUILD_DIR", out)
        .status()
        .expect("cannot run cargo");
    assert!(status.success(), "cannot build {LIBRARY}");
    out.join(target).join("release")
}
