//! Allocates vacant timer slots in address order.
//!
//! A free list would return slots in the order of their cancellation, at one cache miss each. Instead, a
//! cursor scans a bitmap, and wraps around once at least an eighth of the slots before it must be vacant.
//! A search is therefore short on average, and the occupied slots stay dense.

use std::collections::TryReserveError;

pub(super) const SLOTS_PER_BLOCK: usize = u64::BITS as usize;

#[derive(Debug, Default)]
pub(super) struct FreeSlots {
    /// A bitmap in which each vacant slot's bit is set.
    blocks: Vec<u64>,
    /// The index of the block to allocate from.
    cursor: usize,
}

impl FreeSlots {
    /// Allocates a slot from the block at the cursor, or returns `None` if that block is full.
    #[inline]
    pub(super) fn allocate(&mut self) -> Option<usize> {
        let bits = self.blocks.get_mut(self.cursor).filter(|bits| **bits != 0)?;
        let slot = self.cursor * SLOTS_PER_BLOCK + bits.trailing_zeros() as usize;
        *bits &= *bits - 1;
        Some(slot)
    }

    #[inline]
    pub(super) fn release(&mut self, slot: usize) {
        self.blocks[slot / SLOTS_PER_BLOCK] |= 1 << (slot % SLOTS_PER_BLOCK);
    }

    /// Moves the cursor to a block with a vacant slot. Returns `false` if the bitmap must grow instead.
    pub(super) fn seek_vacant_slot(&mut self, occupied_count: usize) -> bool {
        while self.blocks.get(self.cursor) == Some(&0) {
            self.cursor += 1;
            if self.cursor * SLOTS_PER_BLOCK / 8 * 7 >= occupied_count {
                self.cursor = 0;
            }
        }
        self.cursor < self.blocks.len()
    }

    pub(super) fn reserve(&mut self) -> Result<(), TryReserveError> {
        self.blocks.try_reserve(1)
    }

    /// Appends a block of vacant slots.
    pub(super) fn grow(&mut self) {
        assert!(
            self.blocks.len() < u32::MAX as usize / SLOTS_PER_BLOCK,
            "the number of timers in a loop must be less than 2^32"
        );
        self.blocks.push(u64::MAX);
    }
}
