//! While tasks run, a thread-local holds their loop, and one future at a time borrows it.

use std::cell::Cell;
use std::mem::DropGuard;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::{fmt, io, mem};

use ae_net::Driver;

use super::budget;
use super::interface::{AnyLoop, LoopHandle};

/// The loop, with the id of its [`LoopHandle`].
type CurrentLoop = (NonNull<dyn AnyLoop>, u64);

thread_local! {
    /// `None` outside tasks, and while the loop is borrowed.
    static CURRENT_LOOP: Cell<Option<CurrentLoop>> = const { Cell::new(None) };
}

/// An operation was called outside the tasks of its event loop, or inside [`Task::with`](crate::Task::with).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoopAccessError;

impl fmt::Display for LoopAccessError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the operation must run in a task of its ae event loop, and not inside `with`")
    }
}

impl std::error::Error for LoopAccessError {}

impl From<LoopAccessError> for io::Error {
    fn from(error: LoopAccessError) -> Self {
        Self::other(error)
    }
}

#[track_caller]
pub(crate) fn expect_context<T>(operation: &str, result: Result<T, LoopAccessError>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{operation}: {error}"),
    }
}

/// Makes `el` the current loop while `body` runs.
pub(crate) fn enter_context<R>(el: &mut (dyn AnyLoop + '_), body: impl FnOnce() -> R) -> R {
    let id = el.loop_handle().id;
    // SAFETY: this changes only the lifetime. The guard removes the pointer before the original lifetime ends.
    let el =
        unsafe { mem::transmute::<NonNull<dyn AnyLoop + '_>, NonNull<dyn AnyLoop>>(el.into()) };
    let outer_loop = CURRENT_LOOP.replace(Some((el, id)));
    let outer_budget = budget::take_state();
    let _guard = DropGuard::new((outer_loop, outer_budget), |(outer_loop, outer_budget)| {
        CURRENT_LOOP.set(outer_loop);
        budget::restore_state(outer_budget);
    });
    body()
}

/// Calls `body` with the current loop, without checking its id.
#[inline]
pub(crate) fn with_loop<R>(body: impl FnOnce(&mut dyn AnyLoop) -> R) -> Result<R, LoopAccessError> {
    let current = CURRENT_LOOP.take().ok_or(LoopAccessError)?;
    let _guard = DropGuard::new(Some(current), |current| CURRENT_LOOP.set(current));
    let (mut el, _) = current;
    // SAFETY: `enter_context` is running on this thread, and holds the only other reference unused. The pointer is
    // out of its cell meanwhile, so there is no second borrower, and the reference cannot leave `body`.
    Ok(body(unsafe { el.as_mut() }))
}

#[inline]
pub(crate) fn get_loop_id() -> Option<u64> {
    CURRENT_LOOP.get().map(|(_, id)| id)
}

/// Calls `body` with the current loop if its id is `id`.
#[inline]
pub(crate) fn with_loop_of<R>(
    id: u64,
    body: impl FnOnce(&mut dyn AnyLoop) -> R,
) -> Result<R, LoopAccessError> {
    if get_loop_id() == Some(id) { with_loop(body) } else { Err(LoopAccessError) }
}

/// Opens a resource on the current loop, and returns it with that loop's handle.
pub(crate) fn open_resource<T>(
    body: impl FnOnce(&mut dyn AnyLoop) -> io::Result<T>,
) -> io::Result<(Arc<LoopHandle>, T)> {
    with_loop(|el| {
        let resource = body(el)?;
        Ok((Arc::clone(el.loop_handle()), resource))
    })?
}

impl LoopHandle {
    #[inline]
    pub(crate) fn with<R>(
        &self,
        body: impl FnOnce(&mut dyn AnyLoop) -> R,
    ) -> Result<R, LoopAccessError> {
        with_loop_of(self.id, body)
    }

    /// Runs `callback` immediately if this is the current loop, and otherwise posts it.
    #[inline]
    pub(crate) fn run_or_post(&self, callback: impl FnOnce(&mut dyn AnyLoop) + Send + 'static) {
        if get_loop_id() == Some(self.id) {
            _ = with_loop(callback);
        } else {
            (self.post)(Box::new(callback));
        }
    }

    /// Awaits `future`, which only this loop can complete, under the task's budget.
    pub(crate) async fn wait_for<F: Future>(
        &self,
        future: F,
    ) -> Result<F::Output, LoopAccessError> {
        self.with(|_| ())?;
        Ok(budget::cooperate(future).await)
    }

    /// Polls one operation of this loop's driver under the task's budget.
    #[inline]
    pub(crate) fn poll_driver<T>(
        &self,
        cx: &mut Context<'_>,
        operation: impl FnOnce(&mut Driver, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        budget::poll_with_budget(cx, |cx| self.with(|el| operation(el.driver(), cx))?)
    }
}
