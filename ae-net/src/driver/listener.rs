//! Accepts connections. Pending connections stay in the kernel's backlog while a listener is paused, is at its limit or
//! has no available fd.

use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use ae_core::Mask;

use super::accept_queue::{AcceptQueue, GROWTH_DELAY};
use super::bind::{bind_all, pair_with_address};
use super::config::ServiceConfig;
use super::connection_table::Conn;
use super::limiter::ConnectionLimiter;
use super::listener_entry::{AcceptResult, Listener, ListenerEntry, RemoteSink, Sink};
use super::reactor::{Reactor, TimerEvent};
use super::state::Driver;
use super::table::{Key, Slot};
use crate::connection::Reason;
use crate::system::{Address, Options, Role, Socket, Target};

/// How long a listener is suspended after an error, unless a connection closes sooner.
const ERROR_BACKOFF: Duration = Duration::from_millis(100);

pub(crate) enum ListenSource {
    Address(Address),
    /// A socket that is listening already.
    Socket(OwnedFd),
}

/// The result of one attempt to accept.
pub(super) enum AcceptStep {
    /// This loop serves the connection, and its open event is due.
    Accepted(Conn),
    /// Another loop serves it.
    Distributed,
    /// No connection is pending, or none is to be accepted now.
    Stop,
    /// The error is to be reported to the service.
    Failed(Rc<ServiceConfig>, io::Error),
}

/// Stored in the data of a stream that is to join the queue of this listener once it has opened.
struct QueuedStream(Key);

impl Driver {
    /// Listens for connections that this loop serves with `config`.
    pub(crate) fn listen(
        &mut self,
        reactor: &mut dyn Reactor,
        source: ListenSource,
        config: &Rc<ServiceConfig>,
    ) -> io::Result<Listener> {
        let queue = config.queues_streams.then(AcceptQueue::default);
        let sink = Sink::Local { config: Rc::clone(config), queue };
        let limiter = config.settings.max_connections.map(ConnectionLimiter::new);
        self.add_listener(reactor, vec![source], &config.settings.options, sink, limiter)
    }

    /// Listens for connections that other loops serve.
    pub(crate) fn listen_for_remote(
        &mut self,
        reactor: &mut dyn Reactor,
        sources: Vec<ListenSource>,
        options: &Options,
        sink: Rc<dyn RemoteSink>,
        limiter: Arc<ConnectionLimiter>,
    ) -> io::Result<Listener> {
        self.add_listener(reactor, sources, options, Sink::Remote(sink), Some(limiter))
    }

    fn add_listener(
        &mut self,
        reactor: &mut dyn Reactor,
        sources: Vec<ListenSource>,
        options: &Options,
        sink: Sink,
        limiter: Option<Arc<ConnectionLimiter>>,
    ) -> io::Result<Listener> {
        let entry = ListenerEntry { sockets: Vec::new(), sink, limiter, is_paused: false };
        let mut listener = Listener { key: self.listeners.insert(entry), addresses: Vec::new() };
        for (source_index, source) in sources.into_iter().enumerate() {
            if let Err(error) =
                self.add_source(reactor, &mut listener, source, source_index, options)
            {
                self.close_listener(reactor, &listener);
                return Err(error);
            }
        }
        Ok(listener)
    }

    fn add_source(
        &mut self,
        reactor: &mut dyn Reactor,
        listener: &mut Listener,
        source: ListenSource,
        source_index: usize,
        options: &Options,
    ) -> io::Result<()> {
        let system = &mut *self.sockets.system;
        let (bound, requested) = match source {
            ListenSource::Address(address) => {
                let bound =
                    bind_all(system, &address, &|system, address| system.listen(address, options));
                (bound, Some(address))
            }
            ListenSource::Socket(fd) => {
                let socket = system.adopt(fd, Role::Listener)?;
                (Ok(vec![pair_with_address(system, socket)?]), None)
            }
        };
        let result = bound.and_then(|bound| {
            let entry = self
                .listeners
                .get_mut(listener.key)
                .expect("add_listener has inserted the listener");
            for (socket, address) in bound {
                entry.sockets.push((socket, source_index));
                listener.addresses.push(address);
            }
            self.update_listener_interest(reactor, listener.key)
        });
        match requested {
            Some(address) => result.map_err(|error| address.add_error_context("listen on", error)),
            None => result,
        }
    }

    /// Returns `true` if the listener existed. Streams that no task has claimed are reset.
    pub(crate) fn close_listener(
        &mut self,
        reactor: &mut dyn Reactor,
        listener: &Listener,
    ) -> bool {
        self.close_listener_sockets(reactor, listener.key);
        let Some(mut entry) = self.listeners.remove(listener.key) else { return false };
        while let Some(conn) = entry.queue_mut().and_then(AcceptQueue::pop) {
            self.reject_stream(conn);
        }
        true
    }

