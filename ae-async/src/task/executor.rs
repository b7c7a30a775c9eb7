//! One loop's tasks, and the queue of those that have been woken.
//!
//! A waker identifies a slot and not a task, so each slot reuses one waker for all the tasks that it holds, and a
//! stale wake costs at most one spurious poll. No user code runs while the table is borrowed.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::Ready;
use std::mem;
use std::panic::{self, AssertUnwindSafe};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use slab::Slab;

use super::cell::{AnyTaskCell, PanicPayload, TaskCell, TaskError};
use crate::context::budget;
use crate::context::interface::{LoopCallback, LoopHandle};

/// The limit on one iteration's polls of tasks that other tasks wake in it. They then share its system calls.
const MAX_EXTRA_POLLS: usize = 128;

/// A table of up to this many slots never shrinks.
const RETAINED_SLOT_COUNT: usize = 4096;

thread_local! {
    /// The executors of this thread. A waker must be `Send`, so it finds its executor here by index.
    static EXECUTORS: RefCell<Slab<Rc<Executor>>> = const { RefCell::new(Slab::new()) };
}

pub(super) type BoxedTask = Pin<Box<dyn AnyTaskCell>>;
pub(super) type TaskResult = Result<BoxedTask, TaskError>;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Vacant,
    Waiting,
    Polled,
    /// The cell holds the output, for the task's handle.
    Completed,
    /// The cell holds a [`TaskError`] as its output, for the task's handle.
    Failed,
}

/// Every idle connection's task occupies a slot, so its size matters.
#[derive(Default)]
struct Slot {
    phase: Phase,
    /// `None` while the slot is vacant or the task is being polled.
    cell: Option<BoxedTask>,
    waker: Option<Waker>,
    join_waker: Option<Box<Waker>>,
    has_handle: bool,
    is_cancelled: bool,
    is_queued: bool,
    /// The task's panic affects one connection only, and so never unwinds from the loop.
    is_isolated: bool,
}

/// The panic of a task whose handle has been dropped.
pub(super) struct UnhandledPanic {
    pub(super) payload: PanicPayload,
    pub(super) is_isolated: bool,
}

#[derive(Default)]
struct TaskTable {
    slots: Vec<Slot>,
    vacant_indices: Vec<u32>,
    run_queue: VecDeque<u32>,
    /// How many tasks at the back of `run_queue` have been woken together, so that their order is unspecified.
    unordered_count: usize,
    /// The maximum number of tasks since the table last shrank.
    peak_task_count: usize,
}

/// Whether the loop is going to run the tasks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ScheduleState {
    Idle,
    /// The run has been requested with a post, because the loop was not accessible.
    Posted,
    Scheduled,
    Running,
}

/// A shutdown stops the loop, but `block_on` continues. Its tasks must still be able to observe that shutdown.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum ShutdownState {
    #[default]
    Unwatched,
    Awaited,
    Started,
}

pub(crate) fn has_shut_down(loop_handle: &LoopHandle) -> bool {
    with_executor(loop_handle, |executor| {
        executor.is_blocking.get() && executor.shutdown_state.get() == ShutdownState::Started
    })
    .unwrap_or(false)
}

pub(crate) struct Executor {
    pub(crate) loop_handle: Arc<LoopHandle>,
    pub(super) schedule_state: Cell<ScheduleState>,
    /// A task has yielded in a run after a batch of reads, in this iteration.
    pub(super) has_yielded_early: Cell<bool>,
    /// A scheduled run has found the tasks running already.
    pub(super) has_missed_run: Cell<bool>,
    /// Whether `block_on` is in progress.
    pub(super) is_blocking: Cell<bool>,
    pub(super) shutdown_state: Cell<ShutdownState>,
    is_simulated: bool,
    /// The panics that no `JoinHandle` has received.
    panics: RefCell<VecDeque<UnhandledPanic>>,
    table: RefCell<TaskTable>,
}

struct TaskWaker {
    loop_handle: Arc<LoopHandle>,
    slot: u32,
    /// A wake from another thread has been posted, and covers any further one.
    is_posted: AtomicBool,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    #[inline]
    fn wake_by_ref(self: &Arc<Self>) {
        if with_executor(&self.loop_handle, |executor| executor.wake(self.slot)).is_none() {
            self.wake_by_post();
        }
    }
}

