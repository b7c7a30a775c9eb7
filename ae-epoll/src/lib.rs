//! The epoll backend of the ae event loop, for Linux and Android.
//!
//! Use it through `ae-core`, where it is the default on those systems. Elsewhere this crate is empty.
#![cfg(any(target_os = "linux", target_os = "android"))]

mod timerfd;

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use ae_backend::{Added, ApiBackend, Fired, FiredQueue, Mask, Wait, move_out_of_set};
use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, c_int, epoll_event};
use nix::errno::Errno;
use nix::sys::epoll::EpollCreateFlags;

use timerfd::DeadlineTimer;

/// The maximum number of events per poll. The kernel reports the remainder round-robin in later polls.
const MAX_EVENTS: usize = 1024;

/// Polls with epoll(7), and meets deadlines with a timerfd.
#[derive(Debug)]
pub struct Epoll {
    epoll: OwnedFd,
    timer: DeadlineTimer,
    events: Vec<epoll_event>,
}

impl Epoll {
    // nix's wrapper takes a `BorrowedFd`, which must be open, but a C caller may have closed `fd`.
    fn epoll_ctl(&self, operation: c_int, fd: RawFd, events: u32) -> nix::Result<()> {
        let mut event = epoll_event { events, u64: fd as u64 };
        // SAFETY: `event` outlives the call, and the kernel validates both fds.
        Errno::result(unsafe { libc::epoll_ctl(self.epoll.as_raw_fd(), operation, fd, &mut event) })
            .map(drop)
    }

    fn register_fd(&self, fd: RawFd, old: Mask, new: Mask) -> io::Result<Added> {
        let events = new.to_poll_events() as u32;
        let operation = if old.is_empty() { EPOLL_CTL_ADD } else { EPOLL_CTL_MOD };
        let result = match self.epoll_ctl(operation, fd, events) {
            // `fd` was closed and reused without a deregistration, so the kernel has removed its entry.
            Err(Errno::ENOENT) => self.epoll_ctl(EPOLL_CTL_ADD, fd, events),
            result => result,
        };

        match result {
            Ok(()) => Ok(Added::Watched),
            Err(Errno::EPERM) => Ok(Added::AlwaysReady),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Calls `epoll_wait` once, and appends its events to `fired`.
    #[inline(always)]
    fn collect_events(&mut self, should_block: bool, fired: &mut FiredQueue) -> nix::Result<()> {
        let epoll_fd = self.epoll.as_raw_fd();
        let timeout = if should_block { -1 } else { 0 };
        // SAFETY: `events` has capacity for `MAX_EVENTS` entries, and the kernel initializes as many as it
        // returns.
        unsafe {
            let count =
                libc::epoll_wait(epoll_fd, self.events.as_mut_ptr(), MAX_EVENTS as c_int, timeout);
            self.events.set_len(Errno::result(count)? as usize);
        }
        if self.events.is_empty() {
            return Ok(());
        }

        // epoll's bits have the same values as poll's. epoll never sets `POLLNVAL`, and masking that out
        // lets the compiler skip it.
        fired.ready.extend(self.events.iter().map(|event| Fired {
            fd: event.u64 as RawFd,
            mask: Mask::from_poll_events(event.events as libc::c_short & !libc::POLLNVAL),
        }));

        if self.timer.is_armed() {
            let timer_fd = self.timer.as_raw_fd();
            if let Some(index) = fired.ready.iter().position(|event| event.fd == timer_fd) {
                fired.ready.remove(index);
                self.timer.mark_expired();
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn poll_events(&mut self, wait: Wait, fired: &mut FiredQueue) -> nix::Result<()> {
        // Arming the timer costs many times more than an empty poll, so first poll without blocking.
        let mut should_block = match wait {
            Wait::No => false,
            Wait::Until(deadline) => self.timer.expires_by(deadline),
            Wait::Forever => true,
        };

        loop {
            self.collect_events(should_block, fired)?;
            if !fired.ready.is_empty() || wait.is_over() {
                return Ok(());
            }

            // The timer is not armed, or it was armed for an earlier deadline and has expired.
            if let Wait::Until(deadline) = wait {
                self.timer.arm(deadline)?;
            }
            should_block = true;
        }
    }
}

impl ApiBackend for Epoll {
    const NAME: &'static str = "epoll";

    fn api_create(set_size: usize) -> io::Result<Self> {
        let epoll = nix::sys::epoll::Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let backend = Self {
            epoll: move_out_of_set(epoll.0, set_size),
            timer: DeadlineTimer::new(set_size)?,
            events: Vec::with_capacity(MAX_EVENTS),
        };

        // Edge-triggered, so that an expiration is reported once without a read of the timerfd.
        let events = (libc::EPOLLIN | libc::EPOLLET) as u32;
        backend.epoll_ctl(EPOLL_CTL_ADD, backend.timer.as_raw_fd(), events)?;
        Ok(backend)
    }

    fn api_add_event(&mut self, fd: RawFd, old: Mask, added: Mask) -> io::Result<Added> {
        self.register_fd(fd, old, old | added)
    }

    fn api_change_event(&mut self, fd: RawFd, old: Mask, new: Mask) -> io::Result<Added> {
        self.register_fd(fd, old, new)
    }

    fn api_del_event(&mut self, fd: RawFd, old: Mask, removed: Mask) -> io::Result<()> {
        let remaining = old - removed;
        let operation = if remaining.is_empty() { EPOLL_CTL_DEL } else { EPOLL_CTL_MOD };
        Ok(self.epoll_ctl(operation, fd, remaining.to_poll_events() as u32)?)
    }

    // Inlined, because the processor mispredicts every return after a system call.
    #[inline(always)]
    fn api_poll(&mut self, wait: Wait, fired: &mut FiredQueue) -> io::Result<()> {
        match self.poll_events(wait, fired) {
            Ok(()) | Err(Errno::EINTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    fn api_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }
}
