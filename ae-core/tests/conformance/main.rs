//! The conformance suite: the loop's guarantees, tested on every backend and kernel model with real
//! sockets and pipes. No test sets an upper bound on elapsed time, and none assumes Linux.

mod busy_poll;
#[cfg(feature = "signals")]
mod children;
mod conventions;
mod cost;
mod embedding;
mod failures;
mod files;
mod fork;
mod iterations;
#[cfg(feature = "jobs")]
mod jobs;
mod metrics;
mod nesting;
mod ownership;
mod panics;
mod random_programs;
mod readiness;
mod set_size;
#[cfg(feature = "signals")]
mod signals;
mod slack;
mod support;
mod threads;
mod timer_model;
mod timers;
mod virtual_time;
mod wait;
