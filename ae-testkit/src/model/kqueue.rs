//! A model of a kqueue: how it applies changes, and in what order it delivers events.

use std::collections::{HashMap, VecDeque};
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use ae_backend::{Time, TimeoutOverrun};
use ae_kqueue::{Event, FileStatus, Kernel};
use nix::errno::Errno;

use super::close_on_fork::CloseOnFork;
use super::file::{self, FileKind};
use super::filters::{FILTER_INTEREST, Filters, READ, WRITE};
use super::notifier::EventFdNotifier;
use super::poller::{self, Key, Poller};
use super::{Dialect, count_system_call, record_expired_timeout};

/// The lowest maximum timeout among the kqueue systems.
const MAX_TIMEOUT: Duration = Duration::from_secs(100_000_000);

/// A model of kqueue(2) in the dialect `D`.
#[derive(Debug, Default)]
pub struct KqueueModel<D> {
    poller: Poller,
    filters: HashMap<RawFd, Filters>,
    /// The registrations that every scan checks, because they can fire without an epoll event.
    always_scanned_keys: Vec<Key>,
    /// The key and index of each filter that was ready at its last check. A delivered filter moves
    /// to the back.
    active_filters: VecDeque<(Key, usize)>,
    /// The registrations that the current scan has checked.
    fired_keys: Vec<Key>,
    /// The id of the current scan.
    scan_id: u64,
    /// Rotates through the dialect's lists of errnos.
    failure_count: usize,
    /// Set by the first `kevent` call, because the backend may move the kqueue fd before that.
    close_on_fork: Option<CloseOnFork>,
    notifier: Option<EventFdNotifier>,
    dialect: PhantomData<D>,
}

impl<D: Dialect> KqueueModel<D> {
    fn fail_with_next_errno(&mut self, errnos: &[i32]) -> Result<(), i32> {
        self.failure_count += 1;
        Err(errnos[self.failure_count % errnos.len()])
    }

    /// Returns the filters of `key`, or `None` if `key` is stale.
    fn get_filters(&self, key: Key) -> Option<&Filters> {
        self.filters.get(&key.fd).filter(|filters| filters.key == key)
    }

    fn apply_change(&mut self, queue: BorrowedFd<'_>, change: &Event) -> Result<(), i32> {
        let fd = RawFd::try_from(change.ident).unwrap_or(-1);
        let filter_index =
            D::FILTERS.iter().position(|filter| *filter == change.filter).ok_or(libc::EINVAL)?;

        if let Some(filters) = self.filters.get(&fd)
            && !filters.rearm(queue)
        {
            self.filters.remove(&fd);
        }
        let kind = match self.filters.get(&fd) {
            Some(filters) => Some(filters.kind),
            None => FileKind::from_fd(fd),
        };

        match (change.flags & !Event::RECEIPT, kind) {
            (Event::ADD, None) => Err(libc::EBADF),
            (Event::ADD, Some(kind)) => self.add_filter(queue, fd, filter_index, kind),
            (Event::DELETE, None) => self.fail_with_next_errno(D::DELETE_CLOSED_FD_ERRNOS),
            (Event::DELETE, Some(_)) => self.delete_filter(queue, fd, filter_index),
            (flags, _) => panic!("the kevent flags {flags:#x} are not modelled"),
        }
    }

    fn add_filter(
        &mut self,
        queue: BorrowedFd<'_>,
        fd: RawFd,
        filter_index: usize,
        kind: FileKind,
    ) -> Result<(), i32> {
        let is_new = !self.filters.get(&fd).is_some_and(|filters| filters.is_added[filter_index]);
        let is_pipe = matches!(kind, FileKind::Pipe | FileKind::Fifo);
        let is_broken_pipe = filter_index == WRITE && is_pipe && has_hangup_or_error(fd);
        let accepts_broken_pipe = D::FAULTY_PIPES && (kind == FileKind::Fifo || !is_new);
        let should_fail = is_broken_pipe && !accepts_broken_pipe;

        match kind {
            FileKind::Regular => {
                panic!("fd {fd} is a regular file, whose EOF kqueue never reports")
            }
            FileKind::Null if !D::DEV_NULL_ERRNOS.is_empty() => {
                return self.fail_with_next_errno(D::DEV_NULL_ERRNOS);
            }
            FileKind::Inotify if filter_index == WRITE => return Err(libc::EINVAL),
            // It is unknown whether a revoked terminal accepts a new filter, so every second add
            // fails.
            FileKind::Terminal
                if D::REVOKED_TERMINAL_IS_ONE_SHOT && is_new && has_hangup_or_error(fd) =>
            {
                self.failure_count += 1;
                if self.failure_count.is_multiple_of(2) {
                    return Err(libc::ENXIO);
                }
            }
            _ if should_fail && !D::ADDS_FILTER_DESPITE_ERROR => {
                return self.fail_with_next_errno(D::BROKEN_PIPE_ERRNOS);
            }
            _ => {}
        }

        if !self.filters.contains_key(&fd) {
            let key = match kind {
                FileKind::Null => self.poller.allocate_key(fd),
                _ => self
                    .poller
                    .register(queue, fd, FILTER_INTEREST[filter_index])
                    .map_err(|errno| errno as i32)?,
            };
            let filters = Filters::new(key, kind);
            if filters.can_fire_without_epoll::<D>() {
                self.always_scanned_keys.push(key);
            }
            self.filters.insert(fd, filters);
        }

        let filters = self.filters.get_mut(&fd).expect("the entry for fd exists or was inserted");
        filters.is_added[filter_index] = true;
        if filter_index == WRITE {
            filters.was_added_to_broken_pipe = is_broken_pipe;
        } else if is_new && D::MISSES_LATER_LISTEN {
            filters.was_added_before_listen = kind.is_socket() && !file::is_listening(fd);
        }
        filters.rearm(queue);

        if should_fail { self.fail_with_next_errno(D::BROKEN_PIPE_ERRNOS) } else { Ok(()) }
    }

