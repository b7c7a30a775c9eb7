//! Infers the state of a stream that hyper serves from hyper's calls. None of the stream's bytes is examined.
//!
//! Two rules depend on state that the socket does not expose:
//!
//! - hyper keeps a read pending while a handler runs, which must not count as the peer's idleness. So on HTTP/1 a
//!   read defers a reply until the next write. On HTTP/2 each task that hyper spawns for a request does.
//! - hyper drops the stream if a body fails, and in HTTP/1.0 a FIN would then end that body as if it were complete.
//!   So after a write on HTTP/1, only a shutdown or the wait for the next request makes a plain FIN acceptable.
//!
//! Neither applies to a stream that has left hyper's connection, as an upgraded one has.

use std::cell::Cell;

use ae_net::{Conn, Driver, ShutdownPolicy};

use crate::context::budget::get_current_task_slot;

/// The length of HTTP/2's connection preface, which hyper-util reads to choose the version.
const HTTP2_PREFACE_LEN: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HyperRole {
    /// An accepted stream that hyper has not used.
    Unused,
    /// hyper serves it in the task in `task_slot`. An HTTP/2 server begins with a write, and an HTTP/1 server
    /// with a read that is longer than the preface.
    UnknownServer {
        task_slot: u32,
        has_input: bool,
    },
    Http1Server {
        task_slot: u32,
        has_deferred_reply: bool,
    },
    Http2Server {
        task_slot: u32,
    },
    /// An outbound or upgraded stream.
    Other,
}

thread_local! {
    /// The accepted stream that hyper has used last on this thread, and its role. hyper does not pass to its
    /// executor and timer the stream that they act for.
    static ACTIVE_STREAM: Cell<Option<(Conn, HyperRole)>> = const { Cell::new(None) };
}

/// Returns the stream whose connection the current task serves, and its role.
pub(crate) fn get_served_stream() -> Option<(Conn, HyperRole)> {
    ACTIVE_STREAM.get().filter(|(_, role)| role.get_task_slot() == Some(get_current_task_slot()))
}

impl HyperRole {
    pub(super) fn new(is_accepted: bool) -> Self {
        if is_accepted { Self::Unused } else { Self::Other }
    }

    fn get_task_slot(self) -> Option<u32> {
        match self {
            Self::UnknownServer { task_slot, .. }
            | Self::Http1Server { task_slot, .. }
            | Self::Http2Server { task_slot } => Some(task_slot),
            Self::Unused | Self::Other => None,
        }
    }

    /// Precedes each of hyper's operations on the stream `conn`.
    #[inline]
    pub(crate) fn begin_operation(&mut self, driver: &mut Driver, conn: Conn) {
        let task_slot = get_current_task_slot();
        if *self == Self::Unused {
            // hyper would drop the request in progress if its pending read failed.
            driver.set_shutdown_policy(conn, ShutdownPolicy::KeepReading);
            *self = Self::UnknownServer { task_slot, has_input: false };
        }
        if self.get_task_slot() == Some(task_slot) {
            ACTIVE_STREAM.set(Some((conn, *self)));
        } else {
            self.leave_hyper(driver, conn);
        }
    }

    /// Precedes a read of up to `max_len` bytes.
    #[inline]
    pub(crate) fn begin_read(&mut self, driver: &mut Driver, conn: Conn, max_len: usize) {
        self.begin_operation(driver, conn);
        if let Self::UnknownServer { task_slot, has_input } = *self
            && max_len > HTTP2_PREFACE_LEN
        {
            *self = Self::Http1Server { task_slot, has_deferred_reply: false };
            if has_input {
                self.record_input(driver, conn);
            }
        }
    }

    #[inline]
    pub(crate) fn record_input(&mut self, driver: &mut Driver, conn: Conn) {
        match self {
            Self::UnknownServer { has_input, .. } => *has_input = true,
            Self::Http1Server { has_deferred_reply: has_deferred_reply @ false, .. } => {
                *has_deferred_reply = true;
                driver.defer_reply(conn);
            }
            _ => {}
        }
    }

    #[inline]
    pub(crate) fn begin_write(&mut self, driver: &mut Driver, conn: Conn) {
        self.begin_operation(driver, conn);
        match self {
            Self::UnknownServer { task_slot, .. } => {
                *self = Self::Http2Server { task_slot: *task_slot };
            }
            Self::Http1Server { has_deferred_reply, .. } => {
                driver.set_needs_explicit_close(conn, true);
                if std::mem::take(has_deferred_reply) {
                    driver.complete_reply(conn);
                }
            }
            _ => {}
        }
    }

    /// Removes hyper's rules, so that the stream behaves as any other.
    #[inline]
    pub(super) fn leave_hyper(&mut self, driver: &mut Driver, conn: Conn) {
        match *self {
            Self::Unused | Self::Other => return,
            Self::UnknownServer { .. } | Self::Http2Server { .. } => {}
            Self::Http1Server { has_deferred_reply, .. } => {
                driver.set_needs_explicit_close(conn, false);
                if has_deferred_reply {
                    driver.complete_reply(conn);
                }
            }
        }
        *self = Self::Other;
    }

    /// Returns `true` if hyper served the stream in a task other than the current one.
    pub(super) fn has_moved_to_other_task(self) -> bool {
        matches!(self, Self::Http1Server { task_slot, .. } if task_slot != get_current_task_slot())
    }
}
