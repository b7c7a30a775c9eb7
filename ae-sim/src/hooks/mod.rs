//! Definitions of libc's functions, which receive the calls of the whole executable.
//!
//! Each hook forwards to libc at once, unless a host's code is running on its thread. The context is removed
//! while a hook runs, so the hook's own calls reach libc too.

/// Declares `$resolver`, which returns libc's own definition of `$name`.
macro_rules! declare_resolver {
    ($resolver:ident, $name:ident, $type:ty) => {
        fn $resolver() -> $type {
            use std::sync::atomic::{AtomicPtr, Ordering};

            static ADDRESS: AtomicPtr<libc::c_void> = AtomicPtr::new(std::ptr::null_mut());
            // Resolved before `main`, since `dlsym` is not safe in a signal handler or after a fork.
            #[used]
            #[unsafe(link_section = ".init_array")]
            static INITIALIZER: extern "C" fn() = {
                extern "C" fn initialize() {
                    resolve();
                }
                initialize
            };
            #[cold]
            fn resolve() -> *mut libc::c_void {
                let name = concat!(stringify!($name), "\0");
                // SAFETY: `name` ends with a NUL.
                let address = unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()) };
                ADDRESS.store(address, Ordering::Relaxed);
                address
            }

            let mut address = ADDRESS.load(Ordering::Relaxed);
            if address.is_null() {
                address = resolve();
                assert!(!address.is_null(), "libc has no function {}", stringify!($name));
            }
            // SAFETY: `$type` is the C signature of `$name`.
            unsafe { std::mem::transmute::<*mut libc::c_void, $type>(address) }
        }
    };
}

/// Defines a hook under each of its names. In a host it evaluates the body, an `Option` of the return type, and
/// forwards the call if that is `None`.
macro_rules! define_hooks {
    ($(fn [$($name:ident),+] $parameters:tt -> $output:ty = |$context:pat_param| $body:expr;)+) => {
        $($(define_hooks!(@define $name $parameters $output, $context, $body);)+)+
    };
    (@define $name:ident ($($parameter:ident: $type:ty),*) $output:ty, $context:pat_param, $body:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameter: $type),*) -> $output {
            declare_resolver!(get_original, $name, unsafe extern "C" fn($($type),*) -> $output);
            // SAFETY: a body uses its arguments only as libc's function would, so the caller's duty covers it.
            #[allow(unused_unsafe)]
            let result = $crate::process::with_context(|$context| unsafe { $body }).flatten();
            match result {
                Some(result) => result,
                // SAFETY: the arguments are the caller's.
                None => unsafe { get_original()($($parameter),*) },
            }
        }
    };
}

mod aws_lc;
mod disk_access;

mod file_calls;

mod directories;
mod entropy;
mod escapes;
mod files;
mod time;
mod waits;

mod startup;
mod syscall;

use std::io;

use nix::errno::Errno;

pub(crate) use entropy::seed_test_thread;

/// Converts `result` to C's convention: -1 and `errno` on failure.
fn to_c_result<T: From<i8>>(result: io::Result<T>) -> T {
    result.unwrap_or_else(|error| {
        Errno::set_raw(error.raw_os_error().unwrap_or(libc::EIO));
        T::from(-1)
    })
}

/// Converts the result of a C function, which must be the last one called, to Rust's convention.
fn from_c_result(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

fn fail_with<T: From<i8>>(errno: i32) -> T {
    to_c_result(Err(io::Error::from_raw_os_error(errno)))
}
