//! The extension trait that adds networking methods to the loop.

use std::any::Any;
use std::io;
use std::net::SocketAddr;
use std::ops::RangeBounds;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

#[cfg(doc)]
use ae_core::EventLoop;
use ae_core::{ApiBackend, Mask};
use bytes::Bytes;

use super::reply::Reply;
use super::service::Service;
#[cfg(doc)]
use crate::connection::Reason;
use crate::driver::{Conn, Counters, Driver, Executor, Listener, Udp};
use crate::system::{Address, File, Options, Peer, System, ToAddress, Token};

mod sealed {
    pub trait Sealed {}
    impl<S, B: ae_core::ApiBackend> Sealed for ae_core::EventLoop<S, B> {}
}

/// Networking methods for [`EventLoop`].
///
/// No method blocks on a peer or calls a callback. A method has no effect on a [`Conn`] that has closed.
pub trait Net<S, B: ApiBackend>: sealed::Sealed {
    /// Accepts connections at `address`, and serves them with `service`.
    ///
    /// A host name is resolved synchronously on this thread, and each of its addresses that exists on this machine is
    /// bound. `:80` binds every interface, for IPv4 and IPv6. An IPv6 address accepts only IPv6 (`IPV6_V6ONLY`). A
    /// stale Unix socket path that an exited process has left is replaced, and the path is removed when the listener
    /// closes.
    ///
    /// # Errors
    /// `address` is malformed, in use or not permitted, or the fd cannot be registered with the loop.
    #[doc(alias("bind", "accept"))]
    fn listen(&mut self, address: impl ToAddress, service: &Service<S, B>) -> io::Result<Listener>;

    /// As [`listen`](Self::listen), for a `socket` that is already listening, such as one from socket activation.
    ///
    /// # Errors
    /// `socket` is not a listening stream socket, or cannot be registered with the loop.
    fn listen_on(
        &mut self,
        socket: impl Into<OwnedFd>,
        service: &Service<S, B>,
    ) -> io::Result<Listener>;

    /// Closes `listener`, and returns `true` if it existed. The connections that it has accepted stay open.
    fn close_listener(&mut self, listener: &Listener) -> bool;

    /// Stops accepting, so that pending connections stay in the backlog. Returns `true` if `listener` exists.
    fn pause_listener(&mut self, listener: &Listener) -> bool;

    /// Resumes accepting after [`pause_listener`](Self::pause_listener). Returns `true` if `listener` exists.
    fn resume_listener(&mut self, listener: &Listener) -> bool;

    /// Starts a non-blocking connect to `address`. Output can be queued on the returned [`Conn`] immediately.
    ///
    /// A host name is resolved on a resolver thread, and its addresses are tried 250 ms apart (Happy Eyeballs).
    /// `timeout` covers the DNS lookup and all attempts. A lookup is abandoned once all of its connects have timed out
    /// or closed.
    ///
    /// On success the open callback runs. Otherwise the close callback runs, with an error or
    /// [`Reason::ConnectTimeout`].
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use ae_net::{Net, Service};
    ///
    /// let mut el = ae_core::EventLoop::<Vec<u8>>::unbounded()?;
    /// let greeter = Service::new(|_, _, _, input| input.len()).on_open(|el, _, conn| {
    ///     el.send(conn, "hello");
    ///     el.close(conn);
    /// });
    /// let listener = el.listen("127.0.0.1:0", &greeter)?;
    ///
    /// let client = Service::<Vec<u8>>::new(|_, received, _, input| {
    ///     received.extend_from_slice(input);
    ///     input.len()
    /// })
    /// .on_close(|el, _, _, _| el.stop());
    /// el.connect(listener.address(), Duration::from_secs(30), &client)?;
    ///
    /// let mut received = Vec::new();
    /// el.run(&mut received)?;
    /// assert_eq!(received, b"hello");
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    /// `address` is malformed, no fd is available for a socket, or the connection would keep a
    /// [shutdown](Self::shutdown) from completing. No callback runs after an error.
    fn connect(
        &mut self,
        address: impl ToAddress,
        timeout: Duration,
        service: &Service<S, B>,
    ) -> io::Result<Conn>;

    /// Serves a connected `socket`, such as one end of a socket pair, as if it had been accepted.
    ///
    /// # Errors
    /// `socket` is not a stream socket, or cannot be registered with the loop. It is closed in either case.
    #[doc(alias = "from_std")]
    fn adopt(&mut self, socket: impl Into<OwnedFd>, service: &Service<S, B>) -> io::Result<Conn>;

