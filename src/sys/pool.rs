//! Objects that are reused but never freed, so that a stale reference to one is harmless.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};

use super::sync::lock;

pub struct Shelves<T: 'static> {
    pub all: Vec<&'static T>,
    free: VecDeque<&'static T>,
}

/// Fork takes the lock.
pub struct Pool<T: 'static>(Mutex<Shelves<T>>);

impl<T> Pool<T> {
    #[expect(clippy::new_without_default, reason = "only statics hold one")]
    pub const fn new() -> Self {
        Self(Mutex::new(Shelves {
            all: Vec::new(),
            free: VecDeque::new(),
        }))
    }

    /// An object that was given back and `is_quiet`, or else a new one, made from its index.
    pub fn take(&self, is_quiet: impl Fn(&T) -> bool, make: impl FnOnce(u32) -> T) -> &'static T {
        let mut shelves = self.lock();
        match shelves.free.pop_front() {
            Some(object) if is_quiet(object) => return object,
            Some(object) => shelves.free.push_back(object),
            None => {}
        }
        let object = Box::leak(Box::new(make(shelves.all.len() as u32)));
        shelves.all.push(object);
        object
    }

    pub fn give_back(&self, object: &'static T) {
        self.lock().free.push_back(object);
    }

    pub fn get(&self, index: u32) -> Option<&'static T> {
        self.lock().all.get(index as usize).copied()
    }

    pub fn all(&self) -> Vec<&'static T> {
        self.lock().all.clone()
    }

    pub fn lock(&self) -> MutexGuard<'_, Shelves<T>> {
        lock(&self.0)
    }
}
