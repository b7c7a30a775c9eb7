//! The public API for timers.

mod free_slots;
mod retired;
mod slack;
mod sort;
mod store;
mod tree;

use std::mem::DropGuard;
use std::time::Duration;

use ae_backend::{ApiBackend, Time};

use crate::event_loop::EventLoop;
use crate::serial::Serial;
pub(crate) use store::Timers;

/// Identifies a timer. The id is stale once the timer is removed. A stale id, or an id from another loop,
/// has no effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(Rust, packed(4))]
pub struct TimerId {
    serial: Serial,
    slot: u32,
}

/// The return value of a timer's handler, which determines whether and when the timer fires again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rearm {
    /// Remove the timer.
    NoMore,
    /// Fire again this long after the handler returns.
    After(Duration),
    /// Fire again this long after the previous deadline, so that the rate does not drift. Missed ticks
    /// are skipped.
    #[doc(alias = "interval", alias = "setInterval")]
    Every(Duration),
}

impl<S, B: ApiBackend> EventLoop<S, B> {
    /// Calls `handler` once `delay` has elapsed, measured from this call on the monotonic clock.
    ///
    /// The timer never fires early, nor in the iteration whose handlers create it. A `delay` that
    /// overflows the clock never expires. Creating, resetting and deleting take constant time, and a
    /// closure of up to 24 bytes needs no allocation. If `handler` panics, the timer is removed.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use ae_core::{EventLoop, Rearm};
    ///
    /// let period = Duration::from_millis(1);
    /// let mut el = EventLoop::<u32>::unbounded()?;
    /// el.create_time_event(period, move |el, tick_count, _| {
    ///     *tick_count += 1;
    ///     if *tick_count == 3 {
    ///         el.stop();
    ///     }
    ///     Rearm::Every(period)
    /// });
    /// el.run(&mut 0)?;
    /// # Ok::<(), ae_core::Error>(())
    /// ```
    #[doc(alias = "timer", alias = "interval", alias = "setInterval")]
    pub fn create_time_event(
        &mut self,
        delay: Duration,
        handler: impl FnMut(&mut Self, &mut S, TimerId) -> Rearm + 'static,
    ) -> TimerId {
        let deadline = self.compute_deadline(delay);
        self.timers.insert(self.serials.allocate(), deadline, handler)
    }

    /// As [`create_time_event`](Self::create_time_event), but takes an absolute `deadline`, such as
    /// `el.now() + delay`, which avoids a clock read.
    pub fn create_time_event_at(
        &mut self,
        deadline: Time,
        handler: impl FnMut(&mut Self, &mut S, TimerId) -> Rearm + 'static,
    ) -> TimerId {
        self.timers.slack.record_deadline(deadline, self.clock.get_cached_or_read());
        self.timers.insert(self.serials.allocate(), deadline, handler)
    }

    /// Runs `callback` once, after `delay`. Until then, the timer can be reset or deleted like any other.
    ///
    /// ```
    /// let mut el = ae_core::EventLoop::<()>::unbounded()?;
    /// el.call_after(std::time::Duration::from_millis(1), |el, _| el.stop());
    /// el.run(&mut ())?;
    /// # Ok::<(), ae_core::Error>(())
    /// ```
    #[doc(alias = "setTimeout", alias = "call_later")]
    pub fn call_after(
        &mut self,
        delay: Duration,
        callback: impl FnOnce(&mut Self, &mut S) + 'static,
    ) -> TimerId {
        let deadline = self.compute_deadline(delay);
        self.call_at(deadline, callback)
    }

    /// As [`call_after`](Self::call_after), but takes an absolute `deadline`.
    pub fn call_at(
        &mut self,
        deadline: Time,
        callback: impl FnOnce(&mut Self, &mut S) + 'static,
    ) -> TimerId {
        let mut callback = Some(callback);
        self.create_time_event_at(deadline, move |el, state, id| {
            // Delete first, so that `callback` cannot rearm a timer whose callback has been consumed.
            el.delete_time_event(id);
            let callback = callback.take().expect("a deleted timer does not fire again");
            callback(el, state);
            Rearm::NoMore
        })
    }

    /// Allows a timer to be delayed by up to `slack`, so that several timers share one wake-up. The
    /// default is 1 ms. A timer is never delayed if no other is due within `slack`, or if its delay is
    /// 10 ms or less.
    #[doc(alias = "coalesce", alias = "leeway")]
    pub fn set_timer_slack(&mut self, slack: Duration) {
        self.timers.slack.set_duration(slack);
    }

