//! The real bytes that stand for one of the model's, so that a few of those fill a link.

use std::sync::LazyLock;

pub const LONGEST: usize = 5000;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; LONGEST + 512];
    fastrand::Rng::with_seed(0).fill(&mut noise);
    noise
});

/// A block is its name and then these bytes, which differ for each name and writer.
pub fn body(writer: usize, name: u8, length: usize) -> &'static [u8] {
    &NOISE[writer * 256 + usize::from(name)..][..length - 1]
}

/// `None` unless every byte is right.
pub fn name(writer: usize, block: &[u8]) -> Option<u8> {
    (block[1..] == *body(writer, block[0], block.len())).then_some(block[0])
}
