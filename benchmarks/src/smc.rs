//! SMC-R over RoCE v2 uses TCP without a word unless both hosts share an enterprise id. Debian 12
//! lacks `smcr ueid add`, so this sends its two generic netlink requests.

use std::io;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, netlink, recv, send, socket};

const SMC_NETLINK_ADD_UEID: u8 = 10;
const SMC_NLA_EID_TABLE_ENTRY: u16 = 1;
/// The netlink header and the generic one.
const HEADERS: usize = 20;

pub fn add_enterprise_id() -> Result<()> {
    let link = socket(
        AddressFamily::NETLINK,
        SocketType::RAW,
        Some(netlink::GENERIC),
    )?;
    let (controller, get_family) = (libc::GENL_ID_CTRL as u16, libc::CTRL_CMD_GETFAMILY as u8);
    let name = libc::CTRL_ATTR_FAMILY_NAME as u16;
    let reply = request(&link, controller, get_family, 0, name, "SMC_GEN_NETLINK")
        .context("SMC is not loaded")?;
    let family = attribute(&reply[HEADERS..], libc::CTRL_ATTR_FAMILY_ID as u16)
        .context("SMC has no family id")?;
    let id = format!("{:32}", "SDPX-BENCHMARK");
    match request(
        &link,
        family,
        SMC_NETLINK_ADD_UEID,
        libc::NLM_F_ACK,
        SMC_NLA_EID_TABLE_ENTRY,
        &id,
    ) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error.into()),
        _ => Ok(()),
    }
}

/// Sends a command with one string attribute, and returns the reply.
fn request(
    link: &OwnedFd,
    family: u16,
    command: u8,
    flags: i32,
    kind: u16,
    text: &str,
) -> io::Result<Vec<u8>> {
    let attribute_length = 4 + text.len() + 1;
    let length = HEADERS + attribute_length.next_multiple_of(4);
    let mut message = [
        &(length as u32).to_ne_bytes()[..],
        &family.to_ne_bytes(),
        &((libc::NLM_F_REQUEST | flags) as u16).to_ne_bytes(),
        &[0; 8],
        &[command, 1, 0, 0],
        &(attribute_length as u16).to_ne_bytes(),
        &kind.to_ne_bytes(),
        text.as_bytes(),
    ]
    .concat();
    message.resize(length, 0);
    send(link, &message, SendFlags::empty())?;
    let mut reply = vec![0; 8192];
    recv(link, &mut reply[..], RecvFlags::empty())?;
    let error = i32::from_ne_bytes([reply[16], reply[17], reply[18], reply[19]]);
    if half_word(&reply, 4) == Some(libc::NLMSG_ERROR as u16) && error != 0 {
        return Err(io::Error::from_raw_os_error(-error));
    }
    Ok(reply)
}

/// The 16-bit value of the attribute `kind`.
fn attribute(mut attributes: &[u8], kind: u16) -> Option<u16> {
    while half_word(attributes, 2)? != kind {
        let length = usize::from(half_word(attributes, 0)?).max(4);
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
    half_word(attributes, 4)
}

fn half_word(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}
