//! Shows that both ends of a link know a connection's first bytes, without giving them away.
//!
//! Those bytes may be a password, so this is a password-authenticated key exchange (SPAKE2): an
//! impostor learns only whether its one guess was right. The key covers the connection's addresses
//! and both ends of the link, so a proof that is forwarded to another link fails.

use std::net::{IpAddr, SocketAddr};

use hmac::{Hmac, Mac};
use sha2::Sha256;
use spake2::{Ed25519Group, Identity, Password, Spake2};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::discovery::Search;
use crate::stream::Role;
use crate::sys::random;
use crate::transport::rdma::Trust;

pub type Share = [u8; 33];
pub type Confirmation = [u8; 32];

/// One end of a link: its GID, and its queue pair's number.
pub type LinkEnd = [u8; 20];

/// The server's end, then the client's.
pub type Binding = [LinkEnd; 2];

/// How many of the first bytes of each direction an end has seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Lengths {
    from_client: u8,
    from_server: u8,
}

/// The client's bytes, then the server's.
fn samples(search: &Search) -> [&[u8]; 2] {
    match search.role {
        Role::Client => [search.sent.bytes(), search.received.bytes()],
        Role::Server => [search.received.bytes(), search.sent.bytes()],
    }
}

impl Lengths {
    pub fn of(search: &Search) -> Self {
        let [from_client, from_server] = samples(search).map(|sample| sample.len() as u8);
        Self {
            from_client,
            from_server,
        }
    }

    fn common(self, other: Self) -> Self {
        Self {
            from_client: self.from_client.min(other.from_client),
            from_server: self.from_server.min(other.from_server),
        }
    }

    /// What a proof is worth to an end that has seen `self`. An impostor would claim to have seen
    /// nothing, so only a proof of everything convinces. `None`: it would convince neither end.
    pub fn trust_in(self, peer: Self) -> Option<Trust> {
        match self.common(peer) {
            common if common == self => Some(Trust::Convinced),
            common if common == peer => Some(Trust::Wary),
            _ => None,
        }
    }
}

fn mac(key: &[u8], parts: &[&[u8]]) -> Hmac<Sha256> {
    let mac = Hmac::new_from_slice(key).expect("HMAC takes keys of any length");
    parts.iter().fold(mac, |mac, part| mac.chain_update(part))
}

fn identity(address: SocketAddr, end: &LinkEnd) -> Vec<u8> {
    let ip = match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    [&ip.octets()[..], &address.port().to_le_bytes(), end].concat()
}

/// One end's half of the exchange.
pub struct Proof {
    role: Role,
    identities: [Vec<u8>; 2],
    share: Share,
    /// With no bytes there is no secret to guard, and the shares are plain nonces.
    exchange: Option<Spake2<Ed25519Group>>,
}

impl Proof {
    pub fn start(search: &Search, peer: Lengths, binding: &Binding) -> Self {
        let common = Lengths::of(search).common(peer);
        let [from_client, from_server] = samples(search);
        let from_client = &from_client[..common.from_client.into()];
        let from_server = &from_server[..common.from_server.into()];
        let (server, client) = match search.role {
            Role::Server => (search.endpoints.local, search.endpoints.peer),
            Role::Client => (search.endpoints.peer, search.endpoints.local),
        };
        let identities = [identity(server, &binding[0]), identity(client, &binding[1])];

        let mut share: Share = random();
        let exchange = (from_client.len() + from_server.len() > 0).then(|| {
            let password = Password::new([common.as_bytes(), from_client, from_server].concat());
            let [server, client] = identities.each_ref().map(|bytes| Identity::new(bytes));
            let (exchange, message) = match search.role {
                Role::Server => Spake2::start_a(&password, &server, &client),
                Role::Client => Spake2::start_b(&password, &server, &client),
            };
            share.copy_from_slice(&message);
            exchange
        });
        Self {
            role: search.role,
            identities,
            share,
            exchange,
        }
    }

    pub fn share(&self) -> Share {
        self.share
    }

    /// `None` if the peer's share is malformed. A wrong guess shows only in its confirmation.
    pub fn finish(self, peer: &Share) -> Option<Agreement> {
        let secret = match self.exchange {
            Some(exchange) => exchange.finish(peer).ok()?,
            None => Vec::new(),
        };
        let [server, client] = match self.role {
            Role::Server => [&self.share, peer],
            Role::Client => [peer, &self.share],
        };
        let transcript: [&[u8]; 4] = [&self.identities[0], &self.identities[1], server, client];
        Some(Agreement {
            role: self.role,
            secret: mac(&secret, &transcript).finalize().into_bytes().into(),
        })
    }
}