    /// Closes every listener for a shutdown. Tasks can still claim the streams that are queued.
    pub(super) fn close_all_listeners(&mut self, reactor: &mut dyn Reactor) {
        for key in self.listeners.collect_keys() {
            self.close_listener_sockets(reactor, key);
            if self.listeners.get_mut(key).is_some_and(|entry| entry.queue_mut().is_none()) {
                self.listeners.remove(key);
            }
        }
    }

    fn close_listener_sockets(&mut self, reactor: &mut dyn Reactor, key: Key) {
        let Some(entry) = self.listeners.get_mut(key) else { return };
        for (socket, _) in mem::take(&mut entry.sockets) {
            self.sockets.close(reactor, socket);
        }
        if let Some(queue) = entry.queue_mut() {
            queue.wake_acceptors(&mut self.wakers);
        }
        reactor.cancel_timer(self.suspended_listeners.remove(&key).flatten());
    }

    /// Returns `true` if the listener exists.
    pub(crate) fn set_listener_paused(
        &mut self,
        reactor: &mut dyn Reactor,
        listener: &Listener,
        is_paused: bool,
    ) -> bool {
        let Some(entry) = self.listeners.get_mut(listener.key) else { return false };
        entry.is_paused = is_paused;
        // The sockets are registered, so a failure is reported as readiness.
        _ = self.update_listener_interest(reactor, listener.key);
        true
    }

    fn update_listener_interest(&mut self, reactor: &mut dyn Reactor, key: Key) -> io::Result<()> {
        let Some(entry) = self.listeners.get(key) else { return Ok(()) };
        let is_waiting = entry.is_paused || self.suspended_listeners.contains_key(&key);
        let interest = if is_waiting { Mask::NONE } else { Mask::READABLE };
        for &(socket, _) in &entry.sockets {
            self.sockets.set_interest(reactor, socket, interest, Target::Listener(key.slot))?;
        }
        Ok(())
    }

    /// Clears the read interest of listener `key` until a connection closes or `max_duration` elapses. The
    /// pending connection stays in the backlog, so level-triggered polling would otherwise busy-loop.
    fn suspend_listener(
        &mut self,
        reactor: &mut dyn Reactor,
        key: Key,
        max_duration: Option<Duration>,
    ) {
        let timer = max_duration.map(|duration| {
            reactor.set_timer(None, reactor.now() + duration, TimerEvent::ResumeListener(key.slot))
        });
        reactor.cancel_timer(self.suspended_listeners.insert(key, timer).flatten());
        // An empty interest requests nothing from the kernel, and so cannot fail.
        _ = self.update_listener_interest(reactor, key);
    }

    pub(super) fn resume_listener(&mut self, reactor: &mut dyn Reactor, key: Key) {
        reactor.cancel_timer(self.suspended_listeners.remove(&key).flatten());
        // The sockets are registered, so a failure is reported as readiness.
        _ = self.update_listener_interest(reactor, key);
    }

    pub(crate) fn resume_suspended_listeners(&mut self, reactor: &mut dyn Reactor) {
        self.may_resume_listeners = false;
        while let Some((&key, _)) = self.suspended_listeners.first_key_value() {
            self.resume_listener(reactor, key);
        }
    }

    /// Returns the key of the listener in `slot` and the number of its sockets, which it rotates so that each
    /// address is served while the listener is at its limit.
    pub(super) fn begin_accepting(&mut self, slot: Slot) -> Option<(Key, usize)> {
        let key = self.listeners.get_key(slot)?;
        let sockets = &mut self.listeners.get_mut(key)?.sockets;
        sockets.rotate_left(1);
        Some((key, sockets.len()))
    }

    pub(super) fn accept_next(
        &mut self,
        reactor: &mut dyn Reactor,
        key: Key,
        socket_index: usize,
    ) -> AcceptStep {
        // The open callback of the last connection may have closed or paused the listener.
        let Some(entry) = self.listeners.get_mut(key) else { return AcceptStep::Stop };
        let Some(&(listener, source_index)) = entry.sockets.get(socket_index) else {
            return AcceptStep::Stop;
        };
        if entry.is_paused {
            return AcceptStep::Stop;
        }

        let now = reactor.now();
        let has_capacity = entry.has_capacity(now) || entry.begin_wait() && entry.has_capacity(now);
        if !has_capacity {
            let is_starving = entry.queue_mut().is_some_and(|queue| queue.is_starving_acceptor());
            self.suspend_listener(reactor, key, is_starving.then_some(GROWTH_DELAY));
            return AcceptStep::Stop;
        }

        let mut result = self.sockets.system.accept(listener);
        let has_failed = result.as_ref().is_err_and(|error| error.kind() != ErrorKind::WouldBlock);
        if has_failed && entry.begin_wait() {
            result = self.sockets.system.accept(listener);
        }
        match result.and_then(|socket| self.deliver_socket(reactor, key, socket, source_index)) {
            Ok(step) => step,
            Err(error) if error.kind() == ErrorKind::WouldBlock => AcceptStep::Stop,
            Err(error) => self.handle_accept_error(reactor, key, source_index, error),
        }
    }

