//! The state that only a stream has: the wakers of its tasks, and what those tasks are waiting for.

use std::task::Waker;

/// How a [shutdown](crate::Net::shutdown) affects the reads of a stream that has no input left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum ShutdownPolicy {
    /// Reads fail, unless a part of a message has arrived.
    #[default]
    FailIdleReads,
    /// As `FailIdleReads`, but on an accepted stream reads also continue while no write has followed the last input.
    /// This is for libraries that keep a read pending while they process a request.
    FailAnsweredReads,
    /// Reads continue.
    KeepReading,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum ReadWait {
    #[default]
    None,
    Pending,
    /// The idle timeout has expired, and the task has been woken. A read through an I/O trait can be cancelled
    /// without notice, so the timeout applies only if the task polls the read again.
    Expired,
}

#[derive(Debug, Default)]
pub(super) struct StreamState {
    reader: Option<Waker>,
    writer: Option<Waker>,
    /// The input that has been discarded since the stream was dropped.
    discarded_len: u16,
    read_wait: ReadWait,
    shutdown_policy: ShutdownPolicy,
    flags: StreamFlags,
    /// How many of the read half and the write half have been dropped.
    dropped_half_count: u8,
}

bitflags::bitflags! {
    #[derive(Debug, Default)]
    struct StreamFlags: u16 {
        /// The loop's shutdown has reached the stage at which this stream's idle reads fail.
        const SHUTDOWN_DUE = 1 << 0;
        const HAS_UNANSWERED_INPUT = 1 << 1;
        /// The socket is readable and no task reads it, so a level-triggered watch would busy-loop.
        const WATCH_SUSPENDED = 1 << 2;
        /// The driver is to read before it wakes the reader, so that many reads share one system call.
        const PREFETCH_DUE = 1 << 3;
        /// The last write was pending or partial.
        const WRITE_INTERRUPTED = 1 << 4;
        /// The writer is to be woken although the queue has not drained, because a write would now fail.
        const WRITER_WAKE_DUE = 1 << 5;
        /// Only an explicit FIN completes the message that is being written.
        const NEEDS_EXPLICIT_CLOSE = 1 << 6;
        /// The loop is waiting for the queued output before it exits.
        const DRAINING = 1 << 7;
        /// The interrupted write waits for the socket, so its remainder is not queued.
        const AWAITS_SOCKET = 1 << 8;
    }
}

fn store_waker(slot: &mut Option<Waker>, waker: &Waker) {
    match slot {
        Some(stored) => stored.clone_from(waker),
        None => *slot = Some(waker.clone()),
    }
}

impl StreamState {
    #[inline]
    pub(super) fn begin_read_wait(&mut self, waker: &Waker) {
        store_waker(&mut self.reader, waker);
        self.read_wait = ReadWait::Pending;
        self.flags.remove(StreamFlags::WATCH_SUSPENDED);
    }

    #[inline]
    pub(super) fn read_wait(&self) -> ReadWait {
        self.read_wait
    }

    pub(super) fn expire_read_wait(&mut self) {
        self.read_wait = ReadWait::Expired;
    }

    pub(super) fn cancel_read_wait(&mut self) {
        self.read_wait = ReadWait::None;
        self.reader = None;
    }

    #[inline]
    pub(super) fn record_read(&mut self) {
        self.read_wait = ReadWait::None;
        self.flags.insert(StreamFlags::HAS_UNANSWERED_INPUT);
    }

    #[inline]
    pub(super) fn has_reader(&self) -> bool {
        self.reader.is_some()
    }

    #[inline]
    pub(super) fn take_reader(&mut self) -> Option<Waker> {
        self.reader.take()
    }

    #[inline]
    pub(super) fn set_writer(&mut self, waker: &Waker) {
        store_waker(&mut self.writer, waker);
    }

    #[inline]
    pub(super) fn has_writer(&self) -> bool {
        self.writer.is_some()
    }

    pub(super) fn request_writer_wake(&mut self) {
        self.flags.set(StreamFlags::WRITER_WAKE_DUE, self.writer.is_some());
    }

