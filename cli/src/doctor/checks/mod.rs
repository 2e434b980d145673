//! The checks of one host.

mod devices;
mod interfaces;
mod kernel_users;
mod ports;
mod process;
mod rate;
mod stability;
#[cfg(test)]
mod tests;

use std::time::Duration;

use super::finding::Findings;
use super::machine::Machine;

/// What concerns this process: its libraries, limits and rights.
pub use process::check as of_process;

/// What a host's files tell, with its ports watched for `watch`.
pub fn of_files(machine: &Machine, watch: Duration, findings: &mut Findings) {
    let watched = stability::Watch::run(machine, watch);
    devices::check_kernel(machine, findings);
    for device in &machine.devices {
        devices::check(device, findings);
        for port in &device.ports {
            ports::check(machine, port, findings);
            if port.is_active() {
                rate::check(device, port, findings);
                interfaces::check(machine, device, port, findings);
            }
        }
    }
    watched.conclude(findings);
    kernel_users::check(machine, findings);
}
