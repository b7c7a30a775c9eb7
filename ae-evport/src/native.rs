//! The real system calls. Tests on Linux run everything in this crate except this file.

use std::mem::offset_of;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;
use std::time::Duration;

use libc::{PORT_SOURCE_FD, c_int, c_uint, port_event};
use nix::errno::Errno;
use nix::sys::time::TimeSpec;

use crate::{EvPortOn, Event, Kernel};

const _: () = assert!(
    size_of::<Event>() == size_of::<port_event>()
        && align_of::<Event>() == align_of::<port_event>()
        && offset_of!(Event, events) == offset_of!(port_event, portev_events)
        && offset_of!(Event, source) == offset_of!(port_event, portev_source)
        && offset_of!(Event, object) == offset_of!(port_event, portev_object)
        && Event::SOURCE_FD as c_int == PORT_SOURCE_FD
);

/// Polls with an event port.
pub type EvPort = EvPortOn<Native>;

/// The [`Kernel`] that makes the real system calls.
#[derive(Debug, Default)]
pub struct Native;

impl Kernel for Native {
    fn create(&mut self) -> nix::Result<OwnedFd> {
        // SAFETY: the call takes no pointer, and nothing else owns the fd that it opens.
        unsafe { Ok(OwnedFd::from_raw_fd(Errno::result(libc::port_create())?)) }
    }

    fn associate(&mut self, port: BorrowedFd<'_>, fd: RawFd, events: c_int) -> nix::Result<()> {
        let port = port.as_raw_fd();
        // SAFETY: the kernel validates both fds, and never dereferences the user pointer.
        Errno::result(unsafe {
            libc::port_associate(port, PORT_SOURCE_FD, fd as usize, events, ptr::null_mut())
        })
        .map(drop)
    }

    fn dissociate(&mut self, port: BorrowedFd<'_>, fd: RawFd) -> nix::Result<()> {
        let port = port.as_raw_fd();
        // SAFETY: the call takes no pointer, and the kernel validates both fds.
        Errno::result(unsafe { libc::port_dissociate(port, PORT_SOURCE_FD, fd as usize) }).map(drop)
    }

    fn getn(
        &mut self,
        port: BorrowedFd<'_>,
        list: &mut [Event],
        count: &mut c_uint,
        timeout: Option<Duration>,
    ) -> nix::Result<()> {
        let mut timeout = timeout.map(TimeSpec::from);
        let timeout = timeout.as_mut().map_or(ptr::null_mut(), |timeout| timeout.as_mut());
        let max_events = list.len() as c_uint;
        // SAFETY: `list` has `max_events` entries with the layout of `port_event`, as asserted above.
        Errno::result(unsafe {
            libc::port_getn(port.as_raw_fd(), list.as_mut_ptr().cast(), max_events, count, timeout)
        })
        .map(drop)
    }
}
