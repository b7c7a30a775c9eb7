//! The read and write filters of one fd, and the kqueue events that they report.

use std::os::fd::BorrowedFd;

use ae_kqueue::Event;
use libc::{POLLERR, POLLHUP, POLLIN, POLLOUT, POLLRDHUP, c_short};

use super::Dialect;
use super::file::{self, FileKind};
use super::poller::Key;

// The values of a `filter_index`.
pub(super) const READ: usize = 0;
pub(super) const WRITE: usize = 1;

/// The poll(2) events that trigger each filter, in addition to [`ERROR_EVENTS`].
pub(super) const FILTER_INTEREST: [c_short; 2] = [POLLIN | POLLRDHUP, POLLOUT];

const ERROR_EVENTS: c_short = POLLHUP | POLLERR;

#[derive(Debug)]
pub(super) struct Filters {
    pub(super) key: Key,
    pub(super) kind: FileKind,
    pub(super) is_added: [bool; 2],
    pub(super) is_queued: [bool; 2],
    /// The fd's readiness in the scan `last_scan_id`.
    pub(super) revents: c_short,
    pub(super) last_scan_id: u64,
    /// Whether the pipe had no reader when the write filter was last added.
    pub(super) was_added_to_broken_pipe: bool,
    /// Whether the read filter was added to a socket that was not listening.
    pub(super) was_added_before_listen: bool,
}

impl Filters {
    pub(super) fn new(key: Key, kind: FileKind) -> Self {
        Self {
            key,
            kind,
            is_added: [false; 2],
            is_queued: [false; 2],
            revents: 0,
            last_scan_id: 0,
            was_added_to_broken_pipe: false,
            was_added_before_listen: false,
        }
    }

    /// Returns the union of the poll(2) events of the added filters.
    pub(super) fn interest(&self) -> c_short {
        let mut interest = 0;
        for filter_index in [READ, WRITE] {
            if self.is_added[filter_index] {
                interest |= FILTER_INTEREST[filter_index];
            }
        }
        interest
    }

    /// Requests one more epoll event. Returns `true` if the fd still refers to the same open file.
    pub(super) fn rearm(&self, queue: BorrowedFd<'_>) -> bool {
        match self.kind {
            FileKind::Null => FileKind::from_fd(self.key.fd) == Some(FileKind::Null),
            _ => self.key.rearm(queue, self.interest()),
        }
    }

    /// NetBSD implements a FIFO as two sockets, and attaches the write filter to the wrong one.
    fn is_faulty_fifo<D: Dialect>(&self) -> bool {
        D::FAULTY_PIPES && self.kind == FileKind::Fifo
    }

    /// Returns `true` if a filter can be ready although epoll reports no event for the fd.
    pub(super) fn can_fire_without_epoll<D: Dialect>(&self) -> bool {
        self.kind == FileKind::Null || self.is_faulty_fifo::<D>()
    }

    /// Returns the fd's readiness in the scan `scan_id`.
    fn get_revents(&self, scan_id: u64) -> c_short {
        if self.last_scan_id == scan_id { self.revents } else { 0 }
    }

    pub(super) fn is_ready<D: Dialect>(&self, filter_index: usize, scan_id: u64) -> bool {
        if !self.is_added[filter_index] {
            return false;
        }

        let fd = self.key.fd;
        let revents = self.get_revents(scan_id);
        match (self.kind, filter_index) {
            (FileKind::Null, _) => true,
            (FileKind::Fifo, WRITE) if D::FAULTY_PIPES => true,
            (FileKind::Fifo, _) if D::FAULTY_PIPES => {
                revents & POLLHUP != 0 || file::has_unread_data(fd)
            }
            (FileKind::Pipe, WRITE) if D::FAULTY_PIPES && !self.was_added_to_broken_pipe => {
                revents & POLLOUT != 0
            }
            // When the peer closes, its unread data is discarded, which frees buffer capacity.
            (FileKind::UnixStream, WRITE) if D::SHUTDOWN_LEAVES_WRITER_BLOCKED => {
                revents & (POLLOUT | POLLERR) != 0
            }
            (_, READ) if self.was_added_before_listen && revents != 0 && file::is_listening(fd) => {
                false
            }
            _ => revents & (FILTER_INTEREST[filter_index] | ERROR_EVENTS) != 0,
        }
    }

    /// Creates the event for the filter `filter_index`, which must be ready.
    pub(super) fn create_event<D: Dialect>(&self, filter_index: usize, scan_id: u64) -> Event {
        let revents = self.get_revents(scan_id);
        let is_eof = match filter_index {
            READ if self.is_faulty_fifo::<D>() => revents & POLLHUP != 0,
            READ => revents & (ERROR_EVENTS | POLLRDHUP) != 0,
            _ => {
                revents & ERROR_EVENTS != 0
                    || self.is_faulty_fifo::<D>()
                    || self.kind.is_write_shut_down(self.key.fd)
            }
        };
        let is_one_shot_at_eof = match self.kind {
            FileKind::Pipe => filter_index == WRITE && D::BROKEN_PIPE_IS_ONE_SHOT,
            FileKind::Terminal => D::REVOKED_TERMINAL_IS_ONE_SHOT,
            _ => false,
        };

        let mut flags = Event::ADD;
        if is_eof {
            flags |= Event::EOF | D::EXTRA_EOF_FLAGS;
            if is_one_shot_at_eof {
                flags |= Event::ONESHOT;
            }
        }

        // The errno is a constant, because reading `SO_ERROR` would clear it.
        let has_error = self.kind.is_socket() && revents & POLLERR != 0;
        Event {
            ident: self.key.fd as usize,
            filter: D::FILTERS[filter_index],
            flags,
            fflags: if has_error { libc::ECONNRESET as u32 } else { 0 },
            // A byte count, which the backend must not interpret as an errno.
            data: if is_eof { 0 } else { 5 },
        }
    }
}
