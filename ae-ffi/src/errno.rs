//! Converts errors to the C convention: an error return value, with the cause in `errno`.

use std::io::ErrorKind;

use ae_core::Error;
use libc::c_int;
use nix::errno::Errno;

pub(crate) const AE_OK: c_int = 0;
pub(crate) const AE_ERR: c_int = -1;

/// Returns the value of `result`. If it is an error, sets `errno` and returns `error_value`.
#[inline]
pub(crate) fn unwrap_or_set_errno<T>(result: nix::Result<T>, error_value: T) -> T {
    match result {
        Ok(value) => value,
        Err(errno) => {
            errno.set();
            error_value
        }
    }
}

#[cold]
pub(crate) fn to_errno(error: impl Into<Error>) -> Errno {
    match error.into() {
        Error::FdOutOfRange { .. } | Error::ShrinkBelowFd { .. } => Errno::ERANGE,
        Error::AlreadyRegistered { .. } => Errno::EEXIST,
        Error::NestedTooDeeply { .. } => Errno::ELOOP,
        // A kernel that is too old for io_uring reports only `EINVAL`.
        error if error.kind() == ErrorKind::Unsupported => Errno::ENOSYS,
        error => error.raw_os_error().map_or(Errno::EINVAL, Errno::from_raw),
    }
}
