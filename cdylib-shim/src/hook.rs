//! The ways to export a libc name.

/// Exports each function under all of its names. In the body, `own` calls the next definition
/// with the same arguments, and `next` with others.
///
/// A variadic function's integer arguments arrive where fixed ones would, so it is declared with
/// as many as it can have.
macro_rules! hooks {
    ($(fn [$($name:ident)|+] $arguments:tt -> $result:ty = |$own:pat_param, $next:pat_param| $body:expr;)*) => {
        $($(hooks!(@one $name $arguments -> $result = |$own, $next| $body);)+)*
    };
    (@one $name:ident ($($argument:ident: $kind:ty),*) -> $result:ty = |$own:pat_param, $next:pat_param| $body:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $kind),*) -> $result {
            // SAFETY: the signature is libc's, and the program vouches for the arguments as it
            // would to libc.
            unsafe {
                let next = |$($argument),*| sdpx_core::next_function!($name: fn($($kind),*) -> $result)($($argument),*);
                let ($own, $next) = (|| next($($argument),*), next);
                $body
            }
        }
    };
}

/// As `hooks!`, for calls that concern sdpx only if a condition holds. Any other call is a jump:
/// each return after a system call is a mispredicted branch.
macro_rules! guarded_hooks {
    ($(fn [$($name:ident)|+] $arguments:tt -> $result:ty where $is_ours:expr => |$own:pat_param| $body:expr;)*) => {
        $($(guarded_hooks!(@one $name $arguments -> $result where $is_ours => |$own| $body);)+)*
    };
    (@one $name:ident ($($argument:ident: $kind:ty),*) -> $result:ty where $is_ours:expr => |$own:pat_param| $body:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $kind),*) -> $result {
            #[inline(always)]
            unsafe fn next($($argument: $kind),*) -> $result {
                // SAFETY: as in `hooks!`.
                unsafe { sdpx_core::next_function!($name: fn($($kind),*) -> $result)($($argument),*) }
            }
            #[inline(never)]
            unsafe extern "C-unwind" fn ours($($argument: $kind),*) -> $result {
                // SAFETY: as in `hooks!`.
                unsafe {
                    let $own = || next($($argument),*);
                    $body
                }
            }
            // SAFETY: as in `hooks!`.
            unsafe { if $is_ours { ours($($argument),*) } else { next($($argument),*) } }
        }
    };
}

/// As `guarded_hooks!`, for calls whose first argument must be one of sdpx's sockets.
macro_rules! socket_hooks {
    ($(fn $names:tt ($fd:ident $($rest:tt)*) -> $result:ty = |$own:pat_param| $body:expr;)*) => {
        guarded_hooks! {
            $(fn $names ($fd $($rest)*) -> $result where sdpx_core::api::is_socket($fd) => |$own| $body;)*
        }
    };
}

/// Exports functions with any number of arguments. Each calls `$before` with its first and third
/// arguments, restores the registers, and jumps to the next definition.
macro_rules! variadic_hooks {
    ($($name:ident)|+ => $before:expr) => {$(
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            extern "C" fn before(first: std::ffi::c_int, _second: usize, third: std::ffi::c_int) -> *mut std::ffi::c_void {
                $before(first, third);
                sdpx_core::next_symbol!($name)
            }
            // Seven pushes after the return address leave the stack aligned.
            std::arch::naked_asm!(
                "push rax", "push rdi", "push rsi", "push rdx", "push rcx", "push r8", "push r9",
                "sub rsp, 128",
                ".irp n,0,1,2,3,4,5,6,7", "movups [rsp + 16 * \\n], xmm\\n", ".endr",
                "call {before}",
                "mov r11, rax",
                ".irp n,0,1,2,3,4,5,6,7", "movups xmm\\n, [rsp + 16 * \\n]", ".endr",
                "add rsp, 128",
                "pop r9", "pop r8", "pop rcx", "pop rdx", "pop rsi", "pop rdi", "pop rax",
                "jmp r11",
                before = sym before,
            )
        }
    )+};
}
