//! The loop's graceful shutdown, for tasks.

use std::pin::{Pin, pin};
use std::time::Duration;

use futures_lite::future::or;

use crate::context::budget;
use crate::context::current::{self, LoopAccessError};
use crate::task::executor::has_shut_down;

/// Begins a graceful shutdown of this task's loop, as [`Net::shutdown`](ae_net::Net::shutdown) does.
///
/// Listeners close. A read of an accepted stream fails once no input is left, so each task can finish its
/// reply. Reads of outbound streams fail once no other connection is left.
///
/// # Errors
/// It is called outside a task.
#[doc(alias = "graceful_shutdown", alias = "graceful shutdown")]
pub fn shutdown(grace_period: Duration) -> Result<(), LoopAccessError> {
    current::with_loop(|el| el.shutdown(grace_period))
}

/// Waits until a shutdown of this task's loop has begun.
///
/// # Cancel safety
/// It is cancel safe: a later call completes immediately if the shutdown is still in progress.
///
/// # Panics
/// It is awaited outside a task.
pub async fn wait_for_shutdown_start() {
    budget::cooperate(async {}).await;
    let result = current::with_loop(|el| {
        let listener = el.listen_for_shutdown()?;
        if has_shut_down(el.loop_handle()) { None } else { Some(listener) }
    });
    if let Some(listener) = current::expect_context("`wait_for_shutdown_start`", result) {
        listener.await;
    }
}

/// Awaits `future`, and calls `hook` with it if a shutdown begins first. It is for a protocol with its own graceful
/// close, such as `graceful_shutdown` of hyper's connections.
///
/// ```
/// use futures_lite::future::yield_now;
///
/// ae_async::run(async {
///     ae_async::shutdown(std::time::Duration::ZERO)?;
///     ae_async::with_shutdown_hook(yield_now(), |_| println!("shutting down")).await;
///     std::io::Result::Ok(())
/// })?;
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// # Cancel safety
/// It is cancel safe if `future` is. Dropping it drops `future`, and does not call `hook`.
///
/// # Panics
/// It is awaited outside a task.
pub async fn with_shutdown_hook<F: Future>(future: F, hook: impl FnOnce(Pin<&mut F>)) -> F::Output {
    let mut future = pin!(future);
    let shutdown_start = async {
        wait_for_shutdown_start().await;
        None
    };
    if let Some(output) = or(async { Some(future.as_mut().await) }, shutdown_start).await {
        return output;
    }
    hook(future.as_mut());
    future.await
}
