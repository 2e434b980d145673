//! The stream's true ends.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::thread;
use std::time::Duration;

use sdpx_tests::wait_until;

use crate::{CLIENT, SERVER, connect_from};

/// Without the library this fails, and changes nothing.
fn ask_for_upgrade(stream: &TcpStream) {
    const SOL_SDPX: i32 = 0x5344;
    const SDPX_TRANSPORT: i32 = 1;
    let fast = std::ptr::from_ref(&1).cast();
    // SAFETY: the value is an int, of that size.
    unsafe { libc::setsockopt(stream.as_raw_fd(), SOL_SDPX, SDPX_TRANSPORT, fast, 4) };
}

fn echo(mut stream: TcpStream) -> std::io::Result<()> {
    ask_for_upgrade(&stream);
    let mut buffer = vec![0; 1 << 16];
    loop {
        match stream.read(&mut buffer)? {
            0 => return Ok(()),
            length => stream.write_all(&buffer[..length])?,
        }
    }
}

pub fn serve() {
    for stream in TcpListener::bind(SERVER).unwrap().incoming().flatten() {
        thread::spawn(|| println!("ended: {:?}", echo(stream).map_err(|error| error.kind())));
    }
}

/// Prints how many bytes it sent.
pub fn call() {
    let mut stream = connect_from(CLIENT);
    wait_until("the file go exists", || Path::new("go").exists());
    ask_for_upgrade(&stream);
    let (mut rng, mut total) = (fastrand::Rng::with_seed(1), 0);
    let (mut sent, mut echoed) = ([0; 4096], [0; 4096]);
    while total < 1 << 20 || !Path::new("stop").exists() {
        rng.fill(&mut sent);
        stream.write_all(&sent).unwrap();
        stream.read_exact(&mut echoed).unwrap();
        assert!(sent == echoed, "wrong bytes after {total}");
        total += sent.len();
        thread::sleep(Duration::from_millis(1));
    }
    println!("{total}");
}
