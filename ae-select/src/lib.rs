//! The select backend of the ae event loop, for every Unix.
//!
//! Use it through `ae-core` with the `select` feature. The cost of a poll is proportional to the
//! highest fd. On Linux any fd works; elsewhere an fd of `FD_SETSIZE` or more is rejected.

mod bitmap;

use std::os::fd::RawFd;
use std::time::Duration;
use std::{io, ptr};

use ae_backend::{Added, ApiBackend, FiredQueue, Mask, Wait, is_open};
use libc::c_int;
use nix::errno::Errno;
use nix::sys::time::TimeSpec;

use bitmap::{Bitmap, Word, for_each_in_union};

const SUPPORTS_LARGE_SETS: bool = cfg!(any(target_os = "linux", target_os = "android"));

/// Polls with pselect(2).
#[derive(Debug, Default)]
pub struct Select {
    read_interest: Bitmap,
    write_interest: Bitmap,
    // Scratch copies, because the kernel overwrites the sets that are passed to it.
    ready_read: Vec<Word>,
    ready_write: Vec<Word>,
}

impl Select {
    /// Copies the interest to the scratch sets, and returns the highest fd plus one.
    fn copy_sets(&mut self) -> usize {
        let fd_bound = self.read_interest.fd_bound().max(self.write_interest.fd_bound());
        self.read_interest.copy_to(&mut self.ready_read, fd_bound);
        self.write_interest.copy_to(&mut self.ready_write, fd_bound);
        fd_bound
    }

    fn select(&mut self, timeout: Option<Duration>) -> nix::Result<c_int> {
        let fd_bound = self.copy_sets() as c_int;
        let timeout = timeout.map(TimeSpec::from);
        let timeout = timeout.as_ref().map_or(ptr::null(), |timeout| timeout.as_ref());

        let get_pointer = |set: &mut Vec<Word>, interest: &Bitmap| match interest.fd_bound() {
            0 => ptr::null_mut(),
            _ => set.as_mut_ptr().cast(),
        };
        let read_set = get_pointer(&mut self.ready_read, &self.read_interest);
        let write_set = get_pointer(&mut self.ready_write, &self.write_interest);

        // SAFETY: each set is null or has `fd_bound` bits, and the kernel accesses no more than that.
        // nix's wrapper is unsuitable, because its sets are limited to `FD_SETSIZE`.
        Errno::result(unsafe {
            libc::pselect(fd_bound, read_set, write_set, ptr::null_mut(), timeout, ptr::null())
        })
    }

    fn report_ready_fds(&self, fired: &mut FiredQueue) {
        for_each_in_union(&self.ready_read, &self.ready_write, |fd, is_readable, is_writable| {
            let mut mask = Mask::NONE;
            mask.set(Mask::READABLE, is_readable);
            mask.set(Mask::WRITABLE, is_writable);
            if !is_writable && self.write_interest.contains(fd) {
                mask |= probe_hang_up(fd);
            }
            fired.push(fd, mask);
        });
    }

    /// A closed fd makes select fail with `EBADF` without identifying it, so this checks each fd.
    fn report_closed_fds(&mut self, fired: &mut FiredQueue) {
        self.copy_sets();
        for_each_in_union(&self.ready_read, &self.ready_write, |fd, _, _| {
            if !is_open(fd) {
                self.read_interest.set(fd, false);
                self.write_interest.set(fd, false);
                fired.push_failure(fd, libc::EBADF);
            }
        });
    }

    fn set_interest(&mut self, fd: RawFd, mask: Mask) {
        self.read_interest.set(fd, mask.contains(Mask::READABLE));
        self.write_interest.set(fd, mask.contains(Mask::WRITABLE));
    }
}

/// select reports a hang-up only as readability, whereas poll(2) distinguishes the two.
fn probe_hang_up(fd: RawFd) -> Mask {
    let mut entry = libc::pollfd { fd, events: 0, revents: 0 };
    // SAFETY: the pointer refers to one entry, and the count is 1. A failure leaves `revents` empty.
    unsafe { libc::poll(&mut entry, 1, 0) };
    Mask::from_poll_events(entry.revents)
}

impl ApiBackend for Select {
    const NAME: &'static str = "select";

    fn api_create(_set_size: usize) -> io::Result<Self> {
        Ok(Self::default())
    }

    fn api_add_event(&mut self, fd: RawFd, old: Mask, added: Mask) -> io::Result<Added> {
        if !SUPPORTS_LARGE_SETS && fd as usize >= libc::FD_SETSIZE {
            let limit = libc::FD_SETSIZE;
            let message =
                format!("select supports only fds below {limit} on this system, got fd {fd}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        if !is_open(fd) {
            return Err(Errno::EBADF.into());
        }
        self.set_interest(fd, old | added);
        Ok(Added::Watched)
    }

    fn api_del_event(&mut self, fd: RawFd, old: Mask, removed: Mask) -> io::Result<()> {
        self.set_interest(fd, old - removed);
        Ok(())
    }

    fn api_change_event(&mut self, fd: RawFd, _old: Mask, new: Mask) -> io::Result<Added> {
        self.set_interest(fd, new);
        Ok(Added::Watched)
    }

    fn api_poll(&mut self, wait: Wait, fired: &mut FiredQueue) -> io::Result<()> {
        loop {
            match self.select(wait.next_timeout()) {
                Ok(0) if !wait.is_over() => continue,
                Ok(0) | Err(Errno::EINTR | Errno::EAGAIN) => {}
                Ok(_) => self.report_ready_fds(fired),
                Err(Errno::EBADF) => self.report_closed_fds(fired),
                Err(errno) => return Err(errno.into()),
            }
            return Ok(());
        }
    }
}
