//! `select` and `pselect`, in terms of `poll`.

use std::ffi::c_ulong;
use std::os::fd::RawFd;

use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, pollfd, sigset_t};
use rustix::io::Errno;

use super::Patience;
use super::sleeper::PollFds;
use crate::sys::Critical;

const BITS: usize = c_ulong::BITS as usize;

/// For each of the three sets, the event that it asks for and those that answer it.
const EVENTS: [(i16, i16); 3] = [
    (POLLIN, POLLIN | POLLHUP | POLLERR),
    (POLLOUT, POLLOUT | POLLERR),
    (POLLPRI, POLLPRI),
];

/// The program's sets for reading, writing and exceptions. Two may be the same memory.
pub struct FdSets {
    sets: [*mut c_ulong; 3],
    count: usize,
}

impl FdSets {
    /// # Safety
    /// Each set is null or holds `count` bits.
    pub unsafe fn new(count: usize, sets: [*mut libc::fd_set; 3]) -> Self {
        Self {
            sets: sets.map(<*mut _>::cast),
            count,
        }
    }

    fn words(&self, index: usize) -> [c_ulong; 3] {
        let valid = c_ulong::MAX >> (BITS * (index + 1)).saturating_sub(self.count);
        self.sets.map(|set| {
            if set.is_null() {
                0
            } else {
                // SAFETY: the constructor's promise.
                unsafe { set.add(index).read() & valid }
            }
        })
    }

    /// The descriptors in any set, with what is asked of each.
    pub fn entries(&self) -> impl Iterator<Item = pollfd> {
        (0..self.count.div_ceil(BITS)).flat_map(|index| {
            let words = self.words(index);
            let mut left = words[0] | words[1] | words[2];
            std::iter::from_fn(move || {
                let bit = (left != 0).then(|| left.trailing_zeros())?;
                left &= left - 1;
                let asked = words
                    .iter()
                    .zip(EVENTS)
                    .filter(|(word, _)| *word >> bit & 1 == 1);
                let events = asked.fold(0, |events, (_, (event, _))| events | event);
                Some(pollfd {
                    fd: (index * BITS) as RawFd + bit as RawFd,
                    events,
                    revents: 0,
                })
            })
        })
    }

    fn store(&self, entries: &[pollfd]) {
        for (set, events) in self
            .sets
            .into_iter()
            .zip(EVENTS)
            .filter(|(set, _)| !set.is_null())
        {
            // SAFETY: the constructor's promise; every entry is below `count`.
            unsafe {
                set.write_bytes(0, self.count.div_ceil(BITS));
                for entry in entries.iter().filter(|entry| answers(entry, events)) {
                    *set.add(entry.fd as usize / BITS) |= 1 << (entry.fd as usize % BITS);
                }
            }
        }
    }
}

fn answers(entry: &pollfd, (asked, answering): (i16, i16)) -> bool {
    entry.events & asked != 0 && entry.revents & answering != 0
}

pub fn select(
    critical: &Critical,
    sets: &FdSets,
    patience: &mut Patience,
    mask: Option<&sigset_t>,
) -> Result<usize, Errno> {
    let mut entries: PollFds = sets.entries().collect();
    loop {
        let woken = super::poll(critical, &mut entries, patience, mask)?;
        if entries.iter().any(|entry| entry.revents & POLLNVAL != 0) {
            return Err(Errno::BADF);
        }
        let ready = entries
            .iter()
            .map(|entry| {
                EVENTS
                    .into_iter()
                    .filter(|&events| answers(entry, events))
                    .count()
            })
            .sum();
        if ready > 0 || woken == 0 {
            sets.store(&entries);
            return Ok(ready);
        }
        // `poll` reports hang-ups that `select` was not asked for, and would go on doing so.
        entries.retain(|entry| entry.revents == 0);
    }
}
