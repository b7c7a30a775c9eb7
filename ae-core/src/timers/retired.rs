//! Incrementally frees the large tables that remain after a peak in the number of timers.
//!
//! The kernel takes 5 to 10 ms to reclaim the pages of a million slots, so each iteration frees one chunk.

use std::mem;

use ae_backend::ApiBackend;

use super::store::{Finalizer, Handler};
use super::tree::Leaf;

const SLOTS_PER_CHUNK: usize = 1 << 17;

/// Empty tables whose capacity has not been freed yet.
pub(super) struct RetiredTables<S, B: ApiBackend> {
    leaves: Vec<Leaf>,
    handlers: Vec<Option<Handler<S, B>>>,
    finalizers: Vec<Option<Finalizer<S, B>>>,
}

impl<S, B: ApiBackend> RetiredTables<S, B> {
    /// The elements are not dropped, so none of them may need a drop.
    pub(super) fn new(
        leaves: Vec<Leaf>,
        handlers: Vec<Option<Handler<S, B>>>,
        finalizers: Vec<Option<Finalizer<S, B>>>,
    ) -> Self {
        Self {
            leaves: forget_elements(leaves),
            handlers: forget_elements(handlers),
            finalizers: forget_elements(finalizers),
        }
    }

    /// Frees one chunk of each table, and returns `true` if any capacity remains.
    #[cold]
    pub(super) fn free_chunk(&mut self) -> bool {
        let remaining_capacity = shrink_table(&mut self.leaves)
            + shrink_table(&mut self.handlers)
            + shrink_table(&mut self.finalizers);
        remaining_capacity > 0
    }
}

/// Empties `table`. Unlike `clear`, this does not read the elements.
fn forget_elements<T>(mut table: Vec<T>) -> Vec<T> {
    for element in table.drain(..) {
        mem::forget(element);
    }
    table
}

/// Shrinks `table` by one chunk, and returns the remaining capacity.
fn shrink_table<T>(table: &mut Vec<T>) -> usize {
    table.shrink_to(table.capacity().saturating_sub(SLOTS_PER_CHUNK));
    table.capacity()
}
