//! Closes a modelled kqueue in every forked child, which frees its fd number as the real kernels do.

use std::os::fd::RawFd;
use std::process;
use std::sync::Once;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

const FREE_SLOT: RawFd = -1;

/// The slots are atomics, because another thread could hold a lock at the time of the fork.
static QUEUE_FDS: [AtomicI32; 4096] = [const { AtomicI32::new(FREE_SLOT) }; 4096];

extern "C" fn close_queues() {
    for slot in &QUEUE_FDS {
        let fd = slot.swap(FREE_SLOT, SeqCst);
        if fd != FREE_SLOT {
            // SAFETY: `fd` is a kqueue fd. The backend must not close it again, which tests check.
            unsafe { libc::close(fd) };
        }
    }
}

#[derive(Debug)]
pub(super) struct CloseOnFork {
    slot: &'static AtomicI32,
    owner_pid: u32,
}

impl CloseOnFork {
    pub(super) fn new(queue_fd: RawFd) -> Self {
        static INSTALL_HANDLER: Once = Once::new();
        INSTALL_HANDLER.call_once(|| {
            // SAFETY: the handler makes only async-signal-safe calls.
            assert_eq!(unsafe { libc::pthread_atfork(None, None, Some(close_queues)) }, 0);
        });

        for slot in &QUEUE_FDS {
            if slot.compare_exchange(FREE_SLOT, queue_fd, SeqCst, SeqCst).is_ok() {
                return Self { slot, owner_pid: process::id() };
            }
        }
        panic!("cannot register kqueue fd {queue_fd}: all {} slots are in use", QUEUE_FDS.len());
    }

    /// Returns `false` in a forked child.
    pub(super) fn is_owner_process(&self) -> bool {
        self.owner_pid == process::id()
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        if self.is_owner_process() {
            self.slot.store(FREE_SLOT, SeqCst);
        }
    }
}
