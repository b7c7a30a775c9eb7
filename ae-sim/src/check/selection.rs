//! Which runs the environment variables select, and the command that selects one again.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::{env, thread};

use super::run::RunRequest;
use crate::fault_log::FaultId;

const SEED_VARIABLE: &str = "AE_SEED";
const FAULTS_VARIABLE: &str = "AE_FAULTS";
const DIAGRAM_VARIABLE: &str = "AE_DIAGRAM";

pub(super) struct Selection {
    pub(super) seeds: RangeInclusive<u64>,
    /// Whether the environment has replaced the test's own seeds.
    pub(super) is_overridden: bool,
    pub(super) fault_ids: Option<BTreeSet<FaultId>>,
    pub(super) timing: u64,
    pub(super) diagram_path: Option<OsString>,
    /// The command that runs this test or program again.
    command: String,
}

impl Selection {
    /// Must be called on the test's own thread.
    #[track_caller]
    pub(super) fn from_environment(seed_count: u64) -> Self {
        match Self::parse(seed_count) {
            Ok(selection) => selection,
            Err(message) => panic!("{message}"),
        }
    }

    fn parse(seed_count: u64) -> Result<Self, String> {
        let seed_text = env::var_os(SEED_VARIABLE);
        let seeds = match &seed_text {
            None => 0..=seed_count.checked_sub(1).ok_or("expected at least 1 seed, got 0")?,
            Some(text) => text.to_str().and_then(parse_seeds).ok_or_else(|| {
                format!("{SEED_VARIABLE}={text:?} is neither a seed such as 57 nor a range such as 0..1000")
            })?,
        };
        let mut selection = Self {
            seeds,
            is_overridden: seed_text.is_some(),
            fault_ids: None,
            timing: 0,
            diagram_path: env::var_os(DIAGRAM_VARIABLE),
            command: create_command(),
        };
        if let Some(text) = env::var_os(FAULTS_VARIABLE) {
            if !selection.is_replay() {
                return Err(format!("{FAULTS_VARIABLE} requires a single seed in {SEED_VARIABLE}"));
            }
            let (ids, timing) = text.to_str().and_then(parse_faults).ok_or_else(|| {
                format!("{FAULTS_VARIABLE}={text:?} is neither none nor a list of ids such as 3,17")
            })?;
            selection.fault_ids = Some(ids);
            selection.timing = timing;
        }
        Ok(selection)
    }

    pub(super) fn is_replay(&self) -> bool {
        self.is_overridden && self.seeds.start() == self.seeds.end()
    }

    pub(super) fn describe_replay(&self, request: &RunRequest) -> String {
        let mut settings = format!("{SEED_VARIABLE}={}", request.seed);
        if let Some(ids) = &request.fault_ids {
            let ids: Vec<String> = ids.iter().map(FaultId::to_string).collect();
            let list = if ids.is_empty() { "none".into() } else { ids.join(",") };
            settings += &format!(" {FAULTS_VARIABLE}={list}");
        }
        if request.timing != 0 {
            settings += &format!("@{}", request.timing);
        }
        format!(
            "Replay it with\n    {settings} {}\nand add {DIAGRAM_VARIABLE}=run.svg for a sequence diagram.\n",
            self.command
        )
    }
}

fn parse_seeds(text: &str) -> Option<RangeInclusive<u64>> {
    let Some((start, end)) = text.split_once("..") else {
        let seed = text.parse().ok()?;
        return Some(seed..=seed);
    };
    let seeds = start.parse().ok()?..=end.parse::<u64>().ok()?.checked_sub(1)?;
    (!seeds.is_empty()).then_some(seeds)
}

/// Parses ids and an optional timing, as in `3,17@2`.
fn parse_faults(text: &str) -> Option<(BTreeSet<FaultId>, u64)> {
    let (list, timing) = text.split_once('@').unwrap_or((text, "0"));
    let ids = match list {
        "none" => BTreeSet::new(),
        _ => list.split(',').map(|id| id.trim().parse().ok()).collect::<Option<_>>()?,
    };
    Some((ids, timing.parse().ok()?))
}

/// Returns the arguments with which this executable runs the current test alone, or `None` if it is a program.
/// The test harness names each test's thread after it.
pub(super) fn get_test_arguments() -> Option<[String; 4]> {
    let name = thread::current().name().filter(|&name| name != "main")?.to_owned();
    Some(["--exact".into(), name, "--include-ignored".into(), "--nocapture".into()])
}

fn create_command() -> String {
    let mut words: Vec<String> = env::args_os().map(|word| word.to_string_lossy().into()).collect();
    if let Some(arguments) = get_test_arguments() {
        words.truncate(1);
        if let Ok(package) = env::var("CARGO_PKG_NAME") {
            words = ["cargo", "test", "-p", &package, "--"].map(String::from).into();
        }
        words.extend(arguments);
    }
    shlex::try_join(words.iter().map(String::as_str)).expect("no argument contains a NUL")
}
