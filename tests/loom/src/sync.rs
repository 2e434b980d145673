//! Atomics that have std's size, start from zeroed memory, and act as loom's.
//!
//! Each holds the number of a loom atomic, which it takes on first use from a stock made before any
//! thread starts. loom treats a sequentially consistent access as acquire or release only, so a
//! fence is put between such a write and the same thread's next such read, which is all that ARMv8
//! promises for them.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic as plain;

pub use loom::sync::atomic::{Ordering, fence};

use Ordering::{Relaxed, SeqCst};

const STOCK: usize = 32;

thread_local! {
    static ATOMICS: RefCell<Vec<Rc<loom::sync::atomic::AtomicU64>>> = const { RefCell::new(Vec::new()) };
    static TAKEN: Cell<u32> = const { Cell::new(0) };
    /// Plants a bug in the code under test: every load becomes relaxed.
    pub static LOADS_ARE_RELAXED: Cell<bool> = const { Cell::new(false) };
}

loom::thread_local! {
    static HAS_UNFENCED_WRITE: Cell<bool> = Cell::new(false);
}

pub fn begin_execution() {
    ATOMICS.set((0..STOCK).map(|_| Rc::default()).collect());
    TAKEN.set(0);
}

fn before_read(order: Ordering) {
    if order == SeqCst && HAS_UNFENCED_WRITE.with(Cell::take) {
        fence(SeqCst);
    }
}

fn after_write(order: Ordering) {
    HAS_UNFENCED_WRITE.with(|flag| flag.set(flag.get() || order == SeqCst));
}

macro_rules! atomic {
    ($name:ident, $word:ty, $($change:ident),*) => {
        #[derive(Default)]
        #[repr(transparent)]
        pub struct $name(plain::$name);

        #[allow(dead_code, clippy::unnecessary_cast, reason = "written once for both sizes")]
        impl $name {
            fn modelled(&self) -> Rc<loom::sync::atomic::AtomicU64> {
                if self.0.load(Relaxed) == 0 {
                    TAKEN.set(TAKEN.get() + 1);
                    self.0.store(TAKEN.get() as $word, Relaxed);
                }
                ATOMICS.with_borrow(|all| Rc::clone(&all[self.0.load(Relaxed) as usize - 1]))
            }

            fn change<R>(&self, order: Ordering, change: impl FnOnce(&loom::sync::atomic::AtomicU64) -> R) -> R {
                before_read(order);
                let result = change(&self.modelled());
                after_write(order);
                result
            }

            pub fn load(&self, order: Ordering) -> $word {
                let order = if LOADS_ARE_RELAXED.get() { Relaxed } else { order };
                before_read(order);
                self.modelled().load(order) as $word
            }

            pub fn store(&self, word: $word, order: Ordering) {
                self.modelled().store(word as u64, order);
                after_write(order);
            }

            pub fn compare_exchange(&self, old: $word, new: $word, order: Ordering, failure: Ordering) -> Result<$word, $word> {
                self.change(order, |it| it.compare_exchange(old as u64, new as u64, order, failure))
                    .map(|word| word as $word)
                    .map_err(|word| word as $word)
            }

            $(pub fn $change(&self, word: $word, order: Ordering) -> $word {
                self.change(order, |it| it.$change(word as u64, order)) as $word
            })*
        }
    };
}

atomic!(AtomicU32, u32, swap, fetch_or, fetch_and, fetch_add);
atomic!(AtomicU64, u64, swap, fetch_or, fetch_and, fetch_add);

/// For the real futex call, which wakes nobody. The tests look at the futex's value instead.
impl std::ops::Deref for AtomicU32 {
    type Target = plain::AtomicU32;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
