//! RDMA between the lab's guests when things go wrong: faults, scarce resources, impostors and load.

mod load;
mod paths;
mod peers;
mod resources;
mod rig;
mod trust;
