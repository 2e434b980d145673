//! The host that the checks look at.

use std::path::Path;

use anyhow::Context;
use if_addrs::IfAddr;
use ipnet::IpNet;

use super::sysfs::{Device, Node, Port};

pub struct Machine {
    pub root: Node,
    pub devices: Vec<Device>,
    /// Each interface's addresses, but for link-local ones. A copy of a host's files has none.
    pub addresses: Option<Vec<(String, IpNet)>>,
}

impl Machine {
    pub fn live() -> anyhow::Result<Self> {
        let interfaces = if_addrs::get_if_addrs().context("cannot list the network interfaces")?;
        let addresses = interfaces.into_iter().filter_map(|interface| {
            let prefix = match &interface.addr {
                IfAddr::V4(address) => address.prefixlen,
                IfAddr::V6(address) => address.prefixlen,
            };
            // An alias, such as ib0:1, belongs to ib0.
            let name = interface.name.split(':').next()?.to_owned();
            Some((name, IpNet::new(interface.ip(), prefix).ok()?))
        });
        Ok(Self {
            addresses: Some(addresses.collect()),
            ..Self::from_files(Path::new("/"))
        })
    }

    pub fn from_files(root: &Path) -> Self {
        let root = Node::new(root);
        Self {
            devices: Device::all(&root),
            root,
            addresses: None,
        }
    }

    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        self.devices.iter().flat_map(|device| &device.ports)
    }

    /// `None` if addresses are not known.
    pub fn addresses_of(&self, interface: &Node) -> Option<Vec<IpNet>> {
        let all = self.addresses.as_ref()?.iter();
        let own = all.filter(|(name, _)| *name == interface.name());
        Some(own.map(|(_, address)| *address).collect())
    }

    /// The addresses of the interfaces that lie over an active RDMA port.
    pub fn rdma_addresses(&self) -> Vec<(&Port, String, IpNet)> {
        let mut found = Vec::new();
        for port in self.ports().filter(|port| port.is_active()) {
            for interface in port.interfaces(&self.root) {
                let addresses = self.addresses_of(&interface).into_iter().flatten();
                found.extend(addresses.map(|address| (port, interface.name(), address)));
            }
        }
        found
    }
}
