//! Everything that one end of a pipe tells the other, apart from data.

use super::Marks;

pub type Secret = [u8; 16];

/// Each field is set at most once, so a transport only has to deliver the latest value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Status {
    /// Receiver: my reads and waits all pass through sdpx, so you may switch.
    pub ready: bool,
    /// Sender: my bytes after this TCP offset are in the ring.
    pub switched_at: Option<u64>,
    /// Receiver: my program has consumed TCP up to your switch.
    pub drained: bool,
    /// Receiver: the secret from your TOKEN.
    pub echo: Option<Secret>,
    /// Sender: stop reading the ring, and tell me where.
    pub stop: bool,
    /// Receiver: my program consumed this many ring bytes and will take no more.
    pub stopped_at: Option<u64>,
    /// Receiver, with `stopped_at`: nothing went wrong here.
    pub closing: bool,
    /// Sender: the rest follows on TCP from exactly where you stopped, with no BACK.
    pub done: bool,
    /// Sender, with `done`: I wrote a TOKEN.
    pub wrote_token: bool,
}

impl Status {
    pub const WORDS: usize = 5;

    /// Whether the incoming ring is known to be the peer's. Without `marks` it is from the start.
    pub(super) fn has_proof(&self, marks: Option<&Marks>) -> bool {
        marks.is_none() || self.echo.is_some()
    }

    /// The first word holds the flags. A reader that sees a flag may read its value.
    pub fn to_words(self) -> [u64; Self::WORDS] {
        let flags = [
            self.ready,
            self.switched_at.is_some(),
            self.drained,
            self.echo.is_some(),
            self.stop,
            self.stopped_at.is_some(),
            self.done,
            self.wrote_token,
            self.closing,
        ];
        let echo = u128::from_le_bytes(self.echo.unwrap_or_default());
        [
            flags
                .iter()
                .rev()
                .fold(0, |word, &flag| word << 1 | u64::from(flag)),
            self.switched_at.unwrap_or(0),
            self.stopped_at.unwrap_or(0),
            echo as u64,
            (echo >> 64) as u64,
        ]
    }

    /// Any words are some status; the state machine checks that it makes sense.
    pub fn from_words(
        [flags, switched_at, stopped_at, echo_low, echo_high]: [u64; Self::WORDS],
    ) -> Self {
        let flag = |bit: u32| flags >> bit & 1 == 1;
        Self {
            ready: flag(0),
            switched_at: flag(1).then_some(switched_at),
            drained: flag(2),
            echo: flag(3)
                .then(|| (u128::from(echo_high) << 64 | u128::from(echo_low)).to_le_bytes()),
            stop: flag(4),
            stopped_at: flag(5).then_some(stopped_at),
            done: flag(6),
            wrote_token: flag(7),
            closing: flag(8),
        }
    }
}
