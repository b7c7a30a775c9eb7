//! Access to a loop from other threads.

use std::fmt;
use std::sync::Arc;

use ae_backend::ApiBackend;

use super::mailbox::SendError;
use super::{HandleShared, box_callback};
use crate::event_loop::EventLoop;
use crate::selection::DefaultBackend;

/// Wakes, stops or posts to a loop. It is `Clone`, `Send` and `Sync`, and may outlive the loop.
///
/// ```
/// let mut el = ae_core::EventLoop::<u32>::unbounded()?;
/// let handle = el.handle();
/// std::thread::spawn(move || {
///     let answer = 6 * 7; // Work that would block the loop.
///     handle.post(move |_, result| *result = answer).unwrap();
///     handle.stop();
/// });
/// let mut result = 0;
/// el.run(&mut result)?;
/// assert_eq!(result, 42);
/// # Ok::<(), ae_core::Error>(())
/// ```
#[doc(alias = "Waker", alias = "uv_async_t")]
pub struct Handle<S = (), B: ApiBackend = DefaultBackend>(Arc<HandleShared<S, B>>);

impl<S, B: ApiBackend> Handle<S, B> {
    /// Interrupts the loop's current sleep, or its next one if it is awake. It is async-signal-safe.
    pub fn wake(&self) {
        self.0.waker.wake();
    }

    /// Stops the loop after it has handled everything that this thread has posted or sent to it. If the
    /// loop is not running, the request applies to its next [`run`](EventLoop::run).
    pub fn stop(&self) {
        // The post fails only if the loop has been dropped.
        _ = self.post(|el, _| el.iteration.request_remote_stop());
    }

    /// Runs `callback` on the loop's thread. Callbacks posted by one thread run in FIFO order.
    ///
    /// The queue is unbounded; for back-pressure use a [bounded channel](EventLoop::bounded_channel).
    /// A closure of up to 24 bytes needs no allocation. Callbacks that are still queued when the loop is
    /// dropped are dropped with it.
    ///
    /// # Errors
    /// The loop has been dropped. The error contains `callback`.
    #[doc(alias = "call_soon_threadsafe")]
    pub fn post<F>(&self, callback: F) -> Result<(), SendError<F>>
    where
        F: FnOnce(&mut EventLoop<S, B>, &mut S) + Send + 'static,
    {
        self.0.posts.try_push(callback, box_callback, || self.wake())
    }
}

impl<S, B: ApiBackend> Clone for Handle<S, B> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<S, B: ApiBackend> fmt::Debug for Handle<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}

impl<S, B: ApiBackend> EventLoop<S, B> {
    /// Returns a handle through which other threads can wake, stop or post to this loop.
    pub fn handle(&mut self) -> Handle<S, B> {
        self.remote.is_waker_shared = true;
        Handle(Arc::clone(&self.remote.shared))
    }
}
