//! Implements `Net` by forwarding to the driver.

use std::any::Any;
use std::mem::DropGuard;
use std::net::SocketAddr;
use std::ops::RangeBounds;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use ae_core::{ApiBackend, EventLoop, Mask};
use bytes::Bytes;

use super::net::Net;
use super::reply::Reply;
use super::service::Service;
use crate::connection::{Connection, Reason};
use crate::driver::iteration::{self, begin_poll, begin_update, with_reactor};
use crate::driver::{
    Conn, Counters, Deadline, Driver, Executor, ListenSource, Listener, OnDatagram, SentCallbacks,
    Udp, driver_mut, get_driver,
};
use crate::system::{Address, File, Options, Peer, System, ToAddress, Token};

impl<S: 'static, B: ApiBackend> Net<S, B> for EventLoop<S, B> {
    fn listen(&mut self, address: impl ToAddress, service: &Service<S, B>) -> io::Result<Listener> {
        let source = ListenSource::Address(address.to_address()?);
        with_reactor(self, |driver, reactor| driver.listen(reactor, source, &service.config))
    }

    fn listen_on(
        &mut self,
        socket: impl Into<OwnedFd>,
        service: &Service<S, B>,
    ) -> io::Result<Listener> {
        let source = ListenSource::Socket(socket.into());
        with_reactor(self, |driver, reactor| driver.listen(reactor, source, &service.config))
    }

    fn close_listener(&mut self, listener: &Listener) -> bool {
        with_reactor(self, |driver, reactor| driver.close_listener(reactor, listener))
    }

    fn pause_listener(&mut self, listener: &Listener) -> bool {
        with_reactor(self, |driver, reactor| driver.set_listener_paused(reactor, listener, true))
    }

    fn resume_listener(&mut self, listener: &Listener) -> bool {
        with_reactor(self, |driver, reactor| driver.set_listener_paused(reactor, listener, false))
    }

    fn connect(
        &mut self,
        address: impl ToAddress,
        timeout: Duration,
        service: &Service<S, B>,
    ) -> io::Result<Conn> {
        let address = address.to_address()?;
        with_reactor(self, |driver, reactor| {
            driver.connect(reactor, &address, timeout, &service.config)
        })
        .map_err(|error| address.add_error_context("connect to", error))
    }

    fn adopt(&mut self, socket: impl Into<OwnedFd>, service: &Service<S, B>) -> io::Result<Conn> {
        let fd = socket.into();
        with_reactor(self, |driver, reactor| driver.adopt(reactor, fd, &service.config))
    }

    #[inline]
    fn send(&mut self, conn: Conn, bytes: impl AsRef<[u8]>) -> bool {
        begin_update(self).send(conn, bytes.as_ref(), None)
    }

    #[inline]
    fn send_shared(&mut self, conn: Conn, payload: &Bytes) -> bool {
        begin_update(self).send(conn, payload, Some(payload))
    }

    fn send_file(
        &mut self,
        conn: Conn,
        file: impl Into<Arc<File>>,
        range: impl RangeBounds<u64>,
    ) -> bool {
        begin_update(self).send_file(conn, file.into(), range)
    }

    fn unsent(&self, conn: Conn) -> usize {
        get_driver(self)
            .and_then(|driver| driver.get_connection(conn))
            .map_or(0, Connection::unsent_len)
    }

    fn when_sent(
        &mut self,
        conn: Conn,
        callback: impl FnOnce(&mut Self, &mut S, bool) + 'static,
    ) -> bool {
        let is_requested =
            begin_update(self).update(conn, |connection, _| connection.request_sent_event());
        if is_requested != Some(true) {
            return false;
        }

        match self.data::<SentCallbacks<S, B>>(conn) {
            Some(SentCallbacks(callbacks)) => callbacks.push(Box::new(callback)),
            None => self.set_data(conn, SentCallbacks::<S, B>(vec![Box::new(callback)])),
        }
        true
    }

    fn owe_reply(&mut self, conn: Conn) -> Reply {
        begin_update(self).defer_reply(conn);
        if let Some(complete) = &driver_mut(self).complete_reply_remotely {
            return Reply { conn, complete: Arc::clone(complete) };
        }

        let handle = self.handle();
        let complete = Arc::new(move |conn| {
            // A job that panics while it holds the reply has not sent it.
            let is_lost = thread::panicking();
            // The post fails only if the loop has been dropped, and the connection with it.
            _ = handle.post(move |el, _| {
                let driver = begin_update(el);
                if is_lost {
                    driver.abort(conn, Reason::Panicked);
                }
                driver.complete_reply(conn);
            });
        });
        driver_mut(self).complete_reply_remotely = Some(complete.clone());
        Reply { conn, complete }
    }

    #[track_caller]
    fn relay(&mut self, a: Conn, b: Conn) -> bool {
        begin_update(self).relay(a, b)
    }

    fn pause_reading(&mut self, conn: Conn) {
        begin_update(self).update(conn, |connection, _| connection.pause());
    }

    fn resume_reading(&mut self, conn: Conn) {
        begin_update(self).update(conn, |connection, _| connection.resume());
    }

    fn set_idle_timeout(&mut self, conn: Conn, timeout: impl Into<Option<Duration>>) {
        begin_update(self)
            .update(conn, |connection, _| connection.set_idle_timeout(timeout.into()));
    }

    fn close(&mut self, conn: Conn) {
        begin_update(self).update(conn, Connection::close);
    }

    fn close_write(&mut self, conn: Conn) {
        begin_update(self).update(conn, |connection, _| connection.close_write());
    }

    fn abort(&mut self, conn: Conn) {
        begin_update(self).abort(conn, Reason::Aborted);
    }

    fn shutdown(&mut self, grace_period: Duration) {
        iteration::begin_shutdown(self, Deadline::After(grace_period));
    }

    fn shutdown_after_output(&mut self) {
        iteration::begin_shutdown(self, Deadline::AfterOutput);
    }

    fn is_shutting_down(&self) -> bool {
        get_driver(self).is_some_and(Driver::is_shutting_down)
    }

    fn when_shutting_down(&mut self, callback: impl FnOnce(&mut Self, &mut S) + 'static) {
        iteration::add_shutdown_callback(self, Box::new(callback));
    }

    fn isolates_panics(&self) -> bool {
        get_driver(self).is_some_and(|driver| driver.isolates_panics)
    }

    fn set_memory_budget(&mut self, bytes: usize) {
        begin_update(self).set_budget(bytes);
    }

    fn counters(&self) -> Counters {
        get_driver(self).map(Driver::counters).unwrap_or_default()
    }

    fn set_data<T: Any>(&mut self, conn: Conn, value: T) {
        if let Some(old_value) = self.data(conn) {
            *old_value = value;
        } else if let Some(data) = driver_mut(self).data_mut(conn) {
            data.push(Box::new(value));
        }
    }

    #[inline]
    fn data<T: Any>(&mut self, conn: Conn) -> Option<&mut T> {
        driver_mut(self).data_mut(conn)?.iter_mut().find_map(|value| value.downcast_mut())
    }

    fn with_data<T: Any, R>(
        &mut self,
        conn: Conn,
        body: impl FnOnce(&mut Self, &mut T) -> R,
    ) -> Option<R> {
        let value = driver_mut(self).take_data::<T>(conn)?;
        // The value is restored even after a panic, for the close callback, unless `body` has set a newer one.
        let mut guard = DropGuard::new((self, value), |(el, value)| {
            if let Some(data) = driver_mut(el).data_mut(conn)
                && !data.iter().any(|stored| stored.is::<T>())
            {
                data.push(value);
            }
        });
        let (el, value) = &mut *guard;
        Some(body(el, value))
    }

    fn take_data<T: Any>(&mut self, conn: Conn) -> Option<T> {
        driver_mut(self).take_data::<T>(conn).map(|value| *value)
    }

    fn peer_address(&self, conn: Conn) -> Option<Address> {
        get_driver(self)?.peer_address(conn)
    }

    fn socket(&self, conn: Conn) -> Option<BorrowedFd<'_>> {
        get_driver(self)?.get_fd(conn)
    }

    #[cfg(feature = "tls")]
    fn tls(&self, conn: Conn) -> Option<&crate::connection::Tls> {
        get_driver(self)?.get_connection(conn)?.tls_session()
    }

    fn bind_udp_with(
        &mut self,
        address: impl ToAddress,
        options: Options,
        on_datagram: impl Fn(&mut Self, &mut S, Udp, &[u8], Peer) + 'static,
    ) -> io::Result<Udp> {
        let address = address.to_address()?;
        let callback: Rc<OnDatagram<S, B>> = Rc::new(Box::new(on_datagram));
        with_reactor(self, |driver, reactor| driver.bind_udp(reactor, &address, &options, callback))
            .map_err(|error| address.add_error_context("receive datagrams at", error))
    }

    fn send_to(&mut self, udp: Udp, peer: impl Into<Peer>, bytes: impl AsRef<[u8]>) -> bool {
        begin_update(self).send_to(udp, peer.into(), bytes.as_ref())
    }

    fn udp_addresses(&self, udp: Udp) -> Vec<SocketAddr> {
        get_driver(self).map(|driver| driver.get_udp_addresses(udp)).unwrap_or_default()
    }

    fn close_udp(&mut self, udp: Udp) -> bool {
        begin_update(self).close_udp(udp)
    }

    fn batches_calls(&mut self) -> bool {
        driver_mut(self).batches_calls()
    }

    fn use_system(&mut self, system: impl System + 'static) -> io::Result<()> {
        driver_mut(self).set_system(Box::new(system))
    }

    fn report_ready(&mut self, state: &mut S, token: Token, ready: io::Result<Mask>) {
        iteration::handle_ready(self, state, token, ready);
    }

    #[inline]
    fn driver(&mut self) -> &mut Driver {
        begin_poll(self)
    }

    fn begin_drain(&mut self) {
        begin_update(self).begin_drain();
    }

    fn is_draining(&mut self) -> bool {
        driver_mut(self).is_draining()
    }

    fn set_executor(&mut self, executor: Executor<S, B>) {
        *self.extension() = executor;
    }
}
