//! The bytes that every stream carries: one endless, repeating sequence.

use crate::Check;

/// A prime number of cache lines: aligned writes stay aligned, the sequence fits the first-level
/// cache, and no lost or repeated block whose size is a power of two goes unseen.
const PERIOD: usize = 251 * 64;
const PAGE: usize = 4096;
const SHORT_READ: usize = 256;

/// A place in the sequence.
#[derive(Clone, Copy)]
pub struct Position(usize);

impl Position {
    /// Streams start at different places, so that one's bytes do not pass for another's.
    pub fn start(stream: usize) -> Self {
        Self(stream * 64 % PERIOD)
    }

    #[inline]
    pub fn advance(&mut self, bytes: usize) {
        self.0 += bytes;
        if self.0 >= PERIOD {
            self.0 %= PERIOD;
        }
    }

    /// The offset in [`Pattern::bytes`].
    pub fn offset(self) -> usize {
        self.0
    }
}

/// Page-aligned bytes, so that the speed of a copy does not depend on the allocator's luck.
pub struct Aligned {
    storage: Vec<u8>,
    start: usize,
}

impl Aligned {
    pub fn zeroed(length: usize) -> Self {
        let mut storage = vec![0; length + PAGE];
        let start = storage.as_ptr().align_offset(PAGE);
        storage.truncate(start + length);
        Self { storage, start }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.storage[self.start..]
    }
}

pub struct Pattern(Aligned);

impl Pattern {
    /// Enough of the sequence for `longest` bytes from any position.
    pub fn new(longest: usize) -> Self {
        let mut state = 1u32;
        let period: [u8; PERIOD] = std::array::from_fn(|_| {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (state >> 24) as u8
        });
        let mut bytes = Aligned::zeroed(PERIOD + longest);
        for chunk in bytes.bytes_mut().chunks_mut(PERIOD) {
            chunk.copy_from_slice(&period[..chunk.len()]);
        }
        Self(bytes)
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.0.storage[self.0.start..]
    }

    #[inline]
    pub fn at(&self, position: Position, length: usize) -> &[u8] {
        &self.bytes()[position.0..][..length]
    }

    #[inline]
    pub fn matches(&self, mut position: Position, received: &[u8], check: Check) -> bool {
        if received.len() <= SHORT_READ {
            return received == self.at(position, received.len());
        }
        // Piece by piece against the start of the pattern, which stays in the cache.
        received.chunks(PAGE).all(|piece| {
            let expected = self.at(position, piece.len());
            position.advance(piece.len());
            match (check, piece.last_chunk::<8>()) {
                (Check::Samples, Some(word)) => Some(word) == expected.last_chunk(),
                _ => piece == expected,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LENGTH: usize = 3 * PERIOD + 5;

    #[test]
    fn any_changed_byte_is_seen() {
        let (pattern, start) = (Pattern::new(LENGTH), Position::start(7));
        let mut received = pattern.at(start, LENGTH).to_vec();
        assert!(pattern.matches(start, &received, Check::EveryByte));
        for index in (0..LENGTH).step_by(97).chain([LENGTH - 1]) {
            received[index] ^= 1;
            assert!(!pattern.matches(start, &received, Check::EveryByte));
            received[index] ^= 1;
        }
    }

    #[test]
    fn samples_see_lost_bytes() {
        let (pattern, start) = (Pattern::new(LENGTH), Position::start(0));
        assert!(pattern.matches(start, pattern.at(start, LENGTH), Check::Samples));
        for lost in (0..30).map(|power| 1 << power) {
            let mut later = start;
            later.advance(lost);
            assert!(!pattern.matches(start, pattern.at(later, LENGTH), Check::Samples));
        }
    }
}
