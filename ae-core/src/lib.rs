//! Redis's event loop, rebuilt in Rust: one thread, level-triggered file events with callbacks,
//! timers, and a hook before each sleep.
//!
//! ```
//! use std::io::{Read, Write};
//! use std::os::unix::net::UnixStream;
//! use std::time::Duration;
//!
//! use ae_core::{EventLoop, Mask, Rearm};
//!
//! let (reader, mut writer) = UnixStream::pair()?;
//! let mut el = EventLoop::<Vec<u8>>::new(1024)?;
//!
//! el.create_file_event(reader, Mask::READABLE, |el, received, mut event| {
//!     event.io.read_to_end(received).unwrap();
//!     el.close_file(event.id);
//!     el.stop();
//! })?;
//! el.create_time_event(Duration::from_millis(5), move |_, _, _| {
//!     writer.write_all(b"hello").unwrap();
//!     Rearm::NoMore // Drops this closure, and `writer` with it.
//! });
//!
//! let mut received = Vec::new();
//! el.run(&mut received)?;
//! assert_eq!(received, b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Everything is a method of [`EventLoop`]. Callbacks receive the loop and your state, and may add,
//! change or delete any event, including their own.
//!
//! | To | Call |
//! |---|---|
//! | watch a socket or pipe | [`create_file_event`](EventLoop::create_file_event), [`set_file_events`](EventLoop::set_file_events), [`close_file`](EventLoop::close_file) |
//! | schedule a callback | [`call_after`](EventLoop::call_after), [`create_time_event`](EventLoop::create_time_event), [`defer`](EventLoop::defer) |
//! | run a hook before each sleep | [`set_before_sleep`](EventLoop::set_before_sleep) |
//! | run the loop | [`run`](EventLoop::run), [`stop`](EventLoop::stop), [`process_events`](EventLoop::process_events) |
//! | access the loop from another thread | [`handle`](EventLoop::handle), [`channel`](EventLoop::channel) |
//! | run blocking work | `spawn_blocking` (feature `jobs`) |
//! | handle signals and child exits | `watch_signal`, `watch_child` (feature `signals`) |
//! | embed the loop in another loop | [`poll_fd`](EventLoop::poll_fd), [`prepare_sleep`](EventLoop::prepare_sleep) |
//! | measure, tune and test | [`metrics`](EventLoop::metrics), [`set_busy_poll`](EventLoop::set_busy_poll), [`use_virtual_time`](EventLoop::use_virtual_time) |
//!
//! # Guarantees on every platform
//!
//! - An fd is reported in every iteration while it is ready. Readiness is a hint, so make fds
//!   non-blocking and expect `WouldBlock`.
//! - Hang-up and error make every registered direction ready. Regular files are always ready.
//! - A deletion takes effect immediately, even within a batch, and ids are never reused.
//! - Timers never fire early. Timers that are due in the same iteration run in deadline order, then
//!   creation order.
//! - A panic in a callback unwinds through the loop and leaves it usable.

mod bindings;
mod clock;
mod error;
mod event_loop;
mod files;
mod fork;
mod iteration;
mod metrics;
mod remote;
mod selection;
mod serial;
mod shrink;
#[cfg(feature = "signals")]
pub mod signal;
pub mod simulation;
mod timers;
mod wait;

pub use ae_backend::{ApiBackend, Mask, Time};
pub use bindings::Bindings;
pub use clock::Advance;
pub use error::{Error, Refused, Result, raw_os_error};
pub use event_loop::EventLoop;
pub use files::{FileEvent, FileId};
pub use iteration::{Flags, HookId, Stage};
pub use metrics::Metrics;
#[cfg(feature = "jobs")]
pub use remote::jobs::{Job, JobError};
pub use remote::{Handle, SendError, Sender};
pub use selection::*;
pub use timers::{Rearm, TimerId};
pub use wait::wait;

/// Types and functions for implementing [`ApiBackend`].
pub mod backend {
    pub use ae_backend::{
        Added, Failure, Fired, FiredQueue, TimeoutOverrun, Wait, is_open, move_out_of_set,
    };
}