    /// Queues a copy of `bytes` for writing, and returns `true` if the connection has accepted them.
    ///
    /// Returns `false` if the connection is closing, or if `bytes` would exceed its [output
    /// limit](Service::output_limit), which closes it. The close callback reports both cases, so most code can ignore
    /// the result.
    #[doc(alias("write", "write_all"))]
    fn send(&mut self, conn: Conn, bytes: impl AsRef<[u8]>) -> bool;

    /// As [`send`](Self::send), but a `payload` of 1 KiB or more is reference-counted instead of copied (zero-copy).
    fn send_shared(&mut self, conn: Conn, payload: &Bytes) -> bool;

    /// Queues a `range` of `file`, such as `..` for its current length, and returns `true` if the connection has
    /// accepted it. This uses constant memory, and does not count towards the output limit. The exception is a small
    /// file without disk blocks, as in procfs, which is read immediately and queued as by [`send`](Self::send).
    ///
    /// A `range` beyond the end of the file, or a file that shrinks before it has been sent, closes the connection with
    /// an error. The file is read on the loop's thread, so a slow disk blocks the loop. A file that is open for writing
    /// is copied, so it can be modified once it has been [sent](Self::when_sent).
    #[doc(alias = "sendfile")]
    fn send_file(
        &mut self,
        conn: Conn,
        file: impl Into<Arc<File>>,
        range: impl RangeBounds<u64>,
    ) -> bool;

    /// Returns the number of queued bytes that the kernel has not accepted yet.
    #[doc(alias("write_queue_size", "bufferedAmount", "backpressure", "back-pressure"))]
    fn unsent(&self, conn: Conn) -> usize;

    /// Runs `callback` once the output queue is empty. Its last argument is `true` if the kernel has accepted all
    /// output, and `false` if output was discarded.
    ///
    /// Returns `true` if `callback` will run, which is the case until the connection's close callback.
    ///
    /// ```
    /// use ae_net::{Net, Service};
    ///
    /// let service = Service::<()>::new(|el, _, conn, input| {
    ///     el.send(conn, "ok\n");
    ///     el.when_sent(conn, |_, _, is_sent| println!("sent: {is_sent}"));
    ///     input.len()
    /// });
    /// ```
    #[doc(alias = "flush")]
    fn when_sent(
        &mut self,
        conn: Conn,
        callback: impl FnOnce(&mut Self, &mut S, bool) + 'static,
    ) -> bool;

    /// Defers a reply, so that it can be sent later, for example from a timer or a blocking job. Until the returned
    /// guard is dropped, the connection does not count as idle, and neither the peer's half-close nor a graceful
    /// shutdown closes it.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use ae_net::{Net, Service};
    ///
    /// let service = Service::<()>::new(|el, _, conn, input| {
    ///     let reply = el.owe_reply(conn);
    ///     el.call_after(Duration::from_secs(1), move |el, _| {
    ///         el.send(reply.conn(), "done\n");
    ///     });
    ///     input.len()
    /// });
    /// ```
    #[doc(alias("defer_reply", "deferred reply"))]
    fn owe_reply(&mut self, conn: Conn) -> Reply;

    /// Forwards the input of each connection to the other, after any output that is already queued. Either may still be
    /// connecting. If one has already closed, this aborts the other and returns `false`.
    ///
    /// The relay applies back-pressure to each sender and forwards a half-close. If either connection fails or times
    /// out, both are reset. Their data, `on_drained` and `on_end` callbacks stop running, and a graceful shutdown
    /// leaves them open until its deadline.
    ///
    /// ```
    /// use ae_net::{Net, Service};
    ///
    /// // The first line selects the upstream.
    /// let tunnel = Service::<()>::new(|el, _, client, input| {
    ///     let Some(line) = input.line() else { return 0 };
    ///     let address = if line == b"db\n" { "127.0.0.1:5432" } else { "127.0.0.1:8080" };
    ///     let upstream_service = Service::new(|_, _, _, _| 0);
    ///     match el.connect(address, std::time::Duration::from_secs(5), &upstream_service) {
    ///         Ok(upstream) => {
    ///             el.relay(client, upstream);
    ///         }
    ///         Err(_) => el.abort(client),
    ///     }
    ///     line.len()
    /// });
    /// ```
    ///
    /// # Panics
    /// `a` or `b` is already relayed.
    #[doc(alias("copy_bidirectional", "proxy", "splice", "pipe"))]
    fn relay(&mut self, a: Conn, b: Conn) -> bool;

    /// Stops reading, and suspends the data and `on_end` callbacks, so that TCP flow control applies back-pressure to
    /// the peer. If the peer resets a paused connection, it closes once its input has been delivered, or after the
    /// [close timeout](Service::close_timeout).
    #[doc(alias("read_stop", "backpressure", "back-pressure"))]
    fn pause_reading(&mut self, conn: Conn);

