//! What must happen before any test runs, because it configures state that the whole process keeps.

use std::time::Instant;

use ae_core::Time;
use fastrand::Rng;

use super::aws_lc;
use crate::process::{Context, Environment, Machine, Process, Report, Scheduler, Wait};

#[used]
#[unsafe(link_section = ".init_array")]
static INITIALIZER: extern "C" fn() = initialize;

extern "C" fn initialize() {
    aws_lc::override_entropy_source();
    calibrate_instant_conversion();
}

struct NoScheduler;

impl Scheduler for NoScheduler {
    fn block(&self, _: &Context<'_>, _: Wait) -> bool {
        false
    }

    fn report(&self, _: &Process, _: Report) {}
}

/// The first conversion between `Time` and `Instant` measures their offset. On the real clock that has an error
/// of some nanoseconds, which would shift timers differently in each process. On a stopped clock it is exact.
fn calibrate_instant_conversion() {
    let mut rng = Rng::with_seed(0);
    let process = Process::new(&Machine::new(0, "", &Environment::new(0), &mut rng), &mut rng);
    let zero = Time::from_nanos(0);
    Context::new(&process, &NoScheduler, zero).enter(|| _ = Instant::from(zero));
}
