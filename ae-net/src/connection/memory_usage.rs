//! Counts the memory that a loop's connections hold.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

#[derive(Debug, Default)]
pub(super) struct MemoryUsage {
    total: usize,
    /// The reference count of each shared payload, by its address and length. A payload is charged once.
    shared: HashMap<(usize, usize), usize>,
}

impl MemoryUsage {
    #[inline]
    pub(super) fn total(&self) -> usize {
        self.total
    }

    /// Replaces `charged_len`, the amount that a buffer has been charged, with its current `cost`.
    #[inline]
    pub(super) fn charge(&mut self, charged_len: &mut usize, cost: usize) {
        self.total = self.total - *charged_len + cost;
        *charged_len = cost;
    }

    pub(super) fn retain_shared(&mut self, payload: &[u8]) {
        let reference_count = self.shared.entry(get_payload_key(payload)).or_default();
        *reference_count += 1;
        if *reference_count == 1 {
            self.total += payload.len();
        }
    }

    pub(super) fn release_shared(&mut self, payload: &[u8]) {
        let Entry::Occupied(mut entry) = self.shared.entry(get_payload_key(payload)) else {
            return;
        };
        *entry.get_mut() -= 1;
        if *entry.get() == 0 {
            entry.remove();
            self.total -= payload.len();
        }
    }

    pub(super) fn shrink(&mut self) {
        self.shared.shrink_to(2 * self.shared.len());
    }
}

fn get_payload_key(payload: &[u8]) -> (usize, usize) {
    (payload.as_ptr().addr(), payload.len())
}
