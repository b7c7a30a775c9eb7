//! Runs services on the ae event loop, unchanged, with a simulated network, disk, clock and scheduler. One seed
//! decides every delay, split and fault.
//!
//! ```
//! use std::io::{self, BufRead, BufReader, Write};
//! use std::time::Duration;
//!
//! use ae_core::EventLoop;
//! use ae_net::{Net, Service};
//!
//! /// `main` calls this too, before it runs the loop.
//! fn start(el: &mut EventLoop<u64>) -> io::Result<u64> {
//!     let counter = Service::new(|el, count, conn, input| {
//!         let Some(line) = input.line() else { return 0 };
//!         *count += 1;
//!         el.send(conn, format!("{count}\n"));
//!         line.len()
//!     });
//!     el.listen(":7000", &counter)?;
//!     Ok(0)
//! }
//!
//! ae_sim::check(100, |sim| {
//!     sim.host("counter", start);
//!     let mut client = sim.connect("counter:7000").unwrap();
//!     sim.partition("test", "counter");
//!     client.write_all(b"one\ntwo\n").unwrap();
//!     sim.run_for(Duration::from_secs(10));
//!     sim.repair("test", "counter");
//!     let replies = BufReader::new(client).lines().take(2).map(Result::unwrap);
//!     assert_eq!(replies.collect::<Vec<_>>(), ["1", "2"]);
//! });
//! ```
//!
//! [`check`] runs a test with many seeds and shrinks a failure. [`Sim`] has the hosts, the faults and the trace,
//! and [`Sim::create_disk`] gives a host a disk. A program marks fault-injection points and required states with
//! [`ae_core::simulation`].
//!
//! On 64-bit Linux with glibc, this crate defines libc's functions for files, clocks, entropy and threads in the
//! executable that links it. They forward to libc unless a host's code is running. On other targets, and under a
//! sanitizer, there is no simulated disk, and std's clocks and entropy are the real ones.

// The hooks are the only callers of much of `disk` and `process`.
#![cfg_attr(not(has_hooks), allow(dead_code, unused_imports))]

// From the top layer down: a module imports only from those listed after it.
mod check;

mod blocking_sockets;
mod chaos;

mod host_faults;
mod network_faults;
mod settings;

mod sim;

mod engine;

#[cfg(has_hooks)]
mod hooks;
mod job_thread;
mod system;

mod notifications;
mod panics;

mod process;

mod disk;
mod network;

mod event_queue;
mod fault_log;
mod random;
mod trace;

pub use blocking_sockets::{Listener, Stream, UdpSocket};
pub use chaos::{Fault, Faults};
pub use check::{check, check_isolated};
pub use fastrand::Rng;
pub use sim::{Host, Sim};
pub use system::Plug;