impl TaskWaker {
    #[cold]
    fn wake_by_post(self: &Arc<Self>) {
        if !self.is_posted.swap(true, Ordering::AcqRel) {
            let waker = Arc::clone(self);
            (self.loop_handle.post)(Box::new(move |_| {
                waker.is_posted.swap(false, Ordering::AcqRel);
                with_executor(&waker.loop_handle, |executor| executor.wake(waker.slot));
            }));
        }
    }
}

/// Calls `body` with the executor of `loop_handle`. Returns `None` on another thread, or if the loop has been dropped.
#[inline]
pub(super) fn with_executor<R>(
    loop_handle: &LoopHandle,
    body: impl FnOnce(&Rc<Executor>) -> R,
) -> Option<R> {
    let result = EXECUTORS.try_with(|executors| {
        let executors = executors.borrow();
        let executor = executors.get(loop_handle.index)?;
        if executor.loop_handle.id == loop_handle.id { Some(body(executor)) } else { None }
    });
    result.ok().flatten()
}

impl Executor {
    pub(super) fn new(
        post: Box<dyn Fn(LoopCallback) + Send + Sync>,
        is_simulated: bool,
    ) -> Rc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        EXECUTORS.with_borrow_mut(|executors| {
            let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
            let loop_handle = Arc::new(LoopHandle { id, index: executors.vacant_key(), post });
            let executor = Rc::new(Self {
                loop_handle,
                schedule_state: Cell::new(ScheduleState::Idle),
                has_yielded_early: Cell::new(false),
                has_missed_run: Cell::new(false),
                is_blocking: Cell::new(false),
                shutdown_state: Cell::default(),
                is_simulated,
                panics: RefCell::default(),
                table: RefCell::default(),
            });
            executors.insert(Rc::clone(&executor));
            executor
        })
    }

    /// Unregisters the executor, and drops its tasks outside the task context.
    pub(super) fn close(&self) {
        _ = EXECUTORS.try_with(|executors| executors.borrow_mut().remove(self.loop_handle.index));
        self.cancel_all();
        while self.poll_next() {}
    }

    /// Returns the task's slot, which is not reused until the task's handle is released.
    #[inline]
    pub(super) fn spawn(&self, future: impl Future<Output: 'static> + 'static) -> u32 {
        self.insert(Box::pin(TaskCell::Running { future }))
    }

    #[inline]
    fn insert(&self, cell: BoxedTask) -> u32 {
        let table = &mut *self.table.borrow_mut();
        let index = table.vacant_indices.pop().unwrap_or_else(|| table.grow(&self.loop_handle));
        let slot = &mut table.slots[index as usize];
        slot.phase = Phase::Waiting;
        slot.cell = Some(cell);
        slot.has_handle = true;
        slot.is_cancelled = false;
        slot.is_isolated = false;
        table.enqueue(index);
        table.unordered_count = 0;
        index
    }

    #[inline]
    pub(crate) fn wake(&self, index: u32) {
        let mut table = self.table.borrow_mut();
        if table.enqueue(index) && self.is_simulated {
            table.reorder_last_wake(index);
        }
        drop(table);
        self.request_run();
    }

    #[inline]
    fn request_run(&self) {
        if self.schedule_state.get() == ScheduleState::Idle {
            self.schedule_state.set(ScheduleState::Posted);
            (self.loop_handle.post)(Box::new(|_| {}));
        }
    }

    /// The task is dropped instead of being polled again, so that its `Drop` can access the loop.
    pub(super) fn cancel(&self, index: u32) {
        self.table.borrow_mut().slots[index as usize].is_cancelled = true;
        self.wake(index);
    }

    pub(super) fn isolate_panic(&self, index: u32) {
        self.table.borrow_mut().slots[index as usize].is_isolated = true;
    }

    /// Returns `true` if there were any tasks.
    pub(super) fn cancel_all(&self) -> bool {
        let table = &mut *self.table.borrow_mut();
        for index in 0..table.slots.len() {
            if table.slots[index].phase == Phase::Waiting {
                table.slots[index].is_cancelled = true;
                table.enqueue(index as u32);
            }
        }
        !table.run_queue.is_empty()
    }

    pub(super) fn has_work(&self) -> bool {
        !self.table.borrow().run_queue.is_empty() || !self.panics.borrow().is_empty()
    }

    pub(super) fn take_panic(&self) -> Option<UnhandledPanic> {
        self.panics.borrow_mut().pop_front()
    }

    /// Polls each task that has been woken, and up to `MAX_EXTRA_POLLS` of those that they wake.
    pub(super) fn poll_woken(&self) {
        let woken_count = self.table.borrow().run_queue.len();
        for poll_count in 0..woken_count + MAX_EXTRA_POLLS {
            if poll_count >= woken_count && budget::has_yielded() {
                break;
            }
            if !self.poll_next() {
                break;
            }
        }
        self.table.borrow_mut().shrink_if_sparse();
    }

    /// Returns `true` if a task was queued.
    #[inline(always)]
    fn poll_next(&self) -> bool {
        let mut table = self.table.borrow_mut();
        let Some(index) = table.run_queue.pop_front() else { return false };
        table.unordered_count = 0;
        let Some(slot) = table.slots.get_mut(index as usize) else { return true };
        slot.is_queued = false;
        if slot.phase != Phase::Waiting {
            return true;
        }
        slot.phase = Phase::Polled;
        let mut cell = slot.cell.take().expect("a waiting task has its cell");
        let waker = slot.waker.take().expect("the waker is taken only during a poll");
        let is_cancelled = slot.is_cancelled;
        drop(table);

        budget::begin_poll(index, &waker);
        let cx = &mut Context::from_waker(&waker);
        // The future moves in, so that a panic drops it while unwinding, and its streams reset.
        let poll_result = panic::catch_unwind(AssertUnwindSafe(move || {
            if is_cancelled {
                return None;
            }
            let poll = cell.as_mut().poll(cx);
            Some((poll, cell))
        }));

        let mut table = self.table.borrow_mut();
        let slot = &mut table.slots[index as usize];
        slot.waker = Some(waker);
        let result = match poll_result {
            Ok(Some((Poll::Pending, cell))) => {
                slot.phase = Phase::Waiting;
                slot.cell = Some(cell);
                return true;
            }
            Ok(Some((Poll::Ready(()), cell))) => Ok(cell),
            Ok(None) => Err(TaskError::CANCELLED),
            Err(payload) => Err(TaskError::from_panic(payload)),
        };
        if slot.has_handle {
            slot.store_result(result);
            let join_waker = slot.join_waker.take();
            drop(table);
            if let Some(join_waker) = join_waker {
                join_waker.wake();
            }
        } else {
            let is_isolated = slot.is_isolated;
            table.vacate(index);
            drop(table);
            self.discard_result(result, is_isolated);
        }
        true
    }

    #[inline]
    fn discard_result(&self, result: TaskResult, is_isolated: bool) {
        let payload = match result {
            Ok(cell) => panic::catch_unwind(AssertUnwindSafe(|| drop(cell))).err(),
            Err(error) => error.into_panic(),
        };
        if let Some(payload) = payload {
            self.panics.borrow_mut().push_back(UnhandledPanic { payload, is_isolated });
            self.request_run();
        }
    }

    #[inline]
    pub(super) fn is_finished(&self, index: u32) -> bool {
        matches!(self.table.borrow().slots[index as usize].phase, Phase::Completed | Phase::Failed)
    }

    /// Registers `join_waker` to be woken when the task finishes. Returns the previous waker, for the caller to drop.
    pub(super) fn set_join_waker(&self, index: u32, join_waker: Waker) -> Option<Waker> {
        match &mut self.table.borrow_mut().slots[index as usize].join_waker {
            Some(previous) => Some(mem::replace(previous, join_waker)),
            empty => {
                *empty = Some(Box::new(join_waker));
                None
            }
        }
    }

    /// Takes the result of a finished task, and frees its slot.
    pub(super) fn take_result(&self, index: u32) -> TaskResult {
        let mut table = self.table.borrow_mut();
        let result = table.slots[index as usize].take_result();
        table.vacate(index);
        result
    }

    /// Records that the task's handle has been dropped.
    #[inline]
    pub(super) fn detach(&self, index: u32) {
        if self.is_finished(index) {
            self.discard_result(self.take_result(index), false);
            return;
        }

        let mut table = self.table.borrow_mut();
        let slot = &mut table.slots[index as usize];
        slot.has_handle = false;
        let join_waker = slot.join_waker.take();
        // A waker's `Drop` is user code, so the table is released first.
        drop(table);
        drop(join_waker);
    }
}