    fn delete_filter(
        &mut self,
        queue: BorrowedFd<'_>,
        fd: RawFd,
        filter_index: usize,
    ) -> Result<(), i32> {
        let filters = match self.filters.get_mut(&fd) {
            Some(filters) if filters.is_added[filter_index] => filters,
            _ => return Err(libc::ENOENT),
        };

        filters.is_added[filter_index] = false;
        if filters.interest() != 0 {
            filters.rearm(queue);
            return Ok(());
        }

        if filters.kind != FileKind::Null {
            filters.key.deregister(queue);
        }
        self.filters.remove(&fd);
        Ok(())
    }

    /// Refreshes the readiness of every fd, and queues each fd's two filters as far apart as
    /// possible.
    fn scan_fds(&mut self, queue: BorrowedFd<'_>) {
        self.scan_id += 1;
        self.fired_keys.clear();
        self.always_scanned_keys
            .retain(|key| self.filters.get(&key.fd).is_some_and(|filters| filters.key == *key));

        let epoll_events = self.poller.drain_events(queue);
        let synthetic_events = self.always_scanned_keys.iter().map(|key| (*key, 0));
        for (key, revents) in epoll_events.chain(synthetic_events) {
            let Some(filters) = self.filters.get_mut(&key.fd) else { continue };
            if filters.key != key || filters.last_scan_id == self.scan_id {
                continue;
            }
            if filters.rearm(queue) {
                filters.revents = revents;
                filters.last_scan_id = self.scan_id;
                self.fired_keys.push(key);
            } else {
                self.filters.remove(&key.fd);
            }
        }

        let is_write_first = D::ALTERNATES_FILTER_ORDER && self.scan_id.is_multiple_of(2);
        let filter_order = if is_write_first { [WRITE, READ] } else { [READ, WRITE] };
        for filter_index in filter_order {
            for key in &self.fired_keys {
                let filters = self.filters.get_mut(&key.fd).expect("every fired key has filters");
                if !filters.is_queued[filter_index]
                    && filters.is_ready::<D>(filter_index, self.scan_id)
                {
                    filters.is_queued[filter_index] = true;
                    self.active_filters.push_back((*key, filter_index));
                }
            }
            self.fired_keys.reverse();
        }
    }

    /// Appends the events of the ready filters while `results` is shorter than `max_len`.
    fn deliver_events(&mut self, queue: BorrowedFd<'_>, results: &mut Vec<Event>, max_len: usize) {
        for _ in 0..self.active_filters.len() {
            if results.len() == max_len {
                break;
            }

            let (key, filter_index) =
                self.active_filters.pop_front().expect("the loop is bounded by the queue length");
            let filters = match self.filters.get_mut(&key.fd) {
                Some(filters) if filters.key == key => filters,
                _ => continue,
            };
            filters.is_queued[filter_index] = filters.is_ready::<D>(filter_index, self.scan_id);
            if !filters.is_queued[filter_index] {
                continue;
            }

            let event = filters.create_event::<D>(filter_index, self.scan_id);
            results.push(event);
            self.active_filters.push_back((key, filter_index));
            if event.flags & Event::ONESHOT != 0 {
                self.delete_filter(queue, key.fd, filter_index)
                    .expect("a filter that has just fired is registered");
            }
        }
    }

