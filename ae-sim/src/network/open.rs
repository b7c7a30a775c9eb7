//! The system calls that open sockets: bind, listen, connect and accept.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ae_net::Address;
use ae_net::system::{ConnectStatus, Options};

use super::connection::{Connection, Endpoint, Owner, Phase};
use super::flow::Flow;
use super::sockets::{EndpointId, Protocol, Socket, SocketId, SocketKind, TableId, fail_with};
use super::state::{Network, is_ipv4_mapped, is_valid_source};
use crate::random::RngExt;
use crate::trace::{HostId, TrafficKind};

/// Linux's `somaxconn`.
const MAX_BACKLOG: u32 = 4096;

/// The limit on the path of a Unix socket on Linux.
const MAX_PATH_LEN: usize = 107;

fn is_abstract_name(path: &Path) -> bool {
    path.as_os_str().as_bytes().starts_with(b"\0")
}

/// Resolves the directory of `path` in the real file system. The socket itself is never created there.
fn canonicalize_unix_path(path: &Path) -> io::Result<PathBuf> {
    // An abstract name needs no terminating NUL.
    if path.as_os_str().len() > MAX_PATH_LEN + usize::from(is_abstract_name(path)) {
        let message = format!("a Unix socket's path must have at most {MAX_PATH_LEN} bytes");
        return Err(io::Error::new(ErrorKind::InvalidInput, message));
    }
    if is_abstract_name(path) {
        return Ok(path.into());
    }
    let path = std::path::absolute(path)?;
    match (path.parent(), path.file_name()) {
        (Some(directory), Some(name)) => Ok(directory.canonicalize()?.join(name)),
        _ => Ok(path),
    }
}

impl Network {
    pub(crate) fn listen(
        &mut self,
        table: TableId,
        address: &Address,
        options: &Options,
    ) -> io::Result<SocketId> {
        self.tables.require_enabled(table)?;
        let host = self.get_table_host(table);
        let backlog = options.backlog.unwrap_or(u32::MAX).min(MAX_BACKLOG) as usize;
        let kind = SocketKind::Listener { accept_queue: VecDeque::new(), backlog };
        let id = match address {
            Address::Tcp(address) => self.bind_port(table, kind, *address, options)?,
            Address::Unix(path) => {
                let path = canonicalize_unix_path(path)?;
                if self.hosts[host].unix_listeners.contains_key(&path) {
                    return fail_with(libc::EADDRINUSE);
                }
                let id = self.tables.insert(table, Socket::new(kind, address.clone()));
                self.hosts[host].unix_listeners.insert(path, id);
                id
            }
            _ => return fail_with(libc::EAFNOSUPPORT),
        };
        // Only the file name, since the directory of a simulated disk differs in each run.
        let description = match &self.tables[id].address {
            Address::Unix(path) if !is_abstract_name(path) => {
                format!("the Unix socket {}", path.file_name().unwrap_or_default().display())
            }
            address => address.to_string(),
        };
        self.record_text(host, format!("listens on {description}"));
        Ok(id)
    }

    pub(crate) fn bind_udp(
        &mut self,
        table: TableId,
        address: SocketAddr,
        options: &Options,
    ) -> io::Result<SocketId> {
        self.tables.require_enabled(table)?;
        let kind = SocketKind::Udp { queue: VecDeque::new(), used_capacity: 0 };
        let id = self.bind_port(table, kind, address, options)?;
        let text = format!("binds a UDP socket to {}", self.tables[id].address);
        self.record_text(self.get_table_host(table), text);
        Ok(id)
    }

    fn bind_port(
        &mut self,
        table: TableId,
        kind: SocketKind,
        address: SocketAddr,
        options: &Options,
    ) -> io::Result<SocketId> {
        let mut socket = Socket::new(kind, Address::Tcp(address));
        let host = self.get_table_host(table);
        let address = self.reserve_port(host, socket.protocol(), address, options)?;
        socket.address = Address::Tcp(address);
        socket.reuses_port = options.reuse_port;
        Ok(self.insert_bound(table, socket, address.port()))
    }