impl Slot {
    #[inline]
    fn store_result(&mut self, result: TaskResult) {
        self.phase = if result.is_ok() { Phase::Completed } else { Phase::Failed };
        let cell = match result {
            Ok(cell) => cell,
            Err(error) => Box::pin(TaskCell::<Ready<TaskError>>::Done { output: Some(error) }),
        };
        self.cell = Some(cell);
    }

    #[inline]
    fn take_result(&mut self) -> TaskResult {
        let mut cell = self.cell.take().expect("a finished task has its cell");
        if self.phase == Phase::Completed {
            return Ok(cell);
        }
        let mut error: Option<TaskError> = None;
        cell.as_mut().take_output(&mut error);
        Err(error.expect("the cell of a failed task holds its error"))
    }
}

impl TaskTable {
    #[cold]
    fn grow(&mut self, loop_handle: &Arc<LoopHandle>) -> u32 {
        let slot = u32::try_from(self.slots.len()).expect("the slot count fits in a u32");
        let waker =
            TaskWaker { loop_handle: Arc::clone(loop_handle), slot, is_posted: false.into() };
        self.slots.push(Slot { waker: Some(Arc::new(waker).into()), ..Slot::default() });
        self.peak_task_count = self.slots.len();
        slot
    }

    /// Returns `false` if the task was queued already, or its slot has been freed.
    #[inline]
    fn enqueue(&mut self, index: u32) -> bool {
        let Some(slot) = self.slots.get_mut(index as usize) else { return false };
        if mem::replace(&mut slot.is_queued, true) {
            return false;
        }
        self.run_queue.push_back(index);
        true
    }

