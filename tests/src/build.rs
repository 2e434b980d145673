//! Where the things under test are.

use std::path::{Path, PathBuf};

/// The root of the checkout.
pub fn project_dir() -> &'static Path {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR"));
    tests.parent().expect("the tests are inside the project")
}

/// `SDPX_BUILD_DIR`, absolute or relative to the project; by default `target/release`.
pub fn build_dir() -> PathBuf {
    project_dir().join(std::env::var_os("SDPX_BUILD_DIR").unwrap_or("target/release".into()))
}

/// The built `libsdpx_preload.so`.
pub fn library() -> PathBuf {
    built("libsdpx_preload.so")
}

/// The built `sdpx` command.
pub fn sdpx() -> PathBuf {
    built("sdpx")
}

fn built(name: &str) -> PathBuf {
    let path = build_dir().join(name);
    assert!(
        path.exists(),
        "{} is missing: run `cargo build --release`, or set SDPX_BUILD_DIR",
        path.display()
    );
    path
}
