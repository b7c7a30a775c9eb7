//! The hook for `syscall`, through which std and others make calls that older versions of glibc lack.

use std::ptr::with_exposed_provenance_mut as to_pointer;

use libc::{c_int, c_long, c_uint};

use super::entropy::fill_simulated;
use super::waits::wait_on_futex;
use crate::process::with_context;

/// Returns `None` for a call that is to be forwarded.
///
/// # Safety
/// `arguments` must be valid for the system call `number`.
unsafe fn simulate_syscall(number: c_long, arguments: [usize; 6]) -> Option<c_long> {
    let [first, second, third, fourth, fifth, sixth] = arguments;
    let is_in_host = || with_context(|_| ()).is_some();
    // SAFETY: each arm passes the arguments on with the types that the system call has. The libc functions
    // are themselves hooks.
    unsafe {
        match number {
            libc::SYS_futex => with_context(|context| {
                let timeout = to_pointer(fourth);
                wait_on_futex(context, to_pointer(first), second as c_int, third as u32, timeout)
            })?,
            libc::SYS_getrandom => {
                fill_simulated(to_pointer(first), second).then_some(second as c_long)
            }
            libc::SYS_fsync | libc::SYS_fdatasync if is_in_host() => {
                Some(libc::fsync(first as c_int).into())
            }
            libc::SYS_renameat2 if is_in_host() => {
                let (from, to) = (to_pointer(second), to_pointer(fourth));
                Some(
                    libc::renameat2(first as c_int, from, third as c_int, to, fifth as c_uint)
                        .into(),
                )
            }
            libc::SYS_copy_file_range if is_in_host() => {
                let (input, output) = (first as c_int, third as c_int);
                let (input_offset, output_offset) = (to_pointer(second), to_pointer(fourth));
                let flags = sixth as c_uint;
                Some(
                    libc::copy_file_range(input, input_offset, output, output_offset, fifth, flags)
                        as c_long,
                )
            }
            _ => None,
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn syscall(number: c_long, mut list: ...) -> c_long {
    declare_resolver!(get_original, syscall, unsafe extern "C" fn(c_long, ...) -> c_long);
    // SAFETY: as glibc's own function does, this reads six words whatever the call. Those that the caller has
    // not passed come from registers or from its stack frame, and are ignored.
    unsafe {
        let arguments = [(); 6].map(|()| list.next_arg::<usize>());
        if let Some(result) = simulate_syscall(number, arguments) {
            return result;
        }
        let [first, second, third, fourth, fifth, sixth] = arguments;
        get_original()(number, first, second, third, fourth, fifth, sixth)
    }
}
