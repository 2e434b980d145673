//! An InfiniBand link's width and speed, against what its adapter can do.

use crate::doctor::finding::Findings;
use crate::doctor::sysfs::{Device, Port};

/// Gbit/s of data on one lane. Up to QDR the encoding is 8b/10b; FDR's is 64b/66b at 14.0625 Gbaud;
/// FDR10, EDR and later are named for what is left after theirs.
const SPEEDS: [(&str, f64); 9] = [
    ("SDR", 2.0),
    ("DDR", 4.0),
    ("QDR", 8.0),
    ("FDR10", 10.0),
    ("FDR", 14.0625 * 64.0 / 66.0),
    ("EDR", 25.0),
    ("HDR", 50.0),
    ("NDR", 100.0),
    ("XDR", 200.0),
];

/// The slowest and fastest speeds at which each family of adapters was sold, by PCI vendor and
/// device. sysfs shows only the speed in use.
fn family_speeds(device: &Device) -> Option<(&'static str, &'static str)> {
    let id = |attribute| device.node.number(attribute);
    Some(match (id("device/vendor")?, id("device/device")?) {
        (0x15b3, 0x634a | 0x6732) => ("DDR", "DDR"),
        (0x15b3, 0x673c | 0x6746) | (0x1077, 0x7322) => ("QDR", "QDR"),
        (0x15b3, 0x1003 | 0x1007) => ("QDR", "FDR"),
        (0x15b3, 0x1011) => ("FDR", "FDR"),
        (0x15b3, 0x1013) => ("FDR", "EDR"),
        (0x15b3, 0x1017 | 0x1019) => ("EDR", "EDR"),
        (0x15b3, 0x101b) => ("EDR", "HDR"),
        (0x15b3, 0x1021) => ("HDR", "NDR"),
        _ => return None,
    })
}

fn lane_rate(speed: &str) -> Option<f64> {
    let (_, rate) = SPEEDS.iter().find(|(name, _)| *name == speed)?;
    Some(*rate)
}

/// Reads "40 Gb/sec (4X QDR)". Older kernels leave out "SDR".
fn parse(text: &str) -> Option<(u32, &str)> {
    let (_, link) = text.strip_suffix(')')?.split_once('(')?;
    let (lanes, speed) = link.split_once('X')?;
    let speed = speed.strip_prefix(' ').unwrap_or("SDR");
    Some((lanes.parse().ok()?, speed))
}

pub fn check(device: &Device, port: &Port, findings: &mut Findings) {
    let Some(text) = port.node.text("rate").filter(|_| !device.is_software()) else {
        return;
    };
    let check = findings.check("link-rate", port);
    // On Ethernet the width and speed are made up to fit the rate.
    let link = parse(&text).filter(|_| port.is_infiniband());
    let Some((lanes, speed, lane)) =
        link.and_then(|(n, speed)| Some((n, speed, lane_rate(speed)?)))
    else {
        return check.ok(text.split(" (").next().unwrap_or(&text));
    };
    let usable = (f64::from(lanes) * lane * 10.0).round() / 10.0;
    let link = format!("{lanes}X {speed}, {usable} Gbit/s usable");
    let below = |other| Some(lane) < lane_rate(other);
    let cure = "A link runs at the best that both ends and the cable can do. If they can do more, \
                reseat or replace the cable, and see what `ibportstate` shows as enabled.";
    // From HDR on, split cables give two lanes by design.
    let full_width = if below("HDR") { 4 } else { 2 };
    match family_speeds(device) {
        _ if lanes < full_width => {
            check.warning(format!("{link}: the link fell back from 4X"), cure);
        }
        Some((slowest, fastest)) if below(slowest) => {
            check.warning(
                format!("{link}: this kind of adapter does up to {fastest}"),
                cure,
            );
        }
        Some((_, fastest)) if below(fastest) => {
            check.note(format!("{link}: some of these adapters do {fastest}"), cure);
        }
        _ => check.ok(link),
    }
}
