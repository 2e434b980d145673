//! A real queue pair, with everything that belongs to it alone.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::sync::Arc;

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::bindings::*;
use super::fork::{Call, begin_call};
use super::owned::{Owned, Pages, Protected, errno_from, last_errno};
use super::{Broken, Completion, Device, Notify, POLL_BATCH, QueuePair, Shape, Write};
use crate::report::Reason;
use crate::transport::rdma::cm::{self, PathAttributes};
use crate::transport::rdma::reason_for;

/// The limit cannot be queried, so these are tried in turn. With the headers of a write, each of the
/// first three fills a whole number of 64-byte blocks on mlx4 and mlx5.
const INLINE_SIZES: [u32; 4] = [220, 92, 28, 0];
/// 4.096 µs times two to this power: 67 ms, well within the watchdog's patience. Some adapters
/// wait longer regardless, so the watchdog also nudges.
const LONGEST_ACK_TIMEOUT: u8 = 14;

/// Where a link may write in its peer's memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct RemoteRing {
    pub address: u64,
    pub key: u32,
}

struct Region {
    registration: Owned<ibv_mr>,
    pages: Pages,
}

impl Region {
    fn new(device: &Device, domain: &Owned<ibv_pd>, len: u32, access: u32) -> Result<Self, Reason> {
        let pages = Pages::new(len as usize).map_err(reason_for)?;
        let (verbs, start) = (device.library, pages.start().cast());
        // SAFETY: the pages outlive their registration, by the order of fields.
        let registration = unsafe {
            let region = verbs.ibv_reg_mr(domain.as_ptr(), start, pages.len(), access as c_int);
            Owned::new(region, verbs.ibv_dereg_mr)
        };
        match registration {
            Ok(registration) => Ok(Self {
                registration,
                pages,
            }),
            Err(Errno::NOMEM | Errno::PERM) => Err(Reason::Memlock),
            Err(errno) => Err(reason_for(errno)),
        }
    }

    #[inline]
    fn keys(&self) -> &ibv_mr {
        // SAFETY: the registration is alive, and libibverbs no longer writes to it.
        unsafe { &*self.registration.as_ptr() }
    }

    #[inline]
    fn part(&self, range: Range<u32>) -> *mut [u8] {
        assert!(range.start <= range.end && range.end as usize <= self.pages.len());
        let start = self.pages.start().wrapping_add(range.start as usize);
        std::ptr::slice_from_raw_parts_mut(start, range.len())
    }
}

/// The fields are in the order in which they must be destroyed.
pub struct Queue {
    pair: Owned<ibv_qp>,
    completions: Owned<ibv_cq>,
    _channel_fd: Protected,
    channel: Owned<ibv_comp_channel>,
    staging: Region,
    landing: Region,
    /// A domain for each link keeps one peer's key useless on the others.
    _domain: Owned<ibv_pd>,
    device: Arc<Device>,
    inline_limit: u32,
    remote: RemoteRing,
    /// A failure that was polled behind good completions.
    broken: Option<Broken>,
    /// Last, so that no fork sees the others half destroyed.
    teardown: Option<Call>,
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.teardown = begin_call().ok();
    }
}