    /// Applies `changes`, and appends their results while `results` is shorter than `max_len`.
    fn apply_changes(
        &mut self,
        queue: BorrowedFd<'_>,
        changes: &[Event],
        results: &mut Vec<Event>,
        max_len: usize,
    ) -> nix::Result<()> {
        let initial_len = results.len();
        for change in changes {
            let errno = self.apply_change(queue, change).err().unwrap_or(0);
            if errno == 0 && change.flags & Event::RECEIPT == 0 {
                continue;
            }

            if results.len() < max_len {
                let preserved_flags = if D::PRESERVES_CHANGE_FLAGS { change.flags } else { 0 };
                let flags = Event::ERROR | preserved_flags;
                results.push(Event { flags, data: errno.into(), ..*change });
            } else if errno != 0 {
                results.truncate(initial_len);
                return Err(Errno::from_raw(errno));
            } else if !D::CONTINUES_WHEN_RESULTS_ARE_FULL {
                break;
            }
        }
        Ok(())
    }

    /// Makes the kqueue fd readable for the filters that epoll does not report as ready.
    fn update_notifier(&self, queue: BorrowedFd<'_>) {
        let Some(notifier) = &self.notifier else { return };

        let has_active_filter = self.active_filters.iter().any(|&(key, filter_index)| {
            self.get_filters(key).is_some_and(|filters| filters.is_added[filter_index])
        });
        let has_ready_filter =
            self.always_scanned_keys.iter().filter_map(|&key| self.get_filters(key)).any(
                |filters| {
                    filters.is_ready::<D>(READ, self.scan_id)
                        || filters.is_ready::<D>(WRITE, self.scan_id)
                },
            );
        notifier.set_pending(queue, has_active_filter || has_ready_filter);
    }
}

impl<D: Dialect> Kernel for KqueueModel<D> {
    const READ: i32 = D::FILTERS[READ];
    const WRITE: i32 = D::FILTERS[WRITE];
    const FAULTY_PIPES: bool = D::FAULTY_PIPES;
    const TIMEOUT_OVERRUN: TimeoutOverrun = D::ASSUMED_OVERRUN;

    fn status(fd: RawFd) -> nix::Result<FileStatus> {
        if D::INOTIFY_IS_REGULAR_FILE && FileKind::from_fd(fd) == Some(FileKind::Inotify) {
            return Ok(FileStatus { file_type: libc::S_IFREG, has_offset: false });
        }
        FileStatus::of(fd)
    }

    fn kqueue(&mut self) -> nix::Result<OwnedFd> {
        let queue = Poller::create_epoll(D::CLOSE_ON_EXEC)?;
        if D::STAYS_READABLE {
            self.notifier = Some(EventFdNotifier::new(&mut self.poller, queue.as_fd())?);
        }
        Ok(queue)
    }

    fn kevent(
        &mut self,
        queue: BorrowedFd<'_>,
        changes: &[Event],
        results: &mut Vec<Event>,
        max_result_count: usize,
        timeout: Option<Duration>,
    ) -> nix::Result<()> {
        count_system_call();
        let close_on_fork =
            self.close_on_fork.get_or_insert_with(|| CloseOnFork::new(queue.as_raw_fd()));
        if !close_on_fork.is_owner_process() {
            return Err(Errno::EBADF);
        }
        if timeout > Some(MAX_TIMEOUT) {
            return Err(Errno::EINVAL);
        }

        let initial_len = results.len();
        let max_len = initial_len + max_result_count;
        let apply_result = self.apply_changes(queue, changes, results, max_len);
        let has_results = results.len() > initial_len;
        if apply_result.is_err() || results.len() == max_len || (has_results && !D::MIXES_RESULTS) {
            self.update_notifier(queue);
            return apply_result;
        }

        let effective_timeout = timeout.map(compute_effective_timeout::<D>);
        let deadline = effective_timeout.map(|timeout| Time::now() + timeout);
        loop {
            self.scan_fds(queue);
            self.deliver_events(queue, results, max_len);
            self.update_notifier(queue);
            if results.len() > initial_len {
                return Ok(());
            }

            if !poller::wait_for_events(queue, deadline)? {
                record_expired_timeout(effective_timeout.unwrap_or_default());
                return Ok(());
            }
        }
    }
}

fn has_hangup_or_error(fd: RawFd) -> bool {
    poller::poll_fd(fd, 0, Some(Duration::ZERO)).is_ok_and(|revents| revents != 0)
}

/// Returns how long the dialect `D` sleeps when `timeout` is requested and no event arrives.
fn compute_effective_timeout<D: Dialect>(timeout: Duration) -> Duration {
    let with_overrun = timeout + timeout * D::TIMEOUT_OVERRUN_PERCENT / 100;
    Duration::from_nanos_u128(with_overrun.as_nanos().next_multiple_of(D::TICK.as_nanos()))
}
