//! The faults of a run, which a report lists however many other events the run has.

use std::collections::{BTreeSet, VecDeque};

use ae_core::Time;

/// A report lists at most this many faults.
pub(crate) const MAX_REPORTED_FAULTS: usize = 100;

/// Identifies a fault that was sampled from the seed, whichever others are injected.
pub(crate) type FaultId = u64;

#[derive(Clone, Debug)]
pub(crate) struct FaultRecord {
    pub(crate) time: Time,
    /// `None` for a fault or a repair that the test has requested itself.
    pub(crate) id: Option<FaultId>,
    pub(crate) description: String,
}

/// Who is calling the methods that inject and repair faults.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum FaultSource {
    #[default]
    Test,
    Sampled(FaultId),
    /// The end of a sampled fault needs no record, since that fault's own has its duration.
    Recovery,
}

#[derive(Debug, Default)]
pub(crate) struct FaultLog {
    pub(crate) source: FaultSource,
    /// Shrinking needs all of them.
    pub(crate) sampled_records: Vec<FaultRecord>,
    /// Only the latest.
    pub(crate) explicit_records: VecDeque<FaultRecord>,
    /// The sampled faults to inject, or `None` for all.
    pub(crate) selected_ids: Option<BTreeSet<FaultId>>,
    last_id: FaultId,
}

impl FaultLog {
    pub(crate) fn record(&mut self, time: Time, description: String) {
        match self.source {
            FaultSource::Test => {
                if self.explicit_records.len() == MAX_REPORTED_FAULTS {
                    self.explicit_records.pop_front();
                }
                self.explicit_records.push_back(FaultRecord { time, id: None, description });
            }
            FaultSource::Sampled(id) => {
                self.sampled_records.push(FaultRecord { time, id: Some(id), description });
            }
            FaultSource::Recovery => {}
        }
    }

    /// Numbers the next sampled fault, and returns its id if it is to be injected.
    pub(crate) fn select_next(&mut self) -> Option<FaultId> {
        self.last_id += 1;
        let is_selected = self.selected_ids.as_ref().is_none_or(|ids| ids.contains(&self.last_id));
        is_selected.then_some(self.last_id)
    }
}
