//! Tests of the backends themselves, without a loop.

/// Like `on_every_backend!`, but only for the listed backends.
#[cfg(any(
    target_os = "linux",
    target_vendor = "apple",
    target_os = "dragonfly",
    target_os = "freebsd",
    target_os = "netbsd",
    target_os = "openbsd"
))]
macro_rules! on_listed_backends {
    ($backends:tt: $($test:ident),+ $(,)?) => {$(on_listed_backends!(@single $test $backends);)+};
    (@single $test:ident [$($backend:ident),+]) => {
        mod $test {
            ae_testkit::on_backends!($test: $($backend),+);
        }
    };
}

mod contract;
#[cfg(target_os = "linux")]
mod evport;
#[cfg(target_os = "linux")]
mod inotify;
#[cfg(any(
    target_os = "linux",
    target_vendor = "apple",
    target_os = "dragonfly",
    target_os = "freebsd",
    target_os = "netbsd",
    target_os = "openbsd"
))]
mod kqueue;
#[cfg(target_os = "linux")]
mod kqueue_model;
mod pipes;
mod terminals;
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
mod uring;

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ae_backend::{Added, ApiBackend, FiredQueue, Mask, Time, Wait};
use nix::poll::{PollFd, PollFlags, poll};

const READ: Mask = Mask::READABLE;
const WRITE: Mask = Mask::WRITABLE;

fn create_backend<B: ApiBackend>() -> B {
    B::api_create(usize::MAX).unwrap()
}

fn create_socket_pair() -> (UnixStream, UnixStream) {
    let (socket, peer) = UnixStream::pair().unwrap();
    socket.set_nonblocking(true).unwrap();
    peer.set_nonblocking(true).unwrap();
    (socket, peer)
}

fn send_byte(mut socket: &UnixStream) {
    socket.write_all(b"x").unwrap();
}

/// Writes to the non-blocking `writer` until a write fails.
fn fill_buffer(mut writer: impl Write) {
    while writer.write(&[0; 4096]).is_ok() {}
}

/// Reads from the non-blocking `reader` until a read would block.
fn drain_input(mut reader: impl Read) {
    let error = reader.read_to_end(&mut Vec::new()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WouldBlock);
}

/// Registers `io` with `mask`, and returns its fd.
fn register_fd(backend: &mut impl ApiBackend, io: &impl AsRawFd, mask: Mask) -> RawFd {
    let fd = io.as_raw_fd();
    assert_eq!(backend.api_add_event(fd, Mask::NONE, mask).unwrap(), Added::Watched);
    fd
}

fn create_timeout(millis: u64) -> Wait {
    Wait::Until(Time::now() + Duration::from_millis(millis))
}

fn poll_once(backend: &mut impl ApiBackend, wait: Wait) -> FiredQueue {
    let mut fired = FiredQueue::default();
    backend.api_poll(wait, &mut fired).unwrap();
    fired
}

/// Polls once, asserts that no fd failed, and returns the events sorted by fd.
fn poll_events(backend: &mut impl ApiBackend, wait: Wait) -> Vec<(RawFd, Mask)> {
    let fired = poll_once(backend, wait);
    assert_eq!(fired.failures, []);

    let mut events: Vec<_> = fired.ready.iter().map(|event| (event.fd, event.mask)).collect();
    events.sort_by_key(|(fd, _)| *fd);
    events
}

/// Asserts that one poll reports only `expected_fd`, with `HANGUP` or `ERROR` on every backend that
/// can detect them.
#[track_caller]
fn assert_reports_hangup(backend: &mut impl ApiBackend, expected_fd: RawFd) {
    let events = poll_events(backend, create_timeout(5000));
    let is_hangup = |mask: Mask| {
        mask.intersects(Mask::HANGUP | Mask::ERROR) || ae_testkit::get_backend_name() == "select"
    };
    assert!(
        matches!(events[..], [(fd, mask)] if fd == expected_fd && is_hangup(mask)),
        "expected only a hang-up on fd {expected_fd}, got {events:?}"
    );
}

/// Asserts that a blocking poll reports no event and does not busy-loop.
#[track_caller]
fn assert_sleeps(backend: &mut impl ApiBackend) {
    assert_eq!(poll_events(backend, create_timeout(1)), []);

    let initial_cpu_time = ae_testkit::get_cpu_time();
    assert_eq!(poll_events(backend, create_timeout(200)), []);
    let cpu_time = ae_testkit::get_cpu_time() - initial_cpu_time;
    assert!(cpu_time < Duration::from_millis(30), "a 200 ms poll used {cpu_time:?} of CPU time");
}

fn is_backend_fd_readable(backend: &impl ApiBackend) -> bool {
    let mut poll_fds = [PollFd::new(backend.api_fd().unwrap(), PollFlags::POLLIN)];
    poll(&mut poll_fds, 0u8).unwrap() == 1
}
