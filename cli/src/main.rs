//! The `sdpx` command.

fn main() -> std::process::ExitCode {
    sdpx::main()
}
