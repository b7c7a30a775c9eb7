//! sendfile and splice have no `MSG_NOSIGNAL`, so on Linux SIGPIPE is blocked during the call and then consumed.

use std::{io, mem, ptr};

/// Calls `write`, which writes up to `len` bytes, and discards any SIGPIPE that it raises.
pub(super) fn suppress_sigpipe(
    len: usize,
    write: impl FnOnce() -> io::Result<usize>,
) -> io::Result<usize> {
    // SAFETY: all-zero bytes are a valid `sigset_t` and `timespec`, and every pointer outlives its call.
    unsafe {
        let mut sigpipe_set = mem::zeroed();
        let mut old_mask = mem::zeroed();
        libc::sigemptyset(&mut sigpipe_set);
        libc::sigaddset(&mut sigpipe_set, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &sigpipe_set, &mut old_mask);

        let result = write();
        // A short write can also raise the signal, although it returns no error.
        if !result.as_ref().is_ok_and(|&count| count == len) {
            let zero_timeout = mem::zeroed();
            libc::sigtimedwait(&sigpipe_set, ptr::null_mut(), &zero_timeout);
        }

        libc::pthread_sigmask(libc::SIG_SETMASK, &old_mask, ptr::null_mut());
        result
    }
}