    /// Resumes after [`pause_reading`](Self::pause_reading). Buffered input is delivered again.
    #[doc(alias = "read_start")]
    fn resume_reading(&mut self, conn: Conn);

    /// Overrides the service's [idle timeout](Service::idle_timeout) for `conn`, and restarts it. `None` disables it.
    fn set_idle_timeout(&mut self, conn: Conn, timeout: impl Into<Option<Duration>>);

    /// Closes the connection gracefully: delivers no more input, writes all queued output, and waits for the peer's
    /// EOF, subject to the [close timeout](Service::close_timeout).
    fn close(&mut self, conn: Conn);

    /// Half-closes the connection, like `shutdown(SHUT_WR)`: sends FIN after the queued output, and keeps reading until
    /// the peer's EOF.
    #[doc(alias("half-close", "half_close", "shutdown_write", "SHUT_WR"))]
    fn close_write(&mut self, conn: Conn);

    /// Discards the queued output and resets the connection (TCP RST). In the connection's own close callback, for
    /// example after an idle timeout, this still causes a reset unless FIN has been sent.
    #[doc(alias("reset", "RST"))]
    fn abort(&mut self, conn: Conn);

    /// Begins a graceful shutdown: closes every listener, and [closes](Self::close) every connection. The loop stops
    /// once the last close callback has run, no blocking job is running and no datagram is queued. Connections that are
    /// still open after `grace_period` are closed forcibly.
    ///
    /// Use [`Service::on_shutdown`] to complete requests that are in progress. A second call can move the deadline
    /// earlier.
    #[doc(alias("graceful_shutdown", "graceful shutdown"))]
    fn shutdown(&mut self, grace_period: Duration);

    /// As [`shutdown`](Self::shutdown) with no grace period, except that a connection's queued output is still written
    /// for as long as its peer receives some of it within each [close timeout](Service::close_timeout). This also waits
    /// for blocking jobs and queued datagrams.
    fn shutdown_after_output(&mut self);

    /// Returns `true` while a [`shutdown`](Self::shutdown) is in progress.
    fn is_shutting_down(&self) -> bool;

