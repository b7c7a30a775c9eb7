//! Finds the earliest deadlines without keeping the timers sorted.
//!
//! Each timer is a leaf at a fixed index. The inner nodes hold lower bounds and have 16 children each, so
//! the tree has at most eight levels.
//!
//! Invariant: a node's bound is not later than that of any child, but it may be earlier than all of them.
//! Postponing or removing a deadline therefore writes only its leaf, and leaves no tombstone. An earlier
//! deadline propagates up until it reaches an earlier bound, almost always within two levels. A search
//! repairs the stale bounds that it visits; each repair is amortized over the change that caused it.

use std::collections::TryReserveError;
use std::{array, hint, mem};

const FAN_OUT: usize = 16;

/// The deadline of a leaf that is not armed.
pub(super) const PARKED: u64 = u64::MAX;

#[derive(Clone, Copy, Debug)]
pub(super) struct Leaf {
    /// Set it with [`DeadlineTree::set_deadline`], which maintains the bounds.
    pub(super) deadline: u64,
    /// The timer's serial and flags, which the tree never reads. They are stored here so that validating
    /// an id and changing its deadline access a single cache line.
    pub(super) tag: u64,
}

impl Leaf {
    pub(super) const VACANT: Self = Self { deadline: PARKED, tag: 0 };

    pub(super) fn is_parked(self) -> bool {
        self.deadline == PARKED
    }

    pub(super) fn park(&mut self) {
        self.deadline = PARKED;
    }
}

#[derive(Debug)]
pub(super) struct DeadlineTree {
    leaves: Vec<Leaf>,
    /// The bounds, from the leaves' parents upward. Each level's length is a multiple of `FAN_OUT`, and
    /// the last level's is exactly `FAN_OUT`.
    levels: Vec<Vec<u64>>,
    root_bound: u64,
    /// The result of the last search for the earliest leaf. It is valid while that leaf's deadline equals
    /// `root_bound`.
    earliest_leaf: usize,
}

impl DeadlineTree {
    pub(super) fn new() -> Self {
        Self { leaves: Vec::new(), levels: Vec::new(), root_bound: PARKED, earliest_leaf: 0 }
    }

    /// Reserves capacity for [`Self::grow`] to add `additional` leaves.
    pub(super) fn reserve(&mut self, additional: usize) -> Result<(), TryReserveError> {
        self.leaves.try_reserve(additional)?;

        let node_count = (additional / FAN_OUT).next_multiple_of(FAN_OUT);
        for level in &mut self.levels {
            level.try_reserve(node_count)?;
        }
        Ok(())
    }

    /// Adds `additional` vacant leaves, which must be a multiple of `FAN_OUT`.
    pub(super) fn grow(&mut self, additional: usize) {
        self.leaves.resize(self.leaves.len() + additional, Leaf::VACANT);

        let mut node_count = self.leaves.len();
        let mut level = 0;
        while level == 0 || node_count > FAN_OUT {
            if level == self.levels.len() {
                self.levels.push(vec![self.root_bound]);
            }
            node_count = (node_count / FAN_OUT).next_multiple_of(FAN_OUT);
            self.levels[level].resize(node_count, PARKED);
            level += 1;
        }
    }

    pub(super) fn into_leaves(self) -> Vec<Leaf> {
        self.leaves
    }

    pub(super) fn leaf_mut(&mut self, index: usize) -> Option<&mut Leaf> {
        self.leaves.get_mut(index)
    }

    #[inline]
    pub(super) fn set_deadline(&mut self, index: usize, deadline: u64) {
        self.leaves[index].deadline = deadline;

        let [parents, upper_levels @ ..] = &mut self.levels[..] else { return };
        let mut node = index / FAN_OUT;
        // Branchless, because a branch here would be mispredicted for one change in 16.
        parents[node] = parents[node].min(deadline);
        for level in upper_levels {
            node /= FAN_OUT;
            if level[node] <= deadline {
                return;
            }
            level[node] = deadline;
        }
        self.root_bound = self.root_bound.min(deadline);
    }

    /// Returns a lower bound on all deadlines.
    pub(super) fn lower_bound(&self) -> u64 {
        self.root_bound
    }

