//! The frames within a batch. `docs/rdma.md` has the layout.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Failure;
use crate::stream::Status;

/// Names a channel at the end that receives the frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ChannelId(pub u32);

const DATA: u8 = 0;
const STATUS: u8 = 1;
const CLOSE: u8 = 2;
const CONTROL: u8 = 3;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    channel: U32,
    consumed: U32,
    len: U16,
    kind: u8,
    window_log: u8,
}

pub const HEADER: usize = size_of::<Header>();
pub const LONGEST_CONTROL: usize = 128;
type StatusWords = [U64; Status::WORDS];

/// What every frame of a channel says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Address {
    pub channel: ChannelId,
    /// The low bits of the count of bytes that the sender's program has consumed.
    pub consumed: u32,
    /// The sender's program can have two to this power bytes unconsumed.
    pub window_log: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body<'a> {
    /// Empty in a bare acknowledgement.
    Data(&'a [u8]),
    Status(Status),
    Close,
    /// For discovery. It belongs to no channel.
    Control(&'a [u8]),
}

/// Takes the first frame off `batch`.
#[inline]
pub fn parse<'a>(batch: &mut &'a [u8]) -> Result<(Address, Body<'a>), Failure> {
    const CUT: Failure = Failure::Violation("a frame runs past its batch");
    let (header, rest) = batch.split_first_chunk::<HEADER>().ok_or(CUT)?;
    // SAFETY: a reference is valid to read. The read is volatile so that it happens exactly once:
    // the peer can write here, and must not change a length after it has been checked.
    let words = unsafe { std::ptr::from_ref(header).read_volatile() };
    let header: Header = zerocopy::transmute!(words);
    let (payload, rest) = rest.split_at_checked(header.len.get().into()).ok_or(CUT)?;
    *batch = rest;
    let body = match header.kind {
        DATA => Body::Data(payload),
        STATUS => {
            let words = StatusWords::read_from_bytes(payload)
                .map_err(|_| Failure::Violation("a status of the wrong size"))?;
            Body::Status(Status::from_words(words.map(U64::get)))
        }
        CLOSE if payload.is_empty() => Body::Close,
        CONTROL if payload.len() <= LONGEST_CONTROL => Body::Control(payload),
        _ => return Err(Failure::Violation("an unknown frame")),
    };
    let address = Address {
        channel: ChannelId(header.channel.get()),
        consumed: header.consumed.get(),
        window_log: header.window_log,
    };
    Ok((address, body))
}

/// Fills a batch with frames.
pub struct Writer<'a> {
    batch: &'a mut [u8],
    len: usize,
}

#[expect(clippy::len_without_is_empty, reason = "it counts bytes written")]
impl<'a> Writer<'a> {
    #[inline]
    pub fn new(batch: &'a mut [u8]) -> Self {
        Self { batch, len: 0 }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Starts a data frame of at most `wanted` bytes, and returns the place for them.
    #[inline]
    pub fn data(&mut self, address: Address, wanted: usize) -> Option<&mut [u8]> {
        let room = (self.batch.len() - self.len).saturating_sub(HEADER);
        let len = wanted.min(room.clamp(1, u16::MAX.into()));
        self.reserve(address, DATA, len)
    }

    /// Appends a whole frame, or returns `None` if it does not fit.
    pub fn put(&mut self, address: Address, body: Body) -> Option<()> {
        let words: StatusWords;
        let (kind, payload) = match body {
            Body::Data(bytes) => (DATA, bytes),
            Body::Status(status) => {
                words = status.to_words().map(U64::new);
                (STATUS, words.as_bytes())
            }
            Body::Close => (CLOSE, &[][..]),
            Body::Control(bytes) => (CONTROL, bytes),
        };
        self.reserve(address, kind, payload.len())?
            .copy_from_slice(payload);
        Some(())
    }

    #[inline]
    fn reserve(&mut self, address: Address, kind: u8, len: usize) -> Option<&mut [u8]> {
        let header = Header {
            channel: address.channel.0.into(),
            consumed: address.consumed.into(),
            len: u16::try_from(len).ok()?.into(),
            kind,
            window_log: address.window_log,
        };
        let frame = self.batch.get_mut(self.len..self.len + HEADER + len)?;
        self.len += frame.len();
        let (start, payload) = frame.split_at_mut(HEADER);
        start.copy_from_slice(header.as_bytes());
        Some(payload)
    }
}
