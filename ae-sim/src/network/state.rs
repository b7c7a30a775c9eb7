//! The network's state, and the routing that TCP and UDP share.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use ae_core::Time;
use ae_net::Address;
use fastrand::Rng;
use slab::Slab;

use super::connection::{Connection, Segment, Timer};
use super::dns::DnsTable;
use super::links::Links;
use super::sockets::{
    Datagram, EPHEMERAL_PORTS, EndpointId, NetworkHost, Protocol, SocketId, SocketKind,
    SocketTable, SocketTables, TableId, addresses_overlap,
};
use crate::event_queue::EventQueue;
use crate::trace::{HostId, Trace};

#[derive(Debug)]
pub(super) enum NetworkEvent {
    Segment(EndpointId, Segment),
    Reset(EndpointId),
    Timer(EndpointId, Timer),
    Datagram(Box<Datagram>),
}

pub(crate) struct Network {
    pub(crate) now: Time,
    pub(crate) trace: Trace,
    pub(crate) links: Links,
    /// Each buffer of each connection has a size from this range.
    pub(crate) buffer_sizes: RangeInclusive<u64>,
    /// The tables of sleeping loops in which a socket has become ready.
    pub(crate) woken_tables: Vec<TableId>,
    /// Behind a lock because DNS lookups run as blocking jobs, which must be `Send`.
    pub(crate) dns: Arc<Mutex<DnsTable>>,
    pub(super) rng: Rng,
    pub(super) events: EventQueue<NetworkEvent>,
    pub(super) hosts: Vec<NetworkHost>,
    pub(super) tables: SocketTables,
    pub(super) connections: Slab<Connection>,
    /// The trace numbers connections and datagrams from this one counter.
    last_number: u64,
}

pub(super) struct Route {
    pub(super) peer: HostId,
    /// The destination, with an unspecified address replaced by loopback.
    pub(super) destination: SocketAddr,
    pub(super) source_ip: IpAddr,
}

/// Returns `true` if both addresses are of one family, and a loopback source stays on its host.
pub(super) fn is_valid_source(from: SocketAddr, to: SocketAddr, is_same_host: bool) -> bool {
    from.is_ipv4() == to.is_ipv4() && (is_same_host || !from.ip().is_loopback())
}

pub(super) fn is_ipv4_mapped(address: SocketAddr) -> bool {
    address.ip().to_canonical() != address.ip()
}

impl Network {
    pub(crate) fn new(rng: Rng) -> Self {
        Self {
            now: Time::from_nanos(0),
            trace: Trace::new(),
            links: Links::new(),
            buffer_sizes: 16 << 10..=512 << 10,
            woken_tables: Vec::new(),
            dns: Arc::default(),
            rng,
            events: EventQueue::new(),
            hosts: Vec::new(),
            tables: SocketTables::default(),
            connections: Slab::new(),
            last_number: 0,
        }
    }

    pub(crate) fn lock_dns(&self) -> MutexGuard<'_, DnsTable> {
        self.dns.lock().expect("no user code runs under the DNS lock")
    }

    pub(crate) fn add_host(&mut self, name: &str) -> Result<HostId, String> {
        let address = self.lock_dns().add_host(name)?;
        self.hosts.push(NetworkHost::new(address, self.rng.u16(EPHEMERAL_PORTS)));
        self.trace.add_host(name);
        Ok(self.hosts.len() - 1)
    }

    pub(crate) fn get_host_address(&self, host: HostId) -> IpAddr {
        self.hosts[host].address.into()
    }

    pub(crate) fn add_table(&mut self, host: HostId) -> TableId {
        let table = SocketTable {
            host,
            sockets: Slab::new(),
            ready_indexes: Vec::new(),
            is_woken: false,
            is_disabled: false,
        };
        self.tables.0.insert(table)
    }

    pub(crate) fn get_table_host(&self, table: TableId) -> HostId {
        self.tables.0[table].host
    }

    pub(crate) fn record_text(&mut self, host: impl Into<Option<HostId>>, text: impl Into<String>) {
        self.trace.record_text(self.now, host.into(), text.into());
    }

    pub(crate) fn next_time(&self) -> Time {
        self.events.next_time()
    }

    pub(super) fn allocate_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// Returns the delay of a packet that leaves now, or `None` if it is lost.
    pub(super) fn sample_delay(&mut self, from: HostId, to: HostId) -> Option<Duration> {
        self.links.sample_delay(from, to, &mut self.rng).filter(|_| self.hosts[from].is_up)
    }

    /// Returns `true` if a packet that is due now reaches the host `to`.
    pub(super) fn can_deliver(&self, from: HostId, to: HostId) -> bool {
        self.hosts[to].is_up && !self.links.is_partitioned(from, to)
    }

    pub(super) fn find_route(
        &self,
        host: HostId,
        mut destination: SocketAddr,
    ) -> io::Result<Route> {
        let loopback: IpAddr = match destination {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        };
        if destination.ip().is_unspecified() {
            destination.set_ip(loopback);
        }
        if destination.ip().is_loopback() {
            return Ok(Route { peer: host, destination, source_ip: loopback });
        }
        let peer = self.lock_dns().find_owner(destination.ip())?;
        Ok(Route { peer, destination, source_ip: self.get_host_address(host) })
    }

    /// Returns the sockets of `host` whose address overlaps `address`.
    pub(super) fn find_bound_sockets(
        &self,
        host: HostId,
        protocol: Protocol,
        address: SocketAddr,
    ) -> impl Iterator<Item = SocketId> + Clone {
        self.hosts[host]
            .find_sockets_at_port(protocol, address.port())
            .filter(move |&id| addresses_overlap(&self.tables[id].address, address))
    }

    /// Returns the listener or UDP socket that receives a packet. An exact address takes precedence over a
    /// wildcard, and `source_port` selects among sockets that share an address.
    pub(super) fn find_recipient(
        &self,
        (host, destination): (HostId, SocketAddr),
        protocol: Protocol,
        source_port: u16,
    ) -> Option<SocketId> {
        let sockets = self
            .find_bound_sockets(host, protocol, destination)
            .filter(|&id| !matches!(self.tables[id].kind, SocketKind::Stream(_)));
        let is_exact = |id: SocketId| self.tables[id].address == Address::Tcp(destination);
        let has_exact_match = sockets.clone().any(is_exact);
        let mut candidates = sockets.filter(|&id| is_exact(id) == has_exact_match);
        let index = usize::from(source_port).checked_rem(candidates.clone().count())?;
        candidates.nth(index)
    }
}
