//! What a program started from here would meet: settings, libraries, device files and limits.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io::ErrorKind;

use libloading::Library;
use rustix::process::{Resource, getrlimit};
use sdpx_core::config::{ProgramNames, Settings, variables};
use sdpx_core::transport::rdma;

use crate::doctor::finding::{Findings, Severity};
use crate::doctor::machine::Machine;
use crate::streams::kernel::Sockets;
use crate::{library, output};

pub fn check(machine: &Machine, findings: &mut Findings) {
    check_sdpx(findings);
    let accessible = check_device_files(machine, findings);
    check_verbs(machine, accessible, findings);
    check_memlock(findings);
}

fn check_sdpx(findings: &mut Findings) {
    let check = findings.check("library", "library");
    match library::path() {
        Ok(path) => check.ok(path.display()),
        Err(error) => check.error(format!("{error:#}"), "Or install sdpx from a package."),
    }

    // The settings of a listed program, whichever that is.
    let settings = Settings::load(&ProgramNames::new("", ""), false, &|name| {
        let value = std::env::var_os(name)?;
        match name {
            variables::APPS | variables::SDP_APPLICATIONS => {
                Some([value, ",*".into()].into_iter().collect())
            }
            _ => Some(value),
        }
    });
    for problem in &settings.problems {
        let cure = "Correct it. Until then every program runs on TCP.";
        (findings.check("settings", &problem.setting)).error(&problem.cause, cure);
    }

    let check = findings.check("shared-memory", "shared memory");
    match Sockets::dump() {
        Ok(_) => check.ok("available to streams within this host"),
        Err(error) => check.error(
            format!("the kernel does not say who holds a TCP socket: {error}"),
            "Run `modprobe tcp_diag`. In a sandbox, allow netlink sockets.",
        ),
    }
}

fn check_device_files(machine: &Machine, findings: &mut Findings) -> bool {
    let root = &machine.root;
    let mut nodes = root.children("sys/class/infiniband_verbs");
    nodes.push(root.join("sys/class/misc/rdma_cm"));
    let mut accessible = root.has("sys/class/infiniband_verbs");
    for node in nodes.iter().filter(|node| node.has("dev")) {
        let file = root.join("dev/infiniband").join(&node.name());
        let check = findings.check("device-file", file.path().display());
        let opened = std::fs::File::options()
            .read(true)
            .write(true)
            .open(file.path());
        accessible &= opened.is_ok();
        match opened {
            Ok(_) => check.ok("open to this user"),
            Err(error) if error.kind() == ErrorKind::NotFound => check.error(
                "missing",
                "Start udev. Give a container `--device /dev/infiniband`.",
            ),
            Err(error) => check.error(
                format!("this user cannot open it: {error}"),
                "Install rdma-core, whose udev rules open it to all users, or run \
                 `chmod a+rw /dev/infiniband/uverbs* /dev/infiniband/rdma_cm`.",
            ),
        }
    }
    accessible
}

fn check_verbs(machine: &Machine, accessible: bool, findings: &mut Findings) {
    const VERBS: &str = "libibverbs.so.1";
    let check = findings.check("rdma-library", VERBS);
    // SAFETY: this library's constructors ask nothing of their caller.
    let verbs = match unsafe { Library::new(VERBS) } {
        // The providers that it loads are never unloaded, so it must stay too.
        Ok(verbs) => std::mem::ManuallyDrop::new(verbs),
        Err(error) => {
            let cure = "Install it: `apt install libibverbs1 ibverbs-providers`.";
            return check.error(format!("cannot be loaded: {error}"), cure);
        }
    };
    check.ok("installed");

    // libibverbs also leaves out the devices whose files it cannot reach.
    let Some(driven) = accessible.then(|| driven_devices(&verbs)).flatten() else {
        return;
    };
    let names = machine.devices.iter().map(|device| device.node.name());
    for name in names.filter(|name| !driven.contains(name)) {
        findings.check("provider", name).error(
            "libibverbs has no provider for this device",
            "Install one: `apt install ibverbs-providers`.",
        );
    }
}

/// The devices for which libibverbs finds a provider.
fn driven_devices(verbs: &Library) -> Option<Vec<String>> {
    type Device = *mut c_void;
    // SAFETY: the signatures are those of ibv_get_device_list(3) and ibv_get_device_name(3). The list
    // has `count` entries, and it is never freed, so their names stay valid.
    unsafe {
        let list = verbs
            .get::<unsafe extern "C" fn(*mut c_int) -> *mut Device>(b"ibv_get_device_list")
            .ok()?;
        let name = verbs
            .get::<unsafe extern "C" fn(Device) -> *const c_char>(b"ibv_get_device_name")
            .ok()?;
        let mut count = 0;
        let devices = std::ptr::NonNull::new(list(&mut count))?;
        let names = (0..count as usize).map(|i| CStr::from_ptr(name(devices.add(i).read())));
        Some(
            names
                .map(|name| name.to_string_lossy().into_owned())
                .collect(),
        )
    }
}

fn check_memlock(findings: &mut Findings) {
    let limit = getrlimit(Resource::Memlock).current;
    let check = findings.check("memlock", "locked memory");
    let Some(limit) = limit else {
        return check.ok("unlimited");
    };
    let message = format!("limited to {}", output::size(limit));
    let (severity, effect) = match limit {
        _ if rdma::next_shape(0).is_err() => (Severity::Error, "too little for any RDMA link"),
        ..USUAL_MEMLOCK => (Severity::Warning, "which makes RDMA links small and few"),
        _ => return check.ok(message),
    };
    check.fault(
        severity,
        format!("{message}, {effect}"),
        "Raise it to 8 MiB or more: `* - memlock unlimited` in /etc/security/limits.conf, \
         LimitMEMLOCK=infinity in a systemd unit, or `--ulimit memlock=-1` for a container.",
    );
}

/// The kernel's default since Linux 5.16.
const USUAL_MEMLOCK: u64 = 8 << 20;