    /// Passes an accepted socket to the sink of listener `key`.
    fn deliver_socket(
        &mut self,
        reactor: &mut dyn Reactor,
        key: Key,
        socket: Socket,
        source_index: usize,
    ) -> io::Result<AcceptStep> {
        let entry = self.listeners.get(key).expect("no callback has run since the lookup");
        let permit = entry.limiter.as_ref().map(ConnectionLimiter::acquire_permit);
        match &entry.sink {
            Sink::Local { config, .. } => {
                let config = Rc::clone(config);
                let conn = self.add_accepted(reactor, socket, &config, permit)?;
                if let Some(queue) = self.listeners.get_mut(key).and_then(ListenerEntry::queue_mut)
                    && let Some(data) = self.connections.data_mut(conn)
                {
                    queue.begin_handshake();
                    data.push(Box::new(QueuedStream(key)));
                }
                Ok(AcceptStep::Accepted(conn))
            }
            Sink::Remote(sink) => {
                let sink = Rc::clone(sink);
                let permit = permit.expect("a remote sink has a limiter");
                let detached = match self.sockets.system.detach(socket) {
                    Ok(detached) => detached,
                    Err(error) => {
                        self.reset_socket(reactor, socket);
                        return Err(error);
                    }
                };
                sink.push(AcceptResult { connection: Ok((detached, permit)), source_index });
                Ok(AcceptStep::Distributed)
            }
        }
    }

    pub(super) fn handle_accept_error(
        &mut self,
        reactor: &mut dyn Reactor,
        key: Key,
        source_index: usize,
        error: io::Error,
    ) -> AcceptStep {
        self.suspend_listener(reactor, key, Some(ERROR_BACKOFF));
        match self.listeners.get(key).map(|entry| &entry.sink) {
            Some(Sink::Local { config, .. }) => AcceptStep::Failed(Rc::clone(config), error),
            Some(Sink::Remote(sink)) => {
                sink.push(AcceptResult { connection: Err(error), source_index });
                AcceptStep::Stop
            }
            None => AcceptStep::Stop,
        }
    }

    /// A stream of a queueing service has opened or has failed to. Returns its listener, if that has a queue.
    pub(super) fn end_queued_handshake(&mut self, conn: Conn) -> Option<Key> {
        let QueuedStream(key) = *self.take_data(conn)?;
        self.listeners.get_mut(key)?.queue_mut()?.end_handshake();
        Some(key)
    }

    /// Adds a stream that has opened to the queue of its listener, or resets it if that has closed.
    pub(super) fn enqueue_stream(&mut self, conn: Conn) {
        if self.get_connection(conn).is_none_or(|connection| connection.is_outbound()) {
            return;
        }
        let key = self.end_queued_handshake(conn);
        match key.and_then(|key| self.listeners.get_mut(key)?.queue_mut()) {
            Some(queue) => queue.push(conn, &mut self.wakers),
            None => self.reject_stream(conn),
        }
    }

    fn reject_stream(&mut self, conn: Conn) {
        self.abort(conn, Reason::Aborted);
        self.drop_read_half(conn);
        self.drop_write_half(conn);
    }

    /// Claims the next stream of a listener whose service was created by
    /// [`for_polled_streams`](crate::Service::for_polled_streams). Returns `None` once the listener has closed and no
    /// stream is left.
    pub fn poll_accept(&mut self, listener: &Listener, cx: &mut Context<'_>) -> Poll<Option<Conn>> {
        let Some(entry) = self.listeners.get_mut(listener.key) else { return Poll::Ready(None) };
        let is_closed = entry.sockets.is_empty();
        let Some(queue) = entry.queue_mut() else { return Poll::Ready(None) };
        self.may_resume_listeners = true;
        match queue.pop() {
            None if !is_closed => {
                queue.register_acceptor(cx.waker());
                Poll::Pending
            }
            conn => Poll::Ready(conn),
        }
    }
}
