//! Datagrams. Each has its own delay, so they are reordered.

use std::io;

use ae_net::system::Datagrams;
use ae_net::{Address, Peer};

use super::sockets::{Datagram, Protocol, SocketId, SocketKind, fail_with};
use super::state::{Network, NetworkEvent, is_ipv4_mapped, is_valid_source};
use crate::trace::{Traffic, TrafficKind};

const MAX_IPV4_PAYLOAD_LEN: usize = 65_507;
const MAX_IPV6_PAYLOAD_LEN: usize = 65_527;

/// A socket queues this many bytes, with `DATAGRAM_OVERHEAD` charged for each datagram, as on Linux.
const RECEIVE_BUFFER_SIZE: usize = 208 << 10;
const DATAGRAM_OVERHEAD: usize = 768;

impl Network {
    pub(crate) fn send_to(&mut self, id: SocketId, to: Peer, bytes: &[u8]) -> io::Result<()> {
        let host = self.get_table_host(id.table);
        let Address::Tcp(mut source) = self.tables.get_mut(id)?.address else {
            unreachable!("a UDP socket is bound to a port")
        };
        let max_len = if source.is_ipv4() { MAX_IPV4_PAYLOAD_LEN } else { MAX_IPV6_PAYLOAD_LEN };
        if bytes.len() > max_len {
            return fail_with(libc::EMSGSIZE);
        }
        // ae-net sets `IPV6_V6ONLY`.
        if source.is_ipv6() && is_ipv4_mapped(to.address) {
            return fail_with(libc::ENETUNREACH);
        }
        let route = match self.find_route(host, to.address) {
            Ok(route) => route,
            Err(error) => {
                self.record_text(host, format!("cannot send a datagram: {error}"));
                return Err(error);
            }
        };
        self.links.record_use(host, route.peer);
        if source.ip().is_unspecified() {
            source.set_ip(to.local.unwrap_or(route.source_ip));
        }
        if !is_valid_source(source, route.destination, route.peer == host) {
            return fail_with(libc::EINVAL);
        }

        let datagram = Box::new(Datagram {
            number: self.allocate_number(),
            from: (host, source),
            to: (route.peer, route.destination),
            bytes: bytes.to_vec(),
        });
        self.record_datagram(TrafficKind::SendDatagram(route.destination.port()), &datagram);
        if self.links.sample_packet_fault(host, route.peer, &mut self.rng) {
            self.transmit_datagram(datagram.clone());
        }
        self.transmit_datagram(datagram);
        Ok(())
    }

    fn transmit_datagram(&mut self, datagram: Box<Datagram>) {
        match self.sample_delay(datagram.from.0, datagram.to.0) {
            Some(delay) => self.events.push(self.now + delay, NetworkEvent::Datagram(datagram)),
            None => self.record_datagram(TrafficKind::DropDatagram, &datagram),
        }
    }

    pub(super) fn handle_datagram(&mut self, datagram: Datagram) {
        let (sender, source) = datagram.from;
        if self.can_deliver(sender, datagram.to.0)
            && let Some(id) = self.find_recipient(datagram.to, Protocol::Udp, source.port())
            && let SocketKind::Udp { queue, used_capacity } = &mut self.tables[id].kind
            && *used_capacity < RECEIVE_BUFFER_SIZE
        {
            *used_capacity += datagram.bytes.len() + DATAGRAM_OVERHEAD;
            queue.push_back(datagram);
            self.wake_if_ready(id);
        } else {
            self.record_datagram(TrafficKind::DropDatagram, &datagram);
        }
    }

    /// Moves up to `max_count` queued datagrams to `datagrams`.
    pub(crate) fn receive_from(
        &mut self,
        id: SocketId,
        datagrams: &mut Datagrams,
        max_count: usize,
    ) -> io::Result<()> {
        datagrams.buffer.clear();
        while datagrams.list.len() < max_count
            && let SocketKind::Udp { queue, used_capacity } = &mut self.tables.get_mut(id)?.kind
            && let Some(datagram) = queue.pop_front()
        {
            *used_capacity -= datagram.bytes.len() + DATAGRAM_OVERHEAD;
            let start = datagrams.buffer.len();
            datagrams.buffer.extend_from_slice(&datagram.bytes);
            let sender = Peer { address: datagram.from.1, local: Some(datagram.to.1.ip()) };
            datagrams.list.push((start..datagrams.buffer.len(), sender));
            self.record_datagram(TrafficKind::ReadDatagram, &datagram);
        }
        if datagrams.list.is_empty() { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(()) }
    }

    fn record_datagram(&mut self, kind: TrafficKind, datagram: &Datagram) {
        let (host, peer) = match kind {
            TrafficKind::SendDatagram(_) => (datagram.from.0, datagram.to.0),
            _ => (datagram.to.0, datagram.from.0),
        };
        // An empty range gives a dropped datagram no arrow in a diagram.
        let sequence = 0..u64::from(kind != TrafficKind::DropDatagram);
        let traffic = Traffic { kind, peer, number: datagram.number, sender_side: 0, sequence };
        self.trace.record_traffic(self.now, host, traffic, &datagram.bytes);
    }
}
