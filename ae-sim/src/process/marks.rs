//! The fault-injection points and the required states that programs mark with `ae_core::simulation`.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;

use ae_core::Time;
use fastrand::Rng;
use rustc_hash::FxBuildHasher;

use crate::trace::HostId;

/// Each call of `run_with_faults` gives each point one of these probabilities.
const PROBABILITIES: [f64; 4] = [0.0, 0.01, 0.1, 0.3];

/// The ids of scheduled faults are below this range.
const FAULT_POINT_IDS: std::ops::Range<u64> = 1_000_000_000..2_000_000_000;

/// The configuration of fault points while `run_with_faults` is in progress.
#[derive(Debug)]
pub(crate) struct RandomFaultPoints {
    pub(crate) seed: u64,
    pub(crate) excluded_hosts: Vec<HostId>,
    /// The faults that a shrunk run keeps, or `None` for all.
    pub(crate) selected_ids: Option<BTreeSet<u64>>,
}

#[derive(Debug, Default)]
pub(crate) struct Marks {
    /// Whether this run has reached each required state.
    pub(crate) states: BTreeMap<String, bool>,
    /// The probabilities that the test has set. They take precedence over `random_points`.
    pub(crate) explicit_points: BTreeMap<String, f64>,
    pub(crate) random_points: Option<RandomFaultPoints>,
    /// The name of each random point that has fired and when it first did, by its fault id.
    pub(crate) fired_points: BTreeMap<u64, (String, Time)>,
}

impl Marks {
    pub(crate) fn record_state(&mut self, name: &str, is_reached: bool) {
        match self.states.get_mut(name) {
            Some(was_reached) => *was_reached |= is_reached,
            None => {
                self.states.insert(name.into(), is_reached);
            }
        }
    }

    /// Returns `true` if the point `name` fires on `host`.
    pub(crate) fn sample_fault_point(
        &mut self,
        name: &str,
        host: HostId,
        now: Time,
        rng: &mut Rng,
    ) -> bool {
        // Always sampled, so that disabling a point changes no other random choice.
        let sample = rng.f64();
        if let Some(&probability) = self.explicit_points.get(name) {
            return sample < probability;
        }
        let Some(points) = &self.random_points else { return false };
        let name_hash = FxBuildHasher.hash_one(name);
        let id = Rng::with_seed(name_hash).u64(FAULT_POINT_IDS);
        let index = Rng::with_seed(name_hash ^ points.seed).usize(..PROBABILITIES.len());
        let fires = sample < PROBABILITIES[index]
            && !points.excluded_hosts.contains(&host)
            && points.selected_ids.as_ref().is_none_or(|ids| ids.contains(&id));
        if fires {
            self.fired_points.entry(id).or_insert_with(|| (name.into(), now));
        }
        fires
    }
}
