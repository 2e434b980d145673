//! How much memory a new link may pin.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::verbs::Shape;
use crate::report::Reason;

/// Below this a link would be too small to beat TCP.
const LEAST_LIMIT: u64 = 256 << 10;
/// Stands in for a higher limit, or none.
const GREATEST_LIMIT: u64 = 256 << 20;

/// What `CAP_IPC_LOCK` is taken to allow at least. Inside a user namespace it allows nothing, so
/// it does not count as no limit.
const USUAL_LIMIT: u64 = 8 << 20;
/// The limit pays for one link with this many bytes, so that peers cannot make us pin all of it.
const BYTES_PER_LINK: u64 = 36 << 10;

/// The shape for a process that already has `links` links.
pub fn next_shape(links: usize) -> Result<Shape, Reason> {
    let may_lock =
        || capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    let limit = getrlimit(Resource::Memlock).current;
    shape_within(
        limit.map(|limit| {
            if limit < USUAL_LIMIT && may_lock() {
                USUAL_LIMIT
            } else {
                limit
            }
        }),
        links,
    )
}

/// The n-th link gets 1/n of the first one's rings: a few peers are served at full speed, and the
/// sum grows so slowly that hundreds fit, with room left for the program's own locked memory.
fn shape_within(limit: Option<u64>, links: usize) -> Result<Shape, Reason> {
    let limit = limit.unwrap_or(u64::MAX).min(GREATEST_LIMIT);
    let share = (limit / 32 / (links as u64 + 1)) as u32;
    let ring = 1
        << share
            .clamp(Shape::SMALLEST_RING, Shape::LARGEST_RING)
            .ilog2();
    Shape::with_ring(ring)
        .filter(|_| limit >= LEAST_LIMIT && (links as u64) < limit / BYTES_PER_LINK)
        .ok_or(Reason::Memlock)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rings, and the queues that mlx5 pins in whole pages: 512 bytes a send entry, 16 a
    /// receive entry, and 64 a completion in a queue rounded up to a power of two.
    fn pinned(shape: Shape) -> u64 {
        let pages = |bytes: u32| u64::from(bytes.next_multiple_of(4096));
        let completions = (2 * shape.depth + 1).next_power_of_two();
        2 * pages(shape.ring) + pages(shape.depth * (512 + 16)) + pages(completions * 64)
    }

    #[test]
    fn two_hundred_links_fit_the_usual_limit() {
        let limit = 8 << 20;
        let shapes = (0..200).map(|links| shape_within(Some(limit), links).unwrap());
        assert!(shapes.map(pinned).sum::<u64>() < limit);
        assert_eq!(shape_within(Some(limit), 0).unwrap().ring, 256 << 10);
    }

    #[test]
    fn peers_cannot_make_a_process_hold_ever_more_links() {
        assert_eq!(shape_within(Some(USUAL_LIMIT), 250), Err(Reason::Memlock));
        assert_eq!(shape_within(None, 10_000), Err(Reason::Memlock));
    }

    #[test]
    fn a_containers_limit_is_too_low() {
        assert_eq!(shape_within(Some(64 << 10), 0), Err(Reason::Memlock));
    }

    #[test]
    fn no_limit_gives_the_largest_ring() {
        assert_eq!(shape_within(None, 0).unwrap().ring, Shape::LARGEST_RING);
    }
}
