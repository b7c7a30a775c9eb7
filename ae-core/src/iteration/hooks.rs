//! The callbacks around each sleep: the application's two hooks, library hooks and deferred calls.

use std::collections::{BTreeMap, VecDeque};
use std::mem::DropGuard;
use std::rc::Rc;

use ae_backend::ApiBackend;

use crate::event_loop::EventLoop;
use crate::serial::Serial;
use crate::shrink::shrink_if_drained;

/// `Fn`, because a hook that runs the loop is re-entered.
type Hook<S, B> = Rc<dyn Fn(&mut EventLoop<S, B>, &mut S)>;
type DeferredCall<S, B> = Box<dyn FnOnce(&mut EventLoop<S, B>, &mut S)>;

/// Identifies a hook added with [`EventLoop::add_before_sleep`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HookId(Serial);

/// The stage of an iteration in which a callback passed to [`EventLoop::defer_to`] runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Immediately after the application's before-sleep hook, for output that must follow it. Before
    /// [`run`](EventLoop::run) returns, it runs the hook and these calls once more.
    Output,
    /// After [`Output`](Self::Output). This is the stage of [`defer`](EventLoop::defer).
    BeforeSleep,
    /// After the files, signals and messages, and before the timers.
    AfterEvents,
    /// Last in the iteration, and so before the next iteration's before-sleep hook and output.
    AfterTimers,
}

pub(super) struct Hooks<S, B: ApiBackend> {
    before_sleep: Option<Hook<S, B>>,
    pub(super) after_sleep: Option<Hook<S, B>>,
    /// The before-sleep hooks of libraries, in insertion order.
    pub(super) library_hooks: BTreeMap<Serial, Hook<S, B>>,
    /// Indexed by `Stage`.
    deferred: [VecDeque<DeferredCall<S, B>>; 4],
}

impl<S, B: ApiBackend> Hooks<S, B> {
    pub(super) fn new() -> Self {
        Self {
            before_sleep: None,
            after_sleep: None,
            library_hooks: BTreeMap::new(),
            deferred: Default::default(),
        }
    }

    pub(super) fn has_deferred_calls(&self) -> bool {
        self.deferred.iter().any(|calls| !calls.is_empty())
    }

    pub(super) fn has_calls_at(&self, stage: Stage) -> bool {
        !self.deferred[stage as usize].is_empty()
    }
}

impl<S, B: ApiBackend> EventLoop<S, B> {
    /// Sets the application's hook that runs first in each iteration, replacing any previous one.
    ///
    /// Use it for work that is cheaper in batches, such as syncing a log. Timers that the hook creates,
    /// and its calls to [`set_dont_wait`](Self::set_dont_wait) and [`stop`](Self::stop), apply to the
    /// sleep that follows.
    #[doc(alias = "prepare")]
    pub fn set_before_sleep(&mut self, hook: impl Fn(&mut Self, &mut S) + 'static) {
        self.iteration.hooks.before_sleep = Some(Rc::new(hook));
    }

    /// Removes the hook set with [`set_before_sleep`](Self::set_before_sleep).
    pub fn clear_before_sleep(&mut self) {
        self.iteration.hooks.before_sleep = None;
    }

    /// Returns `true` if a hook is set with [`set_before_sleep`](Self::set_before_sleep). Without one, a
    /// library does not need to defer its output.
    ///
    /// ```
    /// assert!(!ae_core::EventLoop::<()>::unbounded()?.has_before_sleep());
    /// # Ok::<(), ae_core::Error>(())
    /// ```
    #[must_use]
    pub fn has_before_sleep(&self) -> bool {
        self.iteration.hooks.before_sleep.is_some()
    }

    /// Sets the hook that runs after each poll and before any handler, replacing any previous one.
    pub fn set_after_sleep(&mut self, hook: impl Fn(&mut Self, &mut S) + 'static) {
        self.iteration.hooks.after_sleep = Some(Rc::new(hook));
    }

    /// Removes the hook set with [`set_after_sleep`](Self::set_after_sleep).
    pub fn clear_after_sleep(&mut self) {
        self.iteration.hooks.after_sleep = None;
    }

