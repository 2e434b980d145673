//! What the two ends say to find each other. `docs/rdma.md` has the layouts.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::proof::{Confirmation, Lengths, Share};
use crate::report::Reason;
use crate::stream::WIRE_VERSION;
use crate::transport::rdma::verbs::{Queue, RemoteRing, Shape};

const MAGIC: [u8; 4] = *b"sdpx";

/// A random name that the client gives to a search, and tells only to who looks the stream up.
pub type Ticket = [u8; 8];

/// Starts all private data, in every version of the protocol.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Greeting {
    magic: [u8; 4],
    version: U16,
}

/// Private data for the connection manager.
pub fn seal(body: &(impl IntoBytes + Immutable)) -> Vec<u8> {
    let greeting = Greeting {
        magic: MAGIC,
        version: WIRE_VERSION.into(),
    };
    [greeting.as_bytes(), body.as_bytes()].concat()
}

/// The body of private data. Padding after it is ignored.
pub fn unseal<T: FromBytes>(data: &[u8]) -> Result<T, Reason> {
    match Greeting::read_from_prefix(data) {
        Ok((greeting, _)) if greeting.magic != MAGIC => Err(Reason::NoPeer),
        Ok((greeting, _)) if greeting.version != WIRE_VERSION => Err(Reason::VersionMismatch),
        Ok((_, body)) => Ok(T::read_from_prefix(body).map_err(|_| Reason::NoPeer)?.0),
        Err(_) => Err(Reason::NoPeer),
    }
}

/// The server's look-up. The connection manager supplies the two IP addresses.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Query {
    pub client_port: U16,
    pub server_port: U16,
    pub lengths: Lengths,
    /// Zeroes, or the ticket from an earlier reply, which shows that replies get through.
    pub ticket: Ticket,
    /// Not zero if the server gives the search up, and has no link to say so on.
    pub is_withdrawn: u8,
}

/// Where the client process takes links. A squatter cannot pass for another process: it can hold
/// the port only after that process has let it go, and then the incarnation is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Door {
    pub port: U16,
    pub incarnation: [u8; 8],
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Reply {
    pub door: Door,
    pub ticket: Ticket,
    pub lengths: Lengths,
}

/// Each end's half of a link, in the connection request and in its acceptance.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Terms {
    pub ticket: Ticket,
    ring: U32,
    key: U32,
    address: U64,
}

impl Terms {
    pub fn new(ticket: Ticket, queue: &Queue, shape: Shape) -> Self {
        let ring = queue.landing_ring();
        Self {
            ticket,
            ring: shape.ring.into(),
            key: ring.key.into(),
            address: ring.address.into(),
        }
    }

    pub fn shape(&self) -> Result<Shape, Reason> {
        Shape::with_ring(self.ring.get()).ok_or(Reason::ProtocolViolation)
    }

    pub fn ring(&self) -> RemoteRing {
        RemoteRing {
            address: self.address.get(),
            key: self.key.get(),
        }
    }
}

/// The server's first word on the link about a stream.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Offer {
    pub channel: U32,
    pub lengths: Lengths,
    pub share: Share,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Answer {
    pub channel: U32,
    pub share: Share,
    pub confirmation: Confirmation,
}

/// A step of the proof, which travels on the link with its search's ticket.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    Offer(Offer),
    Answer(Answer),
    Confirm(Confirmation),
    /// The sender does not believe the other end.
    Refuse,
    /// The sender has given the search up, or cannot serve it.
    Withdraw,
}

impl Step {
    pub fn encode(&self, ticket: Ticket) -> Vec<u8> {
        let (kind, body) = match self {
            Self::Offer(offer) => (0, offer.as_bytes()),
            Self::Answer(answer) => (1, answer.as_bytes()),
            Self::Confirm(confirmation) => (2, confirmation.as_bytes()),
            Self::Refuse => (3, &[][..]),
            Self::Withdraw => (4, &[][..]),
        };
        [&ticket[..], &[kind], body].concat()
    }

    pub fn decode(message: &[u8]) -> Option<(Ticket, Self)> {
        let (ticket, rest) = message.split_first_chunk()?;
        let step = match rest.split_first()? {
            (0, body) => Self::Offer(Offer::read_from_bytes(body).ok()?),
            (1, body) => Self::Answer(Answer::read_from_bytes(body).ok()?),
            (2, body) => Self::Confirm(body.try_into().ok()?),
            (3, []) => Self::Refuse,
            (4, []) => Self::Withdraw,
            _ => return None,
        };
        Some((*ticket, step))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn private_data_fits_what_the_connection_manager_carries() {
        let greeting = size_of::<Greeting>();
        assert!(greeting + size_of::<Query>() <= 180);
        assert!(greeting + size_of::<Reply>() <= 136);
        assert!(greeting + size_of::<Terms>() <= 56);
    }

    #[test]
    fn another_version_is_told_apart_from_no_peer() {
        let mut data = seal(&[7u8; 4]);
        data.resize(136, 0);
        assert_eq!(unseal::<[u8; 4]>(&data), Ok([7; 4]));
        data[4] ^= 1;
        assert_eq!(unseal::<[u8; 4]>(&data), Err(Reason::VersionMismatch));
        assert_eq!(unseal::<[u8; 4]>(&[0; 136]), Err(Reason::NoPeer));
    }

    proptest! {
        #[test]
        fn a_step_that_decodes_encodes_to_the_same_bytes(
            kind in 0u8..6,
            len in prop::sample::select(vec![0, 1, 32, 39, 40, 69]),
            bytes in prop::collection::vec(any::<u8>(), 80),
        ) {
            let mut message = bytes[..9 + len].to_vec();
            message[8] = kind;
            let is_valid = matches!((kind, len), (0, 39) | (1, 69) | (2, 32) | (3 | 4, 0));
            let again = Step::decode(&message).map(|(ticket, step)| step.encode(ticket));
            prop_assert_eq!(again, is_valid.then_some(message));
        }
    }
}
