//! One run of a test, and its result.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::panic::{self, AssertUnwindSafe};
use std::thread;

use serde::{Deserialize, Serialize};

use crate::fault_log::{FaultId, FaultRecord};
use crate::panics::{IS_QUIET, get_panic_message};
use crate::process::lock;
use crate::sim::Sim;
use crate::trace::Seconds;

/// How many events a report shows.
pub(super) const REPORTED_EVENT_COUNT: usize = 40;

/// How many events a detailed run keeps.
const DETAILED_EVENT_COUNT: usize = 500_000;

/// That of a main thread.
const STACK_SIZE: usize = 8 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct RunRequest {
    pub(super) seed: u64,
    /// The sampled faults to inject, or `None` for all.
    pub(super) fault_ids: Option<BTreeSet<FaultId>>,
    /// See `Sim::with_timing`.
    pub(super) timing: u64,
    /// Whether to fill in `RunResult::events`.
    pub(super) is_detailed: bool,
    /// Whether its panics are not to be printed.
    pub(super) is_quiet: bool,
    pub(super) diagram_path: Option<OsString>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct RunResult {
    pub(super) failure: Option<String>,
    pub(super) fingerprint: u64,
    /// Whether it has reached each required state.
    pub(super) states: BTreeMap<String, bool>,
    /// After a failure: a line for each fault, with its id if it was sampled.
    pub(super) faults: Vec<(Option<FaultId>, String)>,
    /// After a failure.
    pub(super) last_events: String,
    /// The fingerprint after each event that was retained, and its line.
    pub(super) events: Vec<(u64, String)>,
    /// The number of events before those.
    pub(super) omitted_event_count: usize,
    /// What a run in a process of its own has printed.
    pub(super) output: String,
}

/// Runs a test once.
pub(super) type Runner<'a> = &'a mut dyn FnMut(&RunRequest) -> RunResult;

struct AssertSend<T>(T);

// SAFETY: `run_on_new_thread` passes it to a thread that it joins at once, so the value is never used by two
// threads at a time, and the thread-locals that it may refer to outlive that use.
unsafe impl<T> Send for AssertSend<T> {}

/// Libraries keep random state for each thread: std its hash keys, and AWS-LC and rand their generators. Only a
/// new thread has none from an earlier run.
pub(super) fn run_on_new_thread(request: &RunRequest, test: &mut dyn FnMut(&mut Sim)) -> RunResult {
    let mut builder = thread::Builder::new().stack_size(STACK_SIZE);
    if let Some(name) = thread::current().name() {
        builder = builder.name(name.into());
    }
    let mut test = AssertSend(test);
    let test = &mut test;
    thread::scope(|scope| {
        let thread = builder.spawn_scoped(scope, move || run_test(request, test));
        let result = thread.expect("cannot start a thread for the run").join();
        result.unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}

fn run_test(request: &RunRequest, test: &mut AssertSend<&mut dyn FnMut(&mut Sim)>) -> RunResult {
    IS_QUIET.set(request.is_quiet);
    // Not the seed itself, from which `Sim` derives its own generators.
    let mut rng = fastrand::Rng::with_seed(!request.seed);
    fastrand::seed(rng.u64(..));
    #[cfg(has_hooks)]
    crate::hooks::seed_test_thread(rng.u64(..));

    let mut sim = Sim::with_timing(request.seed, request.timing);
    sim.fault_log.selected_ids = request.fault_ids.clone();
    if request.is_detailed {
        sim.keep_events(DETAILED_EVENT_COUNT);
    }
    let panic = panic::catch_unwind(AssertUnwindSafe(|| (test.0)(&mut sim))).err();
    if let Some(path) = &request.diagram_path
        && let Err(error) = sim.write_diagram(path)
    {
        // Only printed, so that it does not hide the seed's own failure.
        eprintln!("{error}");
    }

    let environment = &sim.engine.environment;
    let trace = &sim.engine.network.borrow().trace;
    let mut result = RunResult {
        fingerprint: trace.fingerprint(),
        states: lock(&environment.marks).states.clone(),
        ..RunResult::default()
    };
    if let Some(payload) = panic {
        result.failure = Some(environment.hide_scratch_path(get_panic_message(&*payload).into()));
        result.faults = list_faults(&sim);
        result.last_events = trace.format_text(REPORTED_EVENT_COUNT);
    }
    if request.is_detailed {
        result.events = trace.format_lines(usize::MAX).collect();
        result.omitted_event_count = trace.record_count() - result.events.len();
    }
    result
}

fn list_faults(sim: &Sim) -> Vec<(Option<FaultId>, String)> {
    let mut records = sim.fault_log.sampled_records.clone();
    records.extend(sim.fault_log.explicit_records.iter().cloned());
    for (&id, (name, time)) in &lock(&sim.engine.environment.marks).fired_points {
        let description = format!("fault point {name:?}, from here on");
        records.push(FaultRecord { time: *time, id: Some(id), description });
    }
    records.sort_by_key(|record| record.time);
    let format_line = |record: FaultRecord| {
        (record.id, format!("{:>12}  {}", Seconds(record.time), record.description))
    };
    records.into_iter().map(format_line).collect()
}
