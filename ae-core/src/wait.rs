//! Waits for a single fd without an event loop.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use ae_backend::{Fired, Mask, Time, Wait};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};

use crate::error::{Error, Result};
use crate::files::expand_error_events;

/// Waits until `io` is ready in a direction of `mask`, and returns its readiness, which is empty if
/// `timeout` expires first. A `timeout` of `None` waits indefinitely. Signals do not interrupt the wait.
///
/// Hang-up and error count as ready in every direction of `mask`.
///
/// ```
/// use std::time::Duration;
///
/// use ae_core::Mask;
///
/// let (socket, _peer) = std::os::unix::net::UnixStream::pair()?;
/// assert_eq!(ae_core::wait(&socket, Mask::BOTH, Duration::from_secs(1))?, Mask::WRITABLE);
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// # Errors
/// poll(2) fails.
#[doc(alias = "poll")]
pub fn wait(io: impl AsFd, mask: Mask, timeout: impl Into<Option<Duration>>) -> Result<Mask> {
    let wait = match timeout.into() {
        Some(timeout) => Wait::Until(Time::now() + timeout),
        None => Wait::Forever,
    };

    loop {
        let event = poll_fds(&[io.as_fd()], mask, wait)?.pop();
        let ready = event.map_or(Mask::NONE, |event| event.mask);
        if !ready.is_empty() || wait.is_over() {
            let unrequested_directions = Mask::BOTH - mask;
            return Ok(expand_error_events(ready) - unrequested_directions);
        }
    }
}

/// Returns the ready fds. The result is empty if `wait` expires or a signal interrupts the call.
pub(crate) fn poll_fds(fds: &[BorrowedFd<'_>], mask: Mask, wait: Wait) -> Result<Vec<Fired>> {
    let flags = PollFlags::from_bits_retain(mask.to_poll_events());
    let mut entries: Vec<_> = fds.iter().map(|&fd| PollFd::new(fd, flags)).collect();

    while let Some(first_fd) = fds.first() {
        match poll(&mut entries, wait.next_timeout()) {
            Ok(0) if !wait.is_over() => {}
            Ok(_) | Err(Errno::EINTR) => break,
            Err(errno) => {
                return Err(Error::os(format!("wait for fd {}", first_fd.as_raw_fd()), errno));
            }
        }
    }

    let to_fired = |entry: &PollFd<'_>| Fired {
        fd: entry.as_fd().as_raw_fd(),
        mask: entry.revents().map_or(Mask::ERROR, |flags| Mask::from_poll_events(flags.bits())),
    };
    Ok(entries.iter().map(to_fired).filter(|fired| !fired.mask.is_empty()).collect())
}

cfg_select! {
    any(target_os = "linux", target_os = "android", target_os = "freebsd") => {
        fn poll(entries: &mut [PollFd<'_>], timeout: Option<Duration>) -> nix::Result<i32> {
            nix::poll::ppoll(entries, timeout.map(Into::into), None)
        }
    }
    _ => {
        fn poll(entries: &mut [PollFd<'_>], timeout: Option<Duration>) -> nix::Result<i32> {
            use nix::poll::PollTimeout;

            let timeout = timeout.map_or(PollTimeout::NONE, |timeout| {
                // Round up, so that the last millisecond is not spent in a busy loop.
                let millis = timeout.as_nanos().div_ceil(1_000_000);
                PollTimeout::try_from(millis).unwrap_or(PollTimeout::MAX)
            });
            nix::poll::poll(entries, timeout)
        }
    }
}
