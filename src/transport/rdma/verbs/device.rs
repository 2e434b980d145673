//! libibverbs, opened on first need, and the adapters that it opens.

use std::ffi::{CStr, c_int};

use once_cell::race::OnceBox;
use rustix::fs::{Access, AtFlags, CWD, accessat};

use super::bindings::{IBV_TRANSPORT_IB, Ibverbs, ibv_context, ibv_device};
use super::fork::{Call, OpenDevice, begin_call};
use super::owned::{Owned, Protected};
use crate::report::Reason;
use crate::transport::rdma::cm::DeviceName;
use crate::transport::rdma::reason_for;

const NAME: &str = "libibverbs.so.1";

/// Holds only code addresses, so a forked child may use it. Never unloaded.
static LIBRARY: OnceBox<Ibverbs> = OnceBox::new();

fn library() -> Result<&'static Ibverbs, Reason> {
    LIBRARY.get_or_try_init(|| {
        // SAFETY: the bindings describe this library, whose constructors ask nothing of us.
        let library = unsafe { Ibverbs::new(NAME) }.map_err(|error| {
            log::debug!("cannot load libibverbs: {error}");
            Reason::NoRdmaLibraries
        })?;
        // Protects the provider's own queues on kernels that need it. It fails only if the program
        // has registered memory already, and then the choice was the program's.
        // SAFETY: the call has no arguments.
        unsafe { library.ibv_fork_init() };
        Ok(Box::new(library))
    })
}

/// Calls `visit` with the adapters that have a provider.
fn with_devices<R>(visit: impl FnOnce(&[*mut ibv_device]) -> R) -> Result<R, Reason> {
    let _call = begin_call()?;
    let library = library()?;
    let mut count = 0;
    // SAFETY: a list that is not null has `count` entries, and lasts until it is freed.
    unsafe {
        let list = library.ibv_get_device_list(&mut count);
        if list.is_null() {
            return Err(Reason::NoRdmaDevice);
        }
        let result = visit(std::slice::from_raw_parts(list, count as usize));
        library.ibv_free_device_list(list);
        Ok(result)
    }
}

/// The kernel's number for a device. rdma-core tells it since version 30.
///
/// # Safety
/// The device is in a live list.
unsafe fn index_of(device: *mut ibv_device) -> Option<u32> {
    type GetIndex = unsafe extern "C" fn(*mut ibv_device) -> c_int;
    // SAFETY: the library is loaded already, and this is the call's signature.
    unsafe {
        let library = libloading::Library::new(NAME).ok()?;
        let call = library.get::<GetIndex>(b"ibv_get_device_index\0").ok()?;
        call(device).try_into().ok()
    }
}

/// Does the slow part of opening a first device: loading libibverbs and its providers.
/// [`Device::open`] reports a failure.
pub fn load_library() {
    let _ = with_devices(|_| ());
}

pub fn is_library_loaded() -> bool {
    LIBRARY.get().is_some()
}

/// An open adapter. While one exists, the kernel may be unable to remove the device.
pub struct Device {
    pub name: DeviceName,
    pub(super) library: &'static Ibverbs,
    _descriptors: [Protected; 2],
    pub(super) context: Owned<ibv_context>,
    _count: OpenDevice,
    /// Last, so that no fork sees the others half destroyed.
    teardown: Option<Call>,
}

impl Drop for Device {
    fn drop(&mut self) {
        self.teardown = begin_call().ok();
    }
}

impl Device {
    pub fn open(name: DeviceName) -> Result<Self, Reason> {
        let _call = begin_call()?;
        let library = library()?;
        // SAFETY: the devices are valid while the list is, and an opened one for as long as its
        // context. The context outlives the protection of its descriptors, by the order of fields.
        with_devices(|devices| unsafe {
            let is_named = |&device: &*mut ibv_device| {
                // Virtual functions can share a GUID, so the index decides where both sides know it.
                let index = index_of(device);
                library.ibv_get_device_guid(device) == name.guid
                    && index.zip(name.index).is_none_or(|(a, b)| a == b)
            };
            // The kernel knows the device, so what is missing is its provider.
            let device = (devices.iter().copied().find(is_named)).ok_or(Reason::NoRdmaLibraries)?;
            if (*device).transport_type != IBV_TRANSPORT_IB {
                return Err(Reason::Iwarp);
            }
            // libibverbs would wait seconds for the file to appear, and then lose the cause.
            let file = CStr::from_ptr((*device).dev_name.as_ptr()).to_string_lossy();
            accessat(
                CWD,
                format!("/dev/infiniband/{file}"),
                Access::READ_OK | Access::WRITE_OK,
                AtFlags::EACCESS,
            )
            .map_err(reason_for)?;
            let context = Owned::new(library.ibv_open_device(device), library.ibv_close_device)
                .map_err(reason_for)?;
            let raw = context.as_ptr();
            let descriptors = [
                Protected::new(&raw mut (*raw).cmd_fd).map_err(reason_for)?,
                Protected::new(&raw mut (*raw).async_fd).map_err(reason_for)?,
            ];
            Ok(Self {
                name,
                library,
                _descriptors: descriptors,
                context,
                _count: OpenDevice::count(),
                teardown: None,
            })
        })?
    }
}
