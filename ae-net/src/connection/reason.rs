//! Why a connection closed.

use std::fmt;
use std::io::{self, ErrorKind};
use std::sync::Arc;

/// Why a connection closed.
#[derive(Debug)]
#[non_exhaustive]
pub enum Reason {
    /// The peer closed the connection (EOF), and all output was written.
    PeerClosed,
    /// The application called [`close`](crate::Net::close), and all output was written.
    Closed,
    /// A [graceful shutdown](crate::Net::shutdown) closed the connection, and all output was written.
    Shutdown,
    /// EOF arrived in the middle of a message, of which this many bytes had been received.
    Truncated(usize),
    /// The application called [`abort`](crate::Net::abort).
    Aborted,
    /// A message was longer than this [input limit](crate::Service::input_limit).
    InputLimit(usize),
    /// Unsent output would have exceeded this [output limit](crate::Service::output_limit).
    OutputLimit(usize),
    /// The loop's connections exceeded this [memory budget](crate::Net::set_memory_budget), and this connection
    /// buffered the most.
    MemoryBudget(usize),
    /// The connection closed gracefully, but a send after it began to close was rejected, so the peer lacks those
    /// bytes.
    #[doc(alias = "SendRejected")]
    SendRefused,
    /// Nothing was read or written for the [idle timeout](crate::Service::idle_timeout).
    IdleTimeout,
    /// The peer received none of the pending output for the [write timeout](crate::Service::write_timeout).
    WriteTimeout,
    /// One message stayed incomplete for the [message timeout](crate::Service::message_timeout).
    MessageTimeout,
    /// The timeout of [`connect`](crate::Net::connect) expired.
    ConnectTimeout,
    /// The TLS handshake did not complete within the handshake timeout.
    HandshakeTimeout,
    /// The [close timeout](crate::Service::close_timeout) or a shutdown's deadline expired first.
    CloseTimeout,
    /// One of the connection's callbacks, or the worker that served it, panicked.
    Panicked,
    /// An I/O error, such as a reset or a refused connect, a TLS error, or a failure to read a queued file.
    Error(io::Error),
}

impl Reason {
    pub(crate) const NAMES: [&str; 17] = [
        "peer_closed",
        "closed",
        "shutdown",
        "truncated",
        "aborted",
        "input_limit",
        "output_limit",
        "memory_budget",
        "send_refused",
        "idle_timeout",
        "connect_timeout",
        "handshake_timeout",
        "close_timeout",
        "panicked",
        "error",
        "write_timeout",
        "message_timeout",
    ];

    /// Returns the variant's name in snake case, such as `idle_timeout`, for logs and metrics.
    #[must_use]
    pub fn name(&self) -> &'static str {
        Self::NAMES[self.index()]
    }

    pub(crate) fn index(&self) -> usize {
        match self {
            Self::PeerClosed => 0,
            Self::Closed => 1,
            Self::Shutdown => 2,
            Self::Truncated(_) => 3,
            Self::Aborted => 4,
            Self::InputLimit(_) => 5,
            Self::OutputLimit(_) => 6,
            Self::MemoryBudget(_) => 7,
            Self::SendRefused => 8,
            Self::IdleTimeout => 9,
            Self::ConnectTimeout => 10,
            Self::HandshakeTimeout => 11,
            Self::CloseTimeout => 12,
            Self::Panicked => 13,
            Self::Error(_) => 14,
            Self::WriteTimeout => 15,
            Self::MessageTimeout => 16,
        }
    }

    /// Returns `true` for a graceful close: [`PeerClosed`](Self::PeerClosed), [`Closed`](Self::Closed) or
    /// [`Shutdown`](Self::Shutdown).
    #[must_use]
    pub fn is_clean(&self) -> bool {
        matches!(self, Self::PeerClosed | Self::Closed | Self::Shutdown)
    }

    /// Converts it to the error that a stream reports. A system error keeps its errno, and any other error has the
    /// reason inside.
    #[must_use]
    pub fn to_io_error(self: &Arc<Self>) -> io::Error {
        let kind = match &**self {
            Self::Error(error) => match error.raw_os_error() {
                Some(errno) => return io::Error::from_raw_os_error(errno),
                None => error.kind(),
            },
            Self::InputLimit(_) => ErrorKind::InvalidData,
            Self::OutputLimit(_) | Self::MemoryBudget(_) => ErrorKind::OutOfMemory,
            Self::IdleTimeout
            | Self::WriteTimeout
            | Self::MessageTimeout
            | Self::ConnectTimeout
            | Self::HandshakeTimeout
            | Self::CloseTimeout => ErrorKind::TimedOut,
            _ => ErrorKind::ConnectionAborted,
        };
        io::Error::new(kind, Arc::clone(self))
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PeerClosed => f.write_str("closed by the peer"),
            Self::Closed => f.write_str("closed by this program"),
            Self::Shutdown => f.write_str("closed for shutdown"),
            Self::Truncated(count) => write!(f, "closed by the peer {count} bytes into a message"),
            Self::Aborted => f.write_str("aborted by this program"),
            Self::InputLimit(limit) => write!(f, "a message is over the limit of {limit} bytes"),
            Self::OutputLimit(limit) => write!(f, "output is over the limit of {limit} bytes"),
            Self::MemoryBudget(budget) => {
                write!(
                    f,
                    "had the largest buffers when the memory budget of {budget} bytes was exceeded"
                )
            }
            Self::SendRefused => {
                f.write_str("a send was rejected because the connection was closing")
            }
            Self::IdleTimeout => f.write_str("the idle timeout expired"),
            Self::WriteTimeout => {
                f.write_str("the peer received no output within the write timeout")
            }
            Self::MessageTimeout => {
                f.write_str("a message was incomplete after the message timeout")
            }
            Self::ConnectTimeout => f.write_str("the connect timeout expired"),
            Self::HandshakeTimeout => f.write_str("the TLS handshake timeout expired"),
            Self::CloseTimeout => f.write_str("the close timeout or the shutdown deadline expired"),
            Self::Panicked => f.write_str("a callback panicked"),
            Self::Error(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Reason {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        if let Self::Error(error) = self { Some(error) } else { None }
    }
}
