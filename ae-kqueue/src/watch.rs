//! The backend's state for one fd, and the meaning of kernel events and errors for each kind of file.

use std::mem;
use std::os::fd::RawFd;

use ae_backend::Mask;
use nix::errno::Errno;

use crate::{Event, Kernel};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum FileKind {
    Socket,
    Pipe,
    /// kqueue accepts these, but never reports their EOF.
    RegularOrDirectory,
    /// A character device that is not a terminal, such as `/dev/null`.
    Device,
    #[default]
    Other,
}

impl FileKind {
    pub(crate) fn from_fd<K: Kernel>(fd: RawFd) -> nix::Result<Self> {
        let status = K::status(fd)?;
        Ok(match status.file_type {
            libc::S_IFSOCK => Self::Socket,
            libc::S_IFIFO => Self::Pipe,
            // FreeBSD's inotify fds and message queues have the type `S_IFREG`, but support filters.
            libc::S_IFREG if !status.has_offset => Self::Other,
            libc::S_IFREG | libc::S_IFDIR => Self::RegularOrDirectory,
            // SAFETY: the call takes no pointer.
            libc::S_IFCHR if unsafe { libc::isatty(fd) } == 0 => Self::Device,
            _ => Self::Other,
        })
    }

    /// Returns `true` if `errno` from `EV_ADD` means that the device driver does not support polling.
    pub(crate) fn is_unpollable(self, errno: Errno) -> bool {
        self == Self::Device
            && matches!(errno, Errno::EINVAL | Errno::ENODEV | Errno::ENXIO | Errno::EOPNOTSUPP)
    }

    /// Returns `true` if `errno` from `EV_ADD` means that a pipe's read end is closed. The errno for that
    /// varies by system.
    pub(crate) fn is_broken_pipe<K: Kernel>(
        self,
        fd: RawFd,
        direction: Mask,
        errno: Errno,
    ) -> bool {
        self == Self::Pipe
            && direction == Mask::WRITABLE
            && matches!(errno, Errno::EPIPE | Errno::EPERM | Errno::EBADF)
            && Self::from_fd::<K>(fd) == Ok(Self::Pipe)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Watch {
    pub(crate) kind: FileKind,
    /// The directions that the loop has requested.
    pub(crate) interest: Mask,
    /// The filters that are registered with the kernel.
    pub(crate) registered: Mask,
    /// Whether the fd is in `KqueueOn::changed_fds`.
    pub(crate) is_queued: bool,
    /// Whether write interest also needs the read filter, to detect a hang-up.
    needs_read_filter: bool,
    /// Whether this is a full FIFO whose write filter is temporarily replaced by poll(2).
    pub(crate) is_full_fifo: bool,
    /// Whether the kernel has dropped a filter because the file has hung up.
    pub(crate) was_filter_dropped: bool,
    /// The readiness that the current poll has accumulated.
    ready: Mask,
    /// The directions whose filter has reported EOF in the current poll.
    eof_directions: Mask,
}

impl Watch {
    pub(crate) fn new<K: Kernel>(kind: FileKind, interest: Mask) -> Self {
        // Only the read filter fires reliably when the read end of a full pipe is closed.
        let needs_read_filter = K::FAULTY_PIPES && kind == FileKind::Pipe;
        Self { kind, interest, needs_read_filter, ..Self::default() }
    }

    /// Returns the filters that should be registered with the kernel.
    pub(crate) fn required_filters(&self) -> Mask {
        let mut filters = self.interest;
        if self.needs_read_filter && filters.contains(Mask::WRITABLE) {
            filters |= Mask::READABLE;
        }
        if self.is_full_fifo { filters - Mask::WRITABLE } else { filters }
    }

    /// Appends `fd` to `changed_fds`, at most once, if its registered and required filters differ.
    pub(crate) fn queue_if_changed(&mut self, fd: RawFd, changed_fds: &mut Vec<RawFd>) {
        if self.required_filters() != self.registered && !self.is_queued {
            self.is_queued = true;
            changed_fds.push(fd);
        }
    }

    /// Merges one filter's `event` into the readiness. Returns `true` if it is the fd's first event in the
    /// current poll.
    pub(crate) fn merge_event(&mut self, direction: Mask, event: &Event) -> bool {
        let is_first = self.ready.is_empty();
        self.ready |= direction;

        if event.flags & Event::EOF != 0 {
            self.eof_directions |= direction;
            if event.fflags != 0 {
                self.ready |= Mask::ERROR;
            }
            // A socket's write filter reports EOF both after a local half-close and after the peer closes.
            self.needs_read_filter |= self.kind == FileKind::Socket && direction == Mask::WRITABLE;
        }

        // The backend never requests `EV_ONESHOT`. FreeBSD sets it for a broken pipe, and macOS for a
        // revoked tty.
        if event.flags & Event::ONESHOT != 0 {
            self.registered -= direction;
            self.was_filter_dropped = true;
        }
        is_first
    }

    /// Returns `true` if detecting this socket's hang-up requires a read filter that is not registered.
    pub(crate) fn is_missing_read_filter(&self) -> bool {
        self.kind == FileKind::Socket
            && self.eof_directions.contains(Mask::WRITABLE)
            && !self.registered.contains(Mask::READABLE)
    }

    /// Returns and resets the readiness of the current poll. It is empty if there is nothing to report.
    pub(crate) fn take_readiness(&mut self) -> Mask {
        let ready = mem::take(&mut self.ready);
        let eof_directions = mem::take(&mut self.eof_directions);
        if self.interest.is_empty() {
            return Mask::NONE;
        }

        // A socket with EOF in one direction is half-closed, and the other direction may still work.
        let has_hung_up = match self.kind {
            FileKind::Socket => eof_directions == Mask::BOTH,
            _ => !eof_directions.is_empty(),
        };
        let mut readiness = ready & (self.interest | Mask::ERROR);
        readiness.set(Mask::HANGUP, has_hung_up);

        // If the extra read filter reported only input, remove it, or that input would end every wait.
        self.needs_read_filter &= !readiness.is_empty();
        readiness
    }
}
