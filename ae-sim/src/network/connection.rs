//! The two endpoints of a TCP connection, each of which learns of the other only through segments. Errors and
//! timeouts are those of Linux.

use std::io;
use std::ops::Range;
use std::time::Duration;

use ae_core::{Mask, Time};
use ae_net::Address;
use ae_net::system::AckStatus;

use super::flow::{Ack, Flow};
use super::sockets::SocketId;
use crate::event_queue::ResettableTimer;
use crate::trace::HostId;

/// Each timeout is twice the previous one, up to `MAX_RETRANSMIT_TIMEOUT`.
struct RetransmitLimits {
    initial_timeout: Duration,
    max_retries: u32,
}

const SYN_LIMITS: RetransmitLimits =
    RetransmitLimits { initial_timeout: Duration::from_secs(1), max_retries: 6 };
const DATA_LIMITS: RetransmitLimits =
    RetransmitLimits { initial_timeout: Duration::from_millis(200), max_retries: 15 };
const MAX_RETRANSMIT_TIMEOUT: Duration = Duration::from_secs(120);
const KEEP_ALIVE_PROBE_COUNT: u32 = 3;

/// How long the ACK of a small segment waits for a reply that could carry it.
const ACK_DELAY: Duration = Duration::from_millis(40);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// The server's endpoint, until the client's SYN reaches a listener.
    AwaitingSyn,
    Handshake,
    Established,
    /// It responds to every segment with a reset.
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    None,
    AcceptQueue,
    Socket(SocketId),
    /// The program has closed its socket. The endpoint remains until its output is acknowledged.
    Orphaned,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Timer {
    Retransmit,
    KeepAlive,
    DelayedAck,
}

/// What an endpoint must send even if it has no new data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PendingSegment {
    None,
    /// An ACK, by this deadline.
    Ack(Time),
    /// An empty segment that requests an ACK.
    Probe,
}

#[derive(Clone, Debug)]
pub(super) struct Segment {
    pub(super) sequence: Range<u64>,
    pub(super) ack: Ack,
    pub(super) is_probe: bool,
}

#[derive(Debug)]
pub(super) struct Endpoint {
    pub(super) host: HostId,
    /// Its key in its host's `endpoints`.
    pub(super) host_key: usize,
    pub(super) address: Address,
    pub(super) phase: Phase,
    pub(super) owner: Owner,
    pub(super) outgoing: Flow,
    pub(super) pending_segment: PendingSegment,
    pub(super) resets_on_close: bool,
    pub(super) keep_alive: Option<Duration>,
    /// When its last segment reaches the peer. Its segments are never reordered.
    pub(super) last_arrival_time: Time,
    /// Indexed by [`Timer`].
    pub(super) timers: [ResettableTimer; 3],
    /// The errno that the next call receives.
    error: Option<i32>,
    /// When it last received a segment or sent a probe.
    keep_alive_start_time: Time,
    last_receive_time: Time,
    retransmit_time: Option<Time>,
    /// Retransmissions since the peer last acknowledged new data. Each doubles the timeout.
    retransmit_count: u32,
    /// Retransmissions and probes since the peer last responded. Too many close the connection.
    unanswered_count: u32,
}

#[derive(Debug)]
pub(super) struct Connection {
    pub(super) number: u64,
    /// See `tls_masking`.
    pub(super) is_masked: bool,
    /// The client's, and then the server's.
    pub(super) endpoints: [Endpoint; 2],
}

impl Connection {
    /// Returns the endpoint of `side`, and the flow from its peer to it.
    pub(super) fn split(&mut self, side: u8) -> (&mut Endpoint, &mut Flow) {
        let [client, server] = &mut self.endpoints;
        if side == 0 { (client, &mut server.outgoing) } else { (server, &mut client.outgoing) }
    }

    #[inline]
    pub(super) fn get_readiness(&self, side: u8) -> Mask {
        let endpoint = &self.endpoints[usize::from(side)];
        let incoming = &self.endpoints[usize::from(1 - side)].outgoing;
        match endpoint.phase {
            Phase::AwaitingSyn | Phase::Handshake => Mask::NONE,
            Phase::Closed => Mask::BOTH,
            Phase::Established => {
                let is_readable = incoming.readable_len() > 0 || incoming.received_fin().is_some();
                let mut ready = Mask::NONE;
                ready.set(Mask::READABLE, is_readable);
                ready.set(Mask::WRITABLE, endpoint.outgoing.is_writable());
                ready
            }
        }
    }

    /// Returns `true` if neither endpoint has an owner or anything left to send.
    pub(super) fn is_finished(&self) -> bool {
        self.endpoints.iter().all(|endpoint| match (endpoint.owner, endpoint.phase) {
            (Owner::Socket(_) | Owner::AcceptQueue, _) => false,
            (_, Phase::AwaitingSyn | Phase::Closed) => true,
            (_, Phase::Handshake | Phase::Established) => !endpoint.outgoing.has_unacknowledged(),
        })
    }
}

impl Endpoint {
    pub(super) fn new(
        host: HostId,
        host_key: usize,
        address: Address,
        outgoing: Flow,
        now: Time,
    ) -> Self {
        Self {
            host,
            host_key,
            address,
            phase: Phase::AwaitingSyn,
            owner: Owner::None,
            outgoing,
            pending_segment: PendingSegment::None,
            resets_on_close: false,
            keep_alive: None,
            last_arrival_time: now,
            timers: Default::default(),
            error: None,
            keep_alive_start_time: now,
            last_receive_time: now,
            retransmit_time: None,
            retransmit_count: 0,
            unanswered_count: 0,
        }
    }