impl Queue {
    /// A queue pair for the path of `id`, with its receives posted.
    pub fn new(device: Arc<Device>, shape: Shape, id: &cm::Id) -> Result<Self, Reason> {
        let _call = begin_call()?;
        let (verbs, context) = (device.library, device.context.as_ptr());
        // SAFETY: the context is open.
        let domain = unsafe { Owned::new(verbs.ibv_alloc_pd(context), verbs.ibv_dealloc_pd) }
            .map_err(reason_for)?;
        let writable = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
        let landing = Region::new(&device, &domain, shape.ring, writable)?;
        // Writable, so that no kernel can pin the shared page of zeroes in place of ours.
        let staging = Region::new(&device, &domain, shape.ring, IBV_ACCESS_LOCAL_WRITE)?;

        // SAFETY: each object is made from live ones. Both here and in `Self` it is dropped first.
        let create = || unsafe {
            let channel = verbs.ibv_create_comp_channel(context);
            let channel = Owned::new(channel, verbs.ibv_destroy_comp_channel)?;
            let channel_fd = Protected::new(&raw mut (*channel.as_ptr()).fd)?;
            fcntl_setfl(
                BorrowedFd::borrow_raw((*channel.as_ptr()).fd),
                OFlags::NONBLOCK,
            )?;
            // A failure flushes every request and receive, signalled or not.
            let entries = 2 * shape.depth as c_int;
            let vector = (*channel.as_ptr()).fd % (*context).num_comp_vectors.max(1);
            let completions =
                verbs.ibv_create_cq(context, entries, null_mut(), channel.as_ptr(), vector);
            let completions = Owned::new(completions, verbs.ibv_destroy_cq)?;
            let (pair, inline_limit) = create_pair(verbs, &domain, &completions, shape.depth)?;
            Ok((pair, inline_limit, completions, channel_fd, channel))
        };
        let (pair, inline_limit, completions, channel_fd, channel) =
            create().map_err(|errno| match errno {
                // Adapters count their queues as locked memory too.
                Errno::NOMEM if getrlimit(Resource::Memlock).current.is_some() => Reason::Memlock,
                errno => reason_for(errno),
            })?;
        let mut queue = Self {
            pair,
            completions,
            _channel_fd: channel_fd,
            channel,
            staging,
            landing,
            _domain: domain,
            device,
            inline_limit,
            remote: RemoteRing::default(),
            broken: None,
            teardown: None,
        };
        queue.enter(IBV_QPS_INIT, id).map_err(reason_for)?;
        (queue.post_receives(shape.depth)).map_err(|_| Reason::Resources)?;
        Ok(queue)
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { (*self.pair.as_ptr()).qp_num }
    }

    pub fn landing_ring(&self) -> RemoteRing {
        RemoteRing {
            address: self.landing.pages.start().addr() as u64,
            key: self.landing.keys().rkey,
        }
    }

    /// Makes it ready to send, once `id` knows the peer. Returns the peer's queue pair number.
    pub fn connect(&mut self, id: &cm::Id, remote: RemoteRing) -> Result<u32, Errno> {
        self.remote = remote;
        // Again, because the access rights are known only now.
        self.enter(IBV_QPS_INIT, id)?;
        let peer = self.enter(IBV_QPS_RTR, id)?.dest_qp_num;
        self.enter(IBV_QPS_RTS, id)?;
        Ok(peer)
    }

    fn enter(&mut self, state: ibv_qp_state, id: &cm::Id) -> Result<ibv_qp_attr, Errno> {
        let given = id.qp_attributes(state)?;
        let mut attributes = ibv_qp_attr {
            qp_state: state,
            path_mtu: given.path_mtu,
            rq_psn: given.rq_psn,
            sq_psn: given.sq_psn,
            dest_qp_num: given.dest_qp_num,
            // Whatever the peer asked for, it gets no reads and no atomics.
            qp_access_flags: given.qp_access_flags & IBV_ACCESS_REMOTE_WRITE,
            ah_attr: path(&given.ah_attr),
            pkey_index: given.pkey_index,
            min_rnr_timer: given.min_rnr_timer,
            port_num: given.port_num,
            // Zero would mean for ever.
            timeout: given.timeout.clamp(1, LONGEST_ACK_TIMEOUT),
            retry_cnt: given.retry_cnt,
            rnr_retry: given.rnr_retry,
            ..Default::default()
        };
        let mask = given.qp_attr_mask & !(IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE);
        let verbs = self.device.library;
        // SAFETY: the queue pair is alive, and the attributes outlast the call.
        match unsafe { verbs.ibv_modify_qp(self.pair.as_ptr(), &mut attributes, mask as c_int) } {
            0 => Ok(attributes),
            code => Err(errno_from(code)),
        }
    }

    /// The provider's data path, which libibverbs' header reaches through inline functions.
    #[inline]
    fn operations(&self) -> &ibv_context_ops {
        // SAFETY: the context is open, and its operations are set once when it is opened.
        unsafe { &(*self.device.context.as_ptr()).ops }
    }
}

