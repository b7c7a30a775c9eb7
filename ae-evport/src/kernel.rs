//! The interface to the backend's four system calls, which tests implement with a model of the kernel.

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use libc::{c_int, c_uint, c_ushort};

/// `port_event_t`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Event {
    /// The poll(2) bits at the time when the event was queued.
    pub events: c_int,
    /// [`SOURCE_FD`](Self::SOURCE_FD), or zero in an entry that the kernel has not filled.
    pub source: c_ushort,
    /// Unused.
    pub pad: c_ushort,
    /// The fd.
    pub object: usize,
    /// Unused.
    pub user: usize,
}

impl Event {
    /// `PORT_SOURCE_FD`.
    pub const SOURCE_FD: c_ushort = 4;
}

/// The event port system calls for fds.
pub trait Kernel: Default + 'static {
    /// Creates a port.
    ///
    /// # Errors
    /// The errors of port_create(3C).
    fn create(&mut self) -> nix::Result<OwnedFd>;

    /// Requests one event for `fd`, replacing any existing association or queued event.
    ///
    /// # Errors
    /// The errors of port_associate(3C).
    fn associate(&mut self, port: BorrowedFd<'_>, fd: RawFd, events: c_int) -> nix::Result<()>;

    /// Removes the association of `fd`.
    ///
    /// # Errors
    /// The errors of port_dissociate(3C).
    fn dissociate(&mut self, port: BorrowedFd<'_>, fd: RawFd) -> nix::Result<()>;

    /// Waits for `count` events, fills `list`, and sets `count` to the number delivered.
    ///
    /// # Errors
    /// The errors of port_getn(3C), some of which are returned together with events.
    fn getn(
        &mut self,
        port: BorrowedFd<'_>,
        list: &mut [Event],
        count: &mut c_uint,
        timeout: Option<Duration>,
    ) -> nix::Result<()>;
}
