//! Reduces a failing run to few faults, by delta debugging.

use std::collections::BTreeSet;

use super::run::{RunRequest, RunResult, Runner};
use crate::fault_log::FaultId;

/// Bounds the time that shrinking takes, at this many times that of the test.
const MAX_RUNS: usize = 1000;

const TIMING_COUNT: u64 = 40;

pub(super) fn get_fault_ids(result: &RunResult) -> Vec<FaultId> {
    result.faults.iter().filter_map(|(id, _)| *id).collect()
}

/// Two failures count as the same if their messages begin with the same words. Times and values will differ.
fn get_signature(result: &RunResult) -> Option<String> {
    let first_line = result.failure.as_ref()?.lines().next().unwrap_or_default();
    let words = first_line.split(|character: char| !character.is_alphanumeric());
    Some(words.filter(|word| word.chars().all(char::is_alphabetic)).collect())
}

struct Shrinker<'a> {
    runner: Runner<'a>,
    signature: Option<String>,
    /// The smallest run that has failed so far.
    request: RunRequest,
    result: RunResult,
    /// Each set of faults with its timing.
    tried_runs: BTreeSet<(BTreeSet<FaultId>, u64)>,
}

impl Shrinker<'_> {
    /// Returns `true`, and keeps the run, if the same failure happens with only `fault_ids`.
    fn try_run(&mut self, fault_ids: Vec<FaultId>, timing: u64) -> bool {
        let fault_ids = BTreeSet::from_iter(fault_ids);
        if self.tried_runs.len() >= MAX_RUNS || !self.tried_runs.insert((fault_ids.clone(), timing))
        {
            return false;
        }
        let request = RunRequest { fault_ids: Some(fault_ids), timing, ..self.request.clone() };
        let result = (self.runner)(&request);
        let is_same_failure = get_signature(&result) == self.signature;
        if is_same_failure {
            self.request = request;
            self.result = result;
        }
        is_same_failure
    }

    /// Tries to remove each run of consecutive faults, from all of them down to single ones. Returns `true` if
    /// any was removed.
    fn remove_faults(&mut self, timing: u64) -> bool {
        let initial_count = get_fault_ids(&self.result).len();
        let mut chunk_len = initial_count;
        while chunk_len > 0 {
            let mut start = 0;
            while start < get_fault_ids(&self.result).len() {
                let mut ids = get_fault_ids(&self.result);
                ids.drain(start..(start + chunk_len).min(ids.len()));
                // With another timing, a run without faults would be a search for another seed.
                let is_candidate = !ids.is_empty() || timing == self.request.timing;
                if !(is_candidate && self.try_run(ids, timing)) {
                    start += chunk_len;
                }
            }
            chunk_len = if chunk_len == 1 { 0 } else { chunk_len.div_ceil(2) };
        }
        get_fault_ids(&self.result).len() < initial_count
    }
}

/// Takes a run that has failed, and returns the one with the fewest faults that was found to fail in the same way.
pub(super) fn shrink(
    runner: Runner<'_>,
    request: RunRequest,
    result: RunResult,
) -> (RunRequest, RunResult) {
    let signature = get_signature(&result);
    let mut shrinker = Shrinker { runner, signature, request, result, tried_runs: BTreeSet::new() };
    // A fault may be needed only because it shifts all that follows it. Another timing can have that effect too.
    for timing in 0..TIMING_COUNT {
        while shrinker.remove_faults(timing) {}
    }
    (shrinker.request, shrinker.result)
}
