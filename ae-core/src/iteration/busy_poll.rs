//! Busy polling before a sleep, because waking a thread can cost more than handling a request.

use std::time::Duration;

use ae_backend::{ApiBackend, Time, Wait};

use crate::error::Result;
use crate::event_loop::EventLoop;

/// A sleep ends this long before a timer's deadline, to compensate for the wake-up latency.
const TIMER_LEAD_TIME: Duration = Duration::from_micros(100);

/// The initial window is `limit / INITIAL_WINDOW_DIVISOR`. A window that would shrink below that
/// becomes zero.
const INITIAL_WINDOW_DIVISOR: u32 = 8;

#[derive(Debug, Default)]
pub(super) struct BusyPoll {
    pub(super) limit: Duration,
    /// How long the next wait busy-polls before it sleeps.
    window: Duration,
}

impl BusyPoll {
    /// Adjusts the window after a wait that exceeded it and took `elapsed` in total.
    fn adjust_window(&mut self, has_events: bool, elapsed: Duration) {
        let initial_window = self.limit / INITIAL_WINDOW_DIVISOR;
        self.window = if has_events && elapsed <= self.limit {
            self.window.saturating_mul(2).clamp(initial_window, self.limit)
        } else if self.window > initial_window {
            self.window / 2
        } else {
            Duration::ZERO
        };
    }
}

impl<S, B: ApiBackend> EventLoop<S, B> {
    /// Trades CPU time for latency: busy-polls for up to `limit` before each sleep. A `limit` of zero, the
    /// default, disables busy polling.
    ///
    /// The polling window grows while events arrive within `limit` and shrinks to zero when they stop, so
    /// an idle loop still sleeps. The last 100 µs before a timer's deadline, at most `limit`, are also
    /// busy-polled, which reduces timer lag. 200 µs suits a client on the same machine or rack. Busy
    /// polling helps only if the loop has a dedicated core.
    pub fn set_busy_poll(&mut self, limit: Duration) {
        self.iteration.busy_poll = BusyPoll { limit, window: Duration::ZERO };
    }

    #[inline(never)]
    pub(super) fn spin_and_sleep(&mut self, wait: Wait, with_files: bool) -> Result<bool> {
        let start = Time::now();
        let (deadline, sleep_wait) = match wait {
            Wait::Until(deadline) => {
                let lead_time = TIMER_LEAD_TIME.min(self.iteration.busy_poll.limit);
                let sleep_duration = (deadline - start).saturating_sub(lead_time);
                (deadline, Wait::Until(start + sleep_duration))
            }
            _ => (Time::MAX, wait),
        };

        let window = self.iteration.busy_poll.window;
        if !window.is_zero() && self.spin_until(deadline.min(start + window), with_files)? {
            return Ok(true);
        }

        let mut has_events = self.poll_events(sleep_wait, with_files)?;
        if !has_events && sleep_wait.is_over() {
            has_events = self.spin_until(deadline, with_files)?;
        }
        self.iteration.busy_poll.adjust_window(has_events, Time::now() - start);
        Ok(has_events)
    }

    fn spin_until(&mut self, deadline: Time, with_files: bool) -> Result<bool> {
        while Time::now() < deadline {
            if self.poll_events(Wait::No, with_files)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the window in microseconds after each `(has_events, elapsed_micros)` wait.
    fn compute_windows(waits: &[(bool, u64)]) -> Vec<u128> {
        let mut busy_poll = BusyPoll { limit: Duration::from_micros(160), window: Duration::ZERO };
        let mut windows = Vec::new();
        for &(has_events, elapsed_micros) in waits {
            busy_poll.adjust_window(has_events, Duration::from_micros(elapsed_micros));
            windows.push(busy_poll.window.as_micros());
        }
        windows
    }

    #[test]
    fn window_doubles_up_to_limit_while_events_arrive_within_limit() {
        assert_eq!(compute_windows(&[(true, 160); 5]), [20, 40, 80, 160, 160]);
    }

    #[test]
    fn window_halves_to_zero_when_events_are_late_or_absent() {
        let waits = [(true, 1), (true, 1), (true, 1), (true, 161), (false, 1), (false, 900)];
        assert_eq!(compute_windows(&waits), [20, 40, 80, 40, 20, 0]);
    }
}
