//! Counters of a loop's connections and traffic.

use crate::connection::Reason;

/// Totals since the loop was created. See [`Net::counters`](crate::Net::counters).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Connections that currently exist, including those that are connecting or closing.
    pub open: usize,
    /// Connections that were accepted, adopted or initiated.
    pub opened: u64,
    /// Connections that have closed.
    pub closed: u64,
    /// Closed connections whose [`Reason`] was not [clean](Reason::is_clean).
    pub closed_unclean: u64,
    /// Failures of a listener to accept a connection.
    pub accept_errors: u64,
    /// Bytes that connections have read from their sockets, including TLS overhead.
    pub bytes_received: u64,
    /// Bytes that connections have written to their sockets, including TLS overhead.
    pub bytes_sent: u64,
    /// Datagrams that have been received.
    pub datagrams_received: u64,
    /// Datagrams that the system has accepted for sending.
    pub datagrams_sent: u64,
    /// Outgoing datagrams that were dropped because the send queue was full or the system rejected them.
    pub datagrams_dropped: u64,
    /// In the order of `Reason::NAMES`.
    closes: [u64; Reason::NAMES.len()],
}

impl Counters {
    /// Returns the [name](Reason::name) of each close reason, with the number of connections that have closed for it.
    ///
    /// ```
    /// use ae_net::Net;
    ///
    /// for (reason, count) in ae_core::EventLoop::<()>::unbounded()?.counters().closes() {
    ///     println!("closes{{reason=\"{reason}\"}} {count}");
    /// }
    /// # Ok::<(), ae_core::Error>(())
    /// ```
    pub fn closes(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        Reason::NAMES.into_iter().zip(self.closes)
    }

    pub(super) fn with_open(self, open: usize) -> Self {
        Self { open, ..self }
    }

    pub(super) fn record_close(&mut self, reason: &Reason) {
        self.closed += 1;
        self.closed_unclean += u64::from(!reason.is_clean());
        self.closes[reason.index()] += 1;
    }
}