    /// Returns the earliest deadline, or `PARKED` if no leaf is armed.
    pub(super) fn find_earliest(&mut self) -> u64 {
        if self.root_bound != PARKED && self.leaves[self.earliest_leaf].deadline != self.root_bound
        {
            let (deadline, leaf) = self.find_earliest_in_subtree(self.levels.len(), 0);
            self.root_bound = deadline;
            self.earliest_leaf = leaf;
        }
        self.root_bound
    }

    /// Returns the earliest deadline under `node`, and its leaf index. If `height` is 0, the node's
    /// children are leaves.
    fn find_earliest_in_subtree(&mut self, height: usize, node: usize) -> (u64, usize) {
        let first_child = node * FAN_OUT;
        if height == 0 {
            let leaves = &self.leaves[first_child..][..FAN_OUT];
            return find_min_child(|index| leaves[index].deadline, first_child);
        }

        loop {
            let bounds = &self.levels[height - 1][first_child..][..FAN_OUT];
            let (bound, child) = find_min_child(|index| bounds[index], first_child);
            if bound == PARKED {
                return (PARKED, 0);
            }

            let (deadline, leaf) = self.find_earliest_in_subtree(height - 1, child);
            if deadline == bound {
                return (deadline, leaf);
            }
            self.levels[height - 1][child] = deadline;
        }
    }

    /// Returns the last deadline that is not after `limit` and its leaf index, or `(0, 0)` if there is
    /// none. If more than `max_count` leaves are due by `limit`, returns `limit` and one of those leaves.
    pub(super) fn find_last_deadline(&mut self, limit: u64, max_count: usize) -> (u64, usize) {
        let deadline = self.find_earliest();
        let leaf = self.earliest_leaf;
        if deadline > limit {
            return (0, 0);
        }
        if max_count == 0 {
            return (limit, leaf);
        }

        // Park the earliest leaf temporarily, so that the recursive call finds the next one.
        self.leaves[leaf].park();
        let last = self.find_last_deadline(limit, max_count - 1).max((deadline, leaf));
        self.set_deadline(leaf, deadline);
        self.earliest_leaf = leaf;
        last
    }

    /// Returns `true` if the leaf at `index` is due by `limit`, and is not `earliest_leaf`.
    pub(super) fn is_due_after_earliest(&self, index: usize, limit: u64) -> bool {
        index != self.earliest_leaf
            && self.leaves.get(index).is_some_and(|leaf| leaf.deadline <= limit)
    }

    /// Parks each leaf that is due at `now`, and passes its index, its deadline and the leaf to `visit`.
    pub(super) fn take_due(&mut self, now: u64, visit: &mut impl FnMut(usize, u64, &mut Leaf)) {
        self.root_bound = self.take_due_in_subtree(self.levels.len(), 0, now, visit);
    }

    /// Returns the new bound of `node`.
    fn take_due_in_subtree(
        &mut self,
        height: usize,
        node: usize,
        now: u64,
        visit: &mut impl FnMut(usize, u64, &mut Leaf),
    ) -> u64 {
        let first_child = node * FAN_OUT;
        let mut new_bound = PARKED;

        if height == 0 {
            let leaves = &mut self.leaves[first_child..first_child + FAN_OUT];
            for (leaf, index) in leaves.iter_mut().zip(first_child..) {
                if leaf.deadline <= now {
                    let deadline = mem::replace(&mut leaf.deadline, PARKED);
                    visit(index, deadline, leaf);
                }
                new_bound = new_bound.min(leaf.deadline);
            }
            return new_bound;
        }

        for child in first_child..first_child + FAN_OUT {
            if self.levels[height - 1][child] <= now {
                self.levels[height - 1][child] =
                    self.take_due_in_subtree(height - 1, child, now, visit);
            }
            new_bound = new_bound.min(self.levels[height - 1][child]);
        }
        new_bound
    }
}

/// Returns the minimum value among a node's children, and that child's index offset by `first_child`.
///
/// It uses a pairwise reduction, because the processor can execute those comparisons in parallel, but not
/// the steps of a running minimum.
fn find_min_child(get_value: impl Fn(usize) -> u64, first_child: usize) -> (u64, usize) {
    let mut candidates: [_; FAN_OUT] = array::from_fn(|index| (get_value(index), index));
    for stride in [8, 4, 2, 1] {
        for index in 0..stride {
            let left = candidates[index];
            let right = candidates[index + stride];
            candidates[index] = hint::select_unpredictable(right.0 < left.0, right, left);
        }
    }

    let (min_value, offset) = candidates[0];
    (min_value, first_child + offset)
}
