//! Schedules the polling of tasks. They run last in an iteration, so that they observe all of its events and their
//! writes are coalesced, and also after each batch of reads that ae-net has performed for them.

use std::mem::DropGuard;
use std::panic;
use std::rc::Rc;

use ae_core::{ApiBackend, EventLoop, Stage};
use ae_net::Net;

use super::cell::TaskError;
use super::executor::{Executor, ScheduleState, UnhandledPanic};
use crate::context::interface::{LoopCallback, LoopContext};
use crate::context::{budget, current};

type OnPanic<S, B> = Rc<dyn Fn(&mut EventLoop<S, B>, &mut S, TaskError)>;

/// The loop extension that owns the executor, so that dropping the loop drops its tasks.
pub(super) struct TaskExtension<S, B: ApiBackend> {
    executor: Option<Rc<Executor>>,
    pub(super) on_panic: Option<OnPanic<S, B>>,
}

impl<S, B: ApiBackend> Default for TaskExtension<S, B> {
    fn default() -> Self {
        Self { executor: None, on_panic: None }
    }
}

impl<S, B: ApiBackend> Drop for TaskExtension<S, B> {
    fn drop(&mut self) {
        if let Some(executor) = &self.executor {
            executor.close();
        }
    }
}

#[inline]
pub(super) fn get_executor<S: 'static, B: ApiBackend>(el: &mut EventLoop<S, B>) -> &Rc<Executor> {
    if el.extension::<TaskExtension<S, B>>().executor.is_none() {
        install_executor(el);
    }
    el.extension::<TaskExtension<S, B>>().executor.as_ref().expect("the executor is installed")
}

#[cold]
fn install_executor<S: 'static, B: ApiBackend>(el: &mut EventLoop<S, B>) {
    let handle = el.handle();
    let post = move |callback: LoopCallback| {
        // The send fails only if the loop has been dropped, together with all that the callback could act on.
        _ = handle.post(|el, state| {
            let executor = schedule_tasks(el).clone();
            callback(&mut LoopContext { el, state, loop_handle: &executor.loop_handle });
        });
    };
    let executor = Executor::new(Box::new(post), el.has_virtual_time());
    el.extension::<TaskExtension<S, B>>().executor = Some(executor);
    el.set_executor(ae_net::Executor {
        schedule: |el| _ = schedule_tasks(el),
        run: run_tasks_early,
    });
}

/// Schedules a run of the tasks. A callback calls this before it wakes a task, so that the waker need not post.
#[inline]
pub(crate) fn schedule_tasks<S: 'static, B: ApiBackend>(el: &mut EventLoop<S, B>) -> &Rc<Executor> {
    if let ScheduleState::Idle | ScheduleState::Posted = get_executor(el).schedule_state.get() {
        get_executor(el).schedule_state.set(ScheduleState::Scheduled);
        el.defer_to(Stage::AfterTimers, run_scheduled_tasks);
    }
    get_executor(el)
}

/// Runs the tasks at the end of an iteration.
fn run_scheduled_tasks<S: 'static, B: ApiBackend>(el: &mut EventLoop<S, B>, state: &mut S) {
    if get_executor(el).has_yielded_early.take() {
        el.defer_to(Stage::AfterTimers, run_scheduled_tasks);
    } else {
        run_tasks(el, state);
    }
}

/// Runs the tasks after a batch of reads. Once a task has yielded, the next run has to wait for the next iteration.
fn run_tasks_early<S: 'static, B: ApiBackend>(el: &mut EventLoop<S, B>, state: &mut S) {
    let executor = Rc::clone(get_executor(el));
    if executor.schedule_state.get() != ScheduleState::Scheduled || executor.has_yielded_early.get()
    {
        return;
    }
    executor.schedule_state.set(ScheduleState::Running);
    let mut el = DropGuard::new(el, |el| {
        executor.schedule_state.set(ScheduleState::Scheduled);
        // An iteration that a task has nested may have consumed the scheduled run.
        if executor.has_missed_run.take() {
            el.defer_to(Stage::AfterTimers, run_scheduled_tasks);
        }
    });
    let has_yielded = poll_tasks(&mut el, state, &executor);
    executor.has_yielded_early.set(has_yielded);
}

pub(super) fn run_tasks<S: 'static, B: ApiBackend>(el: &mut EventLoop<S, B>, state: &mut S) {
    let executor = Rc::clone(get_executor(el));
    // An iteration that a task nests in `with` runs no task.
    if executor.schedule_state.replace(ScheduleState::Running) == ScheduleState::Running {
        executor.has_missed_run.set(true);
        return;
    }
    let mut el = DropGuard::new(el, |el| {
        executor.schedule_state.set(ScheduleState::Idle);
        if executor.has_work() {
            schedule_tasks(el);
        }
    });
    poll_tasks(&mut el, state, &executor);
}

/// Returns `true` if a task has yielded.
#[inline(always)]
fn poll_tasks<S: 'static, B: ApiBackend>(
    el: &mut EventLoop<S, B>,
    state: &mut S,
    executor: &Executor,
) -> bool {
    let context = &mut LoopContext { el, state, loop_handle: &executor.loop_handle };
    let has_yielded = current::enter_context(context, || {
        executor.poll_woken();
        budget::has_yielded()
    });
    while let Some(panic) = executor.take_panic() {
        report_panic(el, state, panic);
    }
    has_yielded
}

#[cold]
fn report_panic<S: 'static, B: ApiBackend>(
    el: &mut EventLoop<S, B>,
    state: &mut S,
    panic: UnhandledPanic,
) {
    if let Some(on_panic) = el.extension::<TaskExtension<S, B>>().on_panic.clone() {
        on_panic(el, state, TaskError::from_panic(panic.payload));
    } else if !panic.is_isolated && !el.isolates_panics() {
        panic::resume_unwind(panic.payload);
    }
}
