//! The real system calls. Tests on Linux run everything in this crate except this file.
#![cfg(any(
    target_vendor = "apple",
    target_os = "dragonfly",
    target_os = "freebsd",
    target_os = "netbsd",
    target_os = "openbsd"
))]
// The width of each field differs between systems, so every cast is unnecessary on one of them.
#![allow(clippy::unnecessary_cast)]

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;
use std::{fmt, mem, ptr};

use nix::errno::Errno;
use nix::sys::time::TimeSpec;

use crate::{Event, Kernel, KqueueOn};

const _: () = assert!(
    Event::ADD == libc::EV_ADD as u32
        && Event::DELETE == libc::EV_DELETE as u32
        && Event::ONESHOT == libc::EV_ONESHOT as u32
        && Event::RECEIPT == libc::EV_RECEIPT as u32
        && Event::ERROR == libc::EV_ERROR as u32
        && Event::EOF == libc::EV_EOF as u32
);

/// Polls with kqueue(2).
pub type Kqueue = KqueueOn<Native>;

/// The [`Kernel`] that makes the real system calls.
#[derive(Default)]
pub struct Native {
    changes: Vec<libc::kevent>,
    results: Vec<libc::kevent>,
}

// SAFETY: the only pointers are the `udata` fields, which are null and never read.
unsafe impl Send for Native {}

impl fmt::Debug for Native {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Native").finish_non_exhaustive()
    }
}

fn to_native(change: &Event) -> libc::kevent {
    // SAFETY: every field is an integer or a raw pointer. Some systems have additional fields.
    let mut native: libc::kevent = unsafe { mem::zeroed() };
    native.ident = change.ident;
    native.filter = change.filter as _;
    native.flags = change.flags as _;
    native
}

fn from_native(native: &libc::kevent) -> Event {
    Event {
        ident: native.ident,
        filter: native.filter as i32,
        flags: native.flags as u32,
        fflags: native.fflags,
        data: native.data as i64,
    }
}

impl Kernel for Native {
    const READ: i32 = libc::EVFILT_READ as i32;
    const WRITE: i32 = libc::EVFILT_WRITE as i32;
    const FAULTY_PIPES: bool = cfg!(target_os = "netbsd");

    fn kqueue(&mut self) -> nix::Result<OwnedFd> {
        // SAFETY: the call takes no pointer, and nothing else owns the fd that it opens.
        unsafe { Ok(OwnedFd::from_raw_fd(Errno::result(libc::kqueue())?)) }
    }

    fn kevent(
        &mut self,
        queue: BorrowedFd<'_>,
        changes: &[Event],
        results: &mut Vec<Event>,
        max_results: usize,
        timeout: Option<Duration>,
    ) -> nix::Result<()> {
        self.changes.clear();
        self.changes.extend(changes.iter().map(to_native));
        self.results.clear();
        self.results.reserve(max_results);
        let timeout = timeout.map(TimeSpec::from);

        // SAFETY: `changes` has the given length, `results` has capacity for `max_results` entries, and the
        // kernel initializes as many as it returns. nix's wrapper would require initializing all of them.
        unsafe {
            let count = libc::kevent(
                queue.as_raw_fd(),
                self.changes.as_ptr(),
                self.changes.len() as _,
                self.results.as_mut_ptr(),
                max_results as _,
                timeout.as_ref().map_or(ptr::null(), |timeout| timeout.as_ref()),
            );
            self.results.set_len(Errno::result(count)? as usize);
        }
        results.extend(self.results.iter().map(from_native));
        Ok(())
    }
}
