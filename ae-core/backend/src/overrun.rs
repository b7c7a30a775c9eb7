//! Compensation for kernels that exceed a timeout in proportion to its length.

use std::time::Duration;

/// A bound on how far a kernel exceeds a timeout. See [`Wait::next_timeout_for`](crate::Wait::next_timeout_for).
///
/// A long wait requests a shorter timeout, which expires before the deadline even with the largest
/// overrun. It repeats that until the remaining time is so short that the overrun is about 1 ms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeoutOverrun {
    /// Timeouts up to this are not shortened.
    threshold: Duration,
    /// A longer timeout is shortened by `timeout / margin_divisor`.
    margin_divisor: u32,
}

impl TimeoutOverrun {
    /// Linux's timer slack: 0.1% of the timeout, or 0.5% for a process with a positive nice value.
    pub const LINUX: Self = Self { threshold: Duration::from_millis(250), margin_divisor: 128 };

    /// FreeBSD with the default `kern.timecounter.alloweddeviation`: 1/16 of the timeout, plus one
    /// clock tick if the timeout is at least 16 ticks. That is at most 1/8, and about 7% as measured.
    pub const FREEBSD: Self = Self { threshold: Duration::from_millis(12), margin_divisor: 8 };

    /// The bound for the target. Systems that have not been measured use [`LINUX`](Self::LINUX).
    pub const NATIVE: Self = if cfg!(target_os = "freebsd") { Self::FREEBSD } else { Self::LINUX };

    /// Returns the timeout to request when the deadline is `remaining` away.
    #[inline]
    pub(crate) fn shorten_timeout(self, remaining: Duration) -> Duration {
        if remaining <= self.threshold {
            return remaining;
        }
        remaining - remaining / self.margin_divisor
    }
}
