//! The timerfd that ends a sleep. epoll's timeout has millisecond resolution and is subject to timer slack.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;
use std::time::Duration;

use ae_backend::{Time, Wait, move_out_of_set};
use nix::errno::Errno;
use nix::sys::time::TimeSpec;

#[derive(Debug)]
pub(crate) struct DeadlineTimer {
    // nix's `TimerFd` cannot be converted to an `OwnedFd`, which `move_out_of_set` needs.
    timerfd: OwnedFd,
    /// The armed deadline. It is cleared when a poll observes the expiration.
    deadline: Option<Time>,
}

impl DeadlineTimer {
    /// Created with the backend, so that timers still work after the process has reached its fd limit.
    pub(crate) fn new(set_size: usize) -> nix::Result<Self> {
        // SAFETY: the call takes no pointer, and nothing else owns the fd that it opens.
        let timerfd = unsafe {
            let fd = libc::timerfd_create(libc::CLOCK_MONOTONIC, libc::TFD_CLOEXEC);
            OwnedFd::from_raw_fd(Errno::result(fd)?)
        };
        Ok(Self { timerfd: move_out_of_set(timerfd, set_size), deadline: None })
    }

    #[inline]
    pub(crate) fn is_armed(&self) -> bool {
        self.deadline.is_some()
    }

    /// Returns `true` if the timer expires at or before `deadline`. An earlier expiration is sufficient, so
    /// postponing a deadline costs no system call.
    #[inline]
    pub(crate) fn expires_by(&self, deadline: Time) -> bool {
        self.deadline.is_some_and(|armed_deadline| armed_deadline <= deadline)
    }

    pub(crate) fn arm(&mut self, deadline: Time) -> nix::Result<()> {
        // A distant deadline would overflow a 32-bit `time_t`.
        let deadline = deadline.min(Time::now() + Wait::LONGEST_TIMEOUT);
        let timer_spec = libc::itimerspec {
            it_interval: *TimeSpec::new(0, 0).as_ref(),
            it_value: *TimeSpec::from(Duration::from_nanos(deadline.as_nanos())).as_ref(),
        };

        // SAFETY: `timer_spec` outlives the call, and the pointer to the old value may be null.
        Errno::result(unsafe {
            libc::timerfd_settime(
                self.as_raw_fd(),
                libc::TFD_TIMER_ABSTIME,
                &timer_spec,
                ptr::null_mut(),
            )
        })?;
        self.deadline = Some(deadline);
        Ok(())
    }

    pub(crate) fn mark_expired(&mut self) {
        self.deadline = None;
    }
}

impl AsRawFd for DeadlineTimer {
    #[inline]
    fn as_raw_fd(&self) -> RawFd {
        self.timerfd.as_raw_fd()
    }
}
