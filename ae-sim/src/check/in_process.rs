//! Runs the seeds of a test in the test's own process.

use super::run::{RunRequest, run_on_new_thread};
use super::selection::Selection;
use super::verdict::{Coverage, check_seed, create_report};
use crate::sim::Sim;

/// Calls `test` with a new [`Sim`] for each seed below `seed_count`. It calls it twice for some seeds, to check
/// that they repeat, and more often for one that fails, to find the fewest random faults with which it still does.
///
/// Each call is made on a new thread, while the caller waits. So `test` sees none of the caller's thread-locals,
/// and its entropy and hash keys follow from the seed.
///
/// | Variable | Effect |
/// |---|---|
/// | `AE_SEED=57` | Runs that seed alone, and prints up to 500,000 events |
/// | `AE_SEED=0..100000` | Runs those seeds |
/// | `AE_FAULTS=3,17` | Injects only those of the seed's random faults. A suffix such as `@2` selects other delays. |
/// | `AE_DIAGRAM=run.svg` | Writes the sequence diagram of the seed that fails or is run alone |
///
/// ```
/// use std::time::Duration;
///
/// ae_sim::check(100, |sim| {
///     let worker = sim.host("worker", |el| {
///         el.spawn_blocking(|| 6 * 7, |_, answer, result| *answer = result.unwrap());
///         Ok(0)
///     });
///     sim.run_for(Duration::from_secs(1));
///     sim.with(worker, |_, answer| assert_eq!(*answer, 42));
/// });
/// ```
///
/// # Panics
/// A seed fails or does not repeat, or no seed reaches a [required state](ae_core::simulation::require_reachable).
/// The message has the faults that the failure needs, the last events, and the command that replays it.
#[track_caller]
pub fn check(seed_count: u64, mut test: impl FnMut(&mut Sim)) {
    let selection = Selection::from_environment(seed_count);
    let mut runner = |request: &RunRequest| run_on_new_thread(request, &mut test);
    let mut coverage = Coverage::default();
    for seed in selection.seeds.clone() {
        match check_seed(&mut runner, &selection, seed) {
            Ok(states) => coverage.add(states),
            Err(problem) => panic!("{}", create_report(&mut runner, &selection, seed, *problem)),
        }
    }
    coverage.assert_complete(&selection);
}
