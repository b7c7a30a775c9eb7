//! The access log, which has one line for each request.

use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use hyper::{Request, StatusCode};

/// Writes one line to the log.
pub(crate) type Logger = Arc<dyn Fn(String) + Send + Sync>;

/// The log line of one request. It is written on drop, so a request that is cancelled is logged too.
///
/// Untrusted text is formatted with `{:?}`, which quotes and escapes it, so that it cannot forge a line or a field.
pub(super) struct AccessLogEntry {
    logger: Logger,
    line: String,
    is_sent: bool,
}

impl AccessLogEntry {
    pub(super) fn new<B>(logger: Logger, peer: SocketAddr, request: &Request<B>) -> Self {
        let line = format!("{peer} {} {:?}", request.method(), request.uri().to_string());
        Self { logger, line, is_sent: false }
    }

    pub(super) fn record_status(&mut self, status: StatusCode) {
        self.line += &format!(" {}", status.as_u16());
    }

    pub(super) fn record_error(&mut self, error: impl Display) {
        self.line += &format!(" {:?}", error.to_string());
    }

    /// Records the `result` of sending the response, and writes the line.
    pub(super) fn finish(mut self, result: io::Result<()>) {
        match result {
            Ok(()) => self.is_sent = true,
            Err(error) => self.record_error(error),
        }
    }
}

impl Drop for AccessLogEntry {
    fn drop(&mut self) {
        let send_status = if self.is_sent { "sent" } else { "truncated" };
        (self.logger)(format!("{} {send_status}", self.line));
    }
}
