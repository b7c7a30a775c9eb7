//! Detects a child's exit with a pidfd or a waiting thread. SIGCHLD is unreliable for this, because any
//! code in the process can block it or replace its handler.

use std::os::fd::OwnedFd;
use std::{io, mem, thread};

use nix::errno::Errno;

/// Calls waitid(2) without reaping the child. Fails with `ECHILD` if it has been reaped.
fn wait_without_reaping(pid: u32, flags: i32) -> nix::Result<i32> {
    let flags = flags | libc::WEXITED | libc::WNOWAIT;
    // SAFETY: an all-zero `siginfo_t` is valid, and it outlives the call. nix wraps waitid on few systems.
    Errno::result(unsafe { libc::waitid(libc::P_PID, pid as _, &mut mem::zeroed(), flags) })
}

/// Returns `true` if the child `pid` has been reaped, in which case its pid may be reused.
#[must_use]
pub fn is_reaped(pid: u32) -> bool {
    wait_without_reaping(pid, libc::WNOHANG) == Err(Errno::ECHILD)
}

/// Spawns a thread that calls `on_exit` once the child `pid` has exited. It does not reap the child.
///
/// # Errors
/// The thread cannot be spawned.
pub fn await_on_thread(pid: u32, on_exit: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let wait_for_exit = move || {
        while wait_without_reaping(pid, 0) == Err(Errno::EINTR) {}
        on_exit();
    };
    thread::Builder::new().name("ae-child".into()).spawn(wait_for_exit)?;
    Ok(())
}

/// Opens an fd that becomes readable when the child `pid` exits, or returns `None` if none is available.
///
/// The application's fds have priority: a pidfd uses no number below `set_size`, unless the set covers the
/// entire fd limit, and only the lower half of the remaining numbers.
#[cfg(target_os = "linux")]
pub fn open_pidfd(pid: u32, set_size: usize) -> Option<OwnedFd> {
    use std::os::fd::{AsRawFd, FromRawFd};

    // SAFETY: no call here takes a pointer, and nothing else owns the fds that they open.
    unsafe {
        let to_owned_fd = |fd: i32| (fd >= 0).then(|| OwnedFd::from_raw_fd(fd));
        let fd_limit = libc::sysconf(libc::_SC_OPEN_MAX) as usize;
        let min_fd = if set_size < fd_limit { set_size } else { 0 };

        let pidfd = to_owned_fd(libc::syscall(libc::SYS_pidfd_open, pid, 0) as i32)?;
        let duplicate =
            to_owned_fd(libc::fcntl(pidfd.as_raw_fd(), libc::F_DUPFD_CLOEXEC, min_fd as i32))?;
        let is_in_lower_half = (duplicate.as_raw_fd() as usize) < min_fd.midpoint(fd_limit);
        is_in_lower_half.then_some(duplicate)
    }
}

/// Returns `None`, because only Linux has pidfds.
#[cfg(not(target_os = "linux"))]
pub fn open_pidfd(_pid: u32, _set_size: usize) -> Option<OwnedFd> {
    None
}
