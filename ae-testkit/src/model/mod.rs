//! Strict models of kqueue and event ports, implemented over real Linux fds.
//!
//! The production backends run on them unchanged. Where a kernel may behave in several ways, a model
//! implements the worst case for its caller. Each model's fd is an epoll fd, so it can be polled.

mod close_on_fork;
mod dialect;
mod evport;
mod file;
mod filters;
mod kqueue;
mod notifier;
mod poller;

use std::cell::Cell;
use std::time::Duration;

pub use dialect::{Dialect, FreeBsd, Libkqueue, MacOs, NetBsd};
pub use evport::{PortModel, set_port_quota};
pub use kqueue::KqueueModel;

/// The kqueue backend on the model of the system `D`.
pub type Kqueue<D> = ae_kqueue::KqueueOn<KqueueModel<D>>;

/// The event port backend on its model.
pub type EvPort = ae_evport::EvPortOn<PortModel>;

thread_local!(static SYSTEM_CALL_COUNT: Cell<usize> = const { Cell::new(0) });

/// Returns the number of modelled system calls that this thread has made, and resets it.
pub fn take_system_call_count() -> usize {
    SYSTEM_CALL_COUNT.take()
}

fn count_system_call() {
    SYSTEM_CALL_COUNT.update(|count| count + 1);
}

thread_local!(static EXPIRED_TIMEOUT_SUM: Cell<Duration> = const { Cell::new(Duration::ZERO) });

/// Returns the sum of this thread's expired `kevent` timeouts, and resets it. The sum includes each
/// dialect's overrun and rounding, and excludes scheduling delays.
pub fn take_expired_timeout_sum() -> Duration {
    EXPIRED_TIMEOUT_SUM.take()
}

fn record_expired_timeout(timeout: Duration) {
    EXPIRED_TIMEOUT_SUM.update(|sum| sum + timeout);
}