    /// Lets a simulator move the task `index`, which has just been queued, ahead of those woken with it. On a real
    /// loop any earlier wake of that task has the same effect. A task that yields stays behind the others.
    #[cold]
    fn reorder_last_wake(&mut self, index: u32) {
        if self.slots[index as usize].phase == Phase::Polled {
            self.unordered_count = 0;
            return;
        }
        self.unordered_count += 1;
        let last_position = self.run_queue.len() - 1;
        let distance = ae_core::simulation::choose_index(self.unordered_count).unwrap_or(0);
        self.run_queue.swap(last_position, last_position - distance);
    }

    #[inline]
    fn vacate(&mut self, index: u32) {
        self.vacant_indices.push(index);
        self.slots[index as usize].phase = Phase::Vacant;
    }

    /// Frees the slots after the last task, each time that the task count falls below a quarter of its peak.
    fn shrink_if_sparse(&mut self) {
        if self.run_queue.is_empty() {
            self.run_queue.shrink_to(RETAINED_SLOT_COUNT);
        }
        let task_count = self.slots.len() - self.vacant_indices.len();
        self.peak_task_count = self.peak_task_count.max(task_count);
        if self.slots.len() <= RETAINED_SLOT_COUNT || task_count * 4 >= self.peak_task_count {
            return;
        }
        // Nothing can be freed while a task holds the last slot, and detecting that must not cost a scan.
        if self.slots.last().is_some_and(|slot| !matches!(slot.phase, Phase::Vacant)) {
            return;
        }
        let last_occupied =
            self.slots.iter().rposition(|slot| !matches!(slot.phase, Phase::Vacant));
        let len = last_occupied.map_or(0, |index| index + 1);
        self.slots.truncate(len);
        self.vacant_indices.retain(|&index| (index as usize) < len);
        // The lowest indices are reused first, so that the next shrink can free the higher ones.
        self.vacant_indices.sort_unstable_by(|a, b| b.cmp(a));
        self.slots.shrink_to_fit();
        self.vacant_indices.shrink_to_fit();
        self.run_queue.shrink_to_fit();
        self.peak_task_count = task_count;
    }
}
