use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;

use super::{Kind, table};
use crate::config::{Policy, Role};
use crate::report::Reason;

#[test]
fn a_panic_resets_its_own_stream_and_no_other() {
    crate::sys::real::look_up_all();
    crate::sys::per_process::begin();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let [(struck, _own, mut peer), (spared, mut near, mut far)] = [(); 2].map(|()| {
        let own = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let kind = Kind::Stream(Some(Role::Client), Policy::Prefer);
        let socket = table::add(own.as_raw_fd(), kind, false).unwrap();
        (socket, own, listener.accept().unwrap().0)
    });

    assert_eq!(struck.update(|_| panic!("a fault in sdpx")), None::<()>);
    let error = peer.read(&mut [0]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    assert_eq!(struck.pin_reason(), Some(Reason::Internal));

    assert_eq!(spared.update(|control| control.pin), Some(None));
    near.write_all(b"!").unwrap();
    assert_eq!(far.read(&mut [0]).unwrap(), 1);
}
