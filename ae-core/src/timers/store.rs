//! The storage of timers, and their state transitions.
//!
//! | State | Leaf's deadline | Leaf's tag | Handler |
//! |---|---|---|---|
//! | vacant | parked | 0 | none, or a stale one that needs no drop |
//! | armed | the timer's deadline | serial | in the slot |
//! | due | parked; the timer is in `due_queue` | serial | in the slot |
//! | running | parked, unless it was reset | serial and `RUNNING` | moved out by the caller |
//! | deleted while running | parked | `RUNNING`, without a serial | moved out by the caller |

use std::collections::{BTreeMap, TryReserveError, VecDeque};
use std::{hint, mem};

use ae_backend::{ApiBackend, Time};
use smallbox::{SmallBox, smallbox};

use super::free_slots::{FreeSlots, SLOTS_PER_BLOCK};
use super::retired::RetiredTables;
use super::slack::Slack;
use super::sort::{DueTimer, sort_timers};
use super::tree::{DeadlineTree, Leaf, PARKED};
use super::{Rearm, TimerId};
use crate::event_loop::EventLoop;
use crate::serial::{RESERVED_BITS, Serial};

/// A closure of up to three words is stored inline in its slot.
pub(super) type Handler<S, B> =
    SmallBox<dyn FnMut(&mut EventLoop<S, B>, &mut S, TimerId) -> Rearm, [u64; 3]>;
pub(super) type Finalizer<S, B> = Box<dyn FnOnce(&mut EventLoop<S, B>)>;

/// The timer has a finalizer, or a handler that needs a drop. Otherwise a deletion writes only the leaf.
const NEEDS_CLEANUP: u64 = 0b001;
const RUNNING: u64 = 0b010;
/// The timer was reset while running, and the new deadline expired in a nested iteration.
const OVERDUE: u64 = 0b100;

/// Tables of up to this many slots fit in the CPU cache. Only larger ones are prefetched or shrunk.
const MAX_CACHED_SLOTS: usize = 8192;

/// The number of due timers that are prefetched at a time.
const PREFETCH_COUNT: usize = 64;

/// The tables are sparse if fewer than one slot in this many is occupied.
const SPARSE_RATIO: usize = 32;

/// Deadlines saturate at this value, which never expires.
const NEVER: u64 = PARKED - 1;

pub(crate) struct Timers<S, B: ApiBackend> {
    tree: DeadlineTree,
    pub(super) handlers: Vec<Option<Handler<S, B>>>,
    /// Indexed by slot, up to the highest slot that has had a finalizer.
    finalizers: Vec<Option<Finalizer<S, B>>>,
    free_slots: FreeSlots,
    timer_count: usize,
    /// In firing order. An entry is stale once its timer is reset or deleted.
    due_queue: VecDeque<DueTimer>,
    sort_buffer: Vec<DueTimer>,
    /// The deadlines of the `OVERDUE` timers, by slot.
    overdue_deadlines: BTreeMap<usize, u64>,
    pub(super) pending_finalizers: VecDeque<Finalizer<S, B>>,
    pub(super) slack: Slack,
    /// The ids of the timers that the last compaction moved, which still contain their old slots. They
    /// are sorted by serial, and each id's index is its new slot.
    moved_ids: Vec<TimerId>,
    was_sparse: bool,
    retired_tables: Option<Box<RetiredTables<S, B>>>,
}

