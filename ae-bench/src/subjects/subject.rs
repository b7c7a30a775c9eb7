//! The definition of a subject, and the workloads that it supports.

use anyhow::Result;

use crate::sample::{Sample, create_skip_error};
use crate::workloads::datagrams::DatagramJob;
use crate::workloads::files::{FileJob, FileLoopFamily};
use crate::workloads::heartbeat::HeartbeatJob;
use crate::workloads::posts::PostJob;
#[cfg(feature = "peers")]
use crate::workloads::programs::Program;
use crate::workloads::servers::{ServerJob, ServerScenario, UnbufferedServer};
use crate::workloads::simulations::SimulationJob;
use crate::workloads::streams::StreamJob;
use crate::workloads::tasks::TaskJob;
use crate::workloads::timers::TimerJob;
use crate::workloads::{Job, JobKind};

/// The function that samples a job of type `J`, or the reason why the subject skips such jobs.
pub(super) type Sampler<J> = Result<fn(&J) -> Result<Sample>, &'static str>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Category {
    Ae,
    /// Direct system calls without a library: the lower bound on cost.
    Raw,
    Peer,
}

/// An implementation under test: an event loop, a runtime, a simulator or a server.
#[derive(Debug)]
pub struct Subject {
    /// The name on the command line and in the output.
    pub name: &'static str,
    pub(crate) category: Category,
    pub(super) timers: Sampler<TimerJob>,
    pub(super) heartbeat: Sampler<HeartbeatJob>,
    pub(super) files: Sampler<FileJob>,
    pub(super) posts: Sampler<PostJob>,
    pub(super) echo: Sampler<ServerJob>,
    pub(super) fan_out: Sampler<ServerJob>,
    pub(super) idle_memory: Sampler<ServerJob>,
    pub(super) tasks: Sampler<TaskJob>,
    pub(super) streams: Sampler<StreamJob>,
    pub(super) idle_task_memory: Sampler<ServerJob>,
    pub(super) simulations: Sampler<SimulationJob>,
    pub(super) datagrams: Sampler<DatagramJob>,
    #[cfg(feature = "peers")]
    pub(super) program: Option<Program>,
}

const NO_TIMERS: &str = "no timers";
const NO_TASKS: &str = "no async tasks";
const NO_BUFFERED_CONNECTIONS: &str = "no buffered connections";

impl Subject {
    /// Creates a subject that skips every workload. `reason` is reported for the event loop workloads.
    pub(super) fn unsupported(
        name: &'static str,
        category: Category,
        reason: &'static str,
    ) -> Self {
        Self {
            name,
            category,
            timers: Err(reason),
            heartbeat: Err(reason),
            files: Err(reason),
            posts: Err(reason),
            echo: Err(reason),
            fan_out: Err(reason),
            idle_memory: Err(reason),
            tasks: Err(NO_TASKS),
            streams: Err(NO_TASKS),
            idle_task_memory: Err(NO_TASKS),
            simulations: Err("not a simulator"),
            datagrams: Err("no adapter for the datagram workloads"),
            #[cfg(feature = "peers")]
            program: None,
        }
    }

    /// Creates a subject that supports the file-event workloads, and an echo server on its file events.
    pub(super) fn with_file_events<F: FileLoopFamily>(
        name: &'static str,
        category: Category,
    ) -> Self {
        Self {
            files: Ok(FileJob::sample::<F>),
            posts: Err("a cross-thread wake-up carries no message"),
            echo: Ok(ServerJob::sample::<UnbufferedServer<F>>),
            fan_out: Err(NO_BUFFERED_CONNECTIONS),
            idle_memory: Err(NO_BUFFERED_CONNECTIONS),
            ..Self::unsupported(name, category, NO_TIMERS)
        }
    }

    /// Takes one sample of `job`, and verifies the subject's output.
    ///
    /// # Errors
    /// The subject does not support `job`, or produces an incorrect result.
    pub fn sample(&self, job: &Job) -> Result<Sample> {
        match &job.0 {
            JobKind::Timers(job) => self.timers.map_err(create_skip_error)?(job),
            JobKind::Heartbeat(job) => self.heartbeat.map_err(create_skip_error)?(job),
            JobKind::Files(job) => self.files.map_err(create_skip_error)?(job),
            JobKind::Posts(job) => self.posts.map_err(create_skip_error)?(job),
            JobKind::Tasks(job) => self.tasks.map_err(create_skip_error)?(job),
            JobKind::Streams(job) => self.streams.map_err(create_skip_error)?(job),
            JobKind::IdleTaskMemory(job) => self.idle_task_memory.map_err(create_skip_error)?(job),
            JobKind::Simulation(job) => self.simulations.map_err(create_skip_error)?(job),
            JobKind::Datagrams(job) => self.datagrams.map_err(create_skip_error)?(job),
            #[cfg(feature = "peers")]
            JobKind::Program(job) => job.sample(self.name, self.program),
            JobKind::Server(job) => match job.scenario {
                ServerScenario::Echo { .. } | ServerScenario::RoundTrip { .. } => {
                    self.echo.map_err(create_skip_error)?(job)
                }
                ServerScenario::FanOut => self.fan_out.map_err(create_skip_error)?(job),
                ServerScenario::IdleMemory => self.idle_memory.map_err(create_skip_error)?(job),
            },
        }
    }
}
