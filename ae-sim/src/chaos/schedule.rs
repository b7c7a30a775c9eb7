//! When the sampled faults begin and end.

use std::time::Duration;

use fastrand::Rng;

use super::config::{Fault, Faults, MIN_DURATION};
use super::inject::{Action, Injector};
use crate::event_queue::EventQueue;
use crate::fault_log::FaultSource;
use crate::process::{RandomFaultPoints, lock};
use crate::random::RngExt;
use crate::sim::Sim;

enum Step {
    Inject,
    Perform(Action),
}

impl Sim {
    /// As [`run_for`](Self::run_for), with random faults. All of them have been repaired when it returns, and
    /// those that the test has injected itself are left as they are.
    ///
    /// Each call uses a random subset of the kinds, since one kind can hide what another would show.
    #[track_caller]
    #[doc(alias("chaos", "nemesis"))]
    pub fn run_with_faults(&mut self, duration: Duration, faults: &Faults) {
        let end = self.get_end_time(duration);
        let mut rng = self.rng.fork();
        let mut excluded_hosts = Vec::new();
        for name in &faults.excluded_hosts {
            excluded_hosts.push(self.engine.find_host(name));
        }
        let points = RandomFaultPoints {
            seed: rng.u64(..),
            excluded_hosts: excluded_hosts.clone(),
            selected_ids: self.fault_log.selected_ids.clone(),
        };
        if faults.kinds.contains(&Fault::FaultPoint) {
            lock(&self.engine.environment.marks).random_points = Some(points);
        }

        let mut injector = Injector::new(self, &excluded_hosts, end);
        let mut kinds = faults.kinds.clone();
        kinds.retain(|&kind| injector.can_schedule(kind));
        rng.shuffle(&mut kinds);
        kinds.truncate(rng.usize(1..=kinds.len().max(1)));
        run_schedule(&mut injector, &kinds, faults, &mut rng);

        lock(&injector.sim.engine.environment.marks).random_points = None;
        injector.sim.fault_log.source = FaultSource::Test;
        injector.restart_exited_hosts();
    }
}

#[track_caller]
fn run_schedule(injector: &mut Injector<'_>, kinds: &[Fault], faults: &Faults, rng: &mut Rng) {
    let end = injector.end;
    let intervals = Duration::ZERO..=faults.mean_interval.saturating_mul(2);
    let mut steps = EventQueue::new();
    steps.push(injector.sim.engine.now() + rng.sample_duration(&intervals), Step::Inject);
    loop {
        let now = steps.next_time().min(end);
        injector.sim.engine.run_to(now);
        while let Some(step) = steps.pop_due(now) {
            let next_action = match step {
                Step::Inject if now == end => None,
                Step::Inject => {
                    steps.push(now + rng.sample_duration(&intervals), Step::Inject);
                    let duration = rng.sample_log_duration(MIN_DURATION..=faults.max_duration);
                    inject_if_selected(injector, kinds, duration.min(end - now), rng.fork())
                }
                Step::Perform(action) => {
                    injector.sim.fault_log.source = FaultSource::Recovery;
                    injector.perform(action)
                }
            };
            if let Some((delay, action)) = next_action {
                steps.push((now + delay).min(end), Step::Perform(action));
            }
        }
        if now == end {
            return;
        }
    }
}

fn inject_if_selected(
    injector: &mut Injector<'_>,
    kinds: &[Fault],
    duration: Duration,
    mut rng: Rng,
) -> Option<(Duration, Action)> {
    let kind = *rng.choice(kinds)?;
    let id = injector.sim.fault_log.select_next()?;
    injector.sim.fault_log.source = FaultSource::Sampled(id);
    let next_action = injector.inject(kind, duration, &mut rng);
    if next_action.is_some()
        && let Some(record) = injector.sim.fault_log.sampled_records.last_mut()
    {
        record.description += &format!(", for {duration:.3?}");
    }
    next_action
}
