//! Detects the readiness of real fds for the models, through epoll, which does not keep them open.
//!
//! kqueue and event ports drop a registration when its fd is closed, even if a duplicate stays open.
//! epoll does not, so every entry is one-shot, which disables an orphaned entry after one event.
//! epoll identifies an entry by fd number and open file, so a failed re-arm means that the fd has
//! been closed.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;
use std::time::Duration;

use ae_backend::Time;
use libc::{c_int, c_short, epoll_event};
use nix::errno::Errno;
use nix::sys::time::TimeSpec;

#[derive(Debug, Default)]
pub(super) struct Poller {
    /// Distinguishes a registration from an orphaned earlier one with the same fd number.
    generation: u32,
    buffer: Vec<epoll_event>,
}

/// Identifies one registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Key {
    pub(super) fd: RawFd,
    generation: u32,
}

impl Key {
    fn epoll_ctl(
        self,
        epoll: BorrowedFd<'_>,
        operation: c_int,
        interest: c_short,
    ) -> nix::Result<()> {
        let mut event = epoll_event {
            events: interest as u32 | libc::EPOLLONESHOT as u32,
            u64: u64::from(self.generation) << 32 | self.fd as u64,
        };
        // SAFETY: `event` outlives the call, and the kernel validates both fds.
        let result = unsafe { libc::epoll_ctl(epoll.as_raw_fd(), operation, self.fd, &mut event) };
        Errno::result(result)?;
        Ok(())
    }

    /// Requests one more event for `interest`. Returns `true` if the fd still refers to the same
    /// open file.
    pub(super) fn rearm(self, epoll: BorrowedFd<'_>, interest: c_short) -> bool {
        self.epoll_ctl(epoll, libc::EPOLL_CTL_MOD, interest).is_ok()
    }

    pub(super) fn deregister(self, epoll: BorrowedFd<'_>) {
        self.epoll_ctl(epoll, libc::EPOLL_CTL_DEL, 0)
            .expect("EPOLL_CTL_DEL succeeds for an entry that was just re-armed");
    }
}

impl Poller {
    pub(super) fn create_epoll(close_on_exec: bool) -> nix::Result<OwnedFd> {
        let flags = if close_on_exec { libc::EPOLL_CLOEXEC } else { 0 };
        // SAFETY: the call takes no pointer.
        let fd = Errno::result(unsafe { libc::epoll_create1(flags) })?;
        // SAFETY: `fd` was just opened, and has no other owner.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }

    /// Allocates a key without registering `fd`, as a file that epoll rejects requires.
    pub(super) fn allocate_key(&mut self, fd: RawFd) -> Key {
        self.generation += 1;
        Key { fd, generation: self.generation }
    }

    /// Adds `fd` to `epoll`. Fails with `EPERM` for a file that is always ready.
    pub(super) fn register(
        &mut self,
        epoll: BorrowedFd<'_>,
        fd: RawFd,
        interest: c_short,
    ) -> nix::Result<Key> {
        let key = self.allocate_key(fd);
        match key.epoll_ctl(epoll, libc::EPOLL_CTL_ADD, interest) {
            // The file of an orphaned entry has been duplicated to its previous fd number.
            Err(Errno::EEXIST) => key.epoll_ctl(epoll, libc::EPOLL_CTL_MOD, interest)?,
            result => result?,
        }
        Ok(key)
    }

    /// Returns every registration that has fired, with its `revents`, without blocking.
    pub(super) fn drain_events(
        &mut self,
        epoll: BorrowedFd<'_>,
    ) -> impl Iterator<Item = (Key, c_short)> {
        const BATCH_SIZE: usize = 256;

        self.buffer.clear();
        loop {
            self.buffer.reserve(BATCH_SIZE);
            let destination = self.buffer.spare_capacity_mut().as_mut_ptr().cast();
            // SAFETY: `destination` has capacity for `BATCH_SIZE` events.
            let result =
                unsafe { libc::epoll_wait(epoll.as_raw_fd(), destination, BATCH_SIZE as c_int, 0) };
            let event_count = Errno::result(result).expect("the model's epoll fd is open") as usize;
            // SAFETY: the kernel has initialized `event_count` more elements.
            unsafe { self.buffer.set_len(self.buffer.len() + event_count) };

            if event_count < BATCH_SIZE {
                break;
            }
        }

        self.buffer.iter().map(|event| {
            let key = Key { fd: event.u64 as RawFd, generation: (event.u64 >> 32) as u32 };
            (key, event.events as c_short)
        })
    }
}

/// Calls ppoll(2) on `fd` with `timeout`, and returns its `revents`.
pub(super) fn poll_fd(
    fd: RawFd,
    events: c_short,
    timeout: Option<Duration>,
) -> nix::Result<c_short> {
    let mut entry = libc::pollfd { fd, events, revents: 0 };
    let timespec = timeout.map(TimeSpec::from);
    let timespec_pointer = timespec.as_ref().map_or(ptr::null(), |timespec| timespec.as_ref());

    // SAFETY: `entry` is one `pollfd`, matching the count of 1, and the signal mask may be null.
    Errno::result(unsafe { libc::ppoll(&mut entry, 1, timespec_pointer, ptr::null()) })?;
    Ok(entry.revents)
}

/// Blocks until `epoll` is readable or `deadline` is reached. Returns `false`, without blocking, if
/// `deadline` has already passed.
pub(super) fn wait_for_events(epoll: BorrowedFd<'_>, deadline: Option<Time>) -> nix::Result<bool> {
    let timeout = deadline.map(|deadline| deadline - Time::now());
    if timeout == Some(Duration::ZERO) {
        return Ok(false);
    }

    poll_fd(epoll.as_raw_fd(), libc::POLLIN, timeout)?;
    Ok(true)
}

/// Returns the `S_IFMT` bits of `fd`, or `None` if it is closed.
pub(super) fn get_file_type(fd: RawFd) -> Option<libc::mode_t> {
    // SAFETY: `stat` contains only integers, so zero is valid, and the kernel validates `fd`.
    unsafe {
        let mut status: libc::stat = std::mem::zeroed();
        (libc::fstat(fd, &mut status) == 0).then_some(status.st_mode & libc::S_IFMT)
    }
}
