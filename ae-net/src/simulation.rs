//! For simulators, such as ae-sim: loops that run one step at a time, so that [`Workers`](crate::Workers) needs no
//! threads (feature `simulation`).

use std::any::Any;
use std::sync::OnceLock;
use std::task::Waker;
use std::{fmt, io};

use ae_core::backend::Wait;
use ae_core::{ApiBackend, EventLoop, Job, Mask, Time};

use crate::api::Net;
use crate::driver::driver_mut;
use crate::system::{System, Token};

/// What a simulator supplies to a new loop.
pub struct LoopParts {
    /// See [`EventLoop::simulated`].
    pub number: u32,
    /// See [`EventLoop::simulated`].
    pub waker: Waker,
    /// The initial time.
    pub now: Time,
    /// The loop's sockets.
    pub system: Box<dyn System>,
    /// See [`EventLoop::set_job_runner`].
    pub job_runner: Box<dyn FnMut(Job)>,
}

impl LoopParts {
    /// Creates the loop.
    ///
    /// # Errors
    /// As [`EventLoop::simulated`].
    pub fn create_loop<S: 'static, B: ApiBackend>(self) -> io::Result<EventLoop<S, B>> {
        let mut el = EventLoop::simulated(self.number, self.waker)?;
        el.advance_time(self.now - el.now());
        el.set_job_runner(self.job_runner);
        driver_mut(&mut el).set_system(self.system)?;
        Ok(el)
    }
}

impl fmt::Debug for LoopParts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoopParts").field("number", &self.number).finish_non_exhaustive()
    }
}

/// Calls its argument for each socket that is ready.
pub type PollFn<'a> = &'a mut dyn FnMut(&mut dyn FnMut(Token, Mask));

/// A [`LoopRunner`] of any state type.
pub trait SteppedLoop: Any {
    /// See [`EventLoop::begin_turn`].
    ///
    /// # Errors
    /// As that method.
    fn begin_iteration(&mut self) -> io::Result<Wait>;

    /// See [`EventLoop::end_turn`]. Returns `true` if the loop has exited.
    ///
    /// # Errors
    /// As that method.
    fn end_iteration(&mut self, now: Time, poll: PollFn<'_>) -> io::Result<bool>;

    /// See [`EventLoop::is_woken`].
    fn is_woken(&self) -> bool;

    /// See [`EventLoop::simulate_signal`].
    fn simulate_signal(&mut self, signal: i32) -> bool;

    /// Notifies a loop of `Workers` that the process's main loop has exited.
    fn request_exit(&mut self);

    /// Drops the loop, and returns its state.
    fn into_state(self: Box<Self>) -> Box<dyn Any>;
}

/// Is called when a loop has stopped, and returns `false` if the loop must run again.
pub(crate) type StopFn<S, B> = Box<dyn FnMut(&mut EventLoop<S, B>, &mut S) -> bool>;

/// A simulated loop with its state.
pub struct LoopRunner<S, B: ApiBackend> {
    /// It is dropped before the loop, as on a thread that has created the loop first.
    pub state: S,
    /// The loop.
    pub el: EventLoop<S, B>,
    pub(crate) on_stop: StopFn<S, B>,
    pub(crate) on_exit_request: Box<dyn Fn()>,
}

impl<S, B: ApiBackend> LoopRunner<S, B> {
    /// Creates a runner that exits when `el` stops.
    pub fn new(el: EventLoop<S, B>, state: S) -> Self {
        Self { state, el, on_stop: Box::new(|_, _| true), on_exit_request: Box::new(|| {}) }
    }
}

impl<S, B: ApiBackend> fmt::Debug for LoopRunner<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoopRunner").finish_non_exhaustive()
    }
}

impl<S: 'static, B: ApiBackend> SteppedLoop for LoopRunner<S, B> {
    fn begin_iteration(&mut self) -> io::Result<Wait> {
        Ok(self.el.begin_turn(&mut self.state)?)
    }

    fn end_iteration(&mut self, now: Time, poll: PollFn<'_>) -> io::Result<bool> {
        let has_stopped = self.el.end_turn(&mut self.state, now, |el, state| {
            poll(&mut |token, ready| el.report_ready(state, token, Ok(ready)));
        })?;
        Ok(has_stopped && (self.on_stop)(&mut self.el, &mut self.state))
    }

    fn is_woken(&self) -> bool {
        self.el.is_woken()
    }

    fn simulate_signal(&mut self, signal: i32) -> bool {
        self.el.simulate_signal(signal)
    }

    fn request_exit(&mut self) {
        (self.on_exit_request)();
    }

    fn into_state(self: Box<Self>) -> Box<dyn Any> {
        Box::new(self.state)
    }
}

/// Creates a loop and its state.
pub type CreateLoop<'a> = Box<dyn FnOnce(LoopParts) -> io::Result<Box<dyn SteppedLoop>> + 'a>;

/// What `Workers` uses instead of threads in a simulated host.
pub trait LoopSpawner: Sync {
    /// Returns `true` if the caller is a loop of a simulated host.
    fn is_in_host(&self) -> bool;

    /// Calls `create`, and adds its loop to the caller's process. The caller must be in a host.
    ///
    /// # Errors
    /// `create` fails.
    fn spawn_loop(&self, create: CreateLoop<'_>) -> io::Result<()>;

    /// Runs the other loops until `is_done` returns `true`. It returns earlier if the caller's process is dead,
    /// and at once outside a host.
    fn run_until(&self, is_done: &dyn Fn() -> bool);
}

static LOOP_SPAWNER: OnceLock<&dyn LoopSpawner> = OnceLock::new();

/// Sets the spawner of this process. Only the first call has an effect.
pub fn set_loop_spawner(spawner: &'static dyn LoopSpawner) {
    LOOP_SPAWNER.get_or_init(|| spawner);
}

pub(crate) fn get_loop_spawner() -> Option<&'static dyn LoopSpawner> {
    LOOP_SPAWNER.get().copied()
}
