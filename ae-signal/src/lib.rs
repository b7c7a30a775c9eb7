//! The system calls behind the ae event loop's signals and child exits: the process-wide signal handler,
//! and each system's notification of a child's exit. This crate does not depend on the loop.
//!
//! Use it through `ae-core`, whose feature `signals` is enabled by default.

mod disposition;
mod exit;

pub use disposition::{Subscription, check_watchable};
pub use exit::{await_on_thread, is_reaped, open_pidfd};
