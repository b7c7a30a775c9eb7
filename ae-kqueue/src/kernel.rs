//! The interface to the backend's system calls, which tests implement with a model of the kernel.

use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use ae_backend::TimeoutOverrun;
use nix::errno::Errno;

/// The fields of `struct kevent` that the backend uses, wide enough for every system.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Event {
    /// The fd.
    pub ident: usize,
    /// [`Kernel::READ`] or [`Kernel::WRITE`].
    pub filter: i32,
    /// The action on input, and the status flags on output.
    pub flags: u32,
    /// A socket's pending error, if [`EOF`](Self::EOF) is set.
    pub fflags: u32,
    /// A change's errno if [`ERROR`](Self::ERROR) is set, and otherwise a byte count.
    pub data: i64,
}

impl Event {
    /// `EV_ADD`.
    pub const ADD: u32 = 0x1;
    /// `EV_DELETE`.
    pub const DELETE: u32 = 0x2;
    /// `EV_ONESHOT`.
    pub const ONESHOT: u32 = 0x10;
    /// `EV_RECEIPT`.
    pub const RECEIPT: u32 = 0x40;
    /// `EV_ERROR`.
    pub const ERROR: u32 = 0x4000;
    /// `EV_EOF`.
    pub const EOF: u32 = 0x8000;

    /// Returns `true` if this is the result of a change instead of an event.
    pub(crate) fn is_change_result(&self) -> bool {
        self.flags & Self::ERROR != 0
    }

    /// Returns the errno if this is the result of a failed change.
    pub(crate) fn change_error(&self) -> Option<Errno> {
        (self.is_change_result() && self.data != 0).then(|| Errno::from_raw(self.data as i32))
    }
}

/// The type of a file, as the kernel reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileStatus {
    /// The `S_IFMT` bits of its mode.
    pub file_type: libc::mode_t,
    /// Whether it is a regular file in which lseek(2) works.
    pub has_offset: bool,
}

impl FileStatus {
    /// Queries the running kernel for the status of `fd`, which may be closed.
    ///
    /// # Errors
    /// The errors of fstat(2).
    #[doc(alias = "from_fd")]
    pub fn of(fd: RawFd) -> nix::Result<Self> {
        // nix's wrappers cannot take a closed fd.
        let mut status = MaybeUninit::<libc::stat>::uninit();
        // SAFETY: the kernel validates `fd`, and initializes `status` if the call succeeds.
        let file_type = unsafe {
            Errno::result(libc::fstat(fd, status.as_mut_ptr()))?;
            status.assume_init().st_mode as libc::mode_t & libc::S_IFMT
        };

        // SAFETY: the call takes no pointer, and does not change the file offset.
        let get_offset = || Errno::result(unsafe { libc::lseek(fd, 0, libc::SEEK_CUR) });
        let has_offset = file_type == libc::S_IFREG && get_offset() != Err(Errno::ESPIPE);
        Ok(Self { file_type, has_offset })
    }
}

/// kqueue(2) and kevent(2).
pub trait Kernel: Default + 'static {
    /// `EVFILT_READ`.
    const READ: i32;
    /// `EVFILT_WRITE`.
    const WRITE: i32;
    /// Whether the write filter has NetBSD's bugs: on a full pipe it does not fire when the read end is
    /// closed, and on a FIFO it always reports EOF.
    const FAULTY_PIPES: bool;
    /// How far [`kevent`](Self::kevent) may exceed its `timeout`.
    const TIMEOUT_OVERRUN: TimeoutOverrun = TimeoutOverrun::NATIVE;

    /// Returns the status of `fd`.
    ///
    /// # Errors
    /// The errors of fstat(2).
    fn status(fd: RawFd) -> nix::Result<FileStatus> {
        FileStatus::of(fd)
    }

    /// Creates a kqueue.
    ///
    /// # Errors
    /// The errors of kqueue(2).
    fn kqueue(&mut self) -> nix::Result<OwnedFd>;

    /// Applies `changes`, waits, and appends at most `max_results` entries to `results`.
    ///
    /// # Errors
    /// The errors of kevent(2).
    fn kevent(
        &mut self,
        queue: BorrowedFd<'_>,
        changes: &[Event],
        results: &mut Vec<Event>,
        max_results: usize,
        timeout: Option<Duration>,
    ) -> nix::Result<()>;
}
