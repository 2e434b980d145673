//! The library's files, and a bell that only remembers.

#[path = "../../../src/transport/doorbell.rs"]
pub mod doorbell;
#[path = "../../../src/transport/ring.rs"]
pub mod ring;
#[path = "../../../src/transport/segment.rs"]
mod segment;

pub use segment::{End, Segment, Side};

pub mod bell {
    use std::cell::RefCell;

    thread_local! {
        /// All of loom's threads run on the test's own.
        static RUNG: RefCell<Vec<Ticket>> = const { RefCell::new(Vec::new()) };
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Ticket(pub u64);

    impl Ticket {
        pub fn note(self) -> u32 {
            self.0 as u32
        }

        pub fn ring(self) -> bool {
            RUNG.with_borrow_mut(|rung| rung.push(self));
            true
        }

        pub fn was_rung(self) -> bool {
            RUNG.with_borrow(|rung| rung.contains(&self))
        }
    }

    pub fn forget_rings() {
        RUNG.take();
    }
}