/// # Safety
/// The result must be dropped before the domain and the completion queue.
unsafe fn create_pair(
    verbs: &Ibverbs,
    domain: &Owned<ibv_pd>,
    completions: &Owned<ibv_cq>,
    depth: u32,
) -> Result<(Owned<ibv_qp>, u32), Errno> {
    let mut result = Err(Errno::INVAL);
    for max_inline_data in INLINE_SIZES {
        let mut attributes = ibv_qp_init_attr {
            send_cq: completions.as_ptr(),
            recv_cq: completions.as_ptr(),
            cap: ibv_qp_cap {
                max_send_wr: depth,
                max_recv_wr: depth,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data,
            },
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        // SAFETY: the domain and the queue are alive, and the attributes outlast the call.
        let pair = unsafe {
            let pair = verbs.ibv_create_qp(domain.as_ptr(), &mut attributes);
            Owned::new(pair, verbs.ibv_destroy_qp)
        };
        result = pair.map(|pair| (pair, max_inline_data));
        if result.is_ok() {
            break;
        }
    }
    result
}

fn path(given: &PathAttributes) -> ibv_ah_attr {
    ibv_ah_attr {
        grh: ibv_global_route {
            dgid: ibv_gid {
                raw: given.grh.dgid,
            },
            flow_label: given.grh.flow_label,
            sgid_index: given.grh.sgid_index,
            hop_limit: given.grh.hop_limit,
            traffic_class: given.grh.traffic_class,
        },
        dlid: given.dlid,
        sl: given.sl,
        src_path_bits: given.src_path_bits,
        static_rate: given.static_rate,
        is_global: given.is_global,
        port_num: given.port_num,
    }
}

/// Providers read and write descriptors through libc, where `pthread_cancel` would unwind a
/// program's thread out of a half-posted request. Also keeps `errno`.
#[inline]
fn uncancellable<R>(call: impl FnOnce() -> R) -> R {
    crate::sys::contained(call).expect("C does not panic")
}

#[inline]
fn checked(call: &'static str, code: Option<c_int>) -> Result<(), Broken> {
    match code {
        Some(0) => Ok(()),
        Some(code) => Err(Broken::Call(call, errno_from(code))),
        None => Err(Broken::Call(call, Errno::NOSYS)),
    }
}

#[inline]
fn completion(entry: &ibv_wc) -> Result<Completion, Broken> {
    // After a failure, not even the opcode is valid.
    match (entry.status, entry.opcode) {
        (IBV_WC_SUCCESS, IBV_WC_RDMA_WRITE) => Ok(Completion::Sent(entry.wr_id)),
        (IBV_WC_SUCCESS, IBV_WC_RECV_RDMA_WITH_IMM) => {
            // SAFETY: both members of the union are plain integers.
            let immediate = unsafe { entry.__bindgen_anon_1.imm_data };
            Ok(Completion::Received(u32::from_be(immediate)))
        }
        (IBV_WC_SUCCESS, _) => Err(Broken::Opcode),
        (status, _) => Err(Broken::Status(status)),
    }
}

impl QueuePair for Queue {
    #[inline]
    fn inline_limit(&self) -> u32 {
        self.inline_limit
    }

    #[inline]
    fn staging(&mut self, range: Range<u32>) -> &mut [u8] {
        // SAFETY: the part lies in our mapping, which the adapter only reads.
        unsafe { &mut *self.staging.part(range) }
    }

    #[inline]
    fn landing(&self, range: Range<u32>) -> &[u8] {
        // SAFETY: the part lies in our mapping. An honest peer leaves it alone until it is
        // credited; against any other, callers copy bytes before they interpret them.
        unsafe { &*self.landing.part(range) }
    }

    #[inline]
    fn post_write(&mut self, write: Write) -> Result<(), Broken> {
        let mut source = ibv_sge {
            addr: self
                .staging
                .part(write.offset..write.offset + write.len)
                .addr() as u64,
            length: write.len,
            lkey: self.staging.keys().lkey,
        };
        let flag = |wanted: bool, flag: u32| if wanted { flag } else { 0 };
        let mut request = ibv_send_wr {
            wr_id: write.signal.unwrap_or(0),
            sg_list: &mut source,
            // Adapters take an entry of length zero to mean 2 GiB.
            num_sge: c_int::from(write.len > 0),
            opcode: match write.immediate {
                Some(_) => IBV_WR_RDMA_WRITE_WITH_IMM,
                None => IBV_WR_RDMA_WRITE,
            },
            send_flags: flag(write.signal.is_some(), IBV_SEND_SIGNALED)
                | flag(write.immediate.is_some(), IBV_SEND_SOLICITED)
                | flag(write.inline, IBV_SEND_INLINE),
            ..Default::default()
        };
        request.__bindgen_anon_1.imm_data = write.immediate.unwrap_or(0).to_be();
        request.wr.rdma.remote_addr = self.remote.address.wrapping_add(write.offset.into());
        request.wr.rdma.rkey = self.remote.key;
        // SAFETY: the request and its source outlast the call, and the bytes lie in registered memory.
        let post = |post: unsafe extern "C" fn(_, _, _) -> _| unsafe {
            post(
                self.pair.as_ptr(),
                &raw mut request,
                std::ptr::from_mut(&mut null_mut()),
            )
        };
        let code = uncancellable(|| self.operations().post_send.map(post));
        checked("ibv_post_send", code)
    }

    fn post_receives(&mut self, count: u32) -> Result<(), Broken> {
        // A write with immediate takes a receive but no buffer.
        let mut chain = [ibv_recv_wr::default(); 32];
        let mut left = count as usize;
        while left > 0 {
            let len = left.min(chain.len());
            left -= len;
            let first = chain.as_mut_ptr();
            // SAFETY: the indices lie in the chain, which outlasts the call.
            let post = |post: unsafe extern "C" fn(_, _, _) -> _| unsafe {
                for index in 1..len {
                    (*first.add(index - 1)).next = first.add(index);
                }
                (*first.add(len - 1)).next = null_mut();
                post(
                    self.pair.as_ptr(),
                    first,
                    std::ptr::from_mut(&mut null_mut()),
                )
            };
            checked("ibv_post_recv", self.operations().post_recv.map(post))?;
        }
        Ok(())
    }

    #[inline]
    fn poll(&mut self, completions: &mut [Completion; POLL_BATCH]) -> Result<usize, Broken> {
        if let Some(broken) = self.broken {
            return Err(broken);
        }
        let mut entries = [MaybeUninit::<ibv_wc>::uninit(); POLL_BATCH];
        let (queue, first) = (self.completions.as_ptr(), entries.as_mut_ptr().cast());
        let poll = self.operations().poll_cq;
        // SAFETY: the queue is alive, and there is room for as many entries as we ask for.
        let count = poll.map_or(-1, |poll| unsafe {
            poll(queue, POLL_BATCH as c_int, first)
        });
        let count = usize::try_from(count).map_err(|_| Broken::Call("ibv_poll_cq", Errno::IO))?;
        for (index, entry) in entries[..count].iter().enumerate() {
            // SAFETY: the provider has filled the entry as far as its status promises.
            match completion(unsafe { entry.assume_init_ref() }) {
                Ok(completion) => completions[index] = completion,
                Err(broken) => {
                    self.broken = Some(broken);
                    return if index == 0 { Err(broken) } else { Ok(index) };
                }
            }
        }
        Ok(count)
    }

    fn arm(&mut self, notify: Notify) -> Result<(), Broken> {
        let (queue, solicited_only) = (self.completions.as_ptr(), notify == Notify::Received);
        let arm = self.operations().req_notify_cq;
        // SAFETY: the queue is alive.
        let code = uncancellable(|| arm.map(|arm| unsafe { arm(queue, solicited_only.into()) }));
        checked("ibv_req_notify_cq", code)
    }

    fn take_event(&mut self) -> Result<bool, Broken> {
        let verbs = self.device.library;
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel is alive, and its only queue is ours. An event that is not
        // acknowledged would hang the queue's destruction.
        let taken = uncancellable(|| unsafe {
            match verbs.ibv_get_cq_event(self.channel.as_ptr(), &mut queue, &mut context) {
                0 => verbs.ibv_ack_cq_events(queue, 1),
                _ => return Err(last_errno()),
            }
            Ok(())
        });
        match taken {
            Ok(()) => Ok(true),
            Err(Errno::AGAIN | Errno::INTR) => Ok(false),
            Err(errno) => Err(Broken::Call("ibv_get_cq_event", errno)),
        }
    }

    fn halt(&mut self) {
        let mut attributes = ibv_qp_attr {
            qp_state: IBV_QPS_ERR,
            ..Default::default()
        };
        let (verbs, mask) = (self.device.library, IBV_QP_STATE as c_int);
        // SAFETY: the queue pair is alive, and the attributes outlast the call. It fails only where
        // the device has gone, which halts it too.
        uncancellable(|| unsafe { verbs.ibv_modify_qp(self.pair.as_ptr(), &mut attributes, mask) });
    }

    fn event_fd(&self) -> RawFd {
        // SAFETY: the channel is alive.
        unsafe { (*self.channel.as_ptr()).fd }
    }
}
