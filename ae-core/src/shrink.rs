//! Releases a queue's memory after a burst.

use std::collections::VecDeque;

/// An empty queue retains up to this capacity, so that steady traffic does not allocate.
const MAX_RETAINED_CAPACITY: usize = 1 << 14;

pub(crate) fn shrink_if_drained<T>(queue: &mut VecDeque<T>) {
    if queue.is_empty() && queue.capacity() > MAX_RETAINED_CAPACITY {
        *queue = VecDeque::new();
    }
}
