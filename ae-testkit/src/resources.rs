//! The process's fd limit and CPU time, through libc, since nix lacks both on Solaris.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

fn get_nofile_rlimit() -> libc::rlimit {
    let mut limits = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limits` outlives the call.
    assert_eq!(unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limits) }, 0);
    limits
}

/// Returns the soft `RLIMIT_NOFILE`. A test that opens many fds derives its fd count from it.
pub fn get_fd_limit() -> usize {
    get_nofile_rlimit().rlim_cur as usize
}

/// Returns the lowest fd number that `backend` rejects on this system, if there is one.
pub fn get_backend_fd_limit(backend: &str) -> Option<usize> {
    let accepts_large_sets = cfg!(any(target_os = "linux", target_os = "android"));
    (backend == "select" && !accepts_large_sets).then_some(libc::FD_SETSIZE)
}

/// Sets the soft `RLIMIT_NOFILE` to `limit`, or to the hard limit if that is lower. Returns the
/// previous soft limit.
pub fn set_fd_limit(limit: usize) -> usize {
    let old_limits = get_nofile_rlimit();
    let soft_limit = old_limits.rlim_max.min(limit as libc::rlim_t);
    let new_limits = libc::rlimit { rlim_cur: soft_limit, ..old_limits };

    // SAFETY: `new_limits` outlives the call.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &new_limits) }, 0);
    old_limits.rlim_cur as usize
}

/// Returns the process's CPU time, which does not depend on other load on the machine.
pub fn get_cpu_time() -> Duration {
    let clock = ClockId::from_raw(libc::CLOCK_PROCESS_CPUTIME_ID);
    clock_gettime(clock).expect("CLOCK_PROCESS_CPUTIME_ID is supported").into()
}
