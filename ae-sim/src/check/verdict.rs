//! Decides whether a seed passes, and writes the report if it does not.

use std::collections::BTreeMap;

use super::divergence::describe_divergence;
use super::run::{RunRequest, RunResult, Runner};
use super::selection::Selection;
use super::shrink::{get_fault_ids, shrink};
use crate::fault_log::MAX_REPORTED_FAULTS;

/// The first `REPEAT_INTERVAL` seeds run twice, to check that they repeat, and after them one in that many.
const REPEAT_INTERVAL: u64 = 16;

pub(super) enum Problem {
    Failure(RunResult),
    Divergence(String),
}

/// Whether any seed has reached each required state.
#[derive(Default)]
pub(super) struct Coverage(BTreeMap<String, bool>);

impl Coverage {
    pub(super) fn add(&mut self, states: BTreeMap<String, bool>) {
        for (name, is_reached) in states {
            *self.0.entry(name).or_default() |= is_reached;
        }
    }

    /// Only the test's own seeds are expected to reach every state.
    #[track_caller]
    pub(super) fn assert_complete(&self, selection: &Selection) {
        let missed_states: Vec<&String> =
            self.0.iter().filter(|(_, is_reached)| !**is_reached).map(|(name, _)| name).collect();
        assert!(
            missed_states.is_empty() || selection.is_overridden,
            "none of the {} seeds reaches these required states: {missed_states:?}",
            selection.seeds.end() + 1
        );
    }
}

fn create_request(selection: &Selection, seed: u64) -> RunRequest {
    RunRequest {
        seed,
        fault_ids: selection.fault_ids.clone(),
        timing: selection.timing,
        ..RunRequest::default()
    }
}

fn is_same_run(first: &RunResult, second: &RunResult) -> bool {
    first.fingerprint == second.fingerprint && first.failure.is_some() == second.failure.is_some()
}

/// Runs `seed`, and returns the states that it has marked.
pub(super) fn check_seed(
    runner: Runner<'_>,
    selection: &Selection,
    seed: u64,
) -> Result<BTreeMap<String, bool>, Box<Problem>> {
    let request = create_request(selection, seed);
    if selection.is_replay() {
        return replay(runner, selection, request);
    }
    let first = runner(&request);
    if first.failure.is_some() {
        return Err(Box::new(Problem::Failure(first)));
    }
    let index = seed - selection.seeds.start();
    if index < REPEAT_INTERVAL || index.is_multiple_of(REPEAT_INTERVAL) {
        let second = runner(&request);
        if second.failure.is_some() {
            return Err(Box::new(Problem::Failure(second)));
        }
        // The first run may have initialized a lazy static, so only a difference between later runs counts.
        if !is_same_run(&first, &second)
            && let Some(description) = find_divergence(runner, &request)
        {
            return Err(Box::new(Problem::Divergence(description)));
        }
    }
    Ok(first.states)
}

fn find_divergence(runner: Runner<'_>, request: &RunRequest) -> Option<String> {
    let request = RunRequest { is_detailed: true, is_quiet: true, ..request.clone() };
    let first = runner(&request);
    describe_divergence(&first, &runner(&request))
}

/// Runs a seed once to initialize lazy statics, as the seeds before it did, and then prints its trace.
fn replay(
    runner: Runner<'_>,
    selection: &Selection,
    request: RunRequest,
) -> Result<BTreeMap<String, bool>, Box<Problem>> {
    let warm_up = runner(&RunRequest { is_quiet: true, ..request.clone() });
    let diagram_path = selection.diagram_path.clone();
    let result = runner(&RunRequest { is_detailed: true, diagram_path, ..request.clone() });
    let trace: String = result.events.iter().map(|(_, line)| line.as_str()).collect();
    eprint!("{}", result.output);
    eprintln!("{trace}seed {} has the fingerprint {:016x}", request.seed, result.fingerprint);

    if result.failure.is_some() {
        return Err(Box::new(Problem::Failure(RunResult { output: String::new(), ..result })));
    }
    if warm_up.failure.is_some() {
        return Err(Box::new(Problem::Failure(warm_up)));
    }
    if !is_same_run(&warm_up, &result)
        && let Some(description) = find_divergence(runner, &request)
    {
        return Err(Box::new(Problem::Divergence(description)));
    }
    Ok(result.states)
}

/// Shrinks a failure, and returns the message with which the test is to panic.
pub(super) fn create_report(
    runner: Runner<'_>,
    selection: &Selection,
    seed: u64,
    problem: Problem,
) -> String {
    let mut request = RunRequest { is_quiet: true, ..create_request(selection, seed) };
    let mut report = format!("seed {seed} ");
    match problem {
        Problem::Divergence(description) => report += &description,
        Problem::Failure(mut result) => {
            eprint!("{}", result.output);
            let fault_count = get_fault_ids(&result).len();
            let mut warning = None;
            let repeat = runner(&request);
            if !is_same_run(&result, &repeat) {
                warning = find_divergence(runner, &request);
                if repeat.failure.is_none() {
                    warning.get_or_insert(
                        "does not repeat: its next run passed, so a replay may too.\n".into(),
                    );
                }
            }
            if warning.is_none() {
                result = repeat;
                if !selection.is_replay() {
                    (request, result) = shrink(runner, request, result);
                }
            }
            report += &describe_failure(&result, fault_count);
            if let Some(warning) = warning {
                report += &format!("\nIt also {warning}");
            }
        }
    }
    if selection.diagram_path.is_some() && !selection.is_replay() {
        runner(&RunRequest { diagram_path: selection.diagram_path.clone(), ..request.clone() });
    }
    format!("{report}\n{}", selection.describe_replay(&request))
}

/// `original_fault_count` is the number of sampled faults before shrinking.
fn describe_failure(result: &RunResult, original_fault_count: usize) -> String {
    let message = result.failure.as_deref().unwrap_or_default();
    let mut text = match (original_fault_count, result.faults.len()) {
        (0, 0) => format!("fails: {message}\n"),
        (0, _) => "fails after these faults:\n".into(),
        _ => {
            let fault_count = get_fault_ids(result).len();
            format!("fails with {fault_count} of its {original_fault_count} random faults:\n")
        }
    };
    if original_fault_count > 0 || !result.faults.is_empty() {
        let omitted_count = result.faults.len().saturating_sub(MAX_REPORTED_FAULTS);
        if omitted_count > 0 {
            text += &format!("{:>12}  ({omitted_count} earlier faults)\n", "");
        }
        for (id, line) in &result.faults[omitted_count..] {
            let is_explicit = id.is_none() && original_fault_count > 0;
            text += &format!("{line}{}\n", if is_explicit { " (by the test)" } else { "" });
        }
        text += &format!("\n{message}\n");
    }
    format!(
        "{text}\nThe last events, with the fingerprint {:016x}:\n{}",
        result.fingerprint, result.last_events
    )
}