    /// Reschedules a timer to fire after `delay`, and returns `true` if it exists.
    ///
    /// If called from the timer's handler, it overrides the handler's return value.
    pub fn reset_time_event(&mut self, id: TimerId, delay: Duration) -> bool {
        let deadline = self.compute_deadline(delay);
        self.timers.reset(id, deadline)
    }

    /// As [`reset_time_event`](Self::reset_time_event), but takes an absolute `deadline`.
    // It is just above the compiler's threshold, and a call adds a fifth to its time.
    #[inline(always)]
    pub fn reset_time_event_at(&mut self, id: TimerId, deadline: Time) -> bool {
        self.timers.slack.record_deadline(deadline, self.clock.get_cached_or_read());
        self.timers.reset(id, deadline)
    }

    /// Removes a timer, and returns `true` if it existed. If called from the timer's handler, it overrides
    /// the handler's return value.
    #[doc(alias = "cancel", alias = "clearTimeout", alias = "clearInterval")]
    pub fn delete_time_event(&mut self, id: TimerId) -> bool {
        self.timers.delete(id)
    }

    /// Sets a timer's finalizer, replacing any previous one, and returns `true` if the timer exists.
    ///
    /// The finalizer runs once after the timer is removed: before the next sleep, never inside
    /// [`delete_time_event`](Self::delete_time_event) or the timer's handler. It takes no state, so
    /// that dropping the loop can run it too. A finalizer that is set during that drop never runs.
    pub fn set_time_finalizer(
        &mut self,
        id: TimerId,
        finalizer: impl FnOnce(&mut Self) + 'static,
    ) -> bool {
        self.timers.set_finalizer(id, Box::new(finalizer))
    }

    /// Returns the earliest deadline of all timers.
    pub fn next_deadline(&mut self) -> Option<Time> {
        self.timers.find_earliest_deadline()
    }

    /// Returns the deadline that is `delay` from the current time, and records it for the slack.
    fn compute_deadline(&mut self, delay: Duration) -> Time {
        let now = self.clock.read();
        let deadline = now + delay;
        self.timers.slack.record_deadline(deadline, now);
        deadline
    }

    pub(crate) fn collect_due_timers(&mut self) {
        if self.timers.count() > 0 {
            self.timers.collect_due(self.now());
        }
    }

    #[inline(never)]
    pub(crate) fn fire_due_timers(&mut self, state: &mut S) -> usize {
        let mut fired_count = 0;
        while let Some((slot, deadline)) = self.timers.start_next_timer() {
            let id = self.timers.get_id(slot).expect("the slot of a due timer is occupied");
            let mut handler = self.timers.handlers[slot]
                .take()
                .expect("the handler of a due timer is in its slot");
            self.recorder.record_fired_timer(|| self.clock.read() - deadline);

            let mut panic_guard = DropGuard::new(&mut *self, |el| el.timers.free_slot(slot));
            let rearm = handler(&mut panic_guard, state, id);
            DropGuard::dismiss(panic_guard);

            let next_deadline = match rearm {
                Rearm::NoMore => None,
                Rearm::After(delay) => Some(self.compute_deadline(delay)),
                Rearm::Every(period) => {
                    let now = self.clock.read();
                    let next_tick = compute_next_tick(deadline, period, now);
                    self.timers.slack.record_deadline(next_tick, now);
                    Some(next_tick)
                }
            };
            if self.timers.finish_timer(slot, next_deadline) {
                self.timers.handlers[slot] = Some(handler);
            }
            fired_count += 1;
        }
        fired_count
    }

    /// Finalizers that are queued during this call run in the next one, so a chain of finalizers cannot
    /// starve the loop.
    #[inline(never)]
    pub(crate) fn run_finalizers(&mut self) {
        for _ in 0..self.timers.pending_finalizers.len() {
            let Some(finalizer) = self.timers.pending_finalizers.pop_front() else { break };
            finalizer(self);
        }
    }

    /// Called when the loop is dropped. It runs only the finalizers that are already set, because
    /// finalizers that set new ones might never terminate.
    pub(crate) fn finalize_all_timers(&mut self) {
        self.timers.delete_timers_with_finalizers();
        self.run_finalizers();
    }
}

/// Returns the first time after `now` that is a multiple of `period` after `deadline`, or `now` if `period`
/// is zero.
fn compute_next_tick(deadline: Time, period: Duration, now: Time) -> Time {
    let next_tick = deadline + period;
    if next_tick > now {
        return next_tick;
    }

    match (now - deadline).as_nanos().checked_rem(period.as_nanos()) {
        Some(remainder) => now + (period - Duration::from_nanos_u128(remainder)),
        None => now,
    }
}
