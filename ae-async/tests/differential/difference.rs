//! The intended differences between ae and tokio. The oracle accepts no others.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Difference {
    /// A write can return `Ok` where tokio's blocks or fails. A later call reports the failure.
    CoalescedWrites,
    /// A cancelled `write_all` that had written a part fails later writes. A stream whose last
    /// write was partial or pending is reset once the peer has received what was written, or at
    /// once when the loop exits.
    InterruptedWrite,
    /// These include `close_timeout`, for a dropped stream whose peer reads nothing.
    ConfiguredLimits,
    ShutdownEndsIdleReads,
    /// Where tokio's close sends a reset, ae delivers every written byte and a FIN.
    OutputBeforeReset,
}

impl Difference {
    pub(crate) const ALL: [Self; 5] = [
        Self::CoalescedWrites,
        Self::InterruptedWrite,
        Self::ConfiguredLimits,
        Self::ShutdownEndsIdleReads,
        Self::OutputBeforeReset,
    ];

    /// The sentence that states it in docs/async.md.
    pub(crate) fn sentence(self) -> &'static str {
        match self {
            Self::CoalescedWrites => {
                "Small writes are coalesced, so they reach the kernel at a flush or before the loop sleeps."
            }
            Self::InterruptedWrite => "An interrupted write ends in a reset.",
            Self::ConfiguredLimits => "Configured limits and timeouts apply.",
            Self::ShutdownEndsIdleReads => "A shutdown ends idle reads.",
            Self::OutputBeforeReset => {
                "A dropped stream delivers its output before unread input can reset it."
            }
        }
    }
}
