//! The size parameters of a workload.

/// The size parameters of a workload.
#[derive(Clone, Copy, Debug)]
pub struct Scale {
    /// The number of timers, fds, connections or messages.
    pub size: usize,
    /// If `true`, the workload takes one short sample, only to verify that it runs.
    pub is_smoke_test: bool,
}

impl Scale {
    /// Returns the number of passes over `size` items that perform about `operation_count` operations.
    /// A smoke test performs 1% of them.
    pub(super) fn count_passes(self, operation_count: usize) -> usize {
        let scaled_count = if self.is_smoke_test { operation_count / 100 } else { operation_count };
        scaled_count.div_ceil(self.size).max(1)
    }
}
