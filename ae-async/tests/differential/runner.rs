//! Runs seeds on threads under a hang guard, and reports the failures.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use crate::checkpoint::{Checkpoint, Checkpoints};
use crate::generator::generate_scenario;
use crate::on_ae::run_on_ae;
use crate::on_tokio::run_on_tokio;
use crate::oracle::find_violations;
use crate::outcome::{Log, Outcome};
use crate::peer::{connect_to, create_listener, run_peer};
use crate::runtime::{Context, Endpoint};
use crate::scenario::Scenario;

/// Below ae's default `close_timeout`, so that a needless wait for that is a failure.
const DEFAULT_HANG_TIMEOUT: Duration = Duration::from_secs(25);

/// A run mostly waits, so this need not follow the number of cores.
const THREAD_COUNT: usize = 4;

/// The default seeds stop after this many failures, since each hang takes the whole timeout.
const MAX_FAILURE_COUNT: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Subject {
    Tokio,
    Ae,
    #[cfg(feature = "uring")]
    AeBatched,
}

struct Failure {
    seed: u64,
    kind: String,
    report: String,
}

/// Compares each of `subjects` with tokio, and panics if any seed shows a violation.
pub(crate) fn check_seeds(default_seeds: Range<u64>, subjects: &[Subject]) {
    let selected_seeds = env::var("AE_SEED").ok().map(|text| parse_seeds(&text));
    let max_failure_count = if selected_seeds.is_some() { usize::MAX } else { MAX_FAILURE_COUNT };
    let seeds = Mutex::new(selected_seeds.unwrap_or(default_seeds));
    let take_seed = || seeds.lock().unwrap().next();
    let failures = Mutex::new(Vec::new());
    thread::scope(|scope| {
        for _ in 0..THREAD_COUNT {
            scope.spawn(|| {
                while let Some(seed) = take_seed() {
                    let seed_failures = check_seed(seed, subjects);
                    let mut failures = failures.lock().unwrap();
                    failures.extend(seed_failures);
                    if failures.len() >= max_failure_count {
                        break;
                    }
                }
            });
        }
    });
    let failures = failures.into_inner().unwrap();
    assert!(failures.is_empty(), "{}", format_failures(failures));
}

fn parse_seeds(text: &str) -> Range<u64> {
    let parse_seed = |number: &str| -> u64 {
        number.parse().unwrap_or_else(|_| panic!("expected AE_SEED=n or a..b, got {text:?}"))
    };
    let seeds = match text.split_once("..") {
        Some((start, end)) => parse_seed(start)..parse_seed(end),
        None => parse_seed(text)..parse_seed(text) + 1,
    };
    assert!(!seeds.is_empty(), "AE_SEED={text} selects no seed");
    seeds
}

fn get_hang_timeout() -> Duration {
    match env::var("AE_HANG_TIMEOUT") {
        Ok(text) => Duration::from_secs(text.parse().expect("AE_HANG_TIMEOUT is in whole seconds")),
        Err(_) => DEFAULT_HANG_TIMEOUT,
    }
}

/// Formats the full report of the first seed of each kind of failure, and then the counts.
fn format_failures(mut failures: Vec<Failure>) -> String {
    failures.sort_by_key(|failure| failure.seed);
    let mut seeds_by_kind = BTreeMap::<String, Vec<u64>>::new();
    let mut text = String::new();
    for Failure { seed, kind, report } in failures {
        let seeds = seeds_by_kind.entry(kind).or_default();
        if seeds.is_empty() {
            writeln!(text, "\n{report}").unwrap();
        }
        seeds.push(seed);
    }
    writeln!(text, "failed runs by kind:").unwrap();
    for (kind, mut seeds) in seeds_by_kind {
        let run_count = seeds.len();
        seeds.dedup();
        seeds.truncate(5);
        writeln!(text, "{run_count:5} {kind}; first seeds {seeds:?}").unwrap();
    }
    text
}

fn check_seed(seed: u64, subjects: &[Subject]) -> Vec<Failure> {
    let scenario = Arc::new(generate_scenario(seed));
    let reference = run_scenario(&scenario, Subject::Tokio);
    let mut failures = Vec::new();
    for &subject in subjects {
        let outcome = run_scenario(&scenario, subject);
        let violations =
            find_violations(&scenario, &reference, &outcome, subject != Subject::Tokio);
        let Some(first_violation) = violations.first() else { continue };
        let kind = format!("{}: {}", scenario.expected.ending, first_violation.kind);
        let mut report = format!("AE_SEED={seed} fails on {subject:?}\n");
        for violation in &violations {
            writeln!(report, "  * {} {}", violation.kind, violation.details).unwrap();
        }
        writeln!(report, "{scenario}reference:\n{reference}\n{subject:?}:\n{outcome}").unwrap();
        failures.push(Failure { seed, kind, report });
    }
    failures
}

fn run_scenario(scenario: &Arc<Scenario>, subject: Subject) -> Outcome {
    let checkpoints = Arc::new(Checkpoints::default());
    let create_context = || Context {
        scenario: Arc::clone(scenario),
        checkpoints: Arc::clone(&checkpoints),
        log: Log::default(),
    };
    let program = create_context();
    let peer = create_context();
    let (exit_sender, exit_receiver) = mpsc::channel();

    let endpoint = if scenario.setup.is_server {
        let (address_sender, address_receiver) = mpsc::channel();
        spawn_side(&peer, &exit_sender, move |context| {
            let address = address_receiver.recv().map_err(io::Error::other)?;
            run_peer(context, connect_to(address)?)
        });
        Endpoint::Listen(address_sender)
    } else {
        let listener = create_listener().unwrap();
        let address = listener.local_addr().unwrap();
        spawn_side(&peer, &exit_sender, move |context| run_peer(context, listener.accept()?.0));
        Endpoint::Connect(address)
    };
    spawn_side(&program, &exit_sender, move |context| {
        match subject {
            Subject::Tokio => run_on_tokio(context.clone(), endpoint)?,
            Subject::Ae => run_on_ae(context.clone(), endpoint, false)?,
            #[cfg(feature = "uring")]
            Subject::AeBatched => run_on_ae(context.clone(), endpoint, true)?,
        }
        context.checkpoints.signal(Checkpoint::Exited);
        Ok(())
    });

    let deadline = Instant::now() + get_hang_timeout();
    let wait_for_exit =
        || exit_receiver.recv_timeout(deadline.saturating_duration_since(Instant::now())).is_ok();
    let is_hung = !(wait_for_exit() && wait_for_exit());
    let program = program.log.lock().clone();
    let peer = peer.log.lock().clone();
    checkpoints.abort();
    Outcome { program, peer, is_hung }
}

/// The thread is detached, because one that hangs cannot be joined.
fn spawn_side(
    context: &Context,
    exit_sender: &Sender<()>,
    run_side: impl FnOnce(&Context) -> io::Result<()> + Send + 'static,
) {
    let context = context.clone();
    let exit_sender = exit_sender.clone();
    thread::spawn(move || {
        let error = match panic::catch_unwind(AssertUnwindSafe(|| run_side(&context))) {
            Ok(Ok(())) => None,
            Ok(Err(error)) => Some(("the connection or the runtime failed", error.to_string())),
            Err(_) => Some(("panic", "its message is in the test's output".to_owned())),
        };
        if let Some(error) = error {
            context.log.lock().errors.push(error);
            context.checkpoints.abort();
        }
        // After a hang, the receiver has been dropped.
        _ = exit_sender.send(());
    });
}