pub struct Agreement {
    role: Role,
    secret: [u8; 32],
}

impl Agreement {
    fn confirmation_of(&self, role: Role) -> Hmac<Sha256> {
        let label: &[u8] = match role {
            Role::Server => b"server",
            Role::Client => b"client",
        };
        mac(&self.secret, &[label])
    }

    pub fn confirmation(&self) -> Confirmation {
        self.confirmation_of(self.role)
            .finalize()
            .into_bytes()
            .into()
    }

    /// The stream's key, if the peer knew the same bytes.
    pub fn verify(&self, confirmation: &Confirmation) -> Option<[u8; 32]> {
        let peer = match self.role {
            Role::Server => Role::Client,
            Role::Client => Role::Server,
        };
        self.confirmation_of(peer).verify_slice(confirmation).ok()?;
        Some(mac(&self.secret, &[b"key"]).finalize().into_bytes().into())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::discovery::{Sample, SearchId};
    use crate::sys::tcp::Endpoints;

    const LINK: Binding = [[1; 20], [2; 20]];

    fn search(role: Role, sent: &str, received: &str) -> Search {
        let sample = |text: &str| {
            let mut sample = Sample::default();
            sample.extend(text.as_bytes());
            sample
        };
        let mut addresses = ["192.0.2.1:80", "192.0.2.2:5000"].map(|text| text.parse().unwrap());
        if role == Role::Client {
            addresses.reverse();
        }
        let [local, peer] = addresses;
        Search {
            id: SearchId(1),
            role,
            endpoints: Endpoints { local, peer },
            sent: sample(sent),
            received: sample(received),
            deadline: Instant::now(),
        }
    }

    /// The server's key and the client's.
    fn keys(server: &Search, client: &Search, client_link: &Binding) -> [Option<[u8; 32]>; 2] {
        let offer = Proof::start(server, Lengths::of(client), &LINK);
        let answer = Proof::start(client, Lengths::of(server), client_link);
        let shares = (offer.share(), answer.share());
        let server = offer.finish(&shares.1).unwrap();
        let client = answer.finish(&shares.0).unwrap();
        assert_eq!(server.verify(&server.confirmation()), None, "a reflection");
        [
            server.verify(&client.confirmation()),
            client.verify(&server.confirmation()),
        ]
    }

    #[test]
    fn ends_that_saw_the_same_bytes_share_a_fresh_key() {
        for (request, seen, reply) in [("AUTH secret", "AUTH sec", "+OK"), ("", "", "")] {
            let server = search(Role::Server, reply, seen);
            let client = search(Role::Client, request, reply);
            let [first, second] = keys(&server, &client, &LINK);
            assert!(first.is_some() && first == second);
            assert_ne!(keys(&server, &client, &LINK)[0], first);
        }
    }

    #[test]
    fn a_wrong_guess_convinces_neither_end() {
        let server = search(Role::Server, "+OK", "AUTH secret");
        assert_eq!(
            keys(&server, &search(Role::Client, "AUTH sekret", "+OK"), &LINK),
            [None; 2]
        );
    }

    #[test]
    fn a_forwarded_proof_fails() {
        for bytes in ["hello", ""] {
            let server = search(Role::Server, "", bytes);
            let mut client = search(Role::Client, bytes, "");
            assert_eq!(keys(&server, &client, &[[3; 20], LINK[1]]), [None; 2]);
            client.endpoints.local.set_port(5001);
            assert_eq!(keys(&server, &client, &LINK), [None; 2]);
        }
    }

    #[test]
    fn claiming_to_have_seen_less_earns_no_trust() {
        let lengths = |sent, received| Lengths::of(&search(Role::Server, sent, received));
        let ours = lengths("banner", "password");
        assert_eq!(ours.trust_in(ours), Some(Trust::Convinced));
        assert_eq!(ours.trust_in(lengths("banner", "")), Some(Trust::Wary));
        assert_eq!(lengths("", "").trust_in(ours), Some(Trust::Convinced));
        assert_eq!(ours.trust_in(lengths("longer banner", "")), None);
    }
}
