//! The handle of a task.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use super::cell::TaskError;
use super::executor::Executor;

/// Awaits or cancels a task. Dropping the handle detaches the task, which continues to run.
///
/// ```
/// ae_async::run(async {
///     let handle = ae_async::spawn(std::future::pending::<()>());
///     handle.cancel();
///     assert!(handle.await.unwrap_err().is_cancelled());
/// });
/// ```
///
/// # Cancel safety
/// Awaiting `&mut handle` is cancel safe: the result stays available to a later await. Dropping the handle itself does
/// not cancel the task. Its output is then discarded, and its panic goes to
/// [`on_task_panic`](crate::Spawn::on_task_panic).
pub struct JoinHandle<T> {
    executor: Rc<Executor>,
    /// `None` once the result has been taken.
    slot: Option<u32>,
    output: PhantomData<fn() -> T>,
}

impl<T: 'static> JoinHandle<T> {
    #[inline]
    pub(super) fn spawn(executor: Rc<Executor>, future: impl Future<Output = T> + 'static) -> Self {
        let slot = executor.spawn(future);
        Self { executor, slot: Some(slot), output: PhantomData }
    }

    /// Detaches a task that has not been polled yet, and keeps its panic from unwinding the loop.
    pub(crate) fn isolate_panic(self) {
        if let Some(slot) = self.slot {
            self.executor.isolate_panic(slot);
        }
    }

    /// Drops the task's future when the loop next runs tasks. A task that has finished keeps its output.
    #[doc(alias = "abort")]
    pub fn cancel(&self) {
        if let Some(slot) = self.slot {
            self.executor.cancel(slot);
        }
    }

    /// Returns `true` if the task is finished: it has completed, panicked or been dropped.
    #[must_use]
    #[doc(alias = "is_finished")]
    pub fn has_ended(&self) -> bool {
        self.slot.is_none_or(|slot| self.executor.is_finished(slot))
    }

    /// Takes the task's result without awaiting it, as a callback must. Returns `None` if the task has not finished,
    /// or if the result has been taken.
    pub fn try_take(&mut self) -> Option<Result<T, TaskError>> {
        let slot = self.slot.take_if(|slot| self.executor.is_finished(*slot))?;
        let result = self.executor.take_result(slot).map(|mut cell| {
            let mut output: Option<T> = None;
            cell.as_mut().take_output(&mut output);
            output.expect("the cell of a completed task holds its output")
        });
        Some(result)
    }
}

impl<T: 'static> Future for JoinHandle<T> {
    type Output = Result<T, TaskError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let slot = self.slot.expect("`JoinHandle` was polled after its result had been taken");
        if let Some(result) = self.try_take() {
            return Poll::Ready(result);
        }
        self.executor.set_join_waker(slot, cx.waker().clone());
        Poll::Pending
    }
}

impl<T> Drop for JoinHandle<T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(slot) = self.slot {
            self.executor.detach(slot);
        }
    }
}

impl<T> fmt::Debug for JoinHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinHandle").finish_non_exhaustive()
    }
}
