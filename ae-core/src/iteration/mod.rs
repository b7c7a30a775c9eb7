//! One iteration of the loop, and the order of its stages.

mod busy_poll;
mod embed;
mod hooks;
mod simulated;
mod sleep;

use std::mem::{self, DropGuard};

use ae_backend::{ApiBackend, Wait};

use crate::error::{Error, Result};
use crate::event_loop::EventLoop;
use crate::metrics::TimeCategory;
use busy_poll::BusyPoll;
use hooks::Hooks;
pub use hooks::{HookId, Stage};

/// Far above any intentional nesting, and low enough for a small thread stack.
const MAX_NESTING_DEPTH: usize = 64;

bitflags::bitflags! {
    /// Selects the work that one call to [`EventLoop::process_events`] does.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Flags: u8 {
        /// Polls the files and calls their handlers.
        const FILE_EVENTS = 1;
        /// Sleeps at most until the earliest timer, and runs the timers that are due.
        const TIME_EVENTS = 2;
        /// File events and time events.
        const ALL_EVENTS = 3;
        /// Handles the events that are ready, and never sleeps.
        const DONT_WAIT = 4;
        /// Runs the before-sleep hooks.
        const CALL_BEFORE_SLEEP = 8;
        /// Runs the after-sleep hook.
        const CALL_AFTER_SLEEP = 16;
        /// A full iteration, as in [`EventLoop::run`]: both kinds of event and both kinds of hook.
        const FULL_TURN = 27;
    }
}

pub(crate) struct IterationState<S, B: ApiBackend> {
    is_stopped: bool,
    /// Set by `Handle::stop`. It stays set until it has stopped a `run`.
    is_stopped_remotely: bool,
    /// `run` is flushing its final output.
    is_run_ending: bool,
    /// The number of calls to `stop`, so that an iteration can detect a call from its own hooks.
    stop_count: usize,
    dont_wait: bool,
    /// A host loop drives this loop, and `prepare_sleep` runs the before-sleep hooks.
    is_embedded: bool,
    /// The number of nested calls that are running the loop.
    depth: usize,
    hooks: Hooks<S, B>,
    busy_poll: BusyPoll,
}

impl<S, B: ApiBackend> IterationState<S, B> {
    pub(crate) fn new() -> Self {
        Self {
            is_stopped: false,
            is_stopped_remotely: false,
            is_run_ending: false,
            stop_count: 0,
            dont_wait: false,
            is_embedded: false,
            depth: 0,
            hooks: Hooks::new(),
            busy_poll: BusyPoll::default(),
        }
    }

    pub(crate) fn request_remote_stop(&mut self) {
        self.is_stopped_remotely = true;
    }
}

impl<S, B: ApiBackend> EventLoop<S, B> {
    /// Runs the loop until it is stopped, even if it has nothing left to watch.
    ///
    /// An earlier call to [`stop`](Self::stop) is ignored, but an earlier
    /// [`Handle::stop`](crate::Handle::stop) takes effect.
    ///
    /// # Errors
    /// As [`process_events`](Self::process_events). The loop can be run again.
    #[doc(alias = "aeMain")]
    pub fn run(&mut self, state: &mut S) -> Result<()> {
        self.enter_loop(|el| {
            el.iteration.is_stopped = false;
            el.iteration.is_embedded = false;
            while !mem::take(&mut el.iteration.is_stopped_remotely) && !el.iteration.is_stopped {
                el.run_iteration(state, Flags::FULL_TURN, true)?;
            }

            el.flush_final_output(state);
            // This also stops any outer `run` that this call is nested in.
            el.iteration.is_stopped = true;
            Ok(())
        })
    }

    /// Runs iterations until `is_done`, which is called before each one, returns `true`.
    /// [`stop`](Self::stop) has no effect on it.
    ///
    /// ```
    /// let mut el = ae_core::EventLoop::<bool>::unbounded()?;
    /// el.call_after(std::time::Duration::from_millis(1), |_, has_fired| *has_fired = true);
    /// el.run_until(&mut false, |_, has_fired| *has_fired)?;
    /// # Ok::<(), ae_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`process_events`](Self::process_events).
    pub fn run_until(
        &mut self,
        state: &mut S,
        mut is_done: impl FnMut(&mut Self, &mut S) -> bool,
    ) -> Result<()> {
        self.enter_loop(|el| {
            while !is_done(el, state) {
                el.run_iteration(state, Flags::FULL_TURN, true)?;
            }
            Ok(())
        })
    }

