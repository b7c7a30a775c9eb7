//! The io_uring instance: creation, submission and waiting.

use std::os::fd::{AsFd, BorrowedFd, IntoRawFd};
use std::time::Duration;
use std::{fmt, io};

use ae_backend::move_out_of_set;
use io_uring::types::{SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, squeue};
use nix::errno::Errno;

/// The size of the submission queue. The completion queue is twice as large; both count as locked memory.
const SUBMISSION_QUEUE_SIZE: u32 = 1024;

pub(crate) struct Ring {
    ring: IoUring,
    wait_flags: EnterFlags,
}

impl Ring {
    pub(crate) fn new(set_size: usize) -> io::Result<Self> {
        // `SINGLE_ISSUER` is not set, because it would bind the loop to one thread. The task-run flag
        // indicates in shared memory whether a call to `io_uring_enter` is necessary.
        let mut builder = IoUring::builder();
        builder.setup_submit_all().setup_coop_taskrun().setup_taskrun_flag();
        let mut ring = builder.build(SUBMISSION_QUEUE_SIZE).map_err(add_error_context)?;

        // `IoUring` cannot release ownership of its fd, so the ring is mapped again through a duplicate.
        if let Ok(duplicate) = ring.as_fd().try_clone_to_owned() {
            let ring_fd = move_out_of_set(duplicate, set_size);
            // SAFETY: `ring_fd` is owned here, and refers to the ring that these parameters describe.
            ring = unsafe { IoUring::from_fd(ring_fd.into_raw_fd(), ring.params().clone()) }?;
        }

        // Without `NO_IOWAIT`, the kernel accounts an idle loop's time as iowait.
        let mut wait_flags = EnterFlags::empty();
        wait_flags.set(EnterFlags::NO_IOWAIT, ring.params().is_feature_no_iowait());
        Ok(Self { ring, wait_flags })
    }

    /// Returns `true` if the submission queue has capacity for a cancellation and a poll request.
    #[inline]
    pub(crate) fn has_capacity(&mut self) -> bool {
        self.ring.submission().len() + 2 <= SUBMISSION_QUEUE_SIZE as usize
    }

    /// Queues `request`, which must not contain a pointer. If the queue is full, submits it first.
    #[inline]
    pub(crate) fn push(&mut self, request: &squeue::Entry) -> nix::Result<()> {
        // SAFETY: polls, cancellations and no-ops hold no pointer that could dangle.
        while unsafe { self.ring.submission().push(request) }.is_err() {
            self.submit()?;
        }
        Ok(())
    }

    /// Returns `true` if `io_uring_enter` would submit or complete anything.
    #[inline]
    fn has_work(&mut self) -> bool {
        let queue = self.ring.submission();
        !queue.is_empty() || queue.taskrun() || queue.cq_overflow()
    }

    /// Returns `true` if the kernel holds completions that did not fit in the completion queue.
    #[inline]
    pub(crate) fn has_overflowed(&mut self) -> bool {
        self.ring.submission().cq_overflow()
    }

    #[inline]
    pub(crate) fn has_completions(&mut self) -> bool {
        !self.ring.completion().is_empty()
    }

    #[inline]
    pub(crate) fn completions(&mut self) -> impl Iterator<Item = cqueue::Entry> {
        self.ring.completion()
    }

    /// Submits the queued requests and runs pending completion work, without blocking.
    #[inline]
    pub(crate) fn submit(&mut self) -> nix::Result<()> {
        while self.has_work() {
            match self.ring.submit().map_err(to_errno) {
                Err(Errno::EINTR) => {}
                result => return result.map(drop),
            }
        }
        Ok(())
    }

    /// Submits, and waits for a completion. A call that submits requests does not report a timeout or a
    /// signal, so neither is an error here: both leave the completion queue empty.
    #[inline]
    pub(crate) fn wait(&mut self, timeout: Option<Duration>) -> nix::Result<()> {
        let timeout = timeout.map(Timespec::from);
        let mut arguments = SubmitArgs::new();
        if let Some(timeout) = &timeout {
            arguments = arguments.timespec(timeout);
        }

        let submitter = self.ring.submitter();
        let result = submitter.submit_with_args_and_flags(1, &arguments, self.wait_flags);
        match result.map_err(to_errno) {
            // `EBUSY` means that completions must be reaped first, which every caller does next.
            Ok(_) | Err(Errno::ETIME | Errno::EINTR | Errno::EBUSY) => Ok(()),
            Err(errno) => Err(errno),
        }
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

impl fmt::Debug for Ring {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Ring").field(&self.as_fd()).finish()
    }
}

fn to_errno(error: io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)
}

/// Adds the cause to an `error` from `io_uring_setup` if its errno alone would be misleading.
fn add_error_context(error: io::Error) -> io::Error {
    let (kind, context) = match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES) => (
            io::ErrorKind::PermissionDenied,
            "is forbidden here, by kernel.io_uring_disabled or a container's security profile",
        ),
        Some(libc::ENOSYS) => (io::ErrorKind::Unsupported, "is missing or filtered out here"),
        Some(libc::EINVAL) => (io::ErrorKind::Unsupported, "is too old: ae needs Linux 5.19"),
        Some(libc::ENOMEM) => {
            (io::ErrorKind::OutOfMemory, "needs more locked memory than `ulimit -l` allows")
        }
        _ => return error,
    };
    io::Error::new(kind, ErrorWithContext { context, source: error })
}

#[derive(Debug)]
struct ErrorWithContext {
    context: &'static str,
    source: io::Error,
}

impl fmt::Display for ErrorWithContext {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "io_uring {} ({})", self.context, self.source)
    }
}

impl std::error::Error for ErrorWithContext {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.source)
    }
}
