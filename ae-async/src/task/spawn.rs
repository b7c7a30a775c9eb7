//! Spawns tasks, and gives them access to the loop.

use std::cell::Cell;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::mem::DropGuard;
use std::rc::Rc;
use std::task::Poll;
use std::{fmt, panic};

use ae_core::{ApiBackend, DefaultBackend, EventLoop, Flags, NeedsBackend};
use ae_net::Net;

use super::cell::TaskError;
use super::executor::{ScheduleState, ShutdownState, with_executor};
use super::join::JoinHandle;
use super::schedule::{TaskExtension, get_executor, run_tasks, schedule_tasks};
use crate::context::budget;
use crate::context::current::{self, LoopAccessError};

mod sealed {
    pub trait Sealed {}
    impl<S, B: ae_core::ApiBackend> Sealed for ae_core::EventLoop<S, B> {}
}

/// Adds tasks to [`EventLoop`].
pub trait Spawn<S, B: ApiBackend>: sealed::Sealed {
    /// Starts a task, which is first polled at the end of this iteration or the next. `create_future` returns its
    /// future, which need not be `Send`.
    ///
    /// ```
    /// use ae_async::Spawn;
    ///
    /// let mut el = ae_core::EventLoop::<u32>::unbounded()?;
    /// el.spawn(|task| async move {
    ///     ae_async::yield_now().await;
    ///     task.with(|el, count| {
    ///         *count += 1;
    ///         el.stop();
    ///     });
    /// });
    /// let mut count = 0;
    /// el.run(&mut count)?;
    /// assert_eq!(count, 1);
    /// # Ok::<(), ae_core::Error>(())
    /// ```
    fn spawn<F: Future<Output: 'static> + 'static>(
        &mut self,
        create_future: impl FnOnce(Task<S, B>) -> F,
    ) -> JoinHandle<F::Output>;

    /// Spawns a task, and runs the loop until the task has finished, even if the loop is stopped. Before it returns,
    /// it passes the output that streams have queued to the kernel, for as long as their peers make progress.
    ///
    /// # Errors
    /// As [`EventLoop::run`]. The task is then cancelled.
    ///
    /// # Panics
    /// The task panics or is cancelled, or this is called from one of the loop's tasks.
    fn block_on<F: Future<Output: 'static> + 'static>(
        &mut self,
        state: &mut S,
        create_future: impl FnOnce(Task<S, B>) -> F,
    ) -> ae_core::Result<F::Output>;

    /// Sets the `callback` for the panics of tasks whose handles have been dropped. Without one they unwind from
    /// [`run`](EventLoop::run), as a callback's do, and the loop can be run again. The tasks of a
    /// [`service`](crate::service) or of a worker never unwind it.
    fn on_task_panic(&mut self, callback: impl Fn(&mut Self, &mut S, TaskError) + 'static);

    /// Drops all tasks immediately, with access to the loop and its state. Dropping the loop gives them no access.
    ///
    /// # Panics
    /// It is called from one of the loop's tasks.
    fn cancel_tasks(&mut self, state: &mut S);
}

impl<S: 'static, B: ApiBackend> Spawn<S, B> for EventLoop<S, B> {
    #[inline]
    fn spawn<F: Future<Output: 'static> + 'static>(
        &mut self,
        create_future: impl FnOnce(Task<S, B>) -> F,
    ) -> JoinHandle<F::Output> {
        let executor = Rc::clone(schedule_tasks(self));
        let future = create_future(Task { loop_id: executor.loop_handle.id, types: PhantomData });
        JoinHandle::spawn(executor, future)
    }

    #[track_caller]
    fn block_on<F: Future<Output: 'static> + 'static>(
        &mut self,
        state: &mut S,
        create_future: impl FnOnce(Task<S, B>) -> F,
    ) -> ae_core::Result<F::Output> {
        assert_outside_task(self, "block_on");
        let executor = Rc::clone(get_executor(self));
        if executor.shutdown_state.replace(ShutdownState::Awaited) != ShutdownState::Awaited {
            let shared_executor = Rc::clone(&executor);
            self.when_shutting_down(move |_, _| {
                shared_executor.shutdown_state.set(ShutdownState::Started)
            });
        }

        executor.is_blocking.set(true);
        let _blocking_guard = DropGuard::new((), |()| executor.is_blocking.set(false));
        let mut handle = DropGuard::new(self.spawn(create_future), |handle| handle.cancel());
        self.run_until(state, |_, _| handle.has_ended())?;
        let result = handle.try_take().expect("the task has finished");

        self.begin_drain();
        // One iteration in any case, for the FINs of dropped streams and for datagrams.
        self.process_events(state, Flags::FULL_TURN | Flags::DONT_WAIT)?;
        while self.is_draining() {
            self.process_events(state, Flags::FULL_TURN)?;
        }

        match result.map_err(TaskError::into_panic) {
            Ok(output) => Ok(output),
            Err(Some(payload)) => panic::resume_unwind(payload),
            Err(None) => panic!("the task of `block_on` was cancelled"),
        }
    }

    fn on_task_panic(&mut self, callback: impl Fn(&mut Self, &mut S, TaskError) + 'static) {
        self.extension::<TaskExtension<S, B>>().on_panic = Some(Rc::new(callback));
    }

    #[track_caller]
    fn cancel_tasks(&mut self, state: &mut S) {
        assert_outside_task(self, "cancel_tasks");
        while get_executor(self).cancel_all() {
            run_tasks(self, state);
        }
    }
}

