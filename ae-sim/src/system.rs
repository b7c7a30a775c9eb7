//! The simulated network as ae-net's [`System`] for one loop.

use std::cell::{Cell, RefCell, RefMut};
use std::io::{ErrorKind, IoSlice};
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::{fmt, io};

use ae_core::{ApiBackend, DefaultBackend, EventLoop, Mask};
use ae_net::system::{
    AckStatus, ConnectStatus, DatagramBatch, Datagrams, DetachedSocket, End, Options, Probe,
    ReadBuffer, ResolveJob, Role, Setting, Socket, System, Token,
};
use ae_net::{Address, Net};

use crate::network::{Network, SharedNetwork, SocketId, TableId};
use crate::notifications::{Notification, NotificationQueue};
use crate::process::lock;
use crate::trace::HostId;

/// As many as ae-net reads at once from a real socket.
const DATAGRAMS_PER_CALL: usize = 32;

/// More than one, so that a connection may be read before an earlier one is dispatched, as with io_uring.
const BATCH_SIZE: usize = 4;

/// Connects a loop to the simulated network. See [`Sim::plug_in`](crate::Sim::plug_in).
#[doc(alias = "NetworkAdapter")]
pub struct Plug<S, B: ApiBackend = DefaultBackend>(Rc<Adapter>, PhantomData<fn(S, B)>);

impl<S: 'static, B: ApiBackend> Plug<S, B> {
    pub(crate) fn new(el: &mut EventLoop<S, B>, adapter: Rc<Adapter>) -> io::Result<Self> {
        el.use_system(SimSystem(Rc::clone(&adapter)))?;
        Ok(Self(adapter, PhantomData))
    }

    /// Returns `true` if [`deliver`](Self::deliver) has an event to report.
    #[must_use]
    pub fn is_ready(&self) -> bool {
        !self.0.network.borrow_mut().try_sleep(self.0.table)
    }

    /// Reports each ready socket to the loop, as a poll does. Call it within an iteration.
    pub fn deliver(&self, el: &mut EventLoop<S, B>, state: &mut S) {
        self.0.poll(|token, ready| el.report_ready(state, token, Ok(ready)));
    }
}

impl<S, B: ApiBackend> fmt::Debug for Plug<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plug").finish_non_exhaustive()
    }
}

/// The sockets of one loop.
pub(crate) struct Adapter {
    pub(crate) table: TableId,
    network: SharedNetwork,
    notification_queue: Arc<NotificationQueue>,
    /// By socket index. A socket has none until it has an interest.
    tokens: RefCell<Vec<Option<Token>>>,
    /// Reused by `poll`, to avoid an allocation.
    ready_indexes: Cell<Vec<usize>>,
}

impl Adapter {
    pub(crate) fn new(
        network: &SharedNetwork,
        notification_queue: &Arc<NotificationQueue>,
        host: HostId,
    ) -> Rc<Self> {
        let table = network.borrow_mut().add_table(host);
        Rc::new(Self {
            table,
            network: Rc::clone(network),
            notification_queue: Arc::clone(notification_queue),
            tokens: RefCell::default(),
            ready_indexes: Cell::default(),
        })
    }

    /// Calls `report` for each socket that is ready.
    pub(crate) fn poll(&self, mut report: impl FnMut(Token, Mask)) {
        let mut indexes = self.ready_indexes.take();
        self.network.borrow_mut().poll(self.table, &mut indexes);
        for &index in &indexes {
            let ready = self.network.borrow().get_events(SocketId { table: self.table, index });
            let token = self.tokens.borrow()[index];
            if let Some(token) = token
                && !ready.is_empty()
            {
                report(token, ready);
            }
        }
        self.ready_indexes.set(indexes);
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        self.network.borrow_mut().remove_table(self.table);
    }
}

/// The side of an adapter that the loop owns.
pub(crate) struct SimSystem(pub(crate) Rc<Adapter>);

impl Drop for SimSystem {
    fn drop(&mut self) {
        self.network_mut().close_all(self.0.table);
    }
}

impl SimSystem {
    fn network_mut(&self) -> RefMut<'_, Network> {
        self.0.network.borrow_mut()
    }

    fn to_id(&self, Socket(index): Socket) -> SocketId {
        SocketId { table: self.0.table, index: index as usize }
    }
}

fn to_socket(id: SocketId) -> Socket {
    Socket(id.index as u32)
}

/// An accepted connection in transit to a worker. Dropping it resets the connection.
struct SocketInTransit {
    id: Option<SocketId>,
    notification_queue: Arc<NotificationQueue>,
}

impl Drop for SocketInTransit {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.notification_queue.push(Notification::SocketDropped(id));
        }
    }
}

