//! What each side observed in one run.

use std::fmt;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// How a side's input ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StreamEnd {
    Eof,
    CloseNotify,
    EofWithoutCloseNotify,
    Reset,
    Error(ErrorKind),
}

impl StreamEnd {
    pub(crate) fn from_eof(is_tls: bool) -> Self {
        if is_tls { Self::CloseNotify } else { Self::Eof }
    }

    pub(crate) fn from_error(error: &io::Error, is_tls: bool) -> Self {
        match error.kind() {
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Self::Reset,
            ErrorKind::UnexpectedEof if is_tls => Self::EofWithoutCloseNotify,
            kind => Self::Error(kind),
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Observations {
    pub(crate) received: Vec<u8>,
    pub(crate) read_end: Option<StreamEnd>,
    /// The bytes for which a write returned `Ok`.
    pub(crate) written_len: usize,
    pub(crate) write_failure: Option<StreamEnd>,
    /// Whether a `ReadIdle` step failed rather than stayed pending.
    pub(crate) has_idle_read_failed: bool,
    /// Results that are wrong on any runtime, each as a kind and its details.
    pub(crate) errors: Vec<(&'static str, String)>,
    /// The error messages and the step in progress, for reports only.
    pub(crate) messages: Vec<String>,
    pub(crate) current_step: String,
}

impl Observations {
    /// Records the end of the input. Only the first counts: the kernel reports a reset once.
    pub(crate) fn record_read_end(&mut self, result: io::Result<()>, is_tls: bool) {
        if self.read_end.is_some() {
            return;
        }
        let end = match result {
            Ok(()) => StreamEnd::from_eof(is_tls),
            Err(error) => {
                self.messages.push(format!("read: {error}"));
                StreamEnd::from_error(&error, is_tls)
            }
        };
        // If a write has consumed the socket's error, a read returns EOF instead.
        let is_after_reset = self.write_failure == Some(StreamEnd::Reset);
        let is_eof = matches!(end, StreamEnd::Eof | StreamEnd::EofWithoutCloseNotify);
        self.read_end = Some(if is_after_reset && is_eof { StreamEnd::Reset } else { end });
    }

    pub(crate) fn record_write_failure(&mut self, error: &io::Error) {
        self.messages.push(format!("write: {error}"));
        self.write_failure.get_or_insert(StreamEnd::from_error(error, false));
    }
}

impl fmt::Display for Observations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "received {}, end {:?}; ", self.received.len(), self.read_end)?;
        write!(f, "wrote {}, failure {:?}; ", self.written_len, self.write_failure)?;
        write!(f, "messages {:?}; last step {}", self.messages, self.current_step)
    }
}

/// Shared with the runner, which reports the progress of a run that hangs.
#[derive(Clone, Default)]
pub(crate) struct Log(Arc<Mutex<Observations>>);

impl Log {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Observations> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) struct Outcome {
    pub(crate) program: Observations,
    pub(crate) peer: Observations,
    pub(crate) is_hung: bool,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "    program: {}\n    peer: {}", self.program, self.peer)
    }
}