#[track_caller]
fn assert_outside_task<S: 'static, B: ApiBackend>(el: &mut EventLoop<S, B>, method_name: &str) {
    assert!(
        get_executor(el).schedule_state.get() != ScheduleState::Running,
        "a task cannot call `{method_name}` on its own loop"
    );
}

/// A task's handle to its loop and to the state `S`. Copy it into any task of that loop.
pub struct Task<S = (), B: ApiBackend = DefaultBackend> {
    loop_id: u64,
    types: PhantomData<fn(S, B)>,
}

impl<S: 'static, B: ApiBackend> Task<S, B> {
    /// Calls `body` with the loop and its state, as a callback receives them.
    ///
    /// # Panics
    /// [`try_with`](Self::try_with) would fail.
    #[inline]
    #[track_caller]
    pub fn with<R>(self, body: impl FnOnce(&mut EventLoop<S, B>, &mut S) -> R) -> R {
        current::expect_context("`Task::with`", self.try_with(body))
    }

    /// As [`with`](Self::with), for a `Drop` that may run when the loop is being dropped itself.
    ///
    /// # Errors
    /// It is called outside the tasks of its loop, or inside `with`.
    #[inline]
    pub fn try_with<R>(
        self,
        body: impl FnOnce(&mut EventLoop<S, B>, &mut S) -> R,
    ) -> Result<R, LoopAccessError> {
        current::with_loop_of(self.loop_id, |context| {
            let (el, state) = context.as_any_parts();
            let el = el.downcast_mut().expect("the loop is an `EventLoop<S, B>`");
            let state = state.downcast_mut().expect("the state is an `S`");
            body(el, state)
        })
    }
}

// Not derived, because that would require the same traits of `S` and `B`.
impl<S, B: ApiBackend> Copy for Task<S, B> {}
impl<S, B: ApiBackend> Clone for Task<S, B> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<S, B: ApiBackend> fmt::Debug for Task<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").finish_non_exhaustive()
    }
}

/// Starts a task on the loop of the current task.
///
/// ```
/// let answer = ae_async::run(async { ae_async::spawn(async { 6 * 7 }).await });
/// assert_eq!(answer.unwrap(), 42);
/// ```
///
/// # Panics
/// It is called outside a task or inside `with`. Use the loop's [`spawn`](Spawn::spawn) there.
#[inline]
#[track_caller]
#[doc(alias = "spawn_local")]
pub fn spawn<F: Future<Output: 'static> + 'static>(future: F) -> JoinHandle<F::Output> {
    let executor = current::with_loop(|el| with_executor(el.loop_handle(), Rc::clone))
        .ok()
        .flatten()
        .expect("`spawn` must be called in a task; in a callback, use `el.spawn`");
    JoinHandle::spawn(executor, future)
}

/// Lets the loop run an iteration. A long computation should call it periodically.
///
/// # Cancel safety
/// It is cancel safe, since it has no state to lose.
pub async fn yield_now() {
    let mut has_yielded = false;
    poll_fn(|cx| {
        if has_yielded {
            return Poll::Ready(());
        }
        has_yielded = true;
        budget::yield_to_loop(cx)
    })
    .await;
}

/// Runs `main` on a new loop, and returns its output.
///
/// Before it returns, it waits for a [`shutdown`](crate::shutdown) that is in progress, drops the other
/// tasks, and passes queued output to the kernel for as long as its peers create_future progress.
///
/// ```
/// fn main() -> std::io::Result<()> {
///     ae_async::run(async {
///         let listener = ae_async::listen("127.0.0.1:0")?;
///         println!("listening on {}", listener.address());
///         Ok(())
///     })
/// }
/// ```
///
/// # Panics
/// The loop cannot be created or run, or `main` panics. The first panic of a detached task is resumed too, but only
/// after the loop has exited, so that it does not abort the other tasks.
#[track_caller]
pub fn run<T: NeedsBackend + 'static>(main: impl Future<Output = T> + 'static) -> T {
    let first_panic = Rc::new(Cell::new(None));
    let result = run_on_new_loop(main, Rc::clone(&first_panic));
    if let Some(payload) = first_panic.take().and_then(TaskError::into_panic) {
        panic::resume_unwind(payload);
    }
    match result {
        Ok(output) => output,
        Err(error) => panic!("the event loop has failed: {error}"),
    }
}

/// Stores the first panic of a detached task in `first_panic`.
fn run_on_new_loop<T: NeedsBackend + 'static>(
    main: impl Future<Output = T> + 'static,
    first_panic: Rc<Cell<Option<TaskError>>>,
) -> ae_core::Result<T> {
    let mut el = EventLoop::<()>::with_backend(usize::MAX)?;
    el.on_task_panic(move |_, (), error| {
        let first_error = first_panic.take().unwrap_or(error);
        first_panic.set(Some(first_error));
    });
    let output = el.block_on(&mut (), |_| main)?;
    finish_shutdown(&mut el)?;

    el.cancel_tasks(&mut ());
    el.shutdown_after_output();
    finish_shutdown(&mut el)?;
    Ok(output)
}

fn finish_shutdown(el: &mut EventLoop<()>) -> ae_core::Result<()> {
    while el.is_shutting_down() {
        el.run(&mut ())?;
    }
    Ok(())
}
