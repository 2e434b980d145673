//! Wakes a waiter in any process of this host, by name.
//!
//! A bell is a datagram socket in the abstract namespace, so a stream needs no descriptor of its
//! own. Anyone can ring one; that costs a spurious wake-up and nothing else.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{PoisonError, RwLock};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::sys::{self, PerProcess, PrivateFd};

/// A bell's name, and a note that tells its owner why it rang.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(pub u64);

impl Ticket {
    pub fn note(self) -> u32 {
        self.0 as u32
    }

    fn address(self) -> SocketAddrUnix {
        let mut name = *b"sdpx/bell/........";
        for (index, digit) in name[10..].iter_mut().enumerate() {
            *digit = b"0123456789abcdef"[(self.0 >> (60 - 4 * index) & 15) as usize];
        }
        SocketAddrUnix::new_abstract_name(&name).expect("the name is short")
    }

    /// A full bell drops the note; [`Bell::drain`] tells its owner so. Says whether the bell
    /// may still exist.
    pub fn ring(self) -> bool {
        let send = |from: BorrowedFd| {
            net::sendto(
                from,
                &self.0.to_ne_bytes(),
                SendFlags::NOSIGNAL,
                &self.address(),
            )
        };
        let ringer = RINGER.get().read().unwrap_or_else(PoisonError::into_inner);
        let result = match ringer.as_ref().map(|fd| (fd, send(fd.as_fd()))) {
            Some((fd, result)) if result != Err(Errno::AGAIN) || !is_clogged(fd.as_fd()) => result,
            _ => datagram_socket().and_then(|fresh| send(fresh.as_fd())),
        };
        result != Err(Errno::CONNREFUSED)
    }
}

/// Notes that stopped processes have not read count against the sender's buffer.
fn is_clogged(fd: BorrowedFd) -> bool {
    const SO_MEMINFO: i32 = 55;
    sys::tcp::option::<[u32; 4]>(fd, libc::SOL_SOCKET, SO_MEMINFO)
        .is_ok_and(|[_, _, queued, room]| queued >= room)
}

fn datagram_socket() -> Result<OwnedFd, Errno> {
    net::socket_with(
        AddressFamily::UNIX,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )
}

/// The socket that this process rings from. The lock keeps it open during a ring.
static RINGER: PerProcess<RwLock<Option<PrivateFd>>> = PerProcess::new();

/// Keeps a socket to ring from, for as long as it lives.
pub struct Ringer(());

impl Ringer {
    pub fn open() -> Result<Self, Errno> {
        let fd = PrivateFd::new(datagram_socket()?)?;
        *RINGER.get().write().unwrap_or_else(PoisonError::into_inner) = Some(fd);
        Ok(Self(()))
    }
}

impl Drop for Ringer {
    fn drop(&mut self) {
        *RINGER.get().write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

#[derive(Debug)]
pub struct Bell {
    fd: PrivateFd,
    name: u32,
}

/// Whether a drain saw every note that was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Notes {
    Complete,
    MayBeLost,
}

impl Bell {
    /// Below the kernel's smallest default queue (`net.unix.max_dgram_qlen`, 10).
    const SURELY_FITS: usize = 8;
    /// Bounds the time that a flood can take from the owner.
    const MOST_PER_DRAIN: usize = 1024;

    pub fn new() -> Result<Self, Errno> {
        let fd = PrivateFd::new(datagram_socket()?)?;
        loop {
            let name = u32::from_ne_bytes(sys::random()) | 1;
            match net::bind(&fd, &Ticket(u64::from(name) << 32).address()) {
                Err(Errno::ADDRINUSE) => {}
                result => return result.map(|()| Self { fd, name }),
            }
        }
    }

    pub fn ticket(&self, note: u32) -> Ticket {
        Ticket(u64::from(self.name) << 32 | u64::from(note))
    }

    pub fn is_open(&self) -> bool {
        self.fd.is_open()
    }

    pub fn drain(&self, mut on_note: impl FnMut(u32)) -> Notes {
        let mut bytes = [0; 8];
        let mut count = 0;
        while count < Self::MOST_PER_DRAIN
            && net::recv(&self.fd, &mut bytes, RecvFlags::DONTWAIT).is_ok()
        {
            on_note(Ticket(u64::from_ne_bytes(bytes)).note());
            count += 1;
        }
        if count < Self::SURELY_FITS {
            Notes::Complete
        } else {
            Notes::MayBeLost
        }
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl AsRawFd for Bell {
    fn as_raw_fd(&self) -> RawFd {
        self.fd.as_raw_fd()
    }
}
