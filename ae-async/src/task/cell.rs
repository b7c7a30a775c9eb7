//! A task's future, and then its output, in one allocation.

use std::any::Any;
use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, ready};
use std::{fmt, io};

pub(super) type PanicPayload = Box<dyn Any + Send>;

pub(super) trait AnyTaskCell {
    /// Drops the future once it is ready.
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()>;

    /// Moves the output into `destination`, which is an `Option` of the output's type.
    fn take_output(self: Pin<&mut Self>, destination: &mut dyn Any);
}

pin_project_lite::pin_project! {
    #[project = TaskCellProjection]
    pub(super) enum TaskCell<F: Future> {
        Running { #[pin] future: F },
        Done { output: Option<F::Output> },
    }
}

impl<F: Future<Output: 'static>> AnyTaskCell for TaskCell<F> {
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if let TaskCellProjection::Running { future } = self.as_mut().project() {
            let output = Some(ready!(future.poll(cx)));
            self.set(Self::Done { output });
        }
        Poll::Ready(())
    }

    fn take_output(self: Pin<&mut Self>, destination: &mut dyn Any) {
        if let TaskCellProjection::Done { output } = self.project()
            && let Some(destination) = destination.downcast_mut()
        {
            *destination = output.take();
        }
    }
}

/// The error of a task that has panicked or has been cancelled. `?` converts it into an `io::Error`.
#[derive(Debug)]
#[doc(alias = "JoinError")]
pub struct TaskError(
    /// `None` if the task was cancelled. The mutex only makes the error `Sync`.
    Option<Box<Mutex<PanicPayload>>>,
);

impl TaskError {
    pub(super) const CANCELLED: Self = Self(None);

    pub(super) fn from_panic(payload: PanicPayload) -> Self {
        Self(Some(Box::new(payload.into())))
    }

    /// Returns `true` if the task was cancelled, or dropped with its loop.
    #[must_use]
    pub fn is_cancelled(&self) -> bool {
        self.0.is_none()
    }

    /// Returns the panic payload, for `std::panic::resume_unwind`, or `None` if the task was cancelled.
    #[must_use]
    pub fn into_panic(self) -> Option<Box<dyn Any + Send>> {
        self.0.map(|payload| payload.into_inner().unwrap_or_else(PoisonError::into_inner))
    }
}

impl fmt::Display for TaskError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(payload) = &self.0 else { return f.write_str("the task was cancelled") };
        let payload = payload.lock().unwrap_or_else(PoisonError::into_inner);
        let message = if let Some(message) = payload.downcast_ref::<String>() {
            message.as_str()
        } else if let Some(message) = payload.downcast_ref::<&str>() {
            message
        } else {
            "no message"
        };
        write!(f, "the task panicked: {message}")
    }
}

impl std::error::Error for TaskError {}

impl From<TaskError> for io::Error {
    fn from(error: TaskError) -> Self {
        Self::other(error)
    }
}
