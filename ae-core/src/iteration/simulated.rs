//! A loop that a simulator drives, and that never sleeps.

use std::{io, mem, task};

use ae_backend::{ApiBackend, Time, Wait};

use super::Flags;
use crate::clock::Clock;
use crate::error::{Error, Result};
use crate::event_loop::EventLoop;
use crate::remote::Waker;
use crate::serial::SerialAllocator;

impl<S, B: ApiBackend> EventLoop<S, B> {
    /// For simulators, such as ae-sim: creates a deterministic loop. Its clock starts at zero, its ids
    /// depend only on `number`, and it does not receive the process's signals. `waker` is woken
    /// whenever [`is_woken`](Self::is_woken) becomes `true`. Dropping the loop does not wait for the jobs of
    /// its job runner.
    ///
    /// Call [`begin_turn`](Self::begin_turn) and [`end_turn`](Self::end_turn) instead of
    /// [`run`](Self::run). Until a real file is watched, the loop holds no fd and makes no system call.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use ae_core::{EventLoop, backend::Wait};
    ///
    /// let mut el = EventLoop::<()>::simulated(0, std::task::Waker::noop().clone())?;
    /// el.call_after(Duration::from_secs(60), |el, _| el.stop());
    /// let Wait::Until(deadline) = el.begin_turn(&mut ())? else { unreachable!() };
    /// let has_stopped = el.end_turn(&mut (), deadline, |_, _| {})?;
    /// assert!(has_stopped && el.now().as_nanos() == 60_000_000_000);
    /// # Ok::<(), ae_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// `number` is 2^24 or more.
    pub fn simulated(number: u32, waker: task::Waker) -> Result<Self> {
        let Some(serials) = SerialAllocator::new_simulated(number) else {
            let message = format!("number must be less than 2^24, got {number}");
            let source = io::Error::new(io::ErrorKind::InvalidInput, message);
            return Err(Error::os("create a simulated loop", source));
        };

        let mut el = Self::with_waker(usize::MAX, Waker::new_simulated(waker))?;
        el.serials = serials;
        el.clock = Clock::new_simulated();
        Ok(el)
    }

    /// Runs the part of an iteration that precedes the sleep, and returns the timeout of that sleep.
    ///
    /// # Errors
    /// Iterations are nested too deeply.
    #[doc(alias = "begin_iteration")]
    pub fn begin_turn(&mut self, state: &mut S) -> Result<Wait> {
        self.iteration.is_stopped = false;
        let wait =
            self.enter_loop(|el| el.run_before_sleep_phase(state, Flags::FULL_TURN, true))?;
        Ok(if self.is_woken() { Wait::No } else { wait })
    }

    /// Returns `true` if a handle or a sender has woken the loop.
    #[must_use]
    pub fn is_woken(&self) -> bool {
        self.remote.waker().is_pending()
    }

    /// Runs the remainder of the iteration at time `now`, and calls `dispatch_events` in the stage for
    /// file events. Returns `true` if the loop has stopped, in which case it has flushed its final output,
    /// as [`run`](Self::run) does.
    ///
    /// # Errors
    /// As [`process_events`](Self::process_events).
    #[doc(alias = "end_iteration")]
    pub fn end_turn(
        &mut self,
        state: &mut S,
        now: Time,
        dispatch_events: impl FnOnce(&mut Self, &mut S),
    ) -> Result<bool> {
        self.clock.advance_to(now);
        self.enter_loop(|el| {
            el.recorder.record_iteration();
            let has_files = el.files.has_watches();
            if has_files {
                el.wait_for_events(Wait::No, true)?;
            }
            el.run_after_sleep_phase(state, Flags::FULL_TURN);

            if has_files {
                el.dispatch_files(state);
            }
            dispatch_events(el, state);
            el.finish_iteration(state, Flags::FULL_TURN);

            let has_stopped =
                mem::take(&mut el.iteration.is_stopped_remotely) || el.iteration.is_stopped;
            if has_stopped {
                el.flush_final_output(state);
            }
            Ok(has_stopped)
        })
    }
}
