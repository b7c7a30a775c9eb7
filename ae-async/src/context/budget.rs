//! The task that is being polled, and its fairness budget.
//!
//! A task whose operations always complete at once must still let the loop run. Only completed operations are
//! charged, so a task can wait for any number of futures.

use std::cell::Cell;
use std::task::{Context, Poll, Waker, ready};

/// The operations that one poll of a task may complete before it has to yield.
const INITIAL_BUDGET: u32 = 1024;

/// The budget of a task after one of its futures has yielded, so that its other futures do not starve.
const REFILL_BUDGET: u32 = 16;

/// The limit on refills in one poll. A loop over a race of ready futures would otherwise never yield.
const MAX_REFILLS: u32 = 64;

/// A transfer counts as one more operation for each this many bytes.
const BYTES_PER_OPERATION: usize = 1024;

/// A flush is a system call, so it counts as this many more operations.
const FLUSH_OPERATION_COUNT: u32 = 6;

#[derive(Clone, Copy)]
pub(super) struct PollState {
    task_slot: u32,
    /// The address of the data of the task's waker, or 0 outside a task.
    waker_address: usize,
    budget: u32,
    refill_count: u32,
}

thread_local! {
    static POLL_STATE: Cell<PollState> =
        const { Cell::new(PollState { task_slot: 0, waker_address: 0, budget: INITIAL_BUDGET, refill_count: 0 }) };
    /// A task has woken itself so that the loop runs an iteration.
    static HAS_YIELDED: Cell<bool> = const { Cell::new(false) };
}

/// Saves the state of an enclosing executor, for [`restore_state`].
pub(super) fn take_state() -> (PollState, bool) {
    (POLL_STATE.get(), HAS_YIELDED.take())
}

pub(super) fn restore_state((poll_state, has_yielded): (PollState, bool)) {
    POLL_STATE.set(poll_state);
    HAS_YIELDED.set(has_yielded);
}

#[inline]
pub(crate) fn begin_poll(task_slot: u32, waker: &Waker) {
    let waker_address = waker.data().addr();
    POLL_STATE.set(PollState { task_slot, waker_address, budget: INITIAL_BUDGET, refill_count: 0 });
}

/// Returns the slot of the task that is being polled, if `waker` is that task's waker.
#[inline]
pub(crate) fn get_task_slot(waker: &Waker) -> Option<u32> {
    let state = POLL_STATE.get();
    (waker.data().addr() == state.waker_address).then_some(state.task_slot)
}

/// Returns the slot of the task that is being polled. It is meaningless outside a task.
#[cfg(feature = "hyper")]
#[inline]
pub(crate) fn get_current_task_slot() -> u32 {
    POLL_STATE.get().task_slot
}

#[inline]
pub(crate) fn has_yielded() -> bool {
    HAS_YIELDED.get()
}

pub(crate) fn yield_to_loop(cx: &Context<'_>) -> Poll<()> {
    HAS_YIELDED.set(true);
    cx.waker().wake_by_ref();
    Poll::Pending
}

/// Polls `operation` if the task has budget left, and charges it if it completes.
#[inline]
pub(crate) fn poll_with_budget<T>(
    cx: &mut Context<'_>,
    operation: impl FnOnce(&mut Context<'_>) -> Poll<T>,
) -> Poll<T> {
    if POLL_STATE.get().budget == 0 {
        ready!(handle_exhausted_budget(cx));
    }
    let output = ready!(operation(cx));
    charge(1);
    Poll::Ready(output)
}

#[cold]
fn handle_exhausted_budget(cx: &Context<'_>) -> Poll<()> {
    let mut state = POLL_STATE.get();
    if state.waker_address == 0 {
        return Poll::Ready(());
    }
    if state.refill_count < MAX_REFILLS {
        state.refill_count += 1;
        state.budget = REFILL_BUDGET;
        POLL_STATE.set(state);
    }
    yield_to_loop(cx)
}

#[inline]
pub(crate) fn charge_bytes(len: usize) {
    if len >= BYTES_PER_OPERATION {
        charge((len / BYTES_PER_OPERATION).try_into().unwrap_or(u32::MAX));
    }
}

#[inline]
pub(crate) fn charge_flush() {
    charge(FLUSH_OPERATION_COUNT);
}

#[inline]
fn charge(operation_count: u32) {
    let mut state = POLL_STATE.get();
    state.budget = state.budget.saturating_sub(operation_count);
    POLL_STATE.set(state);
}

/// Awaits `future` under the task's budget.
pub(crate) async fn cooperate<F: Future>(future: F) -> F::Output {
    let mut future = std::pin::pin!(future);
    std::future::poll_fn(|cx| poll_with_budget(cx, |cx| future.as_mut().poll(cx))).await
}
