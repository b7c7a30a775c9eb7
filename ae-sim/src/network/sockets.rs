//! Sockets, the tables that hold them, and the addresses that they are bound to.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::{Index, IndexMut, Range};
use std::path::PathBuf;

use ae_core::Mask;
use ae_net::Address;
use slab::Slab;

use crate::trace::HostId;

/// Linux's default `ip_local_port_range`.
pub(super) const EPHEMERAL_PORTS: Range<u16> = 32_768..61_000;

pub(crate) type TableId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SocketId {
    pub(crate) table: TableId,
    pub(crate) index: usize,
}

/// One endpoint of a connection. `number` distinguishes it from later connections in the same `slot`.
#[derive(Clone, Copy, Debug)]
pub(super) struct EndpointId {
    pub(super) number: u64,
    pub(super) slot: u32,
    /// 0 for the client, and 1 for the server.
    pub(super) side: u8,
}

impl EndpointId {
    pub(super) fn peer(self) -> Self {
        Self { side: 1 - self.side, ..self }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Datagram {
    pub(super) number: u64,
    pub(super) from: (HostId, SocketAddr),
    pub(super) to: (HostId, SocketAddr),
    pub(super) bytes: Vec<u8>,
}

#[derive(Debug)]
pub(super) enum SocketKind {
    Stream(EndpointId),
    /// A Unix socket that is to connect to this path.
    Unconnected(PathBuf),
    Listener {
        accept_queue: VecDeque<EndpointId>,
        backlog: usize,
    },
    Udp {
        queue: VecDeque<Datagram>,
        used_capacity: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Protocol {
    Tcp,
    Udp,
}

#[derive(Debug)]
pub(super) struct Socket {
    pub(super) kind: SocketKind,
    pub(super) address: Address,
    pub(super) reuses_port: bool,
    /// It is an IPv6 socket with an IPv4 peer, so it reports IPv4-mapped addresses.
    pub(super) is_ipv4_mapped: bool,
    pub(super) interest: Mask,
    /// Its position in its table's `ready_indexes`.
    pub(super) ready_position: Option<usize>,
}

impl Socket {
    pub(super) fn new(kind: SocketKind, address: Address) -> Self {
        Self {
            kind,
            address,
            reuses_port: false,
            is_ipv4_mapped: false,
            interest: Mask::NONE,
            ready_position: None,
        }
    }

    pub(super) fn protocol(&self) -> Protocol {
        if matches!(self.kind, SocketKind::Udp { .. }) { Protocol::Udp } else { Protocol::Tcp }
    }
}

/// The sockets of one loop, or those that the test itself has opened.
#[derive(Debug)]
pub(super) struct SocketTable {
    pub(super) host: HostId,
    pub(super) sockets: Slab<Socket>,
    /// Every socket that is ready for its interest, and possibly others.
    pub(super) ready_indexes: Vec<usize>,
    /// Its loop is awake, or has been reported in `Network::woken_tables`.
    pub(super) is_woken: bool,
    /// Its process is dead, so it opens no more sockets.
    pub(super) is_disabled: bool,
}

impl SocketTable {
    pub(super) fn remove(&mut self, index: usize) -> Option<Socket> {
        self.sockets.get(index)?;
        self.clear_ready(index);
        Some(self.sockets.remove(index))
    }

    /// Removes a socket from `ready_indexes` in constant time.
    pub(super) fn clear_ready(&mut self, index: usize) {
        let Some(position) = self.sockets[index].ready_position.take() else { return };
        self.ready_indexes.swap_remove(position);
        if let Some(&moved_index) = self.ready_indexes.get(position) {
            self.sockets[moved_index].ready_position = Some(position);
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct SocketTables(pub(super) Slab<SocketTable>);

impl SocketTables {
    /// Fails with `EBADF` once a killed process's sockets are closed, since its loop outlives them.
    pub(super) fn get_mut(&mut self, id: SocketId) -> io::Result<&mut Socket> {
        let socket = self.0[id.table].sockets.get_mut(id.index);
        socket.ok_or_else(|| io::Error::from_raw_os_error(libc::EBADF))
    }

    pub(super) fn require_enabled(&self, table: TableId) -> io::Result<()> {
        if self.0[table].is_disabled { fail_with(libc::ENETDOWN) } else { Ok(()) }
    }

    pub(super) fn insert(&mut self, table: TableId, socket: Socket) -> SocketId {
        SocketId { table, index: self.0[table].sockets.insert(socket) }
    }
}

impl Index<SocketId> for SocketTables {
    type Output = Socket;

    fn index(&self, id: SocketId) -> &Socket {
        &self.0[id.table].sockets[id.index]
    }
}

impl IndexMut<SocketId> for SocketTables {
    fn index_mut(&mut self, id: SocketId) -> &mut Socket {
        &mut self.0[id.table].sockets[id.index]
    }
}

/// The network stack of one host.
#[derive(Debug)]
pub(super) struct NetworkHost {
    pub(super) address: Ipv4Addr,
    pub(super) is_up: bool,
    /// The sockets that hold a port. Accepted sockets hold none of their own.
    pub(super) bound_ports: BTreeSet<(Protocol, u16, SocketId)>,
    /// By canonical path.
    pub(super) unix_listeners: BTreeMap<PathBuf, SocketId>,
    pub(super) endpoints: Slab<EndpointId>,
    pub(super) last_port: u16,
}

impl NetworkHost {
    pub(super) fn new(address: Ipv4Addr, last_port: u16) -> Self {
        Self {
            address,
            is_up: true,
            bound_ports: BTreeSet::new(),
            unix_listeners: BTreeMap::new(),
            endpoints: Slab::new(),
            last_port,
        }
    }

    fn has_address(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || ip.is_unspecified() || ip == self.address
    }

    pub(super) fn find_sockets_at_port(
        &self,
        protocol: Protocol,
        port: u16,
    ) -> impl Iterator<Item = SocketId> + Clone {
        let first_key = (protocol, port, SocketId { table: 0, index: 0 });
        self.bound_ports
            .range(first_key..)
            .take_while(move |key| (key.0, key.1) == (protocol, port))
            .map(|key| key.2)
    }

    /// Checks that `address` is this host's, and replaces a port of 0 with an ephemeral port.
    pub(super) fn assign_port(
        &mut self,
        protocol: Protocol,
        mut address: SocketAddr,
    ) -> io::Result<SocketAddr> {
        if !self.has_address(address.ip()) {
            return fail_with(libc::EADDRNOTAVAIL);
        }
        if address.port() == 0 {
            let mut ports = (self.last_port + 1..EPHEMERAL_PORTS.end).chain(EPHEMERAL_PORTS);
            let is_free = |&port: &u16| self.find_sockets_at_port(protocol, port).next().is_none();
            let Some(port) = ports.find(is_free) else { return fail_with(libc::EADDRNOTAVAIL) };
            self.last_port = port;
            address.set_port(port);
        }
        Ok(address)
    }
}

pub(super) fn fail_with<T>(errno: i32) -> io::Result<T> {
    Err(io::Error::from_raw_os_error(errno))
}

/// Returns `true` if some packet would match both addresses.
pub(super) fn addresses_overlap(first: &Address, second: SocketAddr) -> bool {
    let Address::Tcp(first) = first else { return false };
    let has_wildcard = first.ip().is_unspecified() || second.ip().is_unspecified();
    first.port() == second.port()
        && first.is_ipv4() == second.is_ipv4()
        && (first.ip() == second.ip() || has_wildcard)
}
