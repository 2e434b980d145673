//! A client that truly holds its socket, and abuses the segment that it shares with the server.

use std::cell::Cell;
use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use sdpx_core::stream::{Status, WIRE_VERSION};
use sdpx_core::transport::doorbell::{Doorbell, Interest};
use sdpx_core::transport::ring::{CAPACITY, Producer};
use sdpx_core::transport::{End, Segment, Side};
use sdpx_tests::wait_until;

use crate::channel::{Channel, listen};
use crate::programs::WAYS_TO_WAIT;
use crate::{CLIENT, connect_from};

/// Where the doorbell lies in each half of a segment.
const DOORBELL: u64 = 128;
const GREETING: [u8; 1234] = [7; 1234];

/// A stream whose server has echoed [`GREETING`] through the segment.
fn upgraded(serial: u16) -> (TcpStream, End, File) {
    let address = SocketAddr::new(CLIENT.ip(), CLIENT.port() + serial);
    let listener = listen(address);
    let stream = connect_from(address);
    let (server, nonce) = (Channel::accept(&listener), [1; 16]);
    server.send(WIRE_VERSION, nonce, &[]);
    server.receive().unwrap();
    let (segment, file) = Segment::shared().unwrap();
    let proof = server.prove(stream.as_fd(), &nonce);
    server.send(WIRE_VERSION, [0; 16], &[proof.as_fd(), file.as_fd()]);

    let end = segment.end(Side::First);
    // A server that sleeps in the kernel gets ready only once a byte wakes it.
    let on_tcp = Cell::new(0);
    wait_until("the server is ready", || {
        (&stream).write_all(&[0]).unwrap();
        (&stream).read_exact(&mut [0]).unwrap();
        on_tcp.update(|count| count + 1);
        end.far_status().ready
    });
    end.publish_status(Status {
        ready: true,
        switched_at: Some(on_tcp.get()),
        drained: true,
        ..Status::default()
    });
    wait_until("the server has switched", || {
        end.far_status().drained && end.far_status().switched_at.is_some()
    });
    let mut producer = Producer::new(end.clone(), CAPACITY);
    producer.room(GREETING.len());
    producer.put(&GREETING);
    producer.publish();
    wait_until("the echo has come", || {
        end.arrived() == GREETING.len() as u64
    });
    (stream, end, file.into())
}

pub fn corrupt() {
    let (mut stream, end, file) = upgraded(1);
    let mut page = [0; 1024];
    file.read_exact_at(&mut page, 0).unwrap();
    let head = (GREETING.len() as u64).to_ne_bytes();
    let place = page.chunks(8).position(|word| word == head).unwrap() as u64 * 8;
    file.write_all_at(&(1u64 << 40).to_ne_bytes(), place)
        .unwrap();
    end.alert_far_side();
    let error = stream.read_to_end(&mut Vec::new()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
}

/// Prints how many streams it made.
pub fn muffle() {
    for serial in 1..=WAYS_TO_WAIT {
        let (_stream, _, file) = upgraded(serial);
        let server = Segment::open(&file).unwrap().end(Side::Second);
        wait_until("the server sleeps", || {
            server.doorbell().has_sleepers(Interest::DATA)
        });
        let place = file.metadata().unwrap().len() / 2 + DOORBELL;
        file.write_all_at(&[0; size_of::<Doorbell>()], place)
            .unwrap();
        assert!(!server.doorbell().has_sleepers(Interest::ALL));
    }
    println!("{WAYS_TO_WAIT}");
}

/// Prints how many streams it made.
pub fn scribble() {
    const STREAMS: u16 = 40;
    for serial in 1..=STREAMS {
        let (_stream, end, file) = upgraded(serial);
        let (mut rng, half) = (
            fastrand::Rng::with_seed(serial.into()),
            file.metadata().unwrap().len() / 2,
        );
        // The seals keep the pages there, whatever we try.
        assert!(file.set_len(0).is_err());
        for _ in 0..200 {
            let word = rng.u64(..) >> rng.u32(..64);
            let place = rng.u64(..2) * half + rng.u64(..80) * 8;
            file.write_all_at(&word.to_ne_bytes(), place).unwrap();
            end.alert_far_side();
        }
    }
    println!("{STREAMS}");
}
