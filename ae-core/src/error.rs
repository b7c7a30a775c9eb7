//! Error types.

use std::os::fd::RawFd;
use std::{fmt, io};

/// A `Result` whose error type defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The error of a failed call. The call has not changed the loop.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The fd is negative or not below the set size.
    FdOutOfRange {
        /// The rejected fd.
        fd: RawFd,
        /// The loop's set size.
        set_size: usize,
    },
    /// A registered fd is not below the requested set size.
    ShrinkBelowFd {
        /// The highest registered fd.
        fd: RawFd,
        /// The requested set size.
        set_size: usize,
    },
    /// The fd is already registered with this loop.
    AlreadyRegistered {
        /// The rejected fd.
        fd: RawFd,
    },
    /// The id is stale: its file or child process has been removed, or belongs to another loop.
    #[doc(alias = "StaleId")]
    DeadId,
    /// The file is borrowed by a running handler.
    InUse {
        /// The file's fd.
        fd: RawFd,
    },
    /// Callbacks that run the loop recursively have reached the maximum nesting depth.
    NestedTooDeeply {
        /// The maximum number of iterations in progress at the same time.
        limit: usize,
    },
    /// An operating system call failed.
    Os {
        /// The operation that failed, such as "watch fd 7".
        action: String,
        /// The underlying error.
        source: io::Error,
    },
}

impl Error {
    #[cold]
    pub(crate) fn os(action: impl fmt::Display, source: impl Into<io::Error>) -> Self {
        Self::Os { action: action.to_string(), source: source.into() }
    }

    /// Returns the closest `io::ErrorKind`.
    #[must_use]
    pub fn kind(&self) -> io::ErrorKind {
        match self {
            Self::FdOutOfRange { .. } | Self::ShrinkBelowFd { .. } => io::ErrorKind::InvalidInput,
            Self::AlreadyRegistered { .. } => io::ErrorKind::AlreadyExists,
            Self::DeadId => io::ErrorKind::NotFound,
            Self::InUse { .. } => io::ErrorKind::ResourceBusy,
            Self::NestedTooDeeply { .. } => io::ErrorKind::Other,
            Self::Os { source, .. } => source.kind(),
        }
    }

    /// Returns the `errno` if a system call caused the error.
    #[must_use]
    pub fn raw_os_error(&self) -> Option<i32> {
        raw_os_error(self)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::FdOutOfRange { fd, set_size } => {
                write!(f, "fd {fd} does not fit set size {set_size}")
            }
            Self::ShrinkBelowFd { fd, set_size } => {
                write!(f, "cannot shrink the set size to {set_size} while fd {fd} is registered")
            }
            Self::AlreadyRegistered { fd } => write!(f, "fd {fd} is registered already"),
            Self::DeadId => f.write_str("the id is stale or belongs to another loop"),
            Self::InUse { fd } => {
                write!(f, "fd {fd} is borrowed by a running handler; use take_file_then")
            }
            Self::NestedTooDeeply { limit } => {
                write!(f, "iterations are nested more than {limit} deep")
            }
            Self::Os { action, source } => write!(f, "cannot {action}: {source}"),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        if let Self::Os { source, .. } = self { Some(source) } else { None }
    }
}

/// Returns the first `errno` in the source chain of `error`. `io::Error::raw_os_error` returns `None` for
/// an error that has been wrapped with context.
///
/// ```
/// let is_out_of_fds = |error: &std::io::Error| ae_core::raw_os_error(error) == Some(libc::EMFILE);
/// ```
#[must_use]
pub fn raw_os_error(error: &(dyn std::error::Error + 'static)) -> Option<i32> {
    let errno = error.downcast_ref().and_then(io::Error::raw_os_error);
    errno.or_else(|| raw_os_error(error.source()?))
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), error)
    }
}

/// The error of a failed registration, which returns ownership of the arguments. `?` converts it to
/// [`Error`] or `io::Error`.
///
/// ```
/// use ae_core::{EventLoop, Mask};
///
/// let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
/// let mut el = EventLoop::<()>::new(0)?;
/// let error = el.create_file_event(listener, Mask::READABLE, |_, _, _| {}).unwrap_err();
/// el.resize_set_size(1024)?;
/// el.create_file_event(error.io, Mask::READABLE, |_, _, _| {})?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[doc(alias = "RegisterError")]
pub struct Refused<T, D = ()> {
    /// The cause of the failure.
    pub error: Error,
    /// The socket, file or child process, which is still open.
    pub io: T,
    /// The registration's data.
    pub data: D,
}

impl<T, D> fmt::Debug for Refused<T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refused").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<T, D> fmt::Display for Refused<T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T, D> std::error::Error for Refused<T, D> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

impl<T, D> From<Refused<T, D>> for Error {
    fn from(register_error: Refused<T, D>) -> Self {
        register_error.error
    }
}

impl<T, D> From<Refused<T, D>> for io::Error {
    fn from(register_error: Refused<T, D>) -> Self {
        register_error.error.into()
    }
}
