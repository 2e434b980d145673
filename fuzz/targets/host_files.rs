#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| sdpx_parsers::host_files(input));
