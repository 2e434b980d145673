use fastrand::Rng;
use sdpx::bench::protocol::Request;
use sdpx_core::discovery::remote::messages::{self, Step};
use sdpx_core::stream::{Status, WIRE_VERSION};
use sdpx_core::sys::diag;
use sdpx_core::transport::rdma::cm::Service;
use sdpx_core::transport::rdma::frame::{Address, Body, Writer};
use sdpx_workload::Work;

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
    let valid = b"redis*;[m-o]gin?.exe, ssh\nshm,rdma,tcp\neager\ndebug\n8:1234";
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

#[test]
fn arguments() {
    vary(crate::arguments, b"1.5e2", 2000);
    vary(
        crate::arguments,
        b"a.so /old/libsdpx_preload.so::b.so",
        2000,
    );
}

#[test]
fn bench_request() {
    let request = Request {
        work: Work::RoundTrips,
        size: 65536,
        milliseconds: 1000,
        preload: true,
    };
    let mut valid = Vec::new();
    sdpx_workload::write_line(&mut valid, &request).unwrap();
    vary(crate::bench_request, &valid, 4000);
}

#[test]
fn process_files() {
    let user = rustix::process::geteuid().as_raw();
    let valid = format!(
        "Uid:\t{user}\t{user}\nNSpid:\t7\t1\n\x0cnginx\n\x0c/bin/nginx\0-g\0\x0c/libsdpx_preload.so"
    );
    vary(crate::process_files, valid.as_bytes(), 2000);
}

#[test]
fn program_file() {
    vary(crate::program_file, b"#! /bin/sh -e\n", 1000);
    // A 64-bit header, and one loadable segment.
    let mut elf = [0; 120];
    elf[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
    (elf[32], elf[54], elf[56], elf[64]) = (64, 56, 1, 1);
    vary(crate::program_file, &elf, 3000);
}

#[test]
fn stream_records() {
    let valid = r#"{"program":"a\n\"\u001b","pid":1,"local":"10.0.0.1:1","peer":"[fd00::1]:2",
        "transport":"tcp","sent":{"tcp":18446744073709551615,"shm":2,"rdma":3},
        "received":{"tcp":4,"shm":5,"rdma":6},"reason":"\\"}"#;
    vary(crate::stream_records, valid.repeat(2).as_bytes(), 4000);
}

#[test]
fn host_files() {
    let files = crate::host_files::FILES
        .into_iter()
        .flat_map(|(_, files)| files);
    let valid: String = files.flat_map(|&(_, healthy)| [healthy, "\n"]).collect();
    vary(crate::host_files, valid.as_bytes(), 500);
}

#[test]
fn sock_diag() {
    let header = |length: u32, kind: u16| {
        [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &[0; 10]].concat()
    };
    let attribute = [236, diag::INET_DIAG_INFO].map(u16::to_ne_bytes).concat();
    // Counters at their limits, and then the error with the largest number.
    let valid = [
        &header(324, diag::SOCK_DIAG_BY_FAMILY)[..],
        &[1; 72],
        &attribute,
        &[0xff; 232],
        &header(20, libc::NLMSG_ERROR as u16),
        &i32::MIN.to_ne_bytes(),
    ];
    vary(crate::sock_diag, &valid.concat(), 5000);
}

#[test]
fn cm_event() {
    for kind in 0..16 {
        // The first word is both an event's service and an address's family.
        for first in [
            Service::LookUp as u32,
            libc::AF_INET as u32,
            libc::AF_INET6 as u32,
        ] {
            let start = [first, 0, 9, kind, 10].map(u32::to_ne_bytes).concat();
            vary(crate::cm_event, &[&start[..], b"private data"].concat(), 50);
        }
    }
}

#[test]
fn control_data() {
    let part = |length: usize| {
        let rest = [libc::SOL_SOCKET, libc::SCM_RIGHTS, 5, 6].map(i32::to_ne_bytes);
        [&length.to_ne_bytes()[..], &rest.concat()].concat()
    };
    vary(
        crate::control_data,
        &[24, 20, usize::MAX].map(part).concat(),
        5000,
    );
}

#[test]
fn memory_map() {
    let valid = b"7f00-7f10 rw-s 00000000 00:05 345   /dev/infiniband/uverbs0\n";
    vary(crate::memory_map, valid, 2000);
}

#[test]
fn bell_notes() {
    vary(crate::bell_notes, &b"\x08a ticket\x03odd".repeat(7), 1000);
}

#[test]
fn meeting() {
    let message = [&[18][..], &WIRE_VERSION.to_ne_bytes(), &[7; 16]].concat();
    let to_client = [&[0, 1, 0, 0][..], &message].concat();
    vary(crate::meeting, &to_client, 1000);
    let to_server = [&[1, 0][..], &message, &[2, 1, 0, 2], &message].concat();
    vary(crate::meeting, &to_server, 1000);
}
