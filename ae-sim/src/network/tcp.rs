//! Transmits the segments of connections, and handles those that arrive.

use std::mem;
use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use ae_core::Time;
use ae_net::Address;

use super::connection::{Connection, Endpoint, Owner, PendingSegment, Phase, Segment, Timer};
use super::sockets::{EndpointId, Protocol, SocketId, SocketKind};
use super::state::{Network, NetworkEvent};
use crate::random::RngExt;
use crate::trace::{HostId, Traffic, TrafficKind};

const MAX_SEGMENT_LEN: u64 = 64 << 10;

/// One write in this many is split, to test the receiver's framing. Half the time the remainder is split again.
const SPLIT_ONE_IN: u32 = 6;

/// The time between the two chunks of a split. It mostly exceeds a loop's wake-up latency, so that the
/// receiver reads the first chunk alone.
const SPLIT_GAP: RangeInclusive<Duration> = Duration::from_micros(2)..=Duration::from_millis(1);

/// The sequence range that the trace gives a reset.
const RESET_SEQUENCE: Range<u64> = u64::MAX - 1..u64::MAX;

impl Network {
    pub(super) fn connection_mut(&mut self, id: EndpointId) -> &mut Connection {
        &mut self.connections[id.slot as usize]
    }

    pub(super) fn endpoint_mut(&mut self, id: EndpointId) -> &mut Endpoint {
        &mut self.connection_mut(id).endpoints[usize::from(id.side)]
    }

    fn has_endpoint(&self, id: EndpointId) -> bool {
        let connection = self.connections.get(id.slot as usize);
        connection.is_some_and(|connection| connection.number == id.number)
    }

    /// Returns the endpoint's host, and its peer's.
    pub(super) fn get_hosts(&self, id: EndpointId) -> (HostId, HostId) {
        let endpoints = &self.connections[id.slot as usize].endpoints;
        (endpoints[usize::from(id.side)].host, endpoints[usize::from(id.peer().side)].host)
    }

    /// Adds an event of the endpoint `id` to the trace. `sequence` is in the flow that comes from `sender`.
    pub(super) fn record_control_event(
        &mut self,
        id: EndpointId,
        kind: TrafficKind,
        sender: EndpointId,
        sequence: Range<u64>,
    ) {
        let (host, peer) = self.get_hosts(id);
        if self.hosts[host].is_up {
            let traffic =
                Traffic { kind, peer, number: id.number, sender_side: sender.side, sequence };
            self.trace.record_traffic(self.now, host, traffic, &[]);
        }
    }

    /// Must follow every change of an endpoint: it transmits, sets the timer and wakes the socket's loop. It
    /// also removes a finished connection, so `id` may be stale afterwards.
    pub(super) fn apply_state_change(&mut self, id: EndpointId) {
        if self.endpoint_mut(id).is_active() {
            self.transmit(id);
            if let Some((timer, deadline)) = self.get_deadline(id) {
                self.set_timer(id, timer, deadline);
            }
        }
        if let Owner::Socket(socket) = self.endpoint_mut(id).owner {
            self.wake_if_ready(socket);
        } else if self.connection_mut(id).is_finished() {
            for endpoint in self.connections.remove(id.slot as usize).endpoints {
                self.hosts[endpoint.host].endpoints.remove(endpoint.host_key);
            }
        }
    }

    #[inline(always)]
    fn set_timer(&mut self, id: EndpointId, timer: Timer, deadline: Time) {
        let endpoint = &mut self.connections[id.slot as usize].endpoints[usize::from(id.side)];
        let event = NetworkEvent::Timer(id, timer);
        endpoint.timers[timer as usize].set(&mut self.events, deadline, event);
    }

    #[inline(always)]
    fn get_deadline(&mut self, id: EndpointId) -> Option<(Timer, Time)> {
        let (host, peer) = self.get_hosts(id);
        let get_max_round_trip = || {
            let outbound_delay = *self.links.get_delay_range(host, peer).end();
            outbound_delay.saturating_add(*self.links.get_delay_range(peer, host).end())
        };
        let endpoint = &mut self.connections[id.slot as usize].endpoints[usize::from(id.side)];
        endpoint.get_deadline(self.now, get_max_round_trip)
    }