    /// Returns `address` with its port assigned, unless that conflicts with another socket.
    fn reserve_port(
        &mut self,
        host: HostId,
        protocol: Protocol,
        address: SocketAddr,
        options: &Options,
    ) -> io::Result<SocketAddr> {
        // ae-net sets `IPV6_V6ONLY` before every bind.
        if is_ipv4_mapped(address) {
            return fail_with(libc::EINVAL);
        }
        let address = self.hosts[host].assign_port(protocol, address)?;
        let can_share = |id: SocketId| options.reuse_port && self.tables[id].reuses_port;
        if !self.find_bound_sockets(host, protocol, address).all(can_share) {
            return fail_with(libc::EADDRINUSE);
        }
        Ok(address)
    }

    fn insert_bound(&mut self, table: TableId, socket: Socket, port: u16) -> SocketId {
        let host = self.get_table_host(table);
        let protocol = socket.protocol();
        let id = self.tables.insert(table, socket);
        self.hosts[host].bound_ports.insert((protocol, port, id));
        id
    }

    pub(crate) fn accept(&mut self, listener: SocketId) -> io::Result<SocketId> {
        let SocketKind::Listener { accept_queue, .. } = &mut self.tables.get_mut(listener)?.kind
        else {
            return fail_with(libc::EINVAL);
        };
        let endpoint = accept_queue.pop_front().ok_or(ErrorKind::WouldBlock)?;
        self.record_control_event(endpoint, TrafficKind::Accept, endpoint.peer(), 0..1);
        Ok(self.insert_accepted(listener.table, endpoint))
    }

    fn insert_accepted(&mut self, table: TableId, endpoint: EndpointId) -> SocketId {
        let address = self.endpoint_mut(endpoint).address.clone();
        let id = self.tables.insert(table, Socket::new(SocketKind::Stream(endpoint), address));
        self.endpoint_mut(endpoint).owner = Owner::Socket(id);
        id
    }

    /// Moves an accepted socket to a table of its own, which outlives the loop that has accepted it.
    pub(crate) fn detach(&mut self, id: SocketId) -> io::Result<SocketId> {
        let endpoint = self.get_endpoint_id(id)?;
        self.tables.0[id.table].remove(id.index);
        let table = self.add_table(self.get_table_host(id.table));
        Ok(self.insert_accepted(table, endpoint))
    }

    /// Moves a [detached](Self::detach) socket to `table`.
    pub(crate) fn attach(&mut self, id: SocketId, table: TableId) -> io::Result<SocketId> {
        let endpoint = self.get_endpoint_id(id)?;
        self.tables.0.remove(id.table);
        Ok(self.insert_accepted(table, endpoint))
    }

    /// Opens a socket for [`connect`](Self::connect). A TCP socket sends its SYN at once.
    pub(crate) fn open(
        &mut self,
        table: TableId,
        destination: &Address,
        options: &Options,
    ) -> io::Result<SocketId> {
        self.tables.require_enabled(table)?;
        match destination {
            Address::Tcp(destination) => self.open_tcp(table, *destination, options),
            Address::Unix(path) => {
                let kind = SocketKind::Unconnected(path.clone());
                Ok(self.tables.insert(table, Socket::new(kind, Address::Unix("".into()))))
            }
            _ => fail_with(libc::EAFNOSUPPORT),
        }
    }

