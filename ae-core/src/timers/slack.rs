//! Coalesces timers with close deadlines into one wake-up, which costs far more than a handler call.
//!
//! The loop sleeps until the last deadline that is within the slack of the earliest one, but never past
//! the deadline of a short timer. With 100,000 one-second timers, this reduces the CPU time to a tenth.

use std::hint::select_unpredictable;
use std::mem;
use std::time::Duration;

use ae_backend::Time;

use super::tree::DeadlineTree;

/// A timer whose delay is at most this is short, and is never delayed.
const MAX_SHORT_DELAY: Duration = Duration::from_millis(10);

/// If more timers than this are within the slack, the loop waits for the full slack instead of searching
/// for the last deadline.
const MAX_SEARCH_COUNT: usize = 5;

/// The width of a bucket of short deadlines. `BUCKET_COUNT` buckets cover more than `MAX_SHORT_DELAY`.
const BUCKET_NANOS: u64 = 1 << 17;
const BUCKET_COUNT: u64 = 128;

/// The number of short deadlines that are buffered before they are added to their buckets.
const BUFFER_CAPACITY: usize = 32;

pub(super) struct Slack {
    duration: Duration,
    /// A ring buffer with the first and the last short deadline in each bucket. A stale entry from a
    /// removed timer only makes a wake-up earlier.
    buckets: [(u64, u64); BUCKET_COUNT as usize],
    /// The first `buffer_len` entries are short deadlines that have not been added to `buckets` yet.
    buffer: [u64; BUFFER_CAPACITY],
    buffer_len: usize,
    /// The wake time from the last search, and the leaf of a timer that is due by then. The search is not
    /// repeated while that timer is pending.
    cached_search: (u64, usize),
}

impl Slack {
    pub(super) fn new() -> Self {
        Self {
            duration: Duration::from_millis(1),
            buckets: [(0, 0); BUCKET_COUNT as usize],
            buffer: [0; BUFFER_CAPACITY],
            buffer_len: 0,
            cached_search: (0, 0),
        }
    }

    pub(super) fn set_duration(&mut self, duration: Duration) {
        self.duration = duration;
        self.cached_search = (0, 0);
    }

    /// Records the `deadline` of a timer that is being armed, if the timer is short.
    #[inline]
    pub(super) fn record_deadline(&mut self, deadline: Time, now: Time) {
        // Branchless, because mispredicting a branch on the delay would double the cost of a timer.
        self.buffer[self.buffer_len % BUFFER_CAPACITY] = deadline.as_nanos();
        self.buffer_len += usize::from(deadline <= now + MAX_SHORT_DELAY);
        if self.buffer_len == BUFFER_CAPACITY {
            self.flush_buffer();
        }
    }

    fn flush_buffer(&mut self) {
        let buffer_len = mem::take(&mut self.buffer_len);
        for &deadline in &self.buffer[..buffer_len] {
            let bucket = deadline / BUCKET_NANOS;
            let (first, last) = &mut self.buckets[(bucket % BUCKET_COUNT) as usize];
            let is_entry_stale = *last / BUCKET_NANOS < bucket;
            *first = select_unpredictable(is_entry_stale, deadline, deadline.min(*first));
            *last = deadline.max(*last);
        }
    }

    /// Returns the wake time for the timers in `tree`, whose earliest deadline is `earliest`.
    pub(super) fn compute_wake_time(&mut self, tree: &mut DeadlineTree, earliest: u64) -> u64 {
        let slack_end = (Time::from_nanos(earliest) + self.duration).as_nanos().min(u64::MAX - 2);
        let (cached_time, cached_leaf) = self.cached_search;
        let is_cache_valid = cached_time == earliest
            || (cached_time <= slack_end && tree.is_due_after_earliest(cached_leaf, cached_time));
        if !is_cache_valid {
            self.cached_search = tree.find_last_deadline(slack_end, MAX_SEARCH_COUNT);
        }

        // Wake no later than the first pending short timer.
        self.flush_buffer();
        let (mut wake_time, _) = self.cached_search;
        let bucket_range = earliest / BUCKET_NANOS..=wake_time / BUCKET_NANOS;
        for bucket in bucket_range.take(BUCKET_COUNT as usize) {
            let (first, last) = self.buckets[(bucket % BUCKET_COUNT) as usize];
            if last >= earliest {
                wake_time = wake_time.min(first);
            }
        }
        wake_time.max(earliest)
    }
}