    fn transmit(&mut self, id: EndpointId) {
        let (endpoint, incoming) = self.connections[id.slot as usize].split(id.side);
        let mut unsent = endpoint.outgoing.take_sendable();
        match endpoint.pending_segment {
            PendingSegment::None if unsent.is_empty() => return,
            PendingSegment::Ack(deadline) if unsent.is_empty() && deadline > self.now => {
                return self.set_timer(id, Timer::DelayedAck, deadline);
            }
            _ => {}
        }
        let pending_segment = mem::replace(&mut endpoint.pending_segment, PendingSegment::None);
        let is_probe = pending_segment == PendingSegment::Probe;
        let ack = incoming.create_ack();
        let create_event =
            |sequence| NetworkEvent::Segment(id.peer(), Segment { sequence, ack, is_probe });

        if unsent.is_empty() {
            let (host, peer) = self.get_hosts(id);
            if let Some(delay) = self.sample_delay(host, peer) {
                self.events.push(self.now + delay, create_event(0..0));
            }
        }
        let mut split_one_in = SPLIT_ONE_IN;
        let mut gap = Duration::ZERO;
        while !unsent.is_empty() {
            let mut len = (unsent.end - unsent.start).min(MAX_SEGMENT_LEN);
            let mut next_gap = *SPLIT_GAP.start();
            if len > 1 && self.rng.one_in(split_one_in) {
                len = self.sample_split_offset(len);
                next_gap = self.rng.sample_duration(&SPLIT_GAP);
                split_one_in = 2;
            }
            self.send_in_order(id, gap, create_event(unsent.start..unsent.start + len));
            unsent.start += len;
            gap = next_gap;
        }
    }

    /// Returns where to split `len` bytes: most often near either end, where lengths and terminators are.
    fn sample_split_offset(&mut self, len: u64) -> u64 {
        match self.rng.u8(..3) {
            0 => self.rng.u64(1..len),
            1 => self.rng.sample_log_uniform(1..=len - 1),
            _ => len - self.rng.sample_log_uniform(1..=len - 1),
        }
    }

    /// Sends a packet that arrives at least `gap` after the endpoint's previous one.
    fn send_in_order(&mut self, id: EndpointId, gap: Duration, packet: NetworkEvent) {
        let (host, peer) = self.get_hosts(id);
        let Some(delay) = self.sample_delay(host, peer) else { return };
        let arrival_time = (self.now + delay).max(self.endpoint_mut(id).last_arrival_time + gap);
        self.endpoint_mut(id).last_arrival_time = arrival_time;
        self.events.push(arrival_time, packet);
    }

    fn send_reset(&mut self, id: EndpointId) {
        self.record_control_event(id, TrafficKind::SendReset, id, RESET_SEQUENCE);
        self.send_in_order(id, Duration::ZERO, NetworkEvent::Reset(id.peer()));
    }

    /// Closes the endpoint at once, and sends its peer a reset.
    pub(super) fn abort(&mut self, id: EndpointId) {
        if self.endpoint_mut(id).is_unix() {
            // What is written to a Unix socket is already in its peer's buffer.
            self.endpoint_mut(id).outgoing.ignore_window();
            self.transmit(id);
        }
        self.endpoint_mut(id).close(None);
        self.send_reset(id);
    }

    fn fail_endpoint(&mut self, id: EndpointId, errno: i32, sequence: Range<u64>) {
        self.endpoint_mut(id).close(Some(errno));
        self.record_control_event(id, TrafficKind::Fail(errno), id.peer(), sequence);
    }

    fn can_reach(&self, id: EndpointId) -> bool {
        if !self.has_endpoint(id) {
            return false;
        }
        let (host, peer) = self.get_hosts(id);
        self.can_deliver(peer, host)
    }

    pub(super) fn handle_reset(&mut self, id: EndpointId) {
        if self.can_reach(id) {
            self.apply_reset(id);
        }
    }

