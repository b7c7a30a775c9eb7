//! The loop's clock, which is real or virtual and is cached per iteration.

use std::cell::Cell;
use std::time::Duration;

use ae_backend::{ApiBackend, Time};

use crate::event_loop::EventLoop;
use crate::simulation::{Simulator, get_simulator};

/// How virtual time advances. See [`EventLoop::use_virtual_time`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Advance {
    /// Instead of sleeping until a timer's deadline, the loop advances to it, unless a blocking job is
    /// running.
    WhenIdle,
    /// Only through [`EventLoop::advance_time`]. Only files and other threads wake a sleeping loop.
    Manually,
    /// Through the simulator that drives a [simulated](EventLoop::simulated) loop. An iteration that
    /// would sleep fails instead.
    Externally,
}

#[derive(Debug, Default)]
pub(crate) struct Clock {
    /// Set lazily, so that an iteration that does not need the time does not read the clock.
    cached_time: Cell<Option<Time>>,
    virtual_time: Option<(Time, Advance)>,
}

impl Clock {
    pub(crate) fn new_simulated() -> Self {
        Self { virtual_time: Some((Time::from_nanos(0), Advance::Externally)), ..Self::default() }
    }

    pub(crate) fn read(&self) -> Time {
        match self.virtual_time {
            None => Time::now(),
            Some((now, Advance::Externally)) => read_simulated_time(now),
            Some((now, _)) => now,
        }
    }

    /// Returns the cached time if there is one. Otherwise reads the clock without caching the result.
    #[inline]
    pub(crate) fn get_cached_or_read(&self) -> Time {
        self.cached_time.get().unwrap_or_else(|| self.read())
    }

    pub(crate) fn clear_cache(&mut self) {
        self.cached_time.set(None);
    }

    pub(crate) fn advance_mode(&self) -> Option<Advance> {
        self.virtual_time.map(|(_, advance)| advance)
    }

    pub(crate) fn advance_to(&mut self, time: Time) {
        if let Some((now, _)) = &mut self.virtual_time {
            *now = time.max(*now);
            self.clear_cache();
        }
    }
}

/// A blocking call takes simulated time in the middle of an iteration, and a timer set after it counts from then.
#[cold]
fn read_simulated_time(iteration_time: Time) -> Time {
    let time = get_simulator().and_then(Simulator::get_time);
    time.map_or(iteration_time, |time| time.max(iteration_time))
}

impl<S, B: ApiBackend> EventLoop<S, B> {
    /// Returns the cached time of this iteration. The clock is read once after each poll, and once between
    /// your calls to [`process_events`](Self::process_events) or [`run`](Self::run).
    ///
    /// With [`create_time_event_at`](Self::create_time_event_at) and
    /// [`reset_time_event_at`](Self::reset_time_event_at), it avoids one clock read per call.
    #[must_use]
    pub fn now(&self) -> Time {
        let now = self.clock.get_cached_or_read();
        self.clock.cached_time.set(Some(now));
        now
    }

    /// Makes the next [`now`](Self::now) read the clock again, for example after a slow callback.
    #[doc(alias = "update_time")]
    pub fn refresh_now(&mut self) {
        self.clock.clear_cache();
    }

    /// Pauses the loop's clock at the current time, for tests. Real fds continue to work.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use ae_core::{Advance, EventLoop, Rearm};
    ///
    /// let hour = Duration::from_secs(3600);
    /// let mut el = EventLoop::<()>::unbounded()?;
    /// el.use_virtual_time(Advance::WhenIdle);
    /// let start = el.now();
    /// el.create_time_event(hour, |el, _, _| {
    ///     el.stop();
    ///     Rearm::NoMore
    /// });
    /// el.run(&mut ())?; // Returns immediately.
    /// assert_eq!(el.now() - start, hour);
    /// # Ok::<(), ae_core::Error>(())
    /// ```
    #[doc(alias = "pause")]
    pub fn use_virtual_time(&mut self, advance: Advance) {
        self.clock.virtual_time = Some((self.clock.read(), advance));
        self.clock.clear_cache();
    }

    /// Advances virtual time by `duration`. Timers that become due run in the next iteration.
    ///
    /// A loop that uses real time first switches to [`Advance::Manually`].
    pub fn advance_time(&mut self, duration: Duration) {
        self.use_virtual_time(self.clock.advance_mode().unwrap_or(Advance::Manually));
        self.clock.advance_to(self.clock.read() + duration);
    }

    /// Returns `true` if the loop's clock is virtual or simulated.
    #[must_use]
    pub fn has_virtual_time(&self) -> bool {
        self.clock.advance_mode().is_some()
    }
}
