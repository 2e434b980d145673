//! One `use` statement of libsdp.conf.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use ipnet::IpNet;

use super::program::Patterns;
use super::{Policy, Role, keyword, quoted};

/// The bits of `::ffff:0:0/96`, under which IPv6 sockets show IPv4 addresses.
const MAPPED_PREFIX: u8 = 96;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub line: usize,
    /// The statement, without its comment.
    pub text: String,
    pub policy: Policy,
    role: Role,
    /// `None` is every address.
    network: Option<IpNet>,
    ports: RangeInclusive<u16>,
}

impl Rule {
    /// Reads the words after `use`. Gives the rule and the programs that it is for.
    pub(super) fn parse(line: usize, words: &[&str]) -> Result<(Self, Patterns), String> {
        let [policy, role, programs, endpoint @ ..] = words else {
            return Err("too few words (expected: use FAMILY ROLE PROGRAM ADDRESS:PORT)".into());
        };
        let policies = [
            ("sdp", Policy::Require),
            ("tcp", Policy::Tcp),
            ("both", Policy::Prefer),
        ];
        let roles = [
            ("server", Role::Server),
            ("listen", Role::Server),
            ("client", Role::Client),
            ("connect", Role::Client),
        ];
        let policy = keyword(policy, "family", &policies)?;
        let role = keyword(role, "role", &roles)?;
        // libsdp allows blanks around the punctuation.
        let endpoint = endpoint.join(" ");
        let (network, ports) = endpoint.rsplit_once(':').ok_or_else(|| {
            let programs = quoted(programs);
            format!("expected ADDRESS:PORT, such as *:*, after the program {programs}")
        })?;
        let rule = Self {
            line,
            text: format!("use {}", words.join(" ")),
            policy,
            role,
            network: parse_network(network.trim())?,
            ports: parse_ports(ports.trim())?,
        };
        Ok((rule, Patterns::parse(programs)?))
    }

    pub(super) fn covers(&self, role: Role, address: SocketAddr) -> bool {
        role == self.role
            && self.ports.contains(&address.port())
            && self
                .network
                .is_none_or(|network| network.contains(&address.ip().to_canonical()))
    }
}

fn parse_network(text: &str) -> Result<Option<IpNet>, String> {
    if text == "*" {
        return Ok(None);
    }
    let (address, prefix) = match text.split_once('/') {
        Some((address, prefix)) => (address.trim(), Some(prefix.trim())),
        None => (text, None),
    };
    let address: IpAddr = address
        .trim_matches(['[', ']'])
        .parse()
        .map_err(|_| format!("{} is not an IPv4 or IPv6 address, or *", quoted(address)))?;
    let host = IpNet::from(address);
    let network = match prefix {
        None => host,
        Some(prefix) => (prefix.trim_end_matches(']').parse().ok())
            .and_then(|length| IpNet::new(address, length).ok())
            .ok_or_else(|| {
                let (prefix, longest) = (quoted(prefix), host.prefix_len());
                format!("the prefix length {prefix} is not a number from 0 to {longest}")
            })?,
    };
    let unmapped = (network.prefix_len().checked_sub(MAPPED_PREFIX))
        .filter(|_| address.to_canonical().is_ipv4())
        .and_then(|length| IpNet::new(address.to_canonical(), length).ok());
    Ok(Some(unmapped.unwrap_or(network)))
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, String> {
    if text == "*" {
        return Ok(0..=u16::MAX);
    }
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    match (low.trim().parse(), high.trim().parse()) {
        (Ok(low), Ok(high)) if low <= high => Ok(low..=high),
        (Ok(_), Ok(_)) => Err(format!("the port range {} runs backwards", quoted(text))),
        _ => Err(format!(
            "{} is not a port from 0 to 65535, a range LOW-HIGH, or *",
            quoted(text)
        )),
    }
}
