//! The limits and timeouts of a connection, and what consumes its input.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Consumer {
    /// A service's data callback.
    Callbacks,
    /// A task, which pulls input through the poll methods.
    Stream,
    /// Another connection.
    Relay,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) max_input_len: usize,
    pub(crate) max_output_len: usize,
    pub(crate) output_high_watermark: Option<usize>,
    pub(crate) idle_timeout: Option<Duration>,
    pub(crate) write_timeout: Option<Duration>,
    pub(crate) message_timeout: Option<Duration>,
    /// `None` for the default, which depends on the state of the connection.
    pub(crate) close_timeout: Option<Duration>,
    pub(crate) handshake_timeout: Duration,
    /// Whether the service has a callback for an empty output queue, which costs a further iteration.
    pub(crate) reports_drained: bool,
    pub(crate) consumer: Consumer,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_input_len: 16 << 20,
            max_output_len: 64 << 20,
            output_high_watermark: Some(256 << 10),
            idle_timeout: None,
            write_timeout: None,
            message_timeout: None,
            close_timeout: None,
            handshake_timeout: Duration::from_secs(10),
            reports_drained: false,
            consumer: Consumer::Callbacks,
        }
    }
}

impl Limits {
    /// Returns `true` if `reply_len` bytes of unsent replies require back-pressure on the input.
    #[inline]
    pub(super) fn is_above_high_watermark(&self, reply_len: u64) -> bool {
        self.output_high_watermark
            .is_some_and(|watermark| reply_len > watermark.min(self.max_output_len / 2) as u64)
    }

    /// Returns `true` if any timeout can apply to an open connection.
    #[inline]
    pub(super) fn has_open_timeouts(&self) -> bool {
        self.idle_timeout.is_some()
            || self.write_timeout.is_some()
            || self.message_timeout.is_some()
    }
}
