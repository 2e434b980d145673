//! `poll`, `select` and `epoll`.

use std::ffi::c_int;
use std::ptr::null;

use libc::{epoll_event, fd_set, nfds_t, pollfd, sigset_t, timespec, timeval};
use sdpx_core::api::waits::{self, from_milliseconds, from_timespec, polls_ours};

/// Too small an array goes to libc, which ends the program.
fn fits(count: nfds_t, room: usize) -> bool {
    count as usize <= room / size_of::<pollfd>()
}

guarded_hooks! {
    fn [poll | __poll](fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int where polls_ours(fds, count) =>
        |own| waits::poll(fds, count, from_milliseconds(timeout), null(), own);
    fn [ppoll](fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int where polls_ours(fds, count) =>
        |own| waits::poll(fds, count, from_timespec(timeout), mask, own);
    fn [__poll_chk](fds: *mut pollfd, count: nfds_t, timeout: c_int, room: usize) -> c_int where fits(count, room) && polls_ours(fds, count) =>
        |own| waits::poll(fds, count, from_milliseconds(timeout), null(), own);
    fn [__ppoll_chk](fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t, room: usize) -> c_int where fits(count, room) && polls_ours(fds, count) =>
        |own| waits::poll(fds, count, from_timespec(timeout), mask, own);
}

hooks! {
    fn [select | __select](count: c_int, reads: *mut fd_set, writes: *mut fd_set, exceptions: *mut fd_set, timeout: *mut timeval) -> c_int =
        |_, next| waits::select(count, [reads, writes, exceptions], timeout, |count| next(count, reads, writes, exceptions, timeout));
    fn [pselect](count: c_int, reads: *mut fd_set, writes: *mut fd_set, exceptions: *mut fd_set, timeout: *const timespec, mask: *const sigset_t) -> c_int =
        |_, next| waits::pselect(count, [reads, writes, exceptions], timeout, mask, |count| next(count, reads, writes, exceptions, timeout, mask));

    fn [epoll_create | epoll_create1](argument: c_int) -> c_int = |own, _| waits::epoll_created(own());
    fn [epoll_ctl](set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int =
        |own, _| waits::epoll_control(set, operation, fd, event, own);
    fn [epoll_wait](set: c_int, events: *mut epoll_event, count: c_int, timeout: c_int) -> c_int =
        |own, _| waits::epoll_wait(set, events, count, from_milliseconds(timeout), null(), own);
    fn [epoll_pwait](set: c_int, events: *mut epoll_event, count: c_int, timeout: c_int, mask: *const sigset_t) -> c_int =
        |own, _| waits::epoll_wait(set, events, count, from_milliseconds(timeout), mask, own);
    fn [epoll_pwait2](set: c_int, events: *mut epoll_event, count: c_int, timeout: *const timespec, mask: *const sigset_t) -> c_int =
        |own, _| waits::epoll_wait(set, events, count, from_timespec(timeout), mask, own);
}
