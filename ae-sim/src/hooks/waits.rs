//! Hooks for locks and channels. A job that is suspended in a call may hold a lock, so a thread that blocks on
//! that lock must let the job continue.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, SystemTime};

use ae_core::Time;
use libc::{c_int, c_long, pthread_mutex_t, timespec};
use nix::errno::Errno;

use super::fail_with;
use super::time::{read_clock, to_duration};
use crate::process::{Context, Wait, exit_with_message};

/// A lock in a static may be held by another test's thread, which must not affect this simulation. So it is
/// awaited for this much real time first.
const STATIC_LOCK_TIMEOUT: Duration = Duration::from_millis(100);

/// The real time for which a loop waits for a thread outside the simulation, before it reports a deadlock.
const DEADLOCK_TIMEOUT: Duration = Duration::from_secs(5);

const FILE_LOCK_POLL_INTERVAL: Duration = Duration::from_millis(10);

fn is_static(word: *const u32) -> bool {
    let mut info = MaybeUninit::uninit();
    // SAFETY: `dladdr` accepts any address, and only writes `info`.
    unsafe { libc::dladdr(word.cast(), info.as_mut_ptr()) != 0 }
}

fn to_timespec(duration: Duration) -> timespec {
    timespec { tv_sec: duration.as_secs() as libc::time_t, tv_nsec: duration.subsec_nanos().into() }
}

/// Blocks until `wait` is satisfied. `wait_in_real_time` returns `true` if it has ended before its timeout, and
/// so does this function then.
fn block(
    context: &Context<'_>,
    word: *const u32,
    wait: Wait,
    wait_in_real_time: impl Fn(Duration) -> bool,
) -> bool {
    if is_static(word) && wait_in_real_time(STATIC_LOCK_TIMEOUT) {
        return true;
    }
    if context.block(wait) {
        return false;
    }
    if !wait_in_real_time(DEADLOCK_TIMEOUT) {
        exit_with_message(
            context,
            "blocks its loop on a lock or a channel that none of its jobs releases",
        );
    }
    true
}

/// Simulates `futex` if `operation` is a wait.
///
/// # Safety
/// The arguments must be valid for that system call.
pub(super) unsafe fn wait_on_futex(
    context: &Context<'_>,
    word: *const u32,
    operation: c_int,
    expected: u32,
    timeout: *const timespec,
) -> Option<c_long> {
    let command = operation & libc::FUTEX_CMD_MASK;
    if command != libc::FUTEX_WAIT && command != libc::FUTEX_WAIT_BITSET {
        return None;
    }
    let mut deadline = Time::MAX;
    // SAFETY: for a wait, `timeout` is null or valid.
    if let Some(timeout) = unsafe { timeout.as_ref() } {
        let mut duration = to_duration(timeout)?;
        if command == libc::FUTEX_WAIT_BITSET {
            let is_realtime = operation & libc::FUTEX_CLOCK_REALTIME != 0;
            let clock = if is_realtime { libc::CLOCK_REALTIME } else { libc::CLOCK_MONOTONIC };
            duration = duration.saturating_sub(read_clock(context, clock)?);
        }
        deadline = context.now() + duration;
    }
    // SAFETY: the word is valid until the call returns.
    let wait = unsafe { Wait::for_futex(word, expected, deadline) };
    if wait.has_futex_changed() {
        return Some(fail_with(libc::EAGAIN));
    }

    let wait_in_real_time = |timeout: Duration| {
        let operation = libc::FUTEX_WAIT | operation & libc::FUTEX_PRIVATE_FLAG;
        // SAFETY: as above.
        let result = unsafe {
            libc::syscall(libc::SYS_futex, word, operation, expected, &to_timespec(timeout))
        };
        result == 0 || wait.has_futex_changed()
    };
    let is_woken = block(context, word, wait, wait_in_real_time);
    Some(if is_woken || context.now() < deadline { 0 } else { fail_with(libc::ETIMEDOUT) })
}

/// glibc waits for a mutex with an inline system call, which `wait_on_futex` does not see.
///
/// # Safety
/// `mutex` must be initialized.
unsafe fn lock_mutex(context: &Context<'_>, mutex: *mut pthread_mutex_t) -> c_int {
    let lock_in_real_time = |timeout: Duration| {
        let deadline = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + timeout;
        // SAFETY: see above.
        unsafe { libc::pthread_mutex_timedlock(mutex, &to_timespec(deadline)) == 0 }
    };
    // The first field is the futex word, which is 0 while the mutex is unlocked.
    let word = mutex.cast::<u32>();
    loop {
        // SAFETY: see above.
        let result = unsafe { libc::pthread_mutex_trylock(mutex) };
        if result != libc::EBUSY {
            return result;
        }
        // SAFETY: the word is valid until this function returns, and glibc accesses it atomically.
        let state = unsafe { AtomicU32::from_ptr(word) }.load(Ordering::Relaxed);
        // SAFETY: as above.
        let wait = unsafe { Wait::for_futex(word, state, Time::MAX) };
        if state != 0 && block(context, word, wait, lock_in_real_time) {
            return 0;
        }
    }
}

fn lock_file(context: &Context<'_>, fd: c_int, operation: c_int) -> c_int {
    loop {
        // SAFETY: it takes no pointer.
        let result = unsafe { libc::flock(fd, operation | libc::LOCK_NB) };
        if result == 0 || operation & libc::LOCK_NB != 0 || Errno::last() != Errno::EWOULDBLOCK {
            return result;
        }
        if context.process.is_dead() {
            return fail_with(libc::EIO);
        }
        context.sleep(FILE_LOCK_POLL_INTERVAL);
    }
}

define_hooks! {
    fn [flock](fd: c_int, operation: c_int) -> c_int = |context| Some(lock_file(context, fd, operation));

    fn [pthread_mutex_lock](mutex: *mut pthread_mutex_t) -> c_int =
        |context| Some(lock_mutex(context, mutex));
}
