//! The system calls on open sockets, and the advance of time.

use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::time::Duration;

use ae_core::{Mask, Time};
use ae_net::Address;
use ae_net::system::{AckStatus, End, Probe, Setting};

use super::connection::{Connection, Owner, PendingSegment, Phase};
use super::sockets::{EndpointId, SocketId, SocketKind, TableId, fail_with};
use super::state::{Network, NetworkEvent};
use super::tls_masking::{MASKED_PAYLOAD, should_mask};
use crate::trace::{Traffic, TrafficKind};

/// The range of `TCP_KEEPIDLE` on Linux.
const MIN_KEEP_ALIVE: Duration = Duration::from_secs(1);
const MAX_KEEP_ALIVE: Duration = Duration::from_secs(32_767);

impl Network {
    /// Advances to `time`, which is not after [`next_time`](Self::next_time), and handles the events due then.
    pub(crate) fn advance(&mut self, time: Time) {
        assert!(time >= self.now, "time {time:?} is before the current time {:?}", self.now);
        self.now = time;
        while let Some(event) = self.events.pop_due(time) {
            match event {
                NetworkEvent::Segment(endpoint, segment) => self.handle_segment(endpoint, segment),
                NetworkEvent::Reset(endpoint) => self.handle_reset(endpoint),
                NetworkEvent::Timer(endpoint, timer) => self.handle_timer(endpoint, timer),
                NetworkEvent::Datagram(datagram) => self.handle_datagram(*datagram),
            }
        }
    }

    pub(super) fn get_endpoint_id(&mut self, id: SocketId) -> io::Result<EndpointId> {
        match self.tables.get_mut(id)?.kind {
            SocketKind::Stream(endpoint) => Ok(endpoint),
            _ => fail_with(libc::ENOTCONN),
        }
    }

    pub(crate) fn write(&mut self, id: SocketId, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let id = self.get_endpoint_id(id)?;
        let (host, peer) = self.get_hosts(id);
        // A Unix socket sees its peer's close at once, and keeps any other error for the next read.
        if self.endpoint_mut(id).is_unix() && self.endpoint_mut(id.peer()).owner == Owner::Orphaned
        {
            return fail_with(libc::EPIPE);
        }
        let Connection { is_masked, endpoints, .. } = &mut self.connections[id.slot as usize];
        let endpoint = &mut endpoints[usize::from(id.side)];
        if endpoint.phase == Phase::Closed || endpoint.outgoing.has_fin() {
            return endpoint.take_error().map_or(fail_with(libc::EPIPE), Err);
        }
        if id.side == 0 && endpoint.outgoing.has_no_output() {
            *is_masked = should_mask(slices);
        }
        let (sequence, bytes) = endpoint.outgoing.write(slices, *is_masked, &mut self.rng);
        let len = bytes.len();
        if len == 0 {
            return Err(ErrorKind::WouldBlock.into());
        }
        let kind = TrafficKind::Write;
        let traffic = Traffic { kind, peer, number: id.number, sender_side: id.side, sequence };
        let payload = if *is_masked { MASKED_PAYLOAD } else { bytes };
        self.trace.record_traffic(self.now, host, traffic, payload);
        self.apply_state_change(id);
        Ok(len)
    }

    /// Passes up to `max_len` bytes to `consume`, and returns their number. Input is read before any error.
    pub(crate) fn read(
        &mut self,
        id: SocketId,
        max_len: usize,
        consume: impl FnOnce(&[u8]),
    ) -> io::Result<usize> {
        let id = self.get_endpoint_id(id)?;
        let (host, peer) = self.get_hosts(id);
        let is_masked = self.connection_mut(id).is_masked;
        let (endpoint, incoming) = self.connections[id.slot as usize].split(id.side);
        if incoming.readable_len() > 0 {
            let len = incoming.read(max_len, |sequence, bytes| {
                let kind = TrafficKind::Read;
                let sender_side = id.peer().side;
                let traffic = Traffic { kind, peer, number: id.number, sender_side, sequence };
                let payload = if is_masked { MASKED_PAYLOAD } else { bytes };
                self.trace.record_traffic(self.now, host, traffic, payload);
                consume(bytes);
            });
            if incoming.needs_window_update() {
                endpoint.pending_segment = PendingSegment::Ack(self.now);
                self.apply_state_change(id);
            }
            Ok(len)
        } else if let Some(fin) = incoming.received_fin() {
            self.record_control_event(id, TrafficKind::ReadEof, id.peer(), fin);
            Ok(0)
        } else if let Some(error) = endpoint.take_error() {
            Err(error)
        } else if endpoint.is_active() {
            Err(ErrorKind::WouldBlock.into())
        } else {
            Ok(0)
        }
    }

    pub(crate) fn shutdown_write(&mut self, id: SocketId) -> io::Result<()> {
        let id = self.get_endpoint_id(id)?;
        self.queue_fin(id);
        self.apply_state_change(id);
        self.endpoint_mut(id).take_error().map_or(Ok(()), Err)
    }

    fn queue_fin(&mut self, id: EndpointId) {
        if self.endpoint_mut(id).is_active()
            && let Some(fin) = self.endpoint_mut(id).outgoing.queue_fin()
        {
            self.record_control_event(id, TrafficKind::SendFin, id, fin);
        }
    }

