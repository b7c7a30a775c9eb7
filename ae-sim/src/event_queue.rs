//! A priority queue of future events, and a timer that is built on it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use ae_core::Time;
use slab::Slab;

const KEY_BITS: u32 = 28;

/// Events with equal times are popped in insertion order.
pub(crate) struct EventQueue<T> {
    /// From its highest bits down, an entry has the time, the push count and the event's key in `events`.
    heap: BinaryHeap<Reverse<u128>>,
    events: Slab<T>,
    push_count: u64,
}

impl<T> EventQueue<T> {
    pub(crate) fn new() -> Self {
        Self { heap: BinaryHeap::new(), events: Slab::new(), push_count: 0 }
    }

    pub(crate) fn push(&mut self, time: Time, event: T) {
        self.push_count += 1;
        let key = self.events.insert(event) as u64;
        assert!(key >> KEY_BITS == 0, "more than 2^{KEY_BITS} events are pending");
        let low_bits = self.push_count << KEY_BITS | key;
        self.heap.push(Reverse(u128::from(time.as_nanos()) << 64 | u128::from(low_bits)));
    }

    /// Returns the time of the earliest event, or [`Time::MAX`] if the queue is empty.
    #[inline]
    pub(crate) fn next_time(&self) -> Time {
        match self.heap.peek() {
            Some(Reverse(entry)) => Time::from_nanos((entry >> 64) as u64),
            None => Time::MAX,
        }
    }

    pub(crate) fn pop_due(&mut self, now: Time) -> Option<T> {
        if self.next_time() > now {
            return None;
        }
        let Reverse(entry) = self.heap.pop()?;
        Some(self.events.remove(entry as usize & ((1 << KEY_BITS) - 1)))
    }
}

/// A deadline that can move. It holds the times of its entries in an [`EventQueue`], with the earliest last.
///
/// An entry cannot be removed, so a deadline that has moved later expires too early. The owner must then
/// compare the time, and set the timer again.
#[derive(Debug, Default)]
pub(crate) struct ResettableTimer(Vec<Time>);

impl ResettableTimer {
    /// Ensures that `queue` has `event` at `deadline` or earlier.
    #[inline]
    pub(crate) fn set<T>(&mut self, queue: &mut EventQueue<T>, deadline: Time, event: T) {
        if deadline < *self.0.last().unwrap_or(&Time::MAX) {
            self.0.push(deadline);
            queue.push(deadline, event);
        }
    }

    /// Records that one of its entries has been popped.
    pub(crate) fn expire(&mut self, now: Time) {
        self.0.pop_if(|time| *time <= now);
    }
}

#[test]
fn deadline_that_is_set_repeatedly_has_one_entry() {
    let mut queue = EventQueue::new();
    let mut timer = ResettableTimer::default();
    for now in (0..100).map(Time::from_nanos) {
        timer.set(&mut queue, Time::from_nanos(1000), ());
        timer.set(&mut queue, now, ());
        queue.pop_due(now).unwrap();
        timer.expire(now);
    }
    assert_eq!(queue.events.len(), 1);
}
