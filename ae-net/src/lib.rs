//! Listeners and buffered connections for the ae event loop: TCP, Unix sockets, TLS (feature `tls`) and UDP.
//!
//! A complete chat server:
//!
//! ```no_run
//! use std::collections::BTreeSet;
//! use std::time::Duration;
//!
//! use ae_core::EventLoop;
//! use ae_core::signal::SIGINT;
//! use ae_net::{Conn, Net, Service};
//!
//! type Members = BTreeSet<Conn>;
//!
//! fn main() -> std::io::Result<()> {
//!     let chat = Service::<Members>::new(|el, members, _conn, input| {
//!         let Some(line) = input.line() else { return 0 }; // Wait for a complete line.
//!         for &member in members.iter() {
//!             el.send(member, line);
//!         }
//!         line.len()
//!     })
//!     .on_open(|_, members, conn| {
//!         members.insert(conn);
//!     })
//!     .on_close(|_, members, conn, _reason| {
//!         members.remove(&conn);
//!     });
//!
//!     let mut el = EventLoop::unbounded()?;
//!     el.listen("127.0.0.1:7000", &chat)?;
//!     el.watch_signal(SIGINT, |el, _, _| el.shutdown(Duration::from_secs(5)))?;
//!     el.run(&mut Members::new())?;
//!     Ok(())
//! }
//! ```
//!
//! The API has three main parts:
//!
//! - A [`Service`] holds callbacks and limits. Its data callback parses one message from the [`Input`] and returns that
//!   message's length, or 0 to wait for more input.
//! - A [`Conn`] is a connection's id. It is `Copy`, and has no effect once the connection has closed.
//! - [`Net`] is an extension trait of the loop, so every callback, timer, signal handler and posted closure can
//!   [`send`](Net::send) to any connection or [`close`](Net::close) it.
//!
//! To use several cores, [`Workers`] runs one loop per thread on a shared port.
//!
//! # Default behaviour
//!
//! - **Non-blocking I/O.** No method blocks on a peer, raises `SIGPIPE` or calls one of your callbacks.
//! - **Write coalescing.** Queued output is flushed after your before-sleep hook and before the loop next sleeps or
//!   `run` returns, in one system call per connection. `TCP_NODELAY` is set on every TCP connection.
//! - **Errors.** Received input is delivered before an error is reported. If output is discarded, the peer sees a
//!   reset.
//! - **Back-pressure.** A client's input is not delivered while its unsent replies exceed the [high
//!   watermark](Service::pause_above).
//! - **Memory limits.** A connection that exceeds a limit, or that buffers the most when the loop's [memory
//!   budget](Net::set_memory_budget) is exceeded, is closed with that [`Reason`]. An idle connection holds no buffer.
//! - **Fairness.** The work for each connection is limited in each iteration.
//! - **Keep-alive.** [TCP keep-alive](Service::keep_alive) detects a peer that has become unreachable.
//! - **Accept backoff.** A listener that runs out of fds is suspended, and resumes automatically.
//!
//! Dropping the loop calls no callback. For a graceful shutdown, use [`shutdown`](Net::shutdown). See also
//! [`close_write`](Net::close_write) for a half-close, and [`owe_reply`](Net::owe_reply) for a deferred reply.

// Each layer imports only from those after it.
mod workers;

#[cfg(feature = "simulation")]
pub mod simulation;

mod api;

mod driver;

mod connection;

pub mod system;

pub use api::{Net, Reply, Service};
pub use bytes::Bytes;
pub use connection::{Input, Reason, ShutdownPolicy};
pub use driver::{Conn, Counters, Driver, Executor, InputChunk, Listener, Settings, Udp};
pub use system::{Address, Peer, ToAddress};
pub use workers::{Stopper, Workers, WorkersBuilder};
#[cfg(feature = "tls")]
pub use {connection::Tls, driver::TlsConfig, rustls};
