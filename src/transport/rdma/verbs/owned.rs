//! Owners of what libibverbs and its callers allocate.

use std::ffi::c_int;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::NonNull;

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::sys::{PrivateFd, real};

/// A verbs object. Its holder drops it before the objects that it was made from, and within a
/// [`super::fork::Call`].
pub struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: libibverbs is thread-safe, and its objects belong to no thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// `object` is the result of the latest libibverbs call, and `destroy` is its destructor.
    pub unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> Result<Self, Errno> {
        let object = NonNull::new(object).ok_or_else(last_errno)?;
        Ok(Self { object, destroy })
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the promise made to `new`; nothing else destroys the object.
        unsafe { (self.destroy)(self.as_ptr()) };
    }
}

pub fn last_errno() -> Errno {
    errno_from(real::errno())
}

/// Providers differ in the sign of their error codes, and some set none.
pub fn errno_from(code: c_int) -> Errno {
    match code.unsigned_abs() {
        code @ 1..4096 => Errno::from_raw_os_error(code.cast_signed()),
        _ => Errno::IO,
    }
}

/// Makes a descriptor inside a verbs object private. libibverbs reads the field at each use, and
/// closes it when the object is destroyed, so drop this just before the object.
pub struct Protected {
    field: NonNull<RawFd>,
    fd: Option<PrivateFd>,
}

// SAFETY: the field is written only here, by the one owner.
unsafe impl Send for Protected {}
// SAFETY: a shared reference reaches nothing.
unsafe impl Sync for Protected {}

impl Protected {
    /// # Safety
    /// `field` holds an open descriptor that nothing else is using, and outlives the result.
    pub unsafe fn new(field: *mut RawFd) -> Result<Self, Errno> {
        use std::os::fd::AsRawFd;
        // SAFETY: the caller's promise.
        unsafe {
            let fd = PrivateFd::duplicate(BorrowedFd::borrow_raw(*field))?;
            rustix::io::close(field.replace(fd.as_raw_fd()));
            Ok(Self {
                field: NonNull::new_unchecked(field),
                fd: Some(fd),
            })
        }
    }
}

impl Drop for Protected {
    fn drop(&mut self) {
        // A number that was closed behind our back may be the program's by now.
        let fd = self.fd.take().filter(PrivateFd::is_open);
        // SAFETY: the promise made to `new`.
        unsafe { self.field.write(fd.map_or(-1, PrivateFd::release)) };
    }
}

/// Zeroed memory in a mapping of its own that no child inherits. Before Linux 5.12, copy-on-write
/// could otherwise leave the adapter with the child's pages.
pub struct Pages {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Pages {}

impl Pages {
    pub fn new(len: usize) -> Result<Self, Errno> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice.
        let start =
            unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE) }?;
        let pages = Self {
            start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?,
            len,
        };
        // SAFETY: the advice leaves the contents alone, and a child never uses its parent's links.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork) }?;
        Ok(pages)
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no reference into it outlives us.
        let _ = unsafe { mm::munmap(self.start().cast(), self.len) };
    }
}