    fn open_tcp(
        &mut self,
        table: TableId,
        mut destination: SocketAddr,
        options: &Options,
    ) -> io::Result<SocketId> {
        let host = self.get_table_host(table);
        let is_ipv4_mapped = is_ipv4_mapped(destination);
        destination.set_ip(destination.ip().to_canonical());
        let route = self.find_route(host, destination)?;
        let source = options.source.unwrap_or((route.source_ip, 0).into());
        if !is_valid_source(source, route.destination, route.peer == host) {
            return fail_with(libc::EINVAL);
        }
        let mut source = self.reserve_port(host, Protocol::Tcp, source, options)?;
        if source.ip().is_unspecified() {
            source.set_ip(route.source_ip);
        }
        if self.has_connection(host, source, route.destination) {
            return fail_with(libc::EADDRNOTAVAIL);
        }

        self.links.record_use(host, route.peer);
        let endpoint = self.create_connection([
            (host, Address::Tcp(source)),
            (route.peer, Address::Tcp(route.destination)),
        ]);
        let mut socket = Socket::new(SocketKind::Stream(endpoint), Address::Tcp(source));
        socket.reuses_port = options.reuse_port;
        socket.is_ipv4_mapped = is_ipv4_mapped;
        let id = self.insert_bound(table, socket, source.port());
        self.endpoint_mut(endpoint).phase = Phase::Handshake;
        self.endpoint_mut(endpoint).owner = Owner::Socket(id);
        let kind = TrafficKind::Connect(route.destination.port());
        self.record_control_event(endpoint, kind, endpoint, 0..1);
        self.apply_state_change(endpoint);
        Ok(id)
    }

    /// Returns `true` if `host` has an outbound socket from `source` to `destination`.
    fn has_connection(&self, host: HostId, source: SocketAddr, destination: SocketAddr) -> bool {
        self.find_bound_sockets(host, Protocol::Tcp, source).any(|id| {
            let SocketKind::Stream(endpoint) = self.tables[id].kind else { return false };
            let [_, server] = &self.connections[endpoint.slot as usize].endpoints;
            server.address == Address::Tcp(destination)
        })
    }

    /// Takes the host and address of the client and of the server, and returns the client's endpoint.
    fn create_connection(&mut self, sides: [(HostId, Address); 2]) -> EndpointId {
        let number = self.allocate_number();
        let client = EndpointId { number, slot: self.connections.vacant_key() as u32, side: 0 };
        let mut id = client;
        let endpoints = sides.map(|(host, address)| {
            let send_buffer_size = self.rng.sample_log_uniform(self.buffer_sizes.clone());
            let receive_buffer_size = self.rng.sample_log_uniform(self.buffer_sizes.clone());
            let flow = Flow::new(send_buffer_size, receive_buffer_size);
            let host_key = self.hosts[host].endpoints.insert(id);
            id = id.peer();
            Endpoint::new(host, host_key, address, flow, self.now)
        });
        self.connections.insert(Connection { number, is_masked: false, endpoints });
        client
    }

    /// Connects a Unix socket, or checks the progress of a TCP handshake.
    pub(crate) fn connect(&mut self, id: SocketId) -> io::Result<ConnectStatus> {
        if let SocketKind::Unconnected(path) = &self.tables.get_mut(id)?.kind {
            let path = canonicalize_unix_path(path)?;
            return self.connect_unix(id, &path);
        }
        let endpoint = self.get_endpoint_id(id)?;
        let endpoint = self.endpoint_mut(endpoint);
        match endpoint.take_error() {
            Some(error) => Err(error),
            None if endpoint.phase == Phase::Handshake => Ok(ConnectStatus::InProgress),
            None => Ok(ConnectStatus::Connected),
        }
    }

    /// As on Linux, there is no handshake: the call itself queues the connection or fails.
    fn connect_unix(&mut self, id: SocketId, path: &Path) -> io::Result<ConnectStatus> {
        let host = self.get_table_host(id.table);
        let Some(&listener) = self.hosts[host].unix_listeners.get(path) else {
            let exists = is_abstract_name(path) || path.exists();
            return fail_with(if exists { libc::ECONNREFUSED } else { libc::ENOENT });
        };
        if self.is_backlog_full(listener) {
            return Ok(ConnectStatus::Retry);
        }
        let client = self.create_connection([
            (host, self.tables[id].address.clone()),
            (host, self.tables[listener].address.clone()),
        ]);
        for endpoint in &mut self.connection_mut(client).endpoints {
            endpoint.phase = Phase::Established;
            endpoint.outgoing.establish();
        }
        self.tables[id].kind = SocketKind::Stream(client);
        self.endpoint_mut(client).owner = Owner::Socket(id);
        self.record_control_event(client, TrafficKind::Connect(0), client, 0..1);
        self.enqueue_connection(listener, client.peer());
        self.wake_if_ready(id);
        Ok(ConnectStatus::Connected)
    }
}
