//! The calls that a host's code makes to the engine: through the libc hooks, ae-core and ae-net.

use std::any::Any;
use std::io;
use std::mem::DropGuard;

use ae_core::Time;
use ae_net::simulation::{CreateLoop, LoopSpawner};

use super::state::Engine;
use crate::process::{Context, Process, Report, Scheduler, Wait, lock, with_context};

impl Scheduler for Engine {
    fn block(&self, context: &Context<'_>, wait: Wait) -> bool {
        self.block_loop(context, wait)
    }

    fn report(&self, process: &Process, report: Report) {
        match report {
            Report::Event(text) => self.record_event(process.host(), text),
            Report::Unsupported(message) => self.record_host_failure(&process.machine, &message),
            Report::Crash(kind) => {
                self.record_event(process.host(), format!("{} in a disk call", kind.describe()));
                self.end_process(process, kind);
            }
        }
    }
}

/// Forwards each call to the simulation whose host is running on this thread.
struct CurrentSimulation;

impl Engine {
    /// Makes ae-core and ae-net call this crate. Outside a host, that changes nothing.
    pub(crate) fn register_callbacks() {
        ae_core::simulation::set_simulator(&CurrentSimulation);
        ae_net::simulation::set_loop_spawner(&CurrentSimulation);
    }
}

impl ae_core::simulation::Simulator for CurrentSimulation {
    fn get_time(&self) -> Option<Time> {
        with_context(|context| context.now())
    }

    fn choose_index(&self, count: usize) -> Option<usize> {
        with_context(|context| lock(&context.process.rng).usize(..count))
    }

    fn should_inject_fault(&self, name: &str) -> bool {
        let sample = |context: &Context<'_>| {
            let process = context.process;
            let mut marks = lock(&process.machine.environment.marks);
            let fires = !process.is_dead()
                && marks.sample_fault_point(
                    name,
                    process.host(),
                    context.now(),
                    &mut lock(&process.rng),
                );
            drop(marks);
            if fires {
                context.report(Report::Event(format!("injects the fault {name:?}")));
            }
            fires
        };
        with_context(sample).unwrap_or(false)
    }

    fn record_state(&self, name: &str, is_reached: bool) {
        with_context(|context| {
            let is_reached = is_reached && !context.process.is_dead();
            lock(&context.process.machine.environment.marks).record_state(name, is_reached);
        });
    }
}

/// Calls `body` if a loop of a host, as opposed to a job, is running on this thread.
fn with_engine<R>(body: impl FnOnce(&Engine, &Context<'_>) -> R) -> Option<R> {
    with_context(|context| Some(body((context.scheduler as &dyn Any).downcast_ref()?, context)))?
}

impl LoopSpawner for CurrentSimulation {
    fn is_in_host(&self) -> bool {
        with_engine(|_, _| ()).is_some()
    }

    fn spawn_loop(&self, create: CreateLoop<'_>) -> io::Result<()> {
        let spawn = |engine: &Engine, context: &Context<'_>| {
            let (id, parts) = engine.add_loop(context.process);
            let guard = DropGuard::new(id, |id| engine.remove_loop(id, None));
            let runner = context.enter(|| create(parts))?;
            DropGuard::dismiss(guard);
            engine.install_runner(id, runner, context.now() + engine.sample_wake_latency());
            Ok(())
        };
        with_engine(spawn).expect("the caller has checked `is_in_host`")
    }

    fn run_until(&self, is_done: &dyn Fn() -> bool) {
        with_engine(|engine, context| {
            let process = context.process;
            let has_ended =
                || is_done() || process.is_dead() || engine.pending_failure.borrow().is_some();
            if let Err(reason) = engine.step_until(|| has_ended().then_some(())) {
                engine.record_host_failure(
                    &process.machine,
                    &format!("joins workers, which {reason}"),
                );
            }
            context.advance_to(engine.now());
        });
    }
}
