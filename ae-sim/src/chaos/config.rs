//! Which faults a run may have.

use std::time::Duration;

pub(super) const MIN_DURATION: Duration = Duration::from_millis(1);

/// A kind of fault, with the method of [`Sim`](crate::Sim) that injects one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// [`partition`](crate::Sim::partition).
    Partition,
    /// [`partition_one_way`](crate::Sim::partition_one_way).
    PartitionOneWay,
    /// [`partition_group`](crate::Sim::partition_group) of one host.
    Isolate,
    /// [`slow`](crate::Sim::slow), by up to two seconds.
    #[doc(alias = "LinkDelay")]
    Slow,
    /// [`set_packet_loss`](crate::Sim::set_packet_loss), of up to half of the packets.
    #[doc(alias = "PacketLoss")]
    Lose,
    /// [`reset`](crate::Sim::reset).
    Reset,
    /// [`crash`](crate::Sim::crash), and later a restart. On a host with a disk it mostly happens in a disk call.
    Crash,
    /// [`stall`](crate::Sim::stall).
    Stall,
    /// [`fail_look_ups`](crate::Sim::fail_look_ups).
    #[doc(alias = "DnsFailure")]
    FailLookUps,
    /// [`partition_group`](crate::Sim::partition_group) of a random subset of the hosts.
    PartitionGroup,
    /// [`kill`](crate::Sim::kill), and later a restart. On a host with a disk it mostly happens in a disk call.
    Kill,
    /// [`advance_clock`](crate::Sim::advance_clock) or [`rewind_clock`](crate::Sim::rewind_clock), by up to a
    /// minute, and later the reverse.
    ClockJump,
    /// [`fail_disk`](crate::Sim::fail_disk), in up to half of the calls.
    DiskError,
    /// [`fail_syncs`](crate::Sim::fail_syncs).
    SyncFailure,
    /// [`fill_disk`](crate::Sim::fill_disk).
    DiskFull,
    /// [`set_disk_latency`](crate::Sim::set_disk_latency), of up to two seconds.
    SlowDisk,
    /// The program's own [fault-injection points](ae_core::simulation::should_inject_fault). Each has a
    /// probability of 0, 1, 10 or 30% for the whole of one [`run_with_faults`](crate::Sim::run_with_faults).
    FaultPoint,
}

const ALL_KINDS: [Fault; 17] = [
    Fault::Partition,
    Fault::PartitionOneWay,
    Fault::Isolate,
    Fault::Slow,
    Fault::Lose,
    Fault::Reset,
    Fault::Crash,
    Fault::Stall,
    Fault::FailLookUps,
    Fault::PartitionGroup,
    Fault::Kill,
    Fault::ClockJump,
    Fault::DiskError,
    Fault::SyncFailure,
    Fault::DiskFull,
    Fault::SlowDisk,
    Fault::FaultPoint,
];

/// Which faults [`Sim::run_with_faults`](crate::Sim::run_with_faults) may inject.
///
/// ```
/// use std::time::Duration;
///
/// use ae_sim::{Fault, Faults};
///
/// let frequent = Faults::all().exclude_host("client").every(Duration::from_millis(200));
/// let network_only = Faults::only([Fault::Slow, Fault::Lose]);
/// let healthy_disk = Faults::all().except([Fault::DiskError, Fault::SyncFailure]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Faults {
    pub(super) kinds: Vec<Fault>,
    pub(super) excluded_hosts: Vec<String>,
    pub(super) mean_interval: Duration,
    pub(super) max_duration: Duration,
}

impl Faults {
    /// Allows every kind, on every host.
    pub fn all() -> Self {
        Self::only(ALL_KINDS)
    }

    /// Allows only these `kinds`.
    pub fn only(kinds: impl IntoIterator<Item = Fault>) -> Self {
        Self {
            kinds: kinds.into_iter().collect(),
            excluded_hosts: Vec::new(),
            mean_interval: Duration::from_secs(1),
            max_duration: Duration::from_secs(10),
        }
    }

    /// Removes these `kinds`.
    pub fn except(mut self, kinds: impl IntoIterator<Item = Fault>) -> Self {
        for removed_kind in kinds {
            self.kinds.retain(|&kind| kind != removed_kind);
        }
        self
    }

    /// Exempts the process, the clock and the disk of the host `name`, as one that keeps the test's records
    /// needs. Its network can still fail.
    pub fn exclude_host(mut self, name: &str) -> Self {
        self.excluded_hosts.push(name.into());
        self
    }

    /// Sets the mean time from one fault to the next. The default is a second, and the minimum a millisecond.
    #[doc(alias = "mean_interval")]
    pub fn every(self, mean_interval: Duration) -> Self {
        Self { mean_interval: mean_interval.max(MIN_DURATION), ..self }
    }

    /// Sets the limit on a fault's duration. The default is ten seconds. Each order of magnitude from a
    /// millisecond up is equally likely.
    #[doc(alias = "max_duration")]
    pub fn lasting(self, max_duration: Duration) -> Self {
        Self { max_duration: max_duration.max(MIN_DURATION), ..self }
    }
}