    #[inline]
    pub(super) fn is_writer_wake_due(&self) -> bool {
        self.flags.contains(StreamFlags::WRITER_WAKE_DUE)
    }

    pub(super) fn take_writer(&mut self) -> Option<Waker> {
        self.flags.remove(StreamFlags::WRITER_WAKE_DUE);
        self.writer.take()
    }

    #[inline]
    pub(super) fn record_write(&mut self, is_complete: bool, awaits_socket: bool) {
        self.flags.set(StreamFlags::WRITE_INTERRUPTED, !is_complete);
        self.flags.set(StreamFlags::AWAITS_SOCKET, !is_complete && awaits_socket);
        self.flags.remove(StreamFlags::HAS_UNANSWERED_INPUT);
    }

    #[inline]
    pub(super) fn awaits_socket(&self) -> bool {
        self.flags.contains(StreamFlags::AWAITS_SOCKET)
    }

    pub(super) fn set_needs_explicit_close(&mut self, needs_explicit_close: bool) {
        self.flags.set(StreamFlags::NEEDS_EXPLICIT_CLOSE, needs_explicit_close);
    }

    #[inline]
    pub(super) fn is_write_interrupted(&self) -> bool {
        self.flags.contains(StreamFlags::WRITE_INTERRUPTED)
    }

    /// Returns `true` if a plain FIN would make a part of a message look like a complete one.
    pub(super) fn is_in_message(&self) -> bool {
        self.flags.contains(StreamFlags::WRITE_INTERRUPTED)
            || self.flags.contains(StreamFlags::NEEDS_EXPLICIT_CLOSE)
    }

    /// A policy can only become more lenient, since each half and each adapter may set one.
    #[inline]
    pub(super) fn raise_shutdown_policy(&mut self, policy: ShutdownPolicy) {
        self.shutdown_policy = self.shutdown_policy.max(policy);
    }

    pub(super) fn mark_shutdown_due(&mut self) {
        self.flags.insert(StreamFlags::SHUTDOWN_DUE);
    }

    /// Returns `true` if the shutdown fails a read that finds no input.
    #[inline]
    pub(super) fn fails_idle_reads(&self, is_outbound: bool) -> bool {
        self.flags.contains(StreamFlags::SHUTDOWN_DUE)
            && match self.shutdown_policy {
                ShutdownPolicy::FailIdleReads => true,
                ShutdownPolicy::FailAnsweredReads => {
                    is_outbound || !self.flags.contains(StreamFlags::HAS_UNANSWERED_INPUT)
                }
                ShutdownPolicy::KeepReading => false,
            }
    }

    #[inline]
    pub(super) fn is_watch_suspended(&self) -> bool {
        self.flags.contains(StreamFlags::WATCH_SUSPENDED)
    }

    pub(super) fn suspend_watch(&mut self) {
        self.flags.insert(StreamFlags::WATCH_SUSPENDED);
    }

    #[inline]
    pub(super) fn is_prefetch_due(&self) -> bool {
        self.flags.contains(StreamFlags::PREFETCH_DUE)
    }

    #[inline]
    pub(super) fn set_prefetch_due(&mut self, is_prefetch_due: bool) {
        self.flags.set(StreamFlags::PREFETCH_DUE, is_prefetch_due);
    }

    pub(super) fn is_draining(&self) -> bool {
        self.flags.contains(StreamFlags::DRAINING)
    }

    pub(super) fn set_draining(&mut self, is_draining: bool) {
        self.flags.set(StreamFlags::DRAINING, is_draining);
    }

    /// Adds `len` to the discarded input, and returns the total, which saturates at 64 KiB.
    pub(super) fn add_discarded_len(&mut self, len: usize) -> usize {
        self.discarded_len = self.discarded_len.saturating_add(len.try_into().unwrap_or(u16::MAX));
        self.discarded_len as usize
    }

    pub(super) fn record_dropped_half(&mut self) {
        self.dropped_half_count = self.dropped_half_count.saturating_add(1);
    }

    /// Returns `true` once both halves have been dropped.
    pub(super) fn is_dropped(&self) -> bool {
        self.dropped_half_count >= 2
    }
}
