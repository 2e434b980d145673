//! RDMA devices as sysfs shows them (the kernel's Documentation/ABI/stable/sysfs-class-infiniband).
//! Nothing here opens a umad device, which would break suspend on some adapters.

use std::fmt;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

/// A folder of attributes. One that is missing or unreadable reads as `None`.
#[derive(Clone)]
pub struct Node(PathBuf);

impl Node {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn join(&self, path: &str) -> Self {
        Self(self.0.join(path))
    }

    pub fn has(&self, path: &str) -> bool {
        self.0.join(path).exists()
    }

    pub fn name(&self) -> String {
        self.0.file_name().unwrap_or_default().display().to_string()
    }

    pub fn children(&self, path: &str) -> Vec<Self> {
        let entries = std::fs::read_dir(self.0.join(path)).into_iter().flatten();
        let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        paths.sort();
        paths.into_iter().map(Self).collect()
    }

    pub fn text(&self, attribute: &str) -> Option<String> {
        let bytes = std::fs::read(self.0.join(attribute)).ok()?;
        Some(String::from_utf8_lossy(&bytes).trim().to_owned())
    }

    pub fn is(&self, attribute: &str, value: &str) -> bool {
        self.text(attribute).is_some_and(|text| text == value)
    }

    /// Reads "12", "0xc", and the number in "4: ACTIVE".
    pub fn number(&self, attribute: &str) -> Option<u64> {
        let text = self.text(attribute)?;
        let digits = text.split(':').next()?;
        match digits.strip_prefix("0x") {
            Some(hex) => u64::from_str_radix(hex, 16).ok(),
            None => digits.parse().ok(),
        }
    }

    /// The name of what a link, such as `driver`, points to.
    pub fn link(&self, attribute: &str) -> Option<String> {
        Some(Self(std::fs::read_link(self.0.join(attribute)).ok()?).name())
    }
}

pub const DOWN: u64 = 1;
pub const INIT: u64 = 2;
pub const ARMED: u64 = 3;
pub const ACTIVE: u64 = 4;

pub struct Device {
    pub node: Node,
    pub ports: Vec<Port>,
}

pub struct Port {
    pub node: Node,
    device: String,
}

/// One entry of a port's address table.
pub struct Gid {
    pub address: Ipv6Addr,
    /// "IB/RoCE v1" or "RoCE v2".
    pub kind: Option<String>,
    pub interface: Option<String>,
}

impl Device {
    pub fn all(root: &Node) -> Vec<Self> {
        let device = |node: Node| {
            let port = |port| Port {
                node: port,
                device: node.name(),
            };
            let ports = node.children("ports").into_iter().map(port).collect();
            Self { node, ports }
        };
        root.children("sys/class/infiniband")
            .into_iter()
            .map(device)
            .collect()
    }

    pub fn is_iwarp(&self) -> bool {
        const RNIC: u64 = 4;
        self.node.number("node_type") == Some(RNIC)
    }

    /// Soft-RoCE and Soft-iWARP name the interface under them.
    pub fn is_software(&self) -> bool {
        self.node.has("parent") || !self.node.has("device")
    }

    pub fn driver(&self) -> Option<String> {
        self.node.link("device/driver")
    }
}

impl Port {
    pub fn is_active(&self) -> bool {
        self.node.number("state") >= Some(ACTIVE)
    }

    pub fn is_infiniband(&self) -> bool {
        !self.node.is("link_layer", "Ethernet")
    }

    pub fn gids(&self) -> Vec<Gid> {
        let entries = self.node.children("gids").into_iter().filter_map(|entry| {
            let attribute = |folder| self.node.text(&format!("{folder}/{}", entry.name()));
            let address: Ipv6Addr = attribute("gids")?.parse().ok()?;
            // An unused entry has a prefix at most.
            let used = address.to_bits() as u64 != 0;
            used.then(|| Gid {
                address,
                kind: attribute("gid_attrs/types"),
                interface: attribute("gid_attrs/ndevs"),
            })
        });
        entries.collect()
    }

    /// The network interfaces whose addresses rdma_cm resolves to this port.
    pub fn interfaces(&self, root: &Node) -> Vec<Node> {
        let gids = self.gids();
        let mut interfaces = root.children("sys/class/net");
        interfaces.retain(|interface| {
            gids.iter().any(|gid| match ipoib_address(interface) {
                // It ends with the port's GID, whose prefix is zero until a subnet manager sets it.
                Some(address) => address.ends_with(&gid.address.octets()[8..]),
                None => gid.interface == Some(interface.name()),
            })
        });
        interfaces
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.device, self.node.name())
    }
}

/// An IPoIB interface's hardware address: flags, queue pair number and GID (RFC 4391, RFC 4755).
pub fn ipoib_address(interface: &Node) -> Option<[u8; 20]> {
    let text = interface.text("address")?;
    let bytes = text
        .split(':')
        .map(|byte| u8::from_str_radix(byte, 16).ok());
    bytes.collect::<Option<Vec<_>>>()?.try_into().ok()
}