    pub(super) fn is_active(&self) -> bool {
        matches!(self.phase, Phase::Handshake | Phase::Established)
    }

    pub(super) fn is_unix(&self) -> bool {
        matches!(self.address, Address::Unix(_))
    }

    pub(super) fn get_ack_status(&self, now: Time) -> AckStatus {
        if self.is_unix() || self.outgoing.undelivered_len() == 0 {
            AckStatus::Complete
        } else if self.unanswered_count >= 2 {
            AckStatus::Unanswered(now - self.last_receive_time)
        } else {
            AckStatus::Pending
        }
    }

    pub(super) fn take_error(&mut self) -> Option<io::Error> {
        self.error.take().map(io::Error::from_raw_os_error)
    }

    /// Receives `segment`, and returns `true` if it has completed the handshake.
    pub(super) fn receive(&mut self, incoming: &mut Flow, segment: Segment, now: Time) -> bool {
        self.keep_alive_start_time = now;
        self.last_receive_time = now;
        if self.outgoing.acknowledge(segment.ack) {
            self.retransmit_count = 0;
            self.unanswered_count = 0;
            self.retransmit_time = None;
        } else if !self.outgoing.is_in_flight() {
            self.unanswered_count = 0;
        }

        let needs_ack = segment.is_probe || !segment.sequence.is_empty();
        let can_delay_ack = incoming.receive(segment.sequence) && !segment.is_probe;
        if can_delay_ack {
            if self.pending_segment == PendingSegment::None {
                self.pending_segment = PendingSegment::Ack(now + ACK_DELAY);
            }
        } else if needs_ack {
            self.pending_segment = PendingSegment::Ack(now);
        }

        let completes_handshake = self.phase == Phase::Handshake
            && self.outgoing.is_syn_acknowledged()
            && incoming.has_received_syn();
        if completes_handshake {
            self.phase = Phase::Established;
        }
        completes_handshake
    }

    /// Returns the errno that a reset gives the program. There is none once both directions are complete.
    pub(super) fn get_errno_after_reset(&self, incoming: &Flow) -> Option<i32> {
        let is_output_complete = self.outgoing.has_fin() && !self.outgoing.has_unacknowledged();
        match (self.phase, incoming.received_fin()) {
            (Phase::Handshake, _) => Some(libc::ECONNREFUSED),
            (Phase::Established, None) => Some(libc::ECONNRESET),
            (Phase::Established, Some(_)) if !is_output_complete => Some(libc::EPIPE),
            _ => None,
        }
    }

    pub(super) fn close(&mut self, errno: Option<i32>) {
        self.phase = Phase::Closed;
        self.error = errno;
    }

    /// Returns when it must retransmit or send a keep-alive probe.
    #[inline]
    pub(super) fn get_deadline(
        &mut self,
        now: Time,
        get_max_round_trip: impl FnOnce() -> Duration,
    ) -> Option<(Timer, Time)> {
        if !self.is_active() {
            return None;
        }
        if self.outgoing.has_unacknowledged() {
            let deadline = self.retransmit_time.unwrap_or_else(|| {
                let backoff_factor = 1 << self.retransmit_count.min(16);
                let timeout = self.get_retransmit_limits().initial_timeout * backoff_factor;
                now + timeout.min(MAX_RETRANSMIT_TIMEOUT).saturating_add(get_max_round_trip())
            });
            self.retransmit_time = Some(deadline);
            return Some((Timer::Retransmit, deadline));
        }
        let idle_time = self.keep_alive.filter(|_| self.owner != Owner::Orphaned)?;
        let delay = match self.unanswered_count {
            0 => idle_time,
            _ => (idle_time / 3).max(Duration::from_secs(1)),
        };
        // Keep-alive may have been enabled only after the idle time had elapsed.
        Some((Timer::KeepAlive, now.max(self.keep_alive_start_time + delay)))
    }

    fn get_retransmit_limits(&self) -> RetransmitLimits {
        if self.phase == Phase::Handshake { SYN_LIMITS } else { DATA_LIMITS }
    }

    /// Prepares a retransmission or a probe. Returns `false` if the limit on those has been exceeded.
    pub(super) fn handle_timeout(&mut self, now: Time) -> bool {
        let mut max_unanswered_count = KEEP_ALIVE_PROBE_COUNT;
        if self.outgoing.has_unacknowledged() {
            max_unanswered_count = self.get_retransmit_limits().max_retries;
            self.retransmit_count += 1;
        }
        self.outgoing.rewind();
        self.pending_segment = PendingSegment::Probe;
        self.retransmit_time = None;
        self.keep_alive_start_time = now;
        self.unanswered_count += 1;
        self.unanswered_count <= max_unanswered_count
    }
}

#[test]
fn reset_is_an_error_until_both_directions_are_complete() {
    let create_finished_flow = || {
        let mut flow = Flow::new(100, 100);
        let fin = flow.queue_fin().unwrap();
        flow.receive(0..fin.end);
        flow
    };
    let address = Address::Unix("".into());
    let mut endpoint = Endpoint::new(0, 0, address, create_finished_flow(), Time::from_nanos(0));
    endpoint.phase = Phase::Established;
    assert_eq!(endpoint.get_errno_after_reset(&create_finished_flow()), Some(libc::EPIPE));
    let ack = endpoint.outgoing.create_ack();
    endpoint.outgoing.acknowledge(ack);
    assert_eq!(endpoint.get_errno_after_reset(&create_finished_flow()), None);
}
