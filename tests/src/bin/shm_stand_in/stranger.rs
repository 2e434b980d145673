//! Another user, who holds neither end of the stream. Each panics if it gets anything.

use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use sdpx_core::stream::{Status, WIRE_VERSION};
use sdpx_core::transport::{Segment, Side};
use sdpx_tests::wait_until;

use crate::CLIENT;
use crate::channel::{Channel, Nonce, listen};

/// Gets the server's proof, which allows no I/O.
fn ask_for_proof(server: &Channel, nonce: Nonce) -> OwnedFd {
    server.send(WIRE_VERSION, nonce, &[]);
    let [proof] = server.receive().unwrap().1.try_into().unwrap();
    assert!(rustix::io::read(&proof, &mut [0]).is_err());
    assert!(rustix::io::write(&proof, &[0]).is_err());
    proof
}

fn proof_of_another_socket(channel: &Channel, nonce: &Nonce) -> (OwnedFd, TcpListener) {
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    (channel.prove(socket.as_fd(), nonce), socket)
}

fn expect_refusal(channel: &Channel) {
    assert!(channel.receive().is_none(), "the meeting went on");
    println!("refused");
}

/// Shows the server its own proof, which is right for this meeting and for the wrong socket.
pub fn squat() {
    let listener = listen(CLIENT);
    let server = Channel::accept(&listener);
    let proof = ask_for_proof(&server, [1; 16]);
    let (segment, file) = Segment::shared().unwrap();
    let end = segment.end(Side::First);
    end.publish_status(Status {
        ready: true,
        drained: true,
        ..Status::default()
    });
    server.send(WIRE_VERSION, [0; 16], &[proof.as_fd(), file.as_fd()]);
    expect_refusal(&server);
    wait_until("the stream has ended", || Path::new("ended").exists());
    assert_eq!((end.far_status(), end.arrived()), (Status::default(), 0));
}

pub fn speak_another_version() {
    let listener = listen(CLIENT);
    let server = Channel::accept(&listener);
    server.send(WIRE_VERSION + 1, [1; 16], &[]);
    assert!(server.receive().unwrap().1.is_empty());
    expect_refusal(&server);
}

pub fn call_first() {
    let client = Channel::call(CLIENT);
    let (proof, _socket) = proof_of_another_socket(&client, &client.receive().unwrap().0);
    client.send(WIRE_VERSION, [0; 16], &[proof.as_fd()]);
    expect_refusal(&client);
}

/// The server's proof is for the right socket and the client's own nonce, and for another caller.
pub fn forward() {
    let server = Channel::accept(&listen(CLIENT));
    // The name is free again, and the server waits for us instead of calling it.
    std::fs::write("go", "").unwrap();
    let client = Channel::call(CLIENT);
    let proof = ask_for_proof(&server, client.receive().unwrap().0);
    client.send(WIRE_VERSION, [0; 16], &[proof.as_fd()]);
    expect_refusal(&client);
}