impl<S, B: ApiBackend> Timers<S, B> {
    pub(crate) fn new() -> Self {
        Self {
            tree: DeadlineTree::new(),
            handlers: Vec::new(),
            finalizers: Vec::new(),
            free_slots: FreeSlots::default(),
            timer_count: 0,
            due_queue: VecDeque::new(),
            sort_buffer: Vec::new(),
            overdue_deadlines: BTreeMap::new(),
            pending_finalizers: VecDeque::new(),
            slack: Slack::new(),
            moved_ids: Vec::new(),
            was_sparse: false,
            retired_tables: None,
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.timer_count
    }

    pub(crate) fn has_due(&self) -> bool {
        !self.due_queue.is_empty()
    }

    pub(crate) fn has_pending_finalizers(&self) -> bool {
        !self.pending_finalizers.is_empty()
    }

    pub(super) fn insert<F>(&mut self, serial: Serial, deadline: Time, handler: F) -> TimerId
    where
        F: FnMut(&mut EventLoop<S, B>, &mut S, TimerId) -> Rearm + 'static,
    {
        let slot = self.free_slots.allocate().unwrap_or_else(|| self.allocate_slot_slow());

        // Index the table first, so that the closure is constructed in place. Copying it immediately after
        // writing it would cause a store-forwarding stall.
        let entry = &mut self.handlers[slot];
        let handler: Handler<S, B> = smallbox!(handler);
        let flags = if mem::needs_drop::<F>() || handler.is_heap() { NEEDS_CLEANUP } else { 0 };
        // A vacant slot holds nothing that needs a drop, and reading it would cost a cache miss.
        mem::forget(entry.replace(handler));

        self.leaf_mut(slot).tag = serial.get() | flags;
        self.arm_slot(slot, deadline);
        self.timer_count += 1;
        TimerId { serial, slot: slot as u32 }
    }

    /// Reserves capacity in the tables if [`Self::allocate_slot_slow`] would grow them.
    pub(crate) fn reserve(&mut self) -> Result<(), TryReserveError> {
        if self.free_slots.seek_vacant_slot(self.timer_count) {
            return Ok(());
        }

        self.tree.reserve(SLOTS_PER_BLOCK)?;
        self.handlers.try_reserve(SLOTS_PER_BLOCK)?;
        self.free_slots.reserve()
    }

    #[cold]
    fn allocate_slot_slow(&mut self) -> usize {
        if !self.free_slots.seek_vacant_slot(self.timer_count) {
            self.tree.grow(SLOTS_PER_BLOCK);
            self.handlers.resize_with(self.handlers.len() + SLOTS_PER_BLOCK, || None);
            self.free_slots.grow();
        }
        self.free_slots.allocate().expect("the block at the cursor has a vacant slot")
    }

    fn leaf_mut(&mut self, slot: usize) -> &mut Leaf {
        self.tree.leaf_mut(slot).expect("every allocated slot has a leaf")
    }

    /// Returns the slot of a timer, or `None` if its id is stale.
    #[inline]
    fn find_slot(&mut self, TimerId { serial, slot }: TimerId) -> Option<usize> {
        let mut has_serial = |slot: usize| {
            self.tree.leaf_mut(slot).is_some_and(|leaf| leaf.tag & !RESERVED_BITS == serial.get())
        };
        if has_serial(slot as usize) {
            return Some(slot as usize);
        }

        let new_slot = self.moved_ids.binary_search_by_key(&serial, |id| id.serial).ok()?;
        has_serial(new_slot).then_some(new_slot)
    }

    fn arm_slot(&mut self, slot: usize, deadline: Time) {
        self.tree.set_deadline(slot, deadline.as_nanos().min(NEVER));
    }

    #[inline]
    pub(super) fn reset(&mut self, id: TimerId, deadline: Time) -> bool {
        let Some(slot) = self.find_slot(id) else { return false };
        self.arm_slot(slot, deadline);
        true
    }

    #[inline]
    pub(super) fn delete(&mut self, id: TimerId) -> bool {
        let Some(slot) = self.find_slot(id) else { return false };
        let leaf = self.leaf_mut(slot);
        if leaf.tag & RUNNING == 0 {
            self.free_slot(slot);
        } else {
            // The slot is freed, and the finalizer queued, when the handler returns.
            leaf.park();
            leaf.tag = RUNNING | NEEDS_CLEANUP;
        }
        true
    }

    #[inline(always)]
    pub(super) fn free_slot(&mut self, slot: usize) {
        let tag = mem::replace(self.leaf_mut(slot), Leaf::VACANT).tag;
        self.free_slots.release(slot);
        self.timer_count -= 1;
        if tag & NEEDS_CLEANUP != 0 {
            self.clean_up_slot(slot);
        }
    }

    #[inline(never)]
    fn clean_up_slot(&mut self, slot: usize) {
        if let Some(finalizer) = self.finalizers.get_mut(slot).and_then(Option::take) {
            self.pending_finalizers.push_back(finalizer);
        }
        self.handlers[slot] = None;
    }

    pub(super) fn set_finalizer(&mut self, id: TimerId, finalizer: Finalizer<S, B>) -> bool {
        let Some(slot) = self.find_slot(id) else { return false };
        self.leaf_mut(slot).tag |= NEEDS_CLEANUP;
        self.finalizers.resize_with(self.finalizers.len().max(slot + 1), || None);
        self.finalizers[slot] = Some(finalizer);
        true
    }

    pub(super) fn delete_timers_with_finalizers(&mut self) {
        for slot in 0..self.finalizers.len() {
            if self.finalizers[slot].is_some() {
                self.free_slot(slot);
            }
        }
    }

    /// Frees the memory that remains after a peak, and returns `true` if the next call has more to free.
    /// No timer may be running.
    ///
    /// A busy loop may refill the tables immediately. Unless `will_sleep`, they therefore shrink only if
    /// they are sparse in two consecutive calls.
    pub(crate) fn shrink_if_sparse(&mut self, will_sleep: bool) -> bool {
        let slot_count = self.handlers.len();
        let is_sparse =
            slot_count > MAX_CACHED_SLOTS && self.timer_count < slot_count / SPARSE_RATIO;
        let was_sparse = mem::replace(&mut self.was_sparse, is_sparse);
        if (was_sparse || will_sleep) && is_sparse && !self.has_due() {
            self.compact_tables();
        }

        if let Some(retired_tables) = &mut self.retired_tables
            && !retired_tables.free_chunk()
        {
            self.retired_tables = None;
        }
        self.retired_tables.is_some()
    }

    /// Moves all timers to new, dense tables, and retires the old tables.
    #[cold]
    fn compact_tables(&mut self) {
        let mut old = mem::replace(self, Self::new());
        mem::swap(&mut self.slack, &mut old.slack);
        self.pending_finalizers = old.pending_finalizers.split_off(0);

        let mut timers: Vec<_> =
            (0..old.handlers.len()).filter_map(|slot| Some((old.get_id(slot)?, slot))).collect();
        timers.sort_unstable();
        for (id, old_slot) in timers {
            let new_slot = self.allocate_slot_slow();
            let leaf = *old.leaf_mut(old_slot);
            self.leaf_mut(new_slot).tag = leaf.tag;
            self.tree.set_deadline(new_slot, leaf.deadline);
            self.handlers[new_slot] = old.handlers[old_slot].take();
            self.finalizers.push(old.finalizers.get_mut(old_slot).and_then(Option::take));
            self.moved_ids.push(id);
            self.timer_count += 1;
        }

        let retired_tables =
            RetiredTables::new(old.tree.into_leaves(), old.handlers, old.finalizers);
        self.retired_tables = Some(Box::new(retired_tables));
    }

    /// Returns the id that the timer in `slot` was created with.
    pub(super) fn get_id(&mut self, slot: usize) -> Option<TimerId> {
        let serial = Serial::new(self.leaf_mut(slot).tag & !RESERVED_BITS)?;
        // The braces copy the field, because `TimerId` is packed.
        let moved_id = self.moved_ids.get(slot).filter(|id| { id.serial } == serial);
        Some(moved_id.copied().unwrap_or(TimerId { serial, slot: slot as u32 }))
    }

    /// Returns the time at which a sleep must end. If `can_coalesce`, the slack may make it later than the
    /// earliest deadline.
    pub(crate) fn compute_wake_time(&mut self, can_coalesce: bool) -> Option<Time> {
        let earliest = self.find_earliest_deadline()?;
        if self.has_due() || !can_coalesce {
            return Some(earliest);
        }

        let wake_time = self.slack.compute_wake_time(&mut self.tree, earliest.as_nanos());
        Some(Time::from_nanos(wake_time))
    }

    pub(super) fn find_earliest_deadline(&mut self) -> Option<Time> {
        while let Some(&timer) = self.due_queue.front() {
            if is_still_due(&mut self.tree, timer) {
                return Some(Time::from_nanos(timer.deadline.min(self.tree.find_earliest())));
            }
            self.due_queue.pop_front();
        }

        let deadline = self.tree.find_earliest();
        (deadline < NEVER).then(|| Time::from_nanos(deadline))
    }

    /// Moves the timers that are due at `now` to the queue that [`Self::start_next_timer`] pops from.
    pub(super) fn collect_due(&mut self, now: Time) {
        let now = now.as_nanos().min(NEVER - 1);
        if self.tree.lower_bound() <= now {
            self.refill_due_queue(now);
        }
    }

    #[inline(never)]
    fn refill_due_queue(&mut self, now: u64) {
        // Entries remain if this iteration is nested in a timer's handler, or follows a panic in one.
        self.due_queue.retain(|timer| is_still_due(&mut self.tree, *timer));
        if self.due_queue.is_empty() {
            // This rewinds the ring buffer, so that `make_contiguous` below has nothing to move.
            self.due_queue.clear();
        }

        self.tree.take_due(now, &mut |slot, deadline, leaf| {
            if leaf.tag & RUNNING == 0 {
                self.due_queue.push_back(DueTimer { deadline, tag: leaf.tag, slot: slot as u32 });
            } else {
                leaf.tag |= OVERDUE;
                self.overdue_deadlines.insert(slot, deadline);
            }
        });
        sort_timers(self.due_queue.make_contiguous(), &mut self.sort_buffer);
    }

    /// Marks the next due timer as running, and returns its slot and its deadline.
    pub(super) fn start_next_timer(&mut self) -> Option<(usize, Time)> {
        loop {
            let timer = self.due_queue.pop_front()?;
            if self.due_queue.len() % PREFETCH_COUNT == PREFETCH_COUNT - 1
                && self.handlers.len() > MAX_CACHED_SLOTS
            {
                self.prefetch_due_timers();
            }

            if is_still_due(&mut self.tree, timer) {
                let slot = timer.slot as usize;
                self.leaf_mut(slot).tag |= RUNNING;
                return Some((slot, Time::from_nanos(timer.deadline)));
            }
        }
    }

    /// Reads the slots of the next due timers in one pass, so that their cache misses overlap.
    #[inline(never)]
    fn prefetch_due_timers(&mut self) {
        for timer in self.due_queue.iter().take(PREFETCH_COUNT) {
            let slot = timer.slot as usize;
            hint::black_box(self.tree.leaf_mut(slot).map(|leaf| leaf.tag));
            // Also read the next slot, because a handler may extend into the following cache line.
            hint::black_box(
                [slot, slot + 1].map(|slot| self.handlers.get(slot).is_some_and(Option::is_some)),
            );
        }
    }

    /// Rearms or frees the timer in `slot`, whose handler has returned and requested `next_deadline`.
    /// A deletion during the handler overrides a reset, and a reset overrides `next_deadline`. Returns
    /// `true` if the timer still exists.
    pub(super) fn finish_timer(&mut self, slot: usize, next_deadline: Option<Time>) -> bool {
        let leaf = self.leaf_mut(slot);
        let is_deleted = leaf.tag & !RESERVED_BITS == 0;
        let is_overdue = leaf.tag & OVERDUE != 0;
        let is_armed = !leaf.is_parked();
        leaf.tag &= !(RUNNING | OVERDUE);

        let next_deadline = if is_overdue {
            self.overdue_deadlines.remove(&slot).map(Time::from_nanos)
        } else {
            next_deadline
        };
        if is_armed {
            return true;
        }

        match next_deadline {
            Some(deadline) if !is_deleted => {
                self.arm_slot(slot, deadline);
                true
            }
            _ => {
                self.free_slot(slot);
                false
            }
        }
    }
}

/// Returns `true` if `timer` has not been reset, deleted or started since it was queued.
fn is_still_due(tree: &mut DeadlineTree, timer: DueTimer) -> bool {
    tree.leaf_mut(timer.slot as usize)
        .is_some_and(|leaf| leaf.is_parked() && (leaf.tag ^ timer.tag) & !NEEDS_CLEANUP == 0)
}