    /// For libraries: returns `true` during the last [`Stage::Output`] of a [`run`](Self::run). No iteration
    /// follows it, so output that is deferred for fairness would never be sent.
    #[must_use]
    pub fn is_run_ending(&self) -> bool {
        self.iteration.is_run_ending
    }

    /// Makes [`run`](Self::run) return at the end of this iteration.
    pub fn stop(&mut self) {
        self.iteration.is_stopped = true;
        self.iteration.stop_count = self.iteration.stop_count.wrapping_add(1);
    }

    /// While `dont_wait` is `true`, no iteration sleeps. If a before-sleep hook sets it, it applies to
    /// the sleep that follows.
    pub fn set_dont_wait(&mut self, dont_wait: bool) {
        self.iteration.dont_wait = dont_wait;
    }

    /// Runs one iteration, and returns the number of fds and timers that it handled.
    ///
    /// The stages of an iteration are: the before-sleep hook, deferred calls, library hooks, the poll, the
    /// after-sleep hook, file events, signals and messages, due timers. Every iteration dispatches signals
    /// and messages, which together count as one fd.
    ///
    /// It returns 0 immediately if `flags` selects neither kind of event, or if it selects only file
    /// events while nothing is watched and no deferred call or message is pending.
    ///
    /// It can be called from a callback. The nested iteration excludes that callback's fd, timer, channel
    /// or signal, so no handler is re-entered.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use ae_core::{EventLoop, Flags, Rearm};
    ///
    /// let mut el = EventLoop::unbounded()?;
    /// el.create_time_event(Duration::from_millis(1), |_, _, _| Rearm::NoMore);
    /// assert_eq!(el.process_events(&mut (), Flags::FULL_TURN)?, 1);
    /// # Ok::<(), ae_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// The poll fails, in which case the after-sleep hook has still run; or 64 nested iterations are
    /// already in progress.
    #[doc(alias = "run_once", alias = "run_iteration")]
    // Inlined because each return after the system call is mispredicted, and one more costs 5% of an
    // idle iteration.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn process_events(&mut self, state: &mut S, flags: Flags) -> Result<usize> {
        self.enter_loop(|el| {
            let with_files = flags.contains(Flags::FILE_EVENTS);
            let has_event_sources =
                flags.contains(Flags::TIME_EVENTS) || (with_files && el.has_watches());
            let has_pending_work = || {
                el.iteration.hooks.has_deferred_calls()
                    || el.has_remote_work()
                    || el.remote.waker().is_pending()
            };
            if !(has_event_sources || (with_files && has_pending_work())) {
                return Ok(0);
            }

            // A host loop runs the before-sleep hook through `prepare_sleep`, not in this iteration.
            // Output must follow that hook, so it is postponed too.
            let is_host_iteration =
                flags & (Flags::DONT_WAIT | Flags::CALL_BEFORE_SLEEP) == Flags::DONT_WAIT;
            let with_output =
                !(el.iteration.is_embedded && is_host_iteration && el.has_before_sleep());

            // An iteration with pending output does not sleep: the caller may only need it flushed.
            let can_sleep = has_event_sources && !el.iteration.hooks.has_calls_at(Stage::Output);
            let flags = if can_sleep { flags } else { flags | Flags::DONT_WAIT };
            el.run_iteration(state, flags, with_output)
        })
    }

    /// Wraps every call that runs the loop. It increments the nesting depth and, if called from a file's
    /// handler, suspends that file. Both are undone even if a callback panics.
    #[inline(always)]
    fn enter_loop<R>(&mut self, body: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        match self.iteration.depth {
            0 => self.recorder.end_interval(TimeCategory::OutsideLoop),
            MAX_NESTING_DEPTH.. => return Err(Error::NestedTooDeeply { limit: MAX_NESTING_DEPTH }),
            _ => {}
        }

        self.iteration.depth += 1;
        let suspended_file = self.files.suspend_running_file();
        self.clock.clear_cache();

        let mut el = DropGuard::new(self, |el| {
            el.files.resume_file(suspended_file);
            el.clock.clear_cache();
            el.iteration.depth -= 1;
            if el.iteration.depth == 0 {
                el.recorder.end_interval(TimeCategory::Busy);
            }
        });
        body(&mut el)
    }

    #[inline(always)]
    fn run_iteration(&mut self, state: &mut S, flags: Flags, with_output: bool) -> Result<usize> {
        let with_files = flags.contains(Flags::FILE_EVENTS);
        self.recorder.record_iteration();

        let poll_result = match self.run_before_sleep_phase(state, flags, with_output) {
            Ok(wait) => self.wait_for_events(wait, with_files),
            Err(error) => Err(error),
        };
        self.run_after_sleep_phase(state, flags);
        poll_result?;

        let file_count = if with_files { self.dispatch_files(state) } else { 0 };
        Ok(file_count + self.finish_iteration(state, flags))
    }

    /// Runs the steps between the sleep and the dispatch of file events.
    #[inline(always)]
    fn run_after_sleep_phase(&mut self, state: &mut S, flags: Flags) {
        self.clock.clear_cache();
        self.remote.end_sleep();

        if flags.contains(Flags::TIME_EVENTS) {
            // Before any callback, so that a timer created in this iteration waits for the next one.
            self.collect_due_timers();
        }

        if flags.contains(Flags::CALL_AFTER_SLEEP)
            && let Some(hook) = &self.iteration.hooks.after_sleep
        {
            hook.clone()(self, state);
        }
    }

    /// Runs the steps after the dispatch of file events, and returns the number of events handled.
    #[inline(always)]
    fn finish_iteration(&mut self, state: &mut S, flags: Flags) -> usize {
        let has_dispatched = self.has_remote_work() && self.dispatch_remote_work(state);
        let mut handled_count =
            usize::from(has_dispatched || self.iteration.hooks.has_calls_at(Stage::AfterEvents));
        self.run_stage(Stage::AfterEvents, state);

        if flags.contains(Flags::TIME_EVENTS) && self.timers.has_due() {
            handled_count += self.fire_due_timers(state);
        }

        if self.iteration.hooks.has_calls_at(Stage::AfterTimers) {
            handled_count = handled_count.max(1);
            self.run_stage(Stage::AfterTimers, state);
        }

        self.run_cleanup_callbacks(state);
        handled_count
    }

    /// Runs the steps before the sleep, and returns the timeout for that sleep.
    #[inline(always)]
    fn run_before_sleep_phase(
        &mut self,
        state: &mut S,
        flags: Flags,
        with_output: bool,
    ) -> Result<Wait> {
        let with_files = flags.contains(Flags::FILE_EVENTS);
        let with_hooks = flags.contains(Flags::CALL_BEFORE_SLEEP);
        let initial_stop_count = self.iteration.stop_count;

        if with_output {
            self.run_hook_and_output(state, with_hooks);
        }
        self.run_cleanup_callbacks(state);
        self.run_stage(Stage::BeforeSleep, state);
        if with_hooks && !self.iteration.hooks.library_hooks.is_empty() {
            self.run_library_hooks(state);
        }

        self.after_fork()?;
        if with_files {
            self.files.flush_changes();
        }

        let has_work = flags.contains(Flags::DONT_WAIT)
            || self.iteration.dont_wait
            || self.iteration.stop_count != initial_stop_count
            || self.iteration.hooks.has_deferred_calls()
            || self.timers.has_pending_finalizers()
            || self.files.has_ready_take()
            || self.has_remote_work()
            || (with_files && self.files.has_event_without_poll());
        let is_shrinking = self.iteration.depth == 1 && self.timers.shrink_if_sparse(!has_work);

        if has_work || is_shrinking {
            Ok(Wait::No)
        } else if flags.contains(Flags::TIME_EVENTS) {
            // A wake-up has no cost in virtual time, so timers are coalesced only in real time.
            let wake_time = self.timers.compute_wake_time(!self.has_virtual_time());
            Ok(wake_time.map_or(Wait::Forever, Wait::Until))
        } else {
            Ok(Wait::Forever)
        }
    }

    /// Runs the callbacks of `take_file_then`, and the finalizers of removed timers.
    #[inline(always)]
    fn run_cleanup_callbacks(&mut self, state: &mut S) {
        if self.files.has_ready_take() {
            self.complete_pending_takes(state);
        }
        if self.timers.has_pending_finalizers() {
            self.run_finalizers();
        }
    }

    #[inline]
    fn has_watches(&self) -> bool {
        #[cfg(feature = "signals")]
        if self.signals.has_watches() {
            return true;
        }
        self.files.has_watches() || self.remote.has_channels_or_jobs()
    }
}
