//! This host's adapters, each open only while a link uses it.

use std::sync::{Arc, Weak};

use super::cm::{self, DeviceName};
use super::reason_for;
use super::verbs::{Device, Queue, Shape};
use crate::report::Reason;

/// Tells from sysfs alone whether RDMA is worth a try.
pub fn check_host() -> Result<(), Reason> {
    let devices = std::fs::read_dir("/sys/class/infiniband").map_err(|_| Reason::NoRdmaDevice)?;
    let mut verdict = Err(Reason::NoRdmaDevice);
    for device in devices.flatten() {
        let kind = std::fs::read_to_string(device.path().join("node_type")).unwrap_or_default();
        if !kind.contains("RNIC") {
            return Ok(());
        }
        verdict = Err(Reason::Iwarp);
    }
    verdict
}

#[derive(Default)]
pub struct Adapters(Vec<Weak<Device>>);

impl Adapters {
    /// A queue pair for the path of `id`. Its shape is smaller than `shape` if the program has
    /// locked memory of its own.
    pub fn create_queue(
        &mut self,
        id: &cm::Id,
        mut shape: Shape,
    ) -> Result<(Queue, Shape), Reason> {
        let device = self.open(id.route().map_err(reason_for)?.device)?;
        loop {
            match Queue::new(Arc::clone(&device), shape, id) {
                Err(Reason::Memlock) => {
                    shape = Shape::with_ring(shape.ring / 2).ok_or(Reason::Memlock)?;
                }
                result => return result.map(|queue| (queue, shape)),
            }
        }
    }

    fn open(&mut self, name: DeviceName) -> Result<Arc<Device>, Reason> {
        self.0.retain(|device| device.strong_count() > 0);
        let mut open = self.0.iter().filter_map(Weak::upgrade);
        if let Some(device) = open.find(|device| device.name == name) {
            return Ok(device);
        }
        let device = Arc::new(Device::open(name)?);
        self.0.push(Arc::downgrade(&device));
        Ok(device)
    }
}
