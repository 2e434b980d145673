//! The exported libc names. Each hands its arguments and the real function to `sdpx_core::api`.

#[cfg(not(all(target_os = "linux", target_env = "gnu", target_arch = "x86_64")))]
compile_error!("the preload library needs Linux, glibc and x86-64");

#[macro_use]
mod hook;

mod descriptors;
mod io;
mod processes;
mod raw;
mod sockets;
mod waits;

use sdpx_core::api;

/// The program's allocator may call the hooks, and its signal handlers may interrupt it.
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn start() {
        processes::register_fork_handlers();
        api::lifecycle::start();
    }
    start
};

/// Runs after the program's own `atexit` handlers and destructors.
#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = {
    extern "C" fn end() {
        api::processes::before_exit();
    }
    end
};
