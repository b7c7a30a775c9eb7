//! What a loop's connections share: the memory budget, and pools of buffers. With the pools, steady traffic
//! allocates nothing and an idle connection holds no buffer.

use super::input::{InputBuffer, READ_SIZE};
use super::memory_usage::MemoryUsage;
use super::output::OutputQueue;

/// A pooled buffer above this capacity is freed by the next trim even if it is in demand. Otherwise rare large
/// messages would eventually inflate every buffer.
const MAX_POOLED_CAPACITY: usize = 160 << 10;

/// The limit on the total capacity of each pool.
const MAX_POOL_SIZE: usize = 32 << 20;

const DEFAULT_BUDGET: usize = 1 << 30;

#[derive(Debug)]
pub(crate) struct BufferManager {
    usage: MemoryUsage,
    budget: usize,
    inputs: Pool<InputBuffer>,
    outputs: Pool<OutputQueue>,
}

impl Default for BufferManager {
    fn default() -> Self {
        Self {
            usage: MemoryUsage::default(),
            budget: DEFAULT_BUDGET,
            inputs: Pool::default(),
            outputs: Pool::default(),
        }
    }
}

impl BufferManager {
    /// The bytes that all connections hold.
    #[inline]
    pub(crate) fn used_bytes(&self) -> usize {
        self.usage.total()
    }

    #[inline]
    pub(crate) fn budget(&self) -> usize {
        self.budget
    }

    pub(crate) fn set_budget(&mut self, budget: usize) {
        self.budget = budget;
    }

    /// Read-ahead is optional, so it stops well before the budget would close a connection.
    pub(super) fn allows_read_ahead(&self) -> bool {
        self.used_bytes() < self.budget / 2
    }

    /// Returns `true` if [`trim_pools`](Self::trim_pools) would free nothing.
    #[inline]
    pub(crate) fn are_pools_trimmed(&self) -> bool {
        self.inputs.is_trimmed() && self.outputs.is_trimmed()
    }

    /// Frees the pooled buffers that have not been used since the last call.
    pub(crate) fn trim_pools(&mut self) {
        self.inputs.trim();
        self.outputs.trim();
        self.usage.shrink();
    }

    #[inline]
    pub(super) fn usage_mut(&mut self) -> &mut MemoryUsage {
        &mut self.usage
    }

    #[inline]
    pub(super) fn acquire_input(&mut self) -> Box<InputBuffer> {
        self.inputs.take()
    }

    #[inline]
    pub(crate) fn release_input(&mut self, mut input: Box<InputBuffer>) {
        input.clear(&mut self.usage);
        // A buffer of any other capacity would be replaced or compacted at its next use.
        if (READ_SIZE / 2..=MAX_POOLED_CAPACITY).contains(&input.capacity()) {
            self.inputs.put(input.capacity(), input);
        }
    }

    #[inline]
    pub(super) fn acquire_output(&mut self) -> Box<OutputQueue> {
        self.outputs.take()
    }

    /// Drops `count` bytes from the front of `output`, and releases the queue once it is empty.
    #[inline]
    pub(super) fn advance_output(&mut self, output: &mut Option<Box<OutputQueue>>, count: u64) {
        if let Some(queue) = output.take_if(|queue| queue.len() == count) {
            self.release_output(queue);
        } else if let Some(queue) = output {
            queue.advance(count, &mut self.usage);
            queue.compact(&mut self.usage);
        }
    }

    #[inline]
    pub(super) fn release_output(&mut self, mut output: Box<OutputQueue>) {
        output.advance(output.len(), &mut self.usage);
        self.outputs.put(output.capacity(), output);
    }
}

#[derive(Debug, Default)]
struct Pool<T> {
    /// A stack of buffers, each with its capacity.
    buffers: Vec<(usize, Box<T>)>,
    total_capacity: usize,
    /// How many buffers at the bottom of the stack have not been taken since the last trim.
    unused_count: usize,
}

impl<T: Default> Pool<T> {
    #[inline]
    fn take(&mut self) -> Box<T> {
        let (capacity, buffer) = self.buffers.pop().unwrap_or_default();
        self.total_capacity -= capacity;
        self.unused_count = self.unused_count.min(self.buffers.len());
        buffer
    }

    #[inline]
    fn put(&mut self, capacity: usize, buffer: Box<T>) {
        if self.total_capacity + capacity <= MAX_POOL_SIZE {
            self.total_capacity += capacity;
            self.buffers.push((capacity, buffer));
        }
    }

    /// A trimmed pool keeps one buffer of ordinary capacity.
    #[inline]
    fn is_trimmed(&self) -> bool {
        self.buffers.len() <= 1 && self.total_capacity <= MAX_POOLED_CAPACITY
    }

    fn trim(&mut self) {
        let free_count = self.unused_count.min(self.buffers.len().saturating_sub(1));
        self.buffers.drain(..free_count);
        self.buffers.retain(|(capacity, _)| *capacity <= MAX_POOLED_CAPACITY);
        self.buffers.shrink_to(2 * self.buffers.len());
        self.total_capacity = self.buffers.iter().map(|(capacity, _)| capacity).sum();
        self.unused_count = self.buffers.len();
    }
}
