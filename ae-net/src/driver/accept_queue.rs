//! The streams that a listener has accepted and no task has claimed.
//!
//! Their number is limited, so that further clients wait in the kernel's backlog while the application is slow.
//! TLS handshakes count too. Since slow handshakes must not starve a task that is waiting, the limit doubles
//! whenever they have kept it full for `GROWTH_DELAY`.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Duration;

use ae_core::Time;

use super::connection_table::Conn;
use super::wakers::WakerSet;

const INITIAL_LIMIT: usize = 64;

/// How long handshakes must keep the queue full before its limit doubles.
pub(super) const GROWTH_DELAY: Duration = Duration::from_millis(100);

pub(super) struct AcceptQueue {
    ready: VecDeque<Conn>,
    handshake_count: usize,
    limit: usize,
    full_since: Option<Time>,
    acceptors: WakerSet,
}

impl Default for AcceptQueue {
    fn default() -> Self {
        Self {
            ready: VecDeque::new(),
            handshake_count: 0,
            limit: INITIAL_LIMIT,
            full_since: None,
            acceptors: WakerSet::default(),
        }
    }
}

impl AcceptQueue {
    pub(super) fn has_capacity(&mut self, now: Time) -> bool {
        let len = self.ready.len() + self.handshake_count;
        if len == 0 || self.ready.len() >= INITIAL_LIMIT {
            self.limit = INITIAL_LIMIT;
            self.full_since = None;
        }
        if len < self.limit {
            return true;
        }
        if !self.is_starving_acceptor() {
            self.full_since = None;
            return false;
        }
        if now < *self.full_since.get_or_insert(now) + GROWTH_DELAY {
            return false;
        }
        self.full_since = None;
        self.limit = 2 * len;
        true
    }

    /// Returns `true` if a task is waiting, so that only handshakes can be filling the queue.
    pub(super) fn is_starving_acceptor(&self) -> bool {
        self.ready.is_empty() && !self.acceptors.is_empty()
    }

    pub(super) fn begin_handshake(&mut self) {
        self.handshake_count += 1;
    }

    pub(super) fn end_handshake(&mut self) {
        self.handshake_count -= 1;
    }

    pub(super) fn push(&mut self, conn: Conn, wakers: &mut Vec<Waker>) {
        self.ready.push_back(conn);
        self.wake_acceptors(wakers);
    }

    pub(super) fn pop(&mut self) -> Option<Conn> {
        self.ready.pop_front()
    }

    pub(super) fn register_acceptor(&mut self, waker: &Waker) {
        self.acceptors.register(waker);
    }

    /// Wakes every waiting task, since any one of them may have been cancelled.
    pub(super) fn wake_acceptors(&mut self, wakers: &mut Vec<Waker>) {
        self.acceptors.move_to(wakers);
    }
}
