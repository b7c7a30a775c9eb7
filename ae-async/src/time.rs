//! Sleeps, timeouts and intervals. They use the loop's timers, so virtual and simulated time apply to them.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;
use std::{fmt, io, ptr};

use ae_core::{Time, TimerId};

use crate::context::budget;
use crate::context::current::{self, LoopAccessError};
use crate::context::interface::{AnyLoop, LoopHandle};

/// Returns the current time on the clock of this task's loop.
///
/// # Panics
/// It is called outside a task or inside `with`.
#[must_use]
#[track_caller]
pub fn now() -> Time {
    current::expect_context("`now`", current::with_loop(|el| el.read_clock()))
}

/// Waits until `duration` has elapsed since this call. A sleep created outside a task counts from its first poll.
///
/// ```
/// use std::time::Duration;
///
/// ae_async::run(async {
///     let start = ae_async::now();
///     ae_async::sleep(Duration::from_millis(2)).await;
///     assert!(ae_async::now() - start >= Duration::from_millis(2));
/// });
/// ```
///
/// # Cancel safety
/// It is cancel safe. Dropping the future deletes its timer.
#[inline]
#[doc(alias = "setTimeout", alias = "delay")]
pub fn sleep(duration: Duration) -> Sleep {
    let deadline = match current::with_loop(|el| el.read_clock()) {
        Ok(now) => SleepDeadline::At(now + duration),
        Err(_) => SleepDeadline::After(duration),
    };
    Sleep { deadline, timer: None }
}

/// Waits until the loop's clock has reached `deadline`.
///
/// # Cancel safety
/// It is cancel safe. Dropping the future deletes its timer.
pub fn sleep_until(deadline: Time) -> Sleep {
    Sleep { deadline: SleepDeadline::At(deadline), timer: None }
}

/// The future of [`sleep`] and [`sleep_until`].
///
/// # Cancel safety
/// Awaiting `&mut sleep` is cancel safe: a later await has the same deadline. Dropping the `Sleep` deletes its timer.
///
/// # Panics
/// It is polled outside the tasks of its loop.
#[derive(Debug)]
#[must_use = "futures do nothing unless they are awaited"]
pub struct Sleep {
    deadline: SleepDeadline,
    timer: Option<Timer>,
}

#[derive(Clone, Copy, Debug)]
enum SleepDeadline {
    At(Time),
    After(Duration),
}

#[derive(Debug)]
struct Timer {
    loop_handle: Arc<LoopHandle>,
    id: TimerId,
    waker_id: WakerId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum WakerId {
    /// The task in this slot. Avoiding a clone of its waker saves a sixth of the `task-timeout` benchmark's time.
    Task(u32),
    /// The data and vtable addresses of another waker, of which the loop holds a clone.
    Other(usize, usize),
}

impl WakerId {
    #[inline]
    fn from_waker(waker: &Waker) -> Self {
        match budget::get_task_slot(waker) {
            Some(slot) => Self::Task(slot),
            None => Self::Other(waker.data().addr(), ptr::from_ref(waker.vtable()).addr()),
        }
    }
}

impl Sleep {
    /// Sets a new `deadline`, even if the sleep has completed. The sleep must then be polled again.
    pub fn reset(&mut self, deadline: Time) {
        *self = sleep_until(deadline);
    }

