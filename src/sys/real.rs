//! The libc functions behind the hooks, and `errno`.

use std::ffi::{CStr, c_int, c_long, c_void};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use rustix::io::Errno;

/// The next definition of a symbol after ours. Hooks can run before any constructor, so it is
/// looked up on first use unless [`look_up_all`] has run.
pub struct NextSymbol {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl NextSymbol {
    /// `name` ends in a NUL.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            panic!("a symbol's name ends in a NUL")
        };
        Self {
            name,
            address: AtomicPtr::new(std::ptr::null_mut()),
        }
    }

    #[inline]
    pub fn address(&self) -> *mut c_void {
        let address = self.address.load(Ordering::Relaxed);
        if address.is_null() {
            self.look_up()
        } else {
            address
        }
    }

    #[cold]
    fn look_up(&self) -> *mut c_void {
        extern "C" fn missing() -> c_long {
            set_errno(libc::ENOSYS);
            -1
        }
        // SAFETY: the name is a C string.
        let found = unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr()) };
        let address = if found.is_null() {
            missing as *mut c_void
        } else {
            found
        };
        self.address.store(address, Ordering::Relaxed);
        address
    }
}

/// Looks up every symbol now. A later `dlsym` could wait for ever for the loader's lock, run in a
/// signal handler, or wipe the program's `dlerror`.
pub fn look_up_all() {
    unsafe extern "C" {
        static __start_sdpx_symbols: u8;
        static __stop_sdpx_symbols: u8;
    }
    let (start, end) = (
        &raw const __start_sdpx_symbols,
        &raw const __stop_sdpx_symbols,
    );
    let count = (end as usize - start as usize) / size_of::<NextSymbol>();
    // SAFETY: the linker marks the bounds of a section that holds only `next_symbol!` statics.
    for symbol in unsafe { std::slice::from_raw_parts(start.cast::<NextSymbol>(), count) } {
        symbol.address();
    }
    // SAFETY: no preconditions. The second call frees the message about a symbol that libc lacks.
    unsafe { (libc::dlerror(), libc::dlerror()) };
}

/// The address of a symbol's next definition.
#[macro_export]
macro_rules! next_symbol {
    ($name:ident) => {{
        #[used]
        #[unsafe(link_section = "sdpx_symbols")]
        static NEXT: $crate::sys::real::NextSymbol =
            $crate::sys::real::NextSymbol::new(concat!(stringify!($name), "\0"));
        NEXT.address()
    }};
}

/// The next definition of a libc function, as a pointer of the given signature.
#[macro_export]
macro_rules! next_function {
    ($name:ident: fn($($argument:ty),*) -> $result:ty) => {
        std::mem::transmute::<*mut std::ffi::c_void, unsafe extern "C-unwind" fn($($argument),*) -> $result>($crate::next_symbol!($name))
    };
}

/// # Safety
/// As `sigaction`.
pub unsafe fn sigaction(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    // SAFETY: the signature is libc's, and the caller vouches for the arguments.
    unsafe {
        next_function!(sigaction: fn(c_int, *const libc::sigaction, *mut libc::sigaction) -> c_int)(
            signal, new, old,
        )
    }
}

/// # Safety
/// As the system call.
#[inline]
pub unsafe fn syscall(
    number: c_long,
    a: c_long,
    b: c_long,
    c: c_long,
    d: c_long,
    e: c_long,
    f: c_long,
) -> c_long {
    // SAFETY: libc's `syscall` reads six integer arguments; the caller vouches for them.
    unsafe {
        next_function!(syscall: fn(c_long, c_long, c_long, c_long, c_long, c_long, c_long) -> c_long)(
            number, a, b, c, d, e, f,
        )
    }
}

#[inline]
pub fn errno() -> c_int {
    // SAFETY: libc returns this thread's `errno`.
    unsafe { *libc::__errno_location() }
}

#[inline]
pub fn set_errno(value: c_int) {
    // SAFETY: libc returns this thread's `errno`.
    unsafe { *libc::__errno_location() = value }
}

/// A C call's count or error, with `errno` left as it was.
#[inline(always)]
pub fn checked<T: TryInto<usize>>(call: impl FnOnce() -> T) -> Result<usize, Errno> {
    let before = errno();
    call().try_into().map_err(|_| {
        let error = Errno::from_raw_os_error(errno());
        set_errno(before);
        error
    })
}

pub const CANCEL_DISABLE: c_int = 1;
pub const CANCEL_ASYNCHRONOUS: c_int = 1;

unsafe extern "C-unwind" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
    fn pthread_setcanceltype(kind: c_int, old: *mut c_int) -> c_int;
    safe fn pthread_testcancel();
}

static IS_CANCELLING: AtomicBool = AtomicBool::new(false);

/// Comes before every `pthread_cancel`.
pub fn note_cancellation() {
    IS_CANCELLING.store(true, Ordering::SeqCst);
}

/// Acts on a pending `pthread_cancel`, as the real call would have.
#[inline]
pub fn test_cancel() {
    if IS_CANCELLING.load(Ordering::Relaxed) {
        pthread_testcancel();
    }
}

pub fn set_cancel_state(state: c_int) -> c_int {
    let mut old = 0;
    // SAFETY: `old` is valid for the call.
    unsafe { pthread_setcancelstate(state, &raw mut old) };
    old
}

#[inline]
pub(super) fn set_cancel_type(kind: c_int) -> c_int {
    let mut old = 0;
    // SAFETY: `old` is valid for the call.
    unsafe { pthread_setcanceltype(kind, &raw mut old) };
    old
}
