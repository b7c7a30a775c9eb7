//! Async tasks on the ae event loop. They run alongside callbacks, and share the same `&mut S` state.
//!
//! ```
//! use std::io;
//! use std::time::Duration;
//!
//! use ae_async::{Spawn, timeout};
//! use ae_net::{Net, Service};
//!
//! let mut el = ae_core::EventLoop::<u32>::unbounded()?;
//! let echo = Service::new(|el, _, conn, input| {
//!     el.send(conn, input);
//!     input.len()
//! });
//! let address = el.listen("127.0.0.1:0", &echo)?.address().clone();
//!
//! el.spawn(|task| async move {
//!     let mut server = ae_async::connect(address).await?;
//!     server.write_all(b"PING\n").await?;
//!     let mut line = String::new();
//!     timeout(Duration::from_secs(60), server.read_line(&mut line)).await??;
//!     task.with(|el, ping_count| {
//!         *ping_count += 1;
//!         el.stop();
//!     });
//!     io::Result::Ok(())
//! });
//!
//! let mut ping_count = 0;
//! el.run(&mut ping_count)?;
//! assert_eq!(ping_count, 1);
//! # Ok::<(), io::Error>(())
//! ```
//!
//! | To | Call |
//! |---|---|
//! | start a task | [`Spawn::spawn`] on the loop, [`spawn`] in a task, [`run`] for `main` |
//! | access the loop and its state | [`Task::with`] |
//! | use timers, or yield | [`sleep`], [`timeout`], [`interval`], [`yield_now`] |
//! | use the network | [`connect`], [`listen`], [`service`], [`relay`], [`bind_udp`] |
//! | await a job, signal, process or fd | [`spawn_blocking`], [`watch_signal`], [`watch_child`], [`watch_file`] |
//! | shut down gracefully | [`shutdown`], [`wait_for_shutdown_start`], [`with_shutdown_hook`] |
//!
//! The features `tokio` and `hyper` implement those libraries' I/O traits for streams. The features `tls` and `uring`
//! enable ae-net's features of the same names.
//!
//! A library runs on ae if it accepts a stream from its caller. One that creates tokio's sockets or timers needs
//! tokio's runtime.

// Each module imports only from those after it.
mod binding;
mod compat;

mod file;
pub mod net;
pub mod process;
pub mod time;

pub mod task;

mod context;

pub use ae_net::Settings;
#[cfg(feature = "hyper")]
pub use compat::{Hyper, ReplyWatch, WatchedBody, WatchedPiece};
pub use context::current::LoopAccessError;
pub use file::{FileWatch, watch_file};
pub use net::{
    Listener, ReadHalf, Stream, UdpSocket, WriteHalf, bind_udp, connect, connect_with, listen,
    listen_with, relay, service, shutdown, wait_for_shutdown_start, with_shutdown_hook,
};
pub use process::{ChildWatch, SignalWatch, spawn_blocking, watch_child, watch_signal};
pub use task::{JoinHandle, Spawn, Task, TaskError, run, spawn, yield_now};
pub use time::{
    Interval, Sleep, TimedOut, Timeout, interval, now, sleep, sleep_until, timeout, timeout_at,
};
