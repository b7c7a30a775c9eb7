//! The table of watched fds, with the C handlers and client data of each.

use std::iter;
use std::os::fd::{AsFd, BorrowedFd, RawFd};

use ae_core::{FileId, Mask};
use libc::c_void;
use nix::errno::Errno;

/// A non-negative fd that the C program owns. Dropping this value does not close the fd.
#[derive(Debug)]
pub(crate) struct UnownedFd(pub(crate) RawFd);

impl AsFd for UnownedFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the fd is not negative, and the core only passes it to the kernel, which checks it.
        unsafe { BorrowedFd::borrow_raw(self.0) }
    }
}

/// The handlers and client data of one fd. `P` is always `FileProc`. It is a parameter only because
/// that type refers to `Loop`, which contains this table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Watch<P> {
    pub(crate) id: FileId<UnownedFd>,
    pub(crate) on_read: P,
    pub(crate) on_write: P,
    pub(crate) data: *mut c_void,
}

impl<P: Copy> Watch<P> {
    #[inline]
    pub(crate) fn get_handler(&self, ready: Mask) -> P {
        if ready.contains(Mask::READABLE) { self.on_read } else { self.on_write }
    }
}

#[derive(Debug)]
pub(crate) struct Watches<P> {
    by_fd: Vec<Option<Watch<P>>>,
    /// The highest watched fd plus one.
    used_len: usize,
}

impl<P: Copy> Watches<P> {
    pub(crate) fn new() -> Self {
        Self { by_fd: Vec::new(), used_len: 0 }
    }

    #[inline]
    pub(crate) fn get(&self, fd: RawFd) -> Option<Watch<P>> {
        let index = usize::try_from(fd).ok()?;
        *self.by_fd.get(index)?
    }

    pub(crate) fn insert(&mut self, watch: Watch<P>) -> nix::Result<()> {
        let index = watch.id.fd() as usize;
        let additional_len = (index + 1).saturating_sub(self.by_fd.len());
        self.by_fd.try_reserve(additional_len).map_err(|_| Errno::ENOMEM)?;
        self.by_fd.extend(iter::repeat_n(None, additional_len));

        self.by_fd[index] = Some(watch);
        self.used_len = self.used_len.max(index + 1);
        Ok(())
    }

    pub(crate) fn remove(&mut self, id: FileId<UnownedFd>) {
        self.by_fd[id.fd() as usize] = None;
        let last_index = self.by_fd[..self.used_len].iter().rposition(Option::is_some);
        self.used_len = last_index.map_or(0, |index| index + 1);
    }

    /// Returns the highest watched fd, or -1 if no fd is watched.
    pub(crate) fn max_fd(&self) -> RawFd {
        self.used_len as RawFd - 1
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = FileId<UnownedFd>> {
        self.by_fd.iter().flatten().map(|watch| watch.id)
    }
}