    /// Returns `true` if the deadline has passed, and otherwise arms a timer that wakes `waker`.
    #[inline]
    fn check_deadline(&mut self, el: &mut dyn AnyLoop, waker: &Waker) -> bool {
        let deadline = match self.deadline {
            SleepDeadline::At(deadline) => deadline,
            SleepDeadline::After(duration) => el.read_clock() + duration,
        };
        self.deadline = SleepDeadline::At(deadline);

        let is_expired = deadline <= el.now();
        let waker_id = WakerId::from_waker(waker);
        if let Some(timer) = self.timer.take_if(|timer| is_expired || timer.waker_id != waker_id) {
            el.delete_time_event(timer.id);
        }

        if !is_expired && self.timer.is_none() {
            let id = match waker_id {
                WakerId::Task(slot) => el.wake_task_at(deadline, slot),
                WakerId::Other(..) => el.wake_at(deadline, waker.clone()),
            };
            self.timer = Some(Timer { loop_handle: Arc::clone(el.loop_handle()), id, waker_id });
        }
        is_expired
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let had_timer = self.timer.is_some();
        let loop_id = match &self.timer {
            Some(timer) => Some(timer.loop_handle.id),
            None => current::get_loop_id(),
        };
        let result = match loop_id {
            Some(id) => current::with_loop_of(id, |el| self.check_deadline(el, cx.waker())),
            None => Err(LoopAccessError),
        };
        let is_expired = current::expect_context("`Sleep::poll`", result);
        if !is_expired {
            return Poll::Pending;
        }
        // A timer that has fired completes regardless of the budget, so that a timeout cannot be starved.
        if had_timer { Poll::Ready(()) } else { budget::poll_with_budget(cx, |_| Poll::Ready(())) }
    }
}

impl Drop for Sleep {
    #[inline]
    fn drop(&mut self) {
        if let Some(Timer { ref loop_handle, id, .. }) = self.timer {
            loop_handle.run_or_post(move |el| el.delete_time_event(id));
        }
    }
}

/// Awaits `future`, and fails with [`TimedOut`] once `duration` has elapsed. `future` is polled first, so its output
/// takes precedence over an expired deadline.
///
/// ```
/// use std::time::Duration;
///
/// let never = std::future::pending::<()>();
/// assert!(ae_async::run(ae_async::timeout(Duration::from_millis(1), never)).is_err());
/// ```
///
/// # Cancel safety
/// It is cancel safe if `future` is. Dropping it drops `future` and deletes the timer.
#[inline]
pub fn timeout<F: IntoFuture>(duration: Duration, future: F) -> Timeout<F::IntoFuture> {
    Timeout { future: future.into_future(), sleep: sleep(duration) }
}

/// As [`timeout`], for several steps that share a `deadline`.
///
/// # Cancel safety
/// It is cancel safe if `future` is. Dropping it drops `future` and deletes the timer.
pub fn timeout_at<F: IntoFuture>(deadline: Time, future: F) -> Timeout<F::IntoFuture> {
    Timeout { future: future.into_future(), sleep: sleep_until(deadline) }
}

pin_project_lite::pin_project! {
    /// The future of [`timeout`] and [`timeout_at`].
    ///
    /// # Cancel safety
    /// It is cancel safe if `F` is. Dropping it drops the inner future and deletes the timer.
    #[derive(Debug)]
    #[must_use = "futures do nothing unless they are awaited"]
    pub struct Timeout<F> {
        #[pin]
        future: F,
        sleep: Sleep,
    }
}

impl<F: Future> Future for Timeout<F> {
    type Output = Result<F::Output, TimedOut>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        match this.future.poll(cx) {
            Poll::Ready(output) => Poll::Ready(Ok(output)),
            Poll::Pending => Pin::new(this.sleep).poll(cx).map(|()| Err(TimedOut)),
        }
    }
}

/// The error of a [`timeout`] that has expired. `?` converts it into an `io::Error` of the kind `TimedOut`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "Elapsed")]
pub struct TimedOut;

impl fmt::Display for TimedOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the timeout has expired")
    }
}

impl std::error::Error for TimedOut {}

impl From<TimedOut> for io::Error {
    fn from(error: TimedOut) -> Self {
        Self::new(io::ErrorKind::TimedOut, error)
    }
}

/// Creates an interval that ticks once per `period`, starting one period after this call. It does not drift, and
/// missed ticks are coalesced into one.
///
/// ```
/// ae_async::run(async {
///     let mut ticker = ae_async::interval(std::time::Duration::from_millis(1));
///     assert!(ticker.tick().await < ticker.tick().await);
/// });
/// ```
///
/// # Panics
/// `period` is zero.
#[track_caller]
#[doc(alias = "setInterval")]
pub fn interval(period: Duration) -> Interval {
    assert!(!period.is_zero(), "the `period` of an interval cannot be zero");
    Interval { period, next_tick: sleep(period) }
}

/// A periodic timer, created by [`interval`].
#[derive(Debug)]
#[must_use]
pub struct Interval {
    period: Duration,
    next_tick: Sleep,
}

impl Interval {
    /// Waits for the next tick, and returns the time at which it was due.
    ///
    /// # Cancel safety
    /// It is cancel safe: a cancelled call has consumed no tick.
    pub async fn tick(&mut self) -> Time {
        poll_fn(|cx| self.poll_tick(cx)).await
    }

    /// As [`tick`](Self::tick), for implementations of `Future` or `Stream`.
    pub fn poll_tick(&mut self, cx: &mut Context<'_>) -> Poll<Time> {
        ready!(Pin::new(&mut self.next_tick).poll(cx));
        let SleepDeadline::At(due_time) = self.next_tick.deadline else {
            unreachable!("a polled sleep has an absolute deadline")
        };

        let now = now();
        let lateness = now - due_time;
        let phase = Duration::from_nanos_u128(lateness.as_nanos() % self.period.as_nanos());
        self.next_tick.reset(now + (self.period - phase));
        Poll::Ready(due_time)
    }
}
