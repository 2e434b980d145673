//! Shows a process on this host that we hold a socket, without giving it the socket.
//!
//! Only a holder can add a socket to an epoll set. The set's descriptor allows no I/O, does not
//! keep the connection open, and shows the socket's inode beside a word of the holder's choice.
//! That word names one meeting, so a proof that is passed on is worth nothing.

use std::io::Read;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use sha2::{Digest, Sha256};

/// Names a meeting by the listener's fresh nonce and the caller's address, which nobody else can
/// have while the caller does.
pub fn binding(nonce: &[u8; 16], caller: &[u8]) -> u64 {
    let digest = Sha256::new()
        .chain_update(nonce)
        .chain_update(caller)
        .finalize();
    u64::from_le_bytes(
        *digest
            .first_chunk()
            .expect("a digest is longer than a word"),
    )
}

pub fn make(socket: BorrowedFd, binding: u64) -> Result<OwnedFd, Errno> {
    let proof = epoll::create(CreateFlags::CLOEXEC)?;
    epoll::add(
        &proof,
        socket,
        EventData::new_u64(binding),
        EventFlags::ONESHOT,
    )?;
    Ok(proof)
}

/// What a proof must show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub binding: u64,
    pub inode: u64,
    /// The socket file system's device, in the kernel's own encoding.
    pub device: u64,
}

pub fn shows(proof: &OwnedFd, claim: Claim) -> bool {
    let number = proof.as_raw_fd();
    let mut text = String::new();
    crate::sys::procfs::is_epoll(number)
        && std::fs::File::open(format!("/proc/thread-self/fdinfo/{number}"))
            .and_then(|file| file.take(4096).read_to_string(&mut text))
            .is_ok()
        && first_entry(&text) == Some(claim)
}

pub fn first_entry(fdinfo: &str) -> Option<Claim> {
    let entry = fdinfo.lines().find(|line| line.starts_with("tfd:"))?;
    let field = |name: &str| {
        u64::from_str_radix(entry.split_once(name)?.1.split_whitespace().next()?, 16).ok()
    };
    Some(Claim {
        binding: field(" data:")?,
        inode: field(" ino:")?,
        device: field(" sdev:")?,
    })
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::os::fd::AsFd;

    use super::super::meeting::kernel_device;
    use super::*;

    fn claim(socket: &TcpListener, binding: u64) -> Claim {
        let status = rustix::fs::fstat(socket).unwrap();
        Claim {
            binding,
            inode: status.st_ino,
            device: kernel_device(status.st_dev),
        }
    }

    #[test]
    fn a_proof_shows_its_own_socket_and_meeting_only() {
        let [held, other] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let proof = make(held.as_fd(), 7).unwrap();
        assert!(shows(&proof, claim(&held, 7)));
        assert!(!shows(&proof, claim(&held, 8)));
        assert!(!shows(&proof, claim(&other, 7)));
        assert!(!shows(&held.try_clone().unwrap().into(), claim(&held, 7)));
    }

    proptest::proptest! {
        #[test]
        fn any_text_parses_without_a_panic(text in "(tfd:| data:| ino:| sdev:|[0-9a-fé\n ]){0,40}") {
            first_entry(&text);
        }
    }
}