    fn apply_reset(&mut self, id: EndpointId) {
        let (endpoint, incoming) = self.connection_mut(id).split(id.side);
        match endpoint.get_errno_after_reset(incoming) {
            Some(errno) => self.fail_endpoint(id, errno, RESET_SEQUENCE),
            None if endpoint.is_active() => endpoint.close(None),
            None => {}
        }
        self.apply_state_change(id);
    }

    pub(super) fn handle_segment(&mut self, id: EndpointId, segment: Segment) {
        if !self.can_reach(id) {
            return;
        }
        let mut listener = None;
        let Endpoint { owner, phase, .. } = *self.endpoint_mut(id);
        if owner == Owner::None && phase != Phase::Closed {
            listener = self.find_listener(id);
            match listener {
                // If this reset is lost, the retransmitted SYN may find a listener.
                None if phase == Phase::AwaitingSyn => return self.send_reset(id),
                None => self.endpoint_mut(id).close(None),
                // The segment will be retransmitted, and the backlog may have capacity by then.
                Some(listener) if self.is_backlog_full(listener) => return,
                Some(_) => self.endpoint_mut(id).phase = Phase::Handshake,
            }
        }

        let (endpoint, incoming) = self.connections[id.slot as usize].split(id.side);
        if endpoint.phase == Phase::Closed {
            self.send_reset(id);
        } else if endpoint.receive(incoming, segment, self.now) {
            if let Some(listener) = listener {
                self.enqueue_connection(listener, id);
            }
        } else if endpoint.owner == Owner::Orphaned && incoming.readable_len() > 0 {
            self.abort(id);
        }
        self.apply_state_change(id);
    }

    fn find_listener(&self, id: EndpointId) -> Option<SocketId> {
        let [client, server] = &self.connections[id.slot as usize].endpoints;
        let (Address::Tcp(source), Address::Tcp(destination)) = (&client.address, &server.address)
        else {
            unreachable!("a Unix connection is queued by its connect")
        };
        self.find_recipient((server.host, *destination), Protocol::Tcp, source.port())
    }

    /// Linux queues one connection more than the backlog.
    pub(super) fn is_backlog_full(&self, listener: SocketId) -> bool {
        match &self.tables[listener].kind {
            SocketKind::Listener { accept_queue, backlog } => accept_queue.len() > *backlog,
            _ => false,
        }
    }

    pub(super) fn enqueue_connection(&mut self, listener: SocketId, id: EndpointId) {
        if let SocketKind::Listener { accept_queue, .. } = &mut self.tables[listener].kind {
            accept_queue.push_back(id);
        }
        self.endpoint_mut(id).owner = Owner::AcceptQueue;
        self.wake_if_ready(listener);
    }

    pub(super) fn handle_timer(&mut self, id: EndpointId, timer: Timer) {
        if !self.has_endpoint(id) {
            return;
        }
        let now = self.now;
        self.endpoint_mut(id).timers[timer as usize].expire(now);
        let is_due = self.get_deadline(id).is_some_and(|(_, deadline)| deadline <= now);
        if is_due && !self.endpoint_mut(id).handle_timeout(now) {
            self.fail_endpoint(id, libc::ETIMEDOUT, 0..0);
        }
        self.apply_state_change(id);
    }

    fn list_endpoints(&self, host: HostId) -> Vec<EndpointId> {
        self.hosts[host].endpoints.iter().map(|(_, &id)| id).collect()
    }

    /// Resets both endpoints of each connection between two hosts, as a firewall would.
    pub(crate) fn reset_between(&mut self, first: HostId, second: HostId) {
        for id in self.list_endpoints(first) {
            if self.get_hosts(id).1 == second {
                self.apply_reset(id);
                if self.has_endpoint(id) {
                    self.apply_reset(id.peer());
                }
            }
        }
    }

    /// A host without power sends and receives nothing, and its kernel forgets every connection.
    pub(crate) fn set_power(&mut self, host: HostId, is_up: bool) {
        self.hosts[host].is_up = is_up;
        if is_up {
            return;
        }
        for id in self.list_endpoints(host) {
            if self.has_endpoint(id) && self.endpoint_mut(id).is_active() {
                self.endpoint_mut(id).close(None);
                self.apply_state_change(id);
            }
        }
    }
}