    /// Runs `callback` in the iteration after a [`shutdown`](Self::shutdown) begins. If one is already in progress,
    /// `callback` is scheduled immediately.
    #[doc(alias = "shutdown_hook")]
    fn when_shutting_down(&mut self, callback: impl FnOnce(&mut Self, &mut S) + 'static);

    /// For libraries: returns `true` on a loop of [`Workers`](crate::Workers). There a library must catch a panic that
    /// concerns one connection or task, since any panic that unwinds from the loop terminates the worker.
    fn isolates_panics(&self) -> bool;

    /// Limits the total memory of all connections' input and output buffers to `bytes`. The default is 1 GiB. When it
    /// is exceeded, the connection that buffers the most is closed with [`Reason::MemoryBudget`].
    fn set_memory_budget(&mut self, bytes: usize);

    /// Returns this loop's totals of connections, bytes, datagrams and close reasons.
    #[doc(alias("metrics", "stats"))]
    fn counters(&self) -> Counters;

    /// Stores `value` as per-connection data, and replaces any earlier value of type `T`. It is dropped after the close
    /// callback.
    ///
    /// ```
    /// use ae_net::{Net, Service};
    ///
    /// struct Received(usize);
    ///
    /// let counter = Service::<()>::new(|el, _, conn, input| {
    ///     if let Some(Received(total)) = el.data(conn) {
    ///         *total += input.len();
    ///     }
    ///     input.len()
    /// })
    /// .on_open(|el, _, conn| el.set_data(conn, Received(0)));
    /// ```
    #[doc(alias = "user_data")]
    fn set_data<T: Any>(&mut self, conn: Conn, value: T);

    /// Borrows the connection's value of type `T`.
    fn data<T: Any>(&mut self, conn: Conn) -> Option<&mut T>;

    /// Passes the loop and the connection's value of type `T` to `body`. The value is absent from the connection while
    /// `body` runs.
    ///
    /// ```
    /// use ae_net::{Net, Service};
    ///
    /// struct Name(String);
    ///
    /// let greeter = Service::<()>::new(|el, _, conn, input| {
    ///     el.with_data(conn, |el, Name(name)| el.send(conn, name));
    ///     input.len()
    /// });
    /// ```
    fn with_data<T: Any, R>(
        &mut self,
        conn: Conn,
        body: impl FnOnce(&mut Self, &mut T) -> R,
    ) -> Option<R>;

    /// Removes and returns the connection's value of type `T`.
    fn take_data<T: Any>(&mut self, conn: Conn) -> Option<T>;

    /// Returns the peer's address. The system may no longer know it by the time of the close callback.
    #[doc(alias("peer_addr", "getpeername"))]
    fn peer_address(&self, conn: Conn) -> Option<Address>;

    /// Borrows the socket's fd, to set socket options such as buffer sizes. Do not read from it or write to it.
    ///
    /// `TCP_NODELAY` is already set on every TCP connection, because the loop coalesces writes itself.
    #[doc(alias("setsockopt", "as_fd", "set_nodelay", "TCP_NODELAY", "nodelay", "nagle"))]
    fn socket(&self, conn: Conn) -> Option<BorrowedFd<'_>>;

    /// Returns the parameters that the TLS handshake has negotiated, or `None` for a connection without TLS.
    #[cfg(feature = "tls")]
    fn tls(&self, conn: Conn) -> Option<&crate::connection::Tls>;

    /// Binds a UDP socket to `address`, which is interpreted as in [`listen`](Self::listen). `on_datagram` receives
    /// each datagram, never truncated, with its sender.
    ///
    /// ```
    /// use ae_net::Net;
    ///
    /// let mut el = ae_core::EventLoop::<()>::unbounded()?;
    /// let echo = el.bind_udp("127.0.0.1:0", |el, _, udp, bytes, sender| {
    ///     el.send_to(udp, sender, bytes);
    /// })?;
    /// let client = el.bind_udp("127.0.0.1:0", |el, _, _, bytes, _| {
    ///     assert_eq!(bytes, b"ping");
    ///     el.stop();
    /// })?;
    /// el.send_to(client, el.udp_addresses(echo)[0], "ping");
    /// el.run(&mut ())?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`listen`](Self::listen).
    #[doc(alias("recv_from", "UdpSocket"))]
    fn bind_udp(
        &mut self,
        address: impl ToAddress,
        on_datagram: impl Fn(&mut Self, &mut S, Udp, &[u8], Peer) + 'static,
    ) -> io::Result<Udp> {
        self.bind_udp_with(address, Options::default(), on_datagram)
    }

    /// As [`bind_udp`](Self::bind_udp), with `options` such as `SO_REUSEPORT`.
    ///
    /// # Errors
    /// As [`listen`](Self::listen).
    fn bind_udp_with(
        &mut self,
        address: impl ToAddress,
        options: Options,
        on_datagram: impl Fn(&mut Self, &mut S, Udp, &[u8], Peer) + 'static,
    ) -> io::Result<Udp>;

    /// Queues a datagram, which is sent after the before-sleep hook. Returns `true` if the socket's 4 MiB queue had
    /// capacity for it. A datagram that does not fit, or that the system rejects, is dropped and
    /// [counted](Self::counters).
    fn send_to(&mut self, udp: Udp, peer: impl Into<Peer>, bytes: impl AsRef<[u8]>) -> bool;

    /// Returns the local addresses of `udp`. After a bind to port 0, they have the port that the system assigned.
    #[doc(alias = "local_addr")]
    fn udp_addresses(&self, udp: Udp) -> Vec<SocketAddr>;

    /// Closes `udp` once its queued datagrams have been sent. Returns `true` if it existed.
    fn close_udp(&mut self, udp: Udp) -> bool;

    /// Returns `true` if several reads or writes are batched into one system call. That requires the feature `uring`,
    /// and a Linux kernel that permits io_uring.
    #[doc(alias = "io_uring")]
    fn batches_calls(&mut self) -> bool;

    /// Makes this loop use `system` instead of the kernel's sockets.
    ///
    /// # Errors
    /// The loop already has a socket.
    fn use_system(&mut self, system: impl System + 'static) -> io::Result<()>;

    /// For a [`System`] whose sockets have no fd: reports the readiness of the socket that `token` identifies, or the
    /// error after which it cannot be watched. Call this during an iteration.
    fn report_ready(&mut self, state: &mut S, token: Token, ready: io::Result<Mask>);

    /// For libraries: returns the driver, whose poll methods read and write [streams](Service::for_streams).
    fn driver(&mut self) -> &mut Driver;

    /// For an executor that is about to return: applies the [close timeouts](Service::close_timeout) of streams to the
    /// output that they have queued so far. Run the loop while [`is_draining`](Self::is_draining) returns `true`.
    fn begin_drain(&mut self);

    /// Returns `true` while output from before [`begin_drain`](Self::begin_drain) is still queued.
    fn is_draining(&mut self) -> bool;

    /// For libraries: registers the executor whose tasks use the [driver](Self::driver).
    fn set_executor(&mut self, executor: Executor<S, B>);
}