    pub(crate) fn probe(&mut self, id: SocketId) -> io::Result<Probe> {
        let endpoint = self.get_endpoint_id(id)?;
        let ready = self.get_readiness(id);
        let endpoint = self.endpoint_mut(endpoint);
        // A Unix socket's peer has all that was written.
        let undelivered_len =
            if endpoint.is_unix() { 0 } else { endpoint.outgoing.undelivered_len() as u32 };
        Ok(Probe {
            error: endpoint.take_error(),
            is_readable: ready.contains(Mask::READABLE),
            is_writable: ready.contains(Mask::WRITABLE),
            undelivered_len,
        })
    }

    pub(crate) fn get_ack_status(&mut self, id: SocketId) -> io::Result<AckStatus> {
        let now = self.now;
        let id = self.get_endpoint_id(id)?;
        Ok(self.endpoint_mut(id).get_ack_status(now))
    }

    pub(crate) fn set_option(&mut self, id: SocketId, setting: Setting) -> io::Result<()> {
        // No setting has an effect on a Unix socket.
        if matches!(self.tables.get_mut(id)?.address, Address::Unix(_)) {
            return Ok(());
        }
        if setting == Setting::DiscardInput {
            // As with `Kernel`, only where a reset could destroy output.
            if self.get_ack_status(id)? != AckStatus::Complete {
                while let Ok(1..) = self.read(id, usize::MAX, |_| {}) {}
            }
            return Ok(());
        }
        let id = self.get_endpoint_id(id)?;
        let endpoint = self.endpoint_mut(id);
        match setting {
            Setting::KeepAlive(idle_time) => {
                endpoint.keep_alive =
                    idle_time.map(|time| time.clamp(MIN_KEEP_ALIVE, MAX_KEEP_ALIVE));
            }
            Setting::ResetOnClose(resets_on_close) => endpoint.resets_on_close = resets_on_close,
            Setting::Abandoned => endpoint.resets_on_close = true,
            _ => return fail_with(libc::ENOPROTOOPT),
        }
        self.apply_state_change(id);
        Ok(())
    }

    pub(crate) fn get_address(&mut self, id: SocketId, end: End) -> io::Result<Address> {
        let mut address = self.tables.get_mut(id)?.address.clone();
        if end == End::Peer {
            let endpoint = self.get_endpoint_id(id)?;
            if self.endpoint_mut(endpoint).phase != Phase::Established {
                return fail_with(libc::ENOTCONN);
            }
            address = self.endpoint_mut(endpoint.peer()).address.clone();
        }
        match address {
            Address::Tcp(SocketAddr::V4(address)) if self.tables[id].is_ipv4_mapped => {
                Ok(Address::Tcp((address.ip().to_ipv6_mapped(), address.port()).into()))
            }
            address => Ok(address),
        }
    }

    pub(crate) fn close(&mut self, id: SocketId) {
        let table = &mut self.tables.0[id.table];
        let Some(socket) = table.remove(id.index) else { return };
        let host = &mut self.hosts[table.host];
        match (&socket.address, &socket.kind) {
            (Address::Tcp(address), _) => {
                host.bound_ports.remove(&(socket.protocol(), address.port(), id));
            }
            (_, SocketKind::Listener { .. }) => {
                host.unix_listeners.retain(|_, listener| *listener != id);
            }
            _ => {}
        }
        match socket.kind {
            SocketKind::Stream(endpoint) => self.close_endpoint(endpoint, false),
            SocketKind::Listener { accept_queue, .. } => {
                for endpoint in accept_queue {
                    self.close_endpoint(endpoint, true);
                }
            }
            SocketKind::Unconnected(_) | SocketKind::Udp { .. } => {}
        }
    }

    fn close_endpoint(&mut self, id: EndpointId, forces_reset: bool) {
        let (endpoint, incoming) = self.connection_mut(id).split(id.side);
        endpoint.owner = Owner::Orphaned;
        if endpoint.phase != Phase::Established {
            let was_connecting = endpoint.phase == Phase::Handshake;
            endpoint.close(None);
            if was_connecting {
                self.record_control_event(id, TrafficKind::CancelConnect, id, 0..0);
            }
        } else if forces_reset || endpoint.resets_on_close || incoming.readable_len() > 0 {
            self.abort(id);
        } else {
            self.queue_fin(id);
        }
        self.apply_state_change(id);
    }

    /// Closes every socket of `table`, as the exit of a process does.
    pub(crate) fn close_all(&mut self, table: TableId) {
        let indexes: Vec<usize> =
            self.tables.0[table].sockets.iter().map(|(index, _)| index).collect();
        for index in indexes {
            self.close(SocketId { table, index });
        }
    }

    /// Closes the sockets of a process that has died, although its code may run on.
    pub(crate) fn disable_table(&mut self, table: TableId) {
        self.close_all(table);
        self.tables.0[table].is_disabled = true;
    }

    pub(crate) fn remove_table(&mut self, table: TableId) {
        self.close_all(table);
        self.tables.0.remove(table);
    }
}