impl System for SimSystem {
    fn resolve_host(&mut self, name: &str) -> ResolveJob {
        let mut network = self.network_mut();
        let host = network.get_table_host(self.0.table);
        network.record_text(host, format!("resolves {name}"));
        // The job reads the table when it runs, so a host can connect to one that is created after it.
        let dns = Arc::clone(&network.dns);
        let name = name.to_owned();
        Box::new(move || {
            let ips = lock(&dns).resolve(&name)?;
            Ok(ips.into_iter().map(|ip| SocketAddr::new(ip, 0)).collect())
        })
    }

    fn has_simulated_resolver(&self) -> bool {
        true
    }

    fn listen(&mut self, address: &Address, options: &Options) -> io::Result<Socket> {
        self.network_mut().listen(self.0.table, address, options).map(to_socket)
    }

    fn accept(&mut self, listener: Socket) -> io::Result<Socket> {
        self.network_mut().accept(self.to_id(listener)).map(to_socket)
    }

    fn open(&mut self, address: &Address, options: &Options) -> io::Result<Socket> {
        self.network_mut().open(self.0.table, address, options).map(to_socket)
    }

    fn connect(&mut self, socket: Socket) -> io::Result<ConnectStatus> {
        self.network_mut().connect(self.to_id(socket))
    }

    fn adopt(&mut self, _: OwnedFd, _: Role) -> io::Result<Socket> {
        Err(io::Error::new(ErrorKind::Unsupported, "a real socket cannot join a simulated network"))
    }

    fn detach(&mut self, socket: Socket) -> io::Result<DetachedSocket> {
        let id = self.network_mut().detach(self.to_id(socket))?;
        Ok(Box::new(SocketInTransit {
            id: Some(id),
            notification_queue: Arc::clone(&self.0.notification_queue),
        }))
    }

    fn attach(&mut self, socket: DetachedSocket) -> io::Result<Socket> {
        let mut socket = socket.downcast::<SocketInTransit>().map_err(|_| {
            io::Error::new(ErrorKind::Unsupported, "a real socket cannot join a simulated network")
        })?;
        let id = socket.id.take().expect("only `attach` takes the id");
        self.network_mut().attach(id, self.0.table).map(to_socket)
    }

    fn set_interest(&mut self, socket: Socket, interest: Mask, token: Token) -> io::Result<()> {
        let id = self.to_id(socket);
        let mut tokens = self.0.tokens.borrow_mut();
        if tokens.len() <= id.index {
            tokens.resize(id.index + 1, None);
        }
        tokens[id.index] = Some(token);
        self.network_mut().set_interest(id, interest)
    }

    fn batch_size(&mut self) -> usize {
        BATCH_SIZE
    }

    fn read(&mut self, socket: Socket, buffer: &mut ReadBuffer<'_>) -> io::Result<()> {
        let max_len = buffer.remaining();
        self.network_mut().read(self.to_id(socket), max_len, |bytes| buffer.put_slice(bytes))?;
        Ok(())
    }

    fn write(
        &mut self,
        socket: Socket,
        slices: &[IoSlice<'_>],
        _has_more: bool,
    ) -> io::Result<usize> {
        self.network_mut().write(self.to_id(socket), slices)
    }

    fn bind(&mut self, address: SocketAddr, options: &Options) -> io::Result<Socket> {
        self.network_mut().bind_udp(self.0.table, address, options).map(to_socket)
    }

    fn receive_from(&mut self, socket: Socket, datagrams: &mut Datagrams) -> io::Result<()> {
        self.network_mut().receive_from(self.to_id(socket), datagrams, DATAGRAMS_PER_CALL)
    }

    fn send_to(&mut self, socket: Socket, batch: DatagramBatch<'_>) -> io::Result<usize> {
        let first_datagram = &batch.bytes[..batch.bytes.len() / batch.count];
        self.network_mut().send_to(self.to_id(socket), batch.to, first_datagram)?;
        Ok(1)
    }

    fn shutdown_write(&mut self, socket: Socket) -> io::Result<()> {
        self.network_mut().shutdown_write(self.to_id(socket))
    }

    fn probe(&mut self, socket: Socket) -> Probe {
        self.network_mut().probe(self.to_id(socket)).unwrap_or_default()
    }

    fn get_ack_status(&mut self, socket: Socket) -> AckStatus {
        self.network_mut().get_ack_status(self.to_id(socket)).unwrap_or(AckStatus::Complete)
    }

    fn set(&mut self, socket: Socket, setting: Setting) -> io::Result<()> {
        self.network_mut().set_option(self.to_id(socket), setting)
    }

    fn address(&self, socket: Socket, end: End) -> io::Result<Address> {
        self.network_mut().get_address(self.to_id(socket), end)
    }

    fn close(&mut self, socket: Socket) {
        self.network_mut().close(self.to_id(socket));
    }
}
