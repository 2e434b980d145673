//! Builds the differential suite's C fixtures.

use std::path::Path;

fn main() {
    let fixtures = Path::new("src/bin/differential/fixtures");
    println!("cargo::rerun-if-changed={}", fixtures.display());
    cc::Build::new()
        .file(fixtures.join("control_flow.c"))
        .compile("control_flow");

    let out = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    for (source, flag, output) in [
        ("neighbour.c", "-shared", "libneighbour.so"),
        ("last_thread.c", "-pthread", "last_thread"),
    ] {
        let mut compiler = cc::Build::new().get_compiler().to_command();
        compiler
            .arg(flag)
            .arg(fixtures.join(source))
            .arg("-o")
            .arg(out.join(output));
        assert!(
            compiler.status().is_ok_and(|status| status.success()),
            "compiling {source}"
        );
    }
}
