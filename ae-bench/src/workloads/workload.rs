//! The definition of a workload, and the job that is prepared from it.

use std::time::Duration;

use anyhow::Result;

use super::datagrams::{DatagramJob, DatagramScenario};
use super::files::{FileJob, FileScenario};
use super::heartbeat::HeartbeatJob;
use super::posts::{PostJob, PostMethod};
#[cfg(feature = "peers")]
use super::programs::{LoadGenerator, ProgramJob, ServerKind};
use super::scale::Scale;
use super::servers::{ServerJob, ServerScenario};
use super::simulations::SimulationJob;
use super::streams::{Protocol, StreamJob};
use super::tasks::{TaskJob, TaskScenario};
use super::timers::{TimerJob, TimerScenario};

/// A workload with its inputs and sockets, which all subjects share.
#[derive(Debug)]
pub struct Job(pub(crate) JobKind);

#[derive(Debug)]
pub(crate) enum JobKind {
    Timers(TimerJob),
    Heartbeat(HeartbeatJob),
    Files(FileJob),
    Posts(PostJob),
    Server(ServerJob),
    Tasks(TaskJob),
    Streams(StreamJob),
    /// Measures the heap usage of an idle connection and its task.
    IdleTaskMemory(ServerJob),
    Simulation(SimulationJob),
    Datagrams(DatagramJob),
    #[cfg(feature = "peers")]
    Program(ProgramJob),
}

/// What a workload measures, with the parameters that do not depend on its size.
#[derive(Clone, Copy, Debug)]
pub(super) enum Scenario {
    Timers(TimerScenario),
    Heartbeat,
    Files(FileScenario),
    Posts {
        method: PostMethod,
        thread_count: usize,
    },
    Server(ServerScenario),
    Tasks(TaskScenario),
    Streams(Protocol),
    IdleTaskMemory,
    Simulation {
        think_time: Duration,
    },
    Datagrams(DatagramScenario),
    #[cfg(feature = "peers")]
    Program(ServerKind, LoadGenerator),
}

impl Scenario {
    fn table_name(self) -> &'static str {
        match self {
            Self::Timers(_) | Self::Heartbeat | Self::Posts { .. } | Self::Files(_) => "loops",
            Self::Server(_) | Self::Datagrams(_) => "sockets",
            Self::Tasks(_) | Self::IdleTaskMemory => "tasks",
            Self::Streams(_) => "streams",
            Self::Simulation { .. } => "simulators",
            #[cfg(feature = "peers")]
            Self::Program(..) => "programs",
        }
    }
}

/// One benchmark, which runs on every subject that supports it.
#[derive(Debug)]
pub struct Workload {
    /// The name on the command line and in the output.
    pub name: &'static str,
    /// The default sizes, which `--sizes` overrides.
    pub sizes: &'static [usize],
    /// `"ns"` or `"bytes"`.
    pub unit: &'static str,
    /// If `false`, the workload runs only with `--all` or `--only`.
    pub runs_by_default: bool,
    /// The ae subject that the ratios refer to. `None` selects the default backend.
    pub(crate) baseline_subject: Option<&'static str>,
    /// The minimum number of samples per subject, regardless of the time budget.
    pub(crate) min_round_count: usize,
    pub(super) scenario: Scenario,
}

impl Workload {
    pub(super) const fn new(
        name: &'static str,
        sizes: &'static [usize],
        scenario: Scenario,
    ) -> Self {
        Self {
            name,
            sizes,
            unit: "ns",
            runs_by_default: true,
            baseline_subject: None,
            min_round_count: 3,
            scenario,
        }
    }

    pub(super) const fn opt_in(self) -> Self {
        Self { runs_by_default: false, ..self }
    }

    pub(super) const fn with_baseline(self, subject_name: &'static str) -> Self {
        Self { baseline_subject: Some(subject_name), ..self }
    }

    /// Returns `true` if `self` and `other` have mostly the same subjects, and so belong in one table.
    pub(crate) fn shares_table_with(&self, other: &Self) -> bool {
        self.scenario.table_name() == other.scenario.table_name()
    }

    /// Generates the inputs and opens the sockets for `scale`.
    ///
    /// # Errors
    /// A system call fails, for example because `scale.size` exceeds the fd limit.
    pub fn prepare_job(&self, scale: Scale) -> Result<Job> {
        let kind = match self.scenario {
            Scenario::Timers(scenario) => JobKind::Timers(TimerJob::new(scenario, scale)),
            Scenario::Heartbeat => JobKind::Heartbeat(HeartbeatJob::new(scale)),
            Scenario::Files(scenario) => JobKind::Files(FileJob::new(scenario, scale)?),
            Scenario::Posts { method, thread_count } => {
                let messages_per_thread = scale.size.div_ceil(thread_count);
                JobKind::Posts(PostJob { method, thread_count, messages_per_thread })
            }
            Scenario::Server(scenario) => JobKind::Server(ServerJob::new(scenario, scale)?),
            Scenario::Tasks(scenario) => JobKind::Tasks(TaskJob { scenario, scale }),
            Scenario::Streams(protocol) => JobKind::Streams(StreamJob { protocol, scale }),
            Scenario::IdleTaskMemory => {
                JobKind::IdleTaskMemory(ServerJob::new(ServerScenario::IdleMemory, scale)?)
            }
            Scenario::Simulation { think_time } => {
                JobKind::Simulation(SimulationJob::new(think_time, scale))
            }
            Scenario::Datagrams(scenario) => JobKind::Datagrams(DatagramJob { scenario, scale }),
            #[cfg(feature = "peers")]
            Scenario::Program(server_kind, load_generator) => {
                JobKind::Program(ProgramJob::new(server_kind, load_generator, scale)?)
            }
        };
        Ok(Job(kind))
    }
}
