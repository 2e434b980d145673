//! The two frames that travel inside the TCP stream, across hosts only.

use sha2::{Digest, Sha256};

use super::{Role, Secret};

/// A frame is written at once into an empty queue, so it arrives in one segment.
pub const FRAME_SIZE: usize = 40;
const TAG_SIZE: usize = 24;

type Tag = [u8; TAG_SIZE];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// Shows that the pipe's far end holds the socket, and asks it to show the same.
    Token(Secret),
    /// The ring's bytes from this offset on follow on TCP.
    Back { from: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Tags {
    token: Tag,
    back: Tag,
}

impl Tags {
    fn new(key: &[u8; 32], writer: Role) -> Self {
        let tag = |kind: &str| {
            let digest = Sha256::new()
                .chain_update(key)
                .chain_update([writer as u8])
                .chain_update(kind)
                .finalize();
            *digest.first_chunk().expect("a digest is longer than a tag")
        };
        Self {
            token: tag("token"),
            back: tag("back"),
        }
    }
}

/// What tells this pipe's frames from the program's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Marks {
    own: Tags,
    peer: Tags,
    pub(super) secret: Secret,
}

impl Marks {
    /// `secret` is fresh and random.
    pub fn new(key: &[u8; 32], role: Role, secret: Secret) -> Self {
        let peer = match role {
            Role::Client => Role::Server,
            Role::Server => Role::Client,
        };
        Self {
            own: Tags::new(key, role),
            peer: Tags::new(key, peer),
            secret,
        }
    }

    pub fn encode(&self, frame: Frame) -> [u8; FRAME_SIZE] {
        let (tag, body) = match frame {
            Frame::Token(secret) => (self.own.token, secret),
            Frame::Back { from } => (self.own.back, u128::from(from).to_le_bytes()),
        };
        let mut bytes = [0; FRAME_SIZE];
        bytes[..TAG_SIZE].copy_from_slice(&tag);
        bytes[TAG_SIZE..].copy_from_slice(&body);
        bytes
    }

    /// `None` for the program's bytes.
    pub fn decode(&self, bytes: &[u8]) -> Option<Frame> {
        let (tag, body) = bytes.split_first_chunk::<TAG_SIZE>()?;
        let body: Secret = body.try_into().ok()?;
        if *tag == self.peer.token {
            Some(Frame::Token(body))
        } else if *tag == self.peer.back {
            Some(Frame::Back {
                from: u128::from_le_bytes(body) as u64,
            })
        } else {
            None
        }
    }
}
