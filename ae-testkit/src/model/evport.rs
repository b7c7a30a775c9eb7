//! A model of event ports for fds, based on illumos.

use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::process;
use std::time::Duration;

use ae_backend::Time;
use ae_evport::{Event, Kernel};
use libc::{POLLOUT, c_int, c_short, c_uint};
use nix::errno::Errno;

use super::count_system_call;
use super::notifier::EventFdNotifier;
use super::poller::{self, Key, Poller};

thread_local!(static QUOTA: Cell<usize> = const { Cell::new(65_536) });

/// Limits each port that this thread uses to `max_fd_count` fds.
pub fn set_port_quota(max_fd_count: usize) {
    QUOTA.set(max_fd_count);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum AssociationState {
    Armed,
    /// Holds the `revents` from the time when the event was queued. They are never refreshed.
    Queued(c_short),
    /// The event was retrieved, which dissociates the fd. It still counts against the quota.
    Retrieved,
}

#[derive(Debug)]
struct Association {
    /// `None` for a file that is always ready, which epoll rejects.
    key: Option<Key>,
    interest: c_short,
    state: AssociationState,
}

impl Association {
    fn is_open(&self, port: BorrowedFd<'_>, fd: RawFd) -> bool {
        let interest = if self.state == AssociationState::Armed { self.interest } else { 0 };
        match self.key {
            Some(key) => key.rearm(port, interest),
            None => poller::get_file_type(fd).is_some(),
        }
    }
}

/// A model of the `port_*` system calls.
#[derive(Debug, Default)]
pub struct PortModel {
    poller: Poller,
    associations: HashMap<RawFd, Association>,
    queue: VecDeque<RawFd>,
    notifier: Option<EventFdNotifier>,
    owner_pid: u32,
    /// The port's fd number at creation. The first association looks the port up by this number,
    /// and then clears it.
    original_port_fd: Option<RawFd>,
}

impl PortModel {
    fn update_notifier(&self, port: BorrowedFd<'_>) {
        let notifier = self.notifier.as_ref().expect("the port has been created");
        notifier.set_pending(port, !self.queue.is_empty());
    }

    /// Removes the association of `fd` and returns its state. Returns `None` if there is none, or
    /// if closing `fd` has already removed it.
    fn remove_association(&mut self, port: BorrowedFd<'_>, fd: RawFd) -> Option<AssociationState> {
        let association = self.associations.remove(&fd)?;
        if let AssociationState::Queued(_) = association.state {
            self.queue.retain(|queued_fd| *queued_fd != fd);
        }

        if !association.is_open(port, fd) {
            return None;
        }
        if let Some(key) = association.key {
            key.deregister(port);
        }
        Some(association.state)
    }

    fn insert_association(
        &mut self,
        port: BorrowedFd<'_>,
        fd: RawFd,
        interest: c_short,
    ) -> nix::Result<()> {
        self.remove_association(port, fd);
        poller::get_file_type(fd).ok_or(Errno::EBADFD)?;

        if let Some(original_fd) = self.original_port_fd
            && original_fd != port.as_raw_fd()
        {
            return match poller::get_file_type(original_fd) {
                Some(_) => Err(Errno::EBADFD),
                None => Err(Errno::EBADF),
            };
        }
        self.original_port_fd = None;

        if self.associations.len() >= QUOTA.get() {
            return Err(Errno::EAGAIN);
        }

        let key = match self.poller.register(port, fd, interest) {
            Err(Errno::EPERM) => None,
            result => Some(result?),
        };
        let state = match poller::poll_fd(fd, interest, Some(Duration::ZERO)) {
            Ok(0) | Err(_) => AssociationState::Armed,
            Ok(revents) => {
                self.queue.push_back(fd);
                AssociationState::Queued(revents)
            }
        };
        self.associations.insert(fd, Association { key, interest, state });
        Ok(())
    }

    fn queue_fired_events(&mut self, port: BorrowedFd<'_>) {
        for (key, revents) in self.poller.drain_events(port) {
            if let Some(association) = self.associations.get_mut(&key.fd)
                && association.key == Some(key)
                && association.state == AssociationState::Armed
            {
                // The kernel records only the first wake-up, which may have been `POLLOUT` alone.
                let recorded_events = if revents & POLLOUT != 0 { POLLOUT } else { revents };
                association.state = AssociationState::Queued(recorded_events);
                self.queue.push_back(key.fd);
            }
        }
    }

    /// Moves queued events into `list`, and returns their number.
    fn deliver_events(&mut self, port: BorrowedFd<'_>, list: &mut [Event]) -> usize {
        let mut event_count = 0;
        while event_count < list.len()
            && let Some(fd) = self.queue.pop_front()
        {
            let association =
                self.associations.get_mut(&fd).expect("every queued fd has an association");
            let AssociationState::Queued(revents) = association.state else {
                panic!("fd {fd} is in the queue, but its state is {:?}", association.state);
            };
            association.state = AssociationState::Retrieved;

            if association.is_open(port, fd) {
                list[event_count] = Event {
                    events: revents.into(),
                    source: Event::SOURCE_FD,
                    object: fd as usize,
                    ..Event::default()
                };
                event_count += 1;
            } else {
                self.associations.remove(&fd);
            }
        }
        event_count
    }
}

impl Kernel for PortModel {
    fn create(&mut self) -> nix::Result<OwnedFd> {
        let port = Poller::create_epoll(false)?;
        self.notifier = Some(EventFdNotifier::new(&mut self.poller, port.as_fd())?);
        self.owner_pid = process::id();
        self.original_port_fd = Some(port.as_raw_fd());
        Ok(port)
    }

    fn associate(&mut self, port: BorrowedFd<'_>, fd: RawFd, events: c_int) -> nix::Result<()> {
        count_system_call();
        assert_eq!(
            self.owner_pid,
            process::id(),
            "a forked child associated fd {fd} with its parent's port"
        );

        let result = self.insert_association(port, fd, events as c_short);
        self.update_notifier(port);
        result
    }

    fn dissociate(&mut self, port: BorrowedFd<'_>, fd: RawFd) -> nix::Result<()> {
        count_system_call();
        if self.owner_pid != process::id() {
            return Err(Errno::EACCES);
        }

        let state = self.remove_association(port, fd);
        self.update_notifier(port);
        poller::get_file_type(fd).ok_or(Errno::EBADFD)?;
        match state {
            Some(AssociationState::Armed | AssociationState::Queued(_)) => Ok(()),
            Some(AssociationState::Retrieved) | None => Err(Errno::ENOENT),
        }
    }

    fn getn(
        &mut self,
        port: BorrowedFd<'_>,
        list: &mut [Event],
        count: &mut c_uint,
        timeout: Option<Duration>,
    ) -> nix::Result<()> {
        count_system_call();
        assert_eq!(
            self.owner_pid,
            process::id(),
            "a forked child retrieved events from its parent's port"
        );
        assert!(
            *count == 1 && !list.is_empty(),
            "port_getn must wait for exactly 1 event, got count = {count} and list.len() = {}",
            list.len()
        );

        // The timeout follows the wall clock, so expiring early simulates a forward clock step.
        let deadline = timeout.map(|timeout| Time::now() + (timeout - timeout / 16));
        let mut has_blocked = false;
        let event_count = loop {
            self.queue_fired_events(port);
            let event_count = self.deliver_events(port, list);
            self.update_notifier(port);

            // If a signal interrupts the wait, `count` stays unchanged.
            if event_count > 0 || !poller::wait_for_events(port, deadline)? {
                break event_count;
            }
            has_blocked = true;
        };

        *count = event_count as c_uint;
        match timeout {
            Some(Duration::ZERO) => Ok(()),
            // A timeout can expire at the same time as events arrive. In this model it always does.
            Some(_) => Err(Errno::ETIME),
            // Solaris reportedly also returns events together with `EINTR`.
            None if has_blocked => Err(Errno::EINTR),
            None => Ok(()),
        }
    }
}
