use fastrand::Rng;
use sdpx_core::discovery::remote::messages::{self, Step};
use sdpx_core::stream::Status;
use sdpx_core::transport::rdma::frame::{Address, Body, Writer};

/// Runs `check` on copies of `valid` with a few bytes changed, removed or repeated.
fn vary(check: fn(&[u8]), valid: &[u8], count: u64) {
    for seed in 0..count {
        let (rng, mut input) = (&mut Rng::with_seed(seed), valid.to_vec());
        for _ in 0..rng.usize(..=valid.len().div_ceil(4)).min(1 << (seed % 8)) {
            let at = rng.usize(..input.len());
            match rng.u8(..6) {
                0 => _ = input.remove(at),
                1 => input.insert(at, valid[rng.usize(..valid.len())]),
                2 => input[at] ^= 1 << rng.u8(..8),
                _ => input[at] = rng.u8(..),
            }
        }
        let outcome = std::panic::catch_unwind(|| check(&input));
        assert!(outcome.is_ok(), "seed {seed}: {}", input.escape_ascii());
    }
}

#[test]
fn rules_file() {
    let valid = "use both client ngi* 10.0.0.0/8:80-90 # web\r\nuse tcp listen * fd00::/64:*\n\
                 log min-level 7 destination stderr\n";
    vary(crate::rules_file, valid.as_bytes(), 2000);
}

#[test]
fn environment() {
    let valid = b"redis*;[m-o]gin?.exe, ssh\nshm,rdma,tcp\neager\ndebug";
    vary(crate::environment, valid, 2000);
}

#[test]
fn link_batch() {
    let mut batch = [0; 200];
    let mut writer = Writer::new(&mut batch);
    let status = Body::Status(Status::default());
    for body in [
        Body::Data(b"data"),
        status,
        Body::Control(b"x"),
        Body::Close,
    ] {
        writer.put(Address::default(), body).unwrap();
    }
    vary(crate::link_batch, &batch, 5000);
}

#[test]
fn link_message() {
    let step = Step::Confirm([7; 32]).encode([1; 8]);
    vary(crate::link_message, &step, 2000);
    let terms = messages::seal(&[0u32, 0, 4096u32.to_le(), 0, 0, 0]);
    vary(crate::link_message, &terms, 2000);
}

#[test]
fn fdinfo() {
    let valid = b"pos:\t0\ntfd:        5 events: 40000018 data:     7  pos:0 ino:1f2e sdev:8\n";
    vary(crate::fdinfo, valid, 2000);
}

#[test]
fn switch() {
    vary(crate::switch, &[0; 400], 2000);
    vary(crate::switch, &[7; 400], 2000);
    let valid = [[1].as_slice(), &[0, 0b1111, 0, 0, 0, 1, 0, 1].repeat(30)].concat();
    vary(crate::switch, &valid, 4000);
}

#[test]
fn segment() {
    let uses = [0x80, 9, 0x81, 9, 5, 32, 3, 4, 0, 1].repeat(20);
    vary(crate::segment, &uses, 1000);
}
