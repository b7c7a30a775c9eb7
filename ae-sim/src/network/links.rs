//! The delay and loss of packets between hosts.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use fastrand::Rng;

use crate::random::RngExt;
use crate::trace::HostId;

const LOOPBACK_DELAY: RangeInclusive<Duration> =
    Duration::from_micros(5)..=Duration::from_micros(50);

/// With no delay at all, two hosts that reply to each other would keep the clock from advancing.
const MIN_DELAY: Duration = Duration::from_micros(1);

/// The faults of one direction between two hosts.
#[derive(Clone, Debug, Default)]
pub(crate) struct Link {
    pub(crate) is_partitioned: bool,
    /// Replaces `Links::default_delay`.
    pub(crate) delay: Option<RangeInclusive<Duration>>,
    pub(crate) loss_probability: f64,
}

pub(crate) struct Links {
    pub(crate) default_delay: RangeInclusive<Duration>,
    /// By sender and receiver.
    pub(crate) faulty_links: BTreeMap<(HostId, HostId), Link>,
    /// No packet enters or leaves any of these groups of hosts.
    pub(crate) partitioned_groups: Vec<BTreeSet<HostId>>,
    /// The pairs of hosts of which one has ever sent to the other, each in both orders.
    pub(crate) used_pairs: BTreeSet<(HostId, HostId)>,
}

impl Links {
    pub(super) fn new() -> Self {
        Self {
            default_delay: Duration::from_micros(100)..=Duration::from_millis(5),
            faulty_links: BTreeMap::new(),
            partitioned_groups: Vec::new(),
            used_pairs: BTreeSet::new(),
        }
    }

    pub(super) fn record_use(&mut self, from: HostId, to: HostId) {
        if from != to && self.used_pairs.insert((from, to)) {
            self.used_pairs.insert((to, from));
        }
    }

    pub(super) fn get_delay_range(&self, from: HostId, to: HostId) -> &RangeInclusive<Duration> {
        match self.faulty_links.get(&(from, to)) {
            Some(Link { delay: Some(delay), .. }) => delay,
            _ if from == to => &LOOPBACK_DELAY,
            _ => &self.default_delay,
        }
    }

    pub(super) fn is_partitioned(&self, from: HostId, to: HostId) -> bool {
        let separates = |group: &BTreeSet<HostId>| group.contains(&from) != group.contains(&to);
        self.faulty_links.get(&(from, to)).is_some_and(|link| link.is_partitioned)
            || self.partitioned_groups.iter().any(separates)
    }

    /// Returns `true` with the link's loss probability. It decides which packets are lost, and which datagrams
    /// are duplicated.
    pub(super) fn sample_packet_fault(&self, from: HostId, to: HostId, rng: &mut Rng) -> bool {
        self.faulty_links.get(&(from, to)).is_some_and(|link| rng.f64() < link.loss_probability)
    }

    /// Returns a packet's delay, or `None` if it is lost.
    pub(super) fn sample_delay(&self, from: HostId, to: HostId, rng: &mut Rng) -> Option<Duration> {
        if self.is_partitioned(from, to) || self.sample_packet_fault(from, to, rng) {
            return None;
        }
        Some(rng.sample_duration(self.get_delay_range(from, to)).max(MIN_DELAY))
    }
}