    /// Adds a library's before-sleep hook. These hooks run in insertion order, after the application's
    /// hook and the deferred calls, so an application can sync its log before a library sends replies.
    pub fn add_before_sleep(&mut self, hook: impl Fn(&mut Self, &mut S) + 'static) -> HookId {
        let serial = self.serials.allocate();
        self.iteration.hooks.library_hooks.insert(serial, Rc::new(hook));
        HookId(serial)
    }

    /// Removes a hook added with [`add_before_sleep`](Self::add_before_sleep), and returns `true` if it
    /// existed.
    pub fn remove_before_sleep(&mut self, id: HookId) -> bool {
        self.iteration.hooks.library_hooks.remove(&id.0).is_some()
    }

    /// Runs `callback` once before the next sleep, after the application's before-sleep hook, regardless
    /// of the iteration's flags.
    ///
    /// Deferred calls run in FIFO order. A call that another one defers runs after a non-blocking poll, so
    /// a long job can be split into steps without starving file events.
    ///
    /// ```
    /// let mut el = ae_core::EventLoop::<u32>::unbounded()?;
    /// el.defer(|el, count| {
    ///     *count += 1;
    ///     el.stop();
    /// });
    /// let mut count = 0;
    /// el.run(&mut count)?;
    /// assert_eq!(count, 1);
    /// # Ok::<(), ae_core::Error>(())
    /// ```
    #[doc(alias = "setImmediate", alias = "call_soon")]
    pub fn defer(&mut self, callback: impl FnOnce(&mut Self, &mut S) + 'static) {
        self.defer_to(Stage::BeforeSleep, callback);
    }

    /// For libraries: runs `callback` the next time an iteration reaches `stage`. The loop does not sleep
    /// until then.
    pub fn defer_to(&mut self, stage: Stage, callback: impl FnOnce(&mut Self, &mut S) + 'static) {
        self.iteration.hooks.deferred[stage as usize].push_back(Box::new(callback));
    }

    /// Returns `true` if a deferred call is pending, in which case the next poll does not block.
    ///
    /// ```
    /// let mut el = ae_core::EventLoop::<()>::new(64)?;
    /// assert!(!el.has_deferred_calls());
    /// el.defer(|_, _| {});
    /// assert!(el.has_deferred_calls());
    /// # Ok::<(), ae_core::Error>(())
    /// ```
    #[must_use]
    pub fn has_deferred_calls(&self) -> bool {
        self.iteration.hooks.has_deferred_calls()
    }

    #[inline(always)]
    pub(super) fn run_stage(&mut self, stage: Stage, state: &mut S) {
        for _ in 0..self.iteration.hooks.deferred[stage as usize].len() {
            let calls = &mut self.iteration.hooks.deferred[stage as usize];
            // A nested iteration may have run the remaining calls.
            let Some(callback) = calls.pop_front() else { break };
            shrink_if_drained(calls);
            callback(self, state);
        }
    }

    #[inline(always)]
    pub(super) fn run_hook_and_output(&mut self, state: &mut S, with_hook: bool) {
        if with_hook && let Some(hook) = self.iteration.hooks.before_sleep.clone() {
            hook(self, state);
        }
        self.run_stage(Stage::Output, state);
    }

    /// Flushes pending output when `run` stops, after the before-sleep hook that must precede it.
    pub(super) fn flush_final_output(&mut self, state: &mut S) {
        self.iteration.is_run_ending = true;
        let mut el = DropGuard::new(self, |el| el.iteration.is_run_ending = false);
        let has_output = el.iteration.hooks.has_calls_at(Stage::Output);
        el.run_hook_and_output(state, has_output);
    }

    /// Iterates by serial instead of by index, because a hook may add or remove hooks.
    #[inline(never)]
    pub(super) fn run_library_hooks(&mut self, state: &mut S) {
        let first_new_serial = self.serials.watermark();
        let mut min_serial = Serial::MIN;
        while let Some((&serial, hook)) =
            self.iteration.hooks.library_hooks.range(min_serial..).next()
            && serial.get() < first_new_serial
        {
            min_serial = serial.saturating_add(1);
            Rc::clone(hook)(self, state);
        }
    }
}
