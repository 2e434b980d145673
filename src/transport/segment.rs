//! The memory that the two sides of a pipe share. All zeroes is its starting state.

use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::bell::Ticket;
use super::doorbell::{Doorbell, Interest};
use super::ring::Ring;
use crate::stream::Status;
use crate::sys::sync::{AtomicU32, AtomicU64, Ordering::*};

/// What one side tells the other outside the rings.
#[repr(C, align(128))]
struct Notices {
    status: [AtomicU64; Status::WORDS],
    /// The ticket that makes this side's service thread read the other's status.
    service: AtomicU64,
    hung_up: AtomicU32,
    /// The processor on which this side last waited, plus one.
    cpu: AtomicU32,
}

/// What one side writes, on pages of its own.
#[repr(C, align(4096))]
struct Half {
    notices: Notices,
    doorbell: Doorbell,
    ring: Ring,
}

const SIZE: usize = 2 * size_of::<Half>();

pub struct Segment {
    halves: NonNull<[Half; 2]>,
    discard: Advice,
}

// SAFETY: the mapping is reached only through atomics and raw copies.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    /// A segment whose sides are both in this process.
    pub fn private() -> Result<Arc<Self>, Errno> {
        // SAFETY: a new mapping at an address of the kernel's choice.
        let address = unsafe {
            mm::mmap_anonymous(
                std::ptr::null_mut(),
                SIZE,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::PRIVATE | MapFlags::NORESERVE,
            )
        }?;
        Ok(Self::own(address, Advice::LinuxDontNeed))
    }

    /// A segment, and the file by which the peer can [`Self::open`] it.
    pub fn shared() -> Result<(Arc<Self>, OwnedFd), Errno> {
        let file = fs::memfd_create(c"sdpx", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        // Past the limit on file sizes, the kernel would send SIGXFSZ.
        if rustix::process::getrlimit(rustix::process::Resource::Fsize)
            .current
            .is_some_and(|most| most < SIZE as u64)
        {
            return Err(Errno::FBIG);
        }
        fs::ftruncate(&file, SIZE as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::open(&file)?, file))
    }

    /// Refuses any file in which an access could fault.
    pub fn open(file: impl AsFd) -> Result<Arc<Self>, Errno> {
        if !fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK)
            || fs::fstat(&file)?.st_size != SIZE as i64
            || fs::fstatfs(&file)?.f_type != libc::TMPFS_MAGIC
        {
            return Err(Errno::INVAL);
        }
        // SAFETY: a new mapping at an address of the kernel's choice.
        let address = unsafe {
            mm::mmap(
                std::ptr::null_mut(),
                SIZE,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::SHARED,
                &file,
                0,
            )
        }?;
        Ok(Self::own(address, Advice::LinuxRemove))
    }

    fn own(address: *mut std::ffi::c_void, discard: Advice) -> Arc<Self> {
        // A huge page would make an idle stream cost megabytes. A child has no use for the
        // mapping, and must not keep it after it drops its privileges.
        for advice in [Advice::LinuxNoHugepage, Advice::LinuxDontFork] {
            // SAFETY: neither advice changes the contents. A child never touches its parent's pipes.
            let _ = unsafe { mm::madvise(address, SIZE, advice) };
        }
        Arc::new(Self {
            halves: NonNull::new(address.cast()).expect("mmap never returns null"),
            discard,
        })
    }

    pub fn end(self: &Arc<Self>, side: Side) -> End {
        let half = |index: usize| {
            // SAFETY: the mapping holds two halves.
            unsafe { self.halves.cast::<Half>().add(index) }
        };
        End {
            near: half(side as usize),
            far: half(1 - side as usize),
            segment: Arc::clone(self),
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: every `End` holds the segment, so none is left.
        let _ = unsafe { mm::munmap(self.halves.as_ptr().cast(), SIZE) };
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    First,
    Second,
}

/// A segment as one side sees it.
#[derive(Clone)]
pub struct End {
    near: NonNull<Half>,
    far: NonNull<Half>,
    segment: Arc<Segment>,
}

// SAFETY: the pointers lead into the segment, which is `Send` and `Sync`.
unsafe impl Send for End {}
// SAFETY: as above.
unsafe impl Sync for End {}

impl End {
    #[inline]
    fn near(&self) -> &Half {
        // SAFETY: the segment keeps the mapping, any bytes are a valid half, and all that is read
        // of it is atomic or in an `UnsafeCell`.
        unsafe { self.near.as_ref() }
    }

    #[inline]
    fn far(&self) -> &Half {
        // SAFETY: as in `near`.
        unsafe { self.far.as_ref() }
    }

    #[inline]
    pub(super) fn outgoing(&self) -> &Ring {
        &self.near().ring
    }

    #[inline]
    pub(super) fn incoming(&self) -> &Ring {
        &self.far().ring
    }

    /// Where this side's sleepers arm.
    #[inline]
    pub fn doorbell(&self) -> &Doorbell {
        &self.near().doorbell
    }

    #[inline]
    pub(super) fn far_doorbell(&self) -> &Doorbell {
        &self.far().doorbell
    }

    /// Whether a read would find bytes, or find that the incoming ring is frozen.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.incoming().prefetch_front();
        self.incoming().has_news()
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.outgoing().is_roomy(self.incoming().heard_ack())
    }

    /// The bytes that the far side has published.
    #[inline]
    pub fn arrived(&self) -> u64 {
        self.incoming().head()
    }

    #[inline]
    pub fn incoming_stamp(&self) -> u64 {
        self.incoming().stamp()
    }

    /// The most bytes that the far side lets its ring hold.
    #[inline]
    pub fn incoming_window(&self) -> u32 {
        self.incoming().window()
    }

    /// The bytes that this side has consumed.
    #[inline]
    pub fn consumed(&self) -> u64 {
        self.incoming().tail()
    }

    /// The bytes that the incoming ring holds, if the far side is to be believed.
    pub fn unread(&self) -> u64 {
        let consumed = self.consumed();
        self.arrived().wrapping_sub(consumed)
    }

    /// The bytes that this side has published.
    #[inline]
    pub fn published(&self) -> u64 {
        self.outgoing().head()
    }

    /// The bytes that the far side has consumed.
    #[inline]
    pub fn acknowledged(&self) -> u64 {
        self.outgoing().tail()
    }

    #[inline]
    pub fn is_incoming_frozen(&self) -> bool {
        self.incoming().is_frozen()
    }

    /// Makes [`Self::consumed`] final, and returns it.
    pub fn freeze_incoming(&self) -> u64 {
        self.incoming().freeze()
    }

    /// Makes [`Self::acknowledged`] final, and returns it.
    pub fn freeze_outgoing(&self) -> u64 {
        self.outgoing().freeze()
    }

    /// Names the service thread that wants to hear when the far side's status changes.
    pub fn subscribe(&self, service: Ticket) {
        self.near().notices.service.store(service.0, SeqCst);
    }

    /// Tells the far side.
    pub fn publish_status(&self, status: Status) {
        // The flags go last: they vouch for the values.
        for (place, word) in self
            .near()
            .notices
            .status
            .iter()
            .zip(status.to_words())
            .rev()
        {
            place.store(word, SeqCst);
        }
        self.alert_far_side();
    }

    pub fn far_status(&self) -> Status {
        Status::from_words(
            self.far()
                .notices
                .status
                .each_ref()
                .map(|word| word.load(SeqCst)),
        )
    }

    /// Changes whenever [`Self::far_status`] or [`Self::has_far_side_hung_up`] does.
    #[inline]
    pub fn far_version(&self) -> u64 {
        let notices = &self.far().notices;
        notices.status[0].load(Acquire) ^ u64::from(notices.hung_up.load(Acquire)) << 32
    }

    /// Tells the far side that nothing more will cross in either direction.
    pub fn hang_up(&self) {
        self.near().notices.hung_up.store(1, SeqCst);
        self.alert_far_side();
    }

    pub fn has_far_side_hung_up(&self) -> bool {
        self.far().notices.hung_up.load(SeqCst) != 0
    }

    /// Makes the far side's service thread look at the stream again.
    pub fn alert_far_side(&self) {
        match self.far().notices.service.load(SeqCst) {
            0 => {}
            ticket => _ = Ticket(ticket).ring(),
        }
        self.far_doorbell().ring(Interest::ALL);
    }

    /// Records where this side waits, and tells whether the far side last waited there too.
    #[inline]
    pub fn shares_cpu(&self, cpu: u32) -> bool {
        let mine = &self.near().notices.cpu;
        if mine.load(Relaxed) != cpu + 1 {
            mine.store(cpu + 1, Relaxed);
        }
        self.far().notices.cpu.load(Relaxed) == cpu + 1
    }

    /// Frees the whole pages within a stretch of the segment that holds nothing.
    pub(super) fn discard(&self, start: *mut u8, length: usize) {
        let page = rustix::param::page_size();
        let skip = start.align_offset(page);
        // SAFETY: the pages lie in our mapping, and read as zeroes afterwards.
        let _ = unsafe {
            mm::madvise(
                start.add(skip).cast(),
                (length - skip) / page * page,
                self.segment.discard,
            )
        };
    }
}
