//! The loop's counters and optional timing measurements.

use std::time::Duration;

use ae_backend::{ApiBackend, Time};

use crate::event_loop::EventLoop;

/// A snapshot from [`EventLoop::metrics`]. The durations are zero unless timing is enabled with
/// [`set_timing`](EventLoop::set_timing).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metrics {
    /// The number of iterations, including nested ones.
    #[doc(alias = "iteration_count")]
    pub turns: u64,
    /// The number of ready fds that were handled.
    pub file_events: u64,
    /// The number of calls to timer handlers.
    pub timers_fired: u64,
    /// The current number of registered files, including paused ones.
    pub files: usize,
    /// The current number of timers.
    pub timers: usize,
    /// The time spent in polls, including busy polling.
    #[doc(alias = "poll_time", alias = "idle_time")]
    pub asleep: Duration,
    /// The time spent in callbacks and in the loop itself.
    pub busy: Duration,
    /// The maximum `busy` interval between two polls, which bounds how long an event was delayed.
    #[doc(alias = "max_busy_time")]
    pub longest_turn: Duration,
    /// The sum of the delays between each timer's deadline and the call to its handler.
    pub timer_lag: Duration,
    /// The maximum delay between a timer's deadline and the call to its handler.
    #[doc(alias = "max_timer_lag")]
    pub longest_timer_lag: Duration,
}

/// The category to which a measured interval is attributed.
#[derive(Clone, Copy, Debug)]
pub(crate) enum TimeCategory {
    /// Between calls that run the loop.
    OutsideLoop,
    Busy,
    Polling,
}

#[derive(Debug, Default)]
pub(crate) struct MetricsRecorder {
    metrics: Metrics,
    /// The start of the current interval, or `None` if timing is disabled.
    interval_start: Option<Time>,
}

impl MetricsRecorder {
    #[inline]
    pub(crate) fn end_interval(&mut self, category: TimeCategory) {
        if let Some(start) = self.interval_start {
            self.record_interval(start, category);
        }
    }

    #[cold]
    fn record_interval(&mut self, start: Time, category: TimeCategory) {
        let now = Time::now();
        self.interval_start = Some(now);

        let elapsed = now - start;
        match category {
            TimeCategory::OutsideLoop => {}
            TimeCategory::Polling => self.metrics.asleep += elapsed,
            TimeCategory::Busy => {
                self.metrics.busy += elapsed;
                self.metrics.longest_turn = self.metrics.longest_turn.max(elapsed);
            }
        }
    }

    pub(crate) fn record_iteration(&mut self) {
        self.metrics.turns += 1;
    }

    pub(crate) fn record_file_events(&mut self, count: usize) {
        self.metrics.file_events += count as u64;
    }

    pub(crate) fn record_fired_timer(&mut self, measure_lag: impl FnOnce() -> Duration) {
        self.metrics.timers_fired += 1;
        if self.interval_start.is_some() {
            let lag = measure_lag();
            self.metrics.timer_lag = self.metrics.timer_lag.saturating_add(lag);
            self.metrics.longest_timer_lag = self.metrics.longest_timer_lag.max(lag);
        }
    }
}

impl<S, B: ApiBackend> EventLoop<S, B> {
    /// Returns the metrics since the loop's creation or the last [`reset_metrics`](Self::reset_metrics).
    ///
    /// ```
    /// use ae_core::{EventLoop, Flags};
    ///
    /// let mut el = EventLoop::unbounded()?;
    /// el.process_events(&mut (), Flags::FULL_TURN | Flags::DONT_WAIT)?;
    /// assert_eq!(el.metrics().turns, 1);
    /// # Ok::<(), ae_core::Error>(())
    /// ```
    #[must_use]
    pub fn metrics(&self) -> Metrics {
        Metrics { files: self.files.count(), timers: self.timers.count(), ..self.recorder.metrics }
    }

    /// Resets the totals and the maxima to zero.
    pub fn reset_metrics(&mut self) {
        self.recorder.metrics = Metrics::default();
    }

    /// Enables or disables the durations in [`Metrics`]. They cost two clock reads per iteration and one
    /// per timer, so they are disabled by default.
    pub fn set_timing(&mut self, enabled: bool) {
        if !enabled {
            self.recorder.interval_start = None;
        } else if self.recorder.interval_start.is_none() {
            self.recorder.interval_start = Some(Time::now());
        }
    }
}
