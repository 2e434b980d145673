//! Socket addresses as the connection manager holds them: either family in a `sockaddr_in6`.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};

use super::bindings::sockaddr_in6;

pub fn encode(address: SocketAddr) -> sockaddr_in6 {
    let mut raw = sockaddr_in6 {
        sin6_port: address.port().to_be(),
        ..Default::default()
    };
    match address {
        SocketAddr::V4(v4) => {
            raw.sin6_family = libc::AF_INET as u16;
            // A `sockaddr_in` has its address where a `sockaddr_in6` has its flow label.
            raw.sin6_flowinfo = v4.ip().to_bits().to_be();
        }
        SocketAddr::V6(v6) => {
            raw.sin6_family = libc::AF_INET6 as u16;
            raw.sin6_addr.in6_u.u6_addr8 = v6.ip().octets();
            raw.sin6_scope_id = v6.scope_id();
        }
    }
    raw
}

pub fn decode(raw: &sockaddr_in6) -> Option<SocketAddr> {
    let port = u16::from_be(raw.sin6_port);
    match i32::from(raw.sin6_family) {
        libc::AF_INET => Some((Ipv4Addr::from_bits(u32::from_be(raw.sin6_flowinfo)), port).into()),
        libc::AF_INET6 => {
            // SAFETY: every member of the union is the same 16 plain bytes.
            let octets = unsafe { raw.sin6_addr.in6_u.u6_addr8 };
            Some(SocketAddrV6::new(octets.into(), port, 0, raw.sin6_scope_id).into())
        }
        _ => None,
    }
}
