//! Tables indexed by descriptor number that any thread or signal handler may read without a lock.

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicPtr, Ordering};

use once_cell::race::OnceBox;

use super::MAX_DESCRIPTORS;

const CHUNK: usize = 1024;

/// Atomic cells, made a chunk at a time and never freed. Fork keeps them.
pub struct FdMap<A>([OnceBox<[A; CHUNK]>; MAX_DESCRIPTORS / CHUNK]);

impl<A: Default> FdMap<A> {
    #[expect(clippy::new_without_default, reason = "only statics hold one")]
    pub const fn new() -> Self {
        Self([const { OnceBox::new() }; MAX_DESCRIPTORS / CHUNK])
    }

    #[inline]
    pub fn get(&self, fd: RawFd) -> Option<&A> {
        Some(&self.0.get(fd as usize / CHUNK)?.get()?[fd as usize % CHUNK])
    }

    /// `None` past [`MAX_DESCRIPTORS`].
    pub fn get_or_make(&self, fd: RawFd) -> Option<&A> {
        let chunk = self.0.get(fd as usize / CHUNK)?;
        Some(
            &chunk.get_or_init(|| Box::new(std::array::from_fn(|_| A::default())))
                [fd as usize % CHUNK],
        )
    }

    /// Every cell that has been made, in rising order.
    pub fn iter(&self) -> impl Iterator<Item = (RawFd, &A)> {
        let chunks = self
            .0
            .iter()
            .enumerate()
            .filter_map(|(number, chunk)| Some((number * CHUNK, chunk.get()?)));
        chunks.flat_map(|(first, chunk)| (first as RawFd..).zip(chunk))
    }
}

/// Maps descriptors to objects that are never freed.
pub struct FdTable<T>(FdMap<AtomicPtr<T>>);

impl<T: Sync + 'static> FdTable<T> {
    #[expect(clippy::new_without_default, reason = "only statics hold one")]
    pub const fn new() -> Self {
        Self(FdMap::new())
    }

    #[inline]
    fn read(cell: &AtomicPtr<T>) -> Option<&'static T> {
        // SAFETY: a cell holds null or a `&'static T`.
        unsafe { cell.load(Ordering::Acquire).as_ref() }
    }

    #[inline]
    pub fn get(&self, fd: RawFd) -> Option<&'static T> {
        Self::read(self.0.get(fd)?)
    }

    #[inline]
    pub fn holds(&self, fd: RawFd, object: &T) -> bool {
        self.get(fd)
            .is_some_and(|found| std::ptr::eq(found, object))
    }

    /// `false` past [`MAX_DESCRIPTORS`].
    pub fn insert(&self, fd: RawFd, object: &'static T) -> bool {
        let pointer = std::ptr::from_ref(object).cast_mut();
        self.0
            .get_or_make(fd)
            .map(|cell| cell.store(pointer, Ordering::Release))
            .is_some()
    }

    pub fn remove(&self, fd: RawFd) -> Option<&'static T> {
        // SAFETY: as in `read`.
        unsafe {
            self.0
                .get(fd)?
                .swap(std::ptr::null_mut(), Ordering::AcqRel)
                .as_ref()
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (RawFd, &'static T)> {
        self.0
            .iter()
            .filter_map(|(fd, cell)| Some((fd, Self::read(cell)?)))
    }
}
