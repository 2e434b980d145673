//! Turns a program's TCP sockets into SMC sockets. Debian 12 does not ship `smc_run`, which does this.

use libc::{AF_INET, AF_INET6, IPPROTO_TCP, SOCK_CLOEXEC, SOCK_NONBLOCK, SOCK_STREAM, c_int};

const AF_SMC: c_int = 43;
const SMCPROTO_SMC: c_int = 0;
const SMCPROTO_SMC6: c_int = 1;

#[unsafe(no_mangle)]
pub extern "C" fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    let (family, protocol) = match (family, kind & !(SOCK_CLOEXEC | SOCK_NONBLOCK), protocol) {
        (AF_INET, SOCK_STREAM, 0 | IPPROTO_TCP) => (AF_SMC, SMCPROTO_SMC),
        (AF_INET6, SOCK_STREAM, 0 | IPPROTO_TCP) => (AF_SMC, SMCPROTO_SMC6),
        _ => (family, protocol),
    };
    // SAFETY: this system call takes no pointer.
    unsafe { libc::syscall(libc::SYS_socket, family, kind, protocol) as c_int }
}
