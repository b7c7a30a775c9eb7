//! The engine's tables, and how a run fails.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ae_core::{Job, Time};
use ae_net::simulation::{LoopParts, SteppedLoop};
use fastrand::Rng;
use slab::Slab;

use crate::event_queue::{EventQueue, ResettableTimer};
use crate::job_thread::JobThread;
use crate::network::{Network, SharedNetwork, TableId};
use crate::notifications::NotificationQueue;
use crate::process::{Environment, Machine, Process, Wait};
use crate::system::Adapter;
use crate::trace::{HostId, Seconds};

/// The host of the sockets that the test itself opens. It is created when it is first named.
pub(crate) const TEST_HOST: &str = "test";

/// A loop is identified by its socket table.
pub(super) type LoopId = TableId;
pub(super) type JobId = usize;

/// Creates the main loop of a host's program, and its state.
pub(crate) type StartFn = Box<dyn FnMut(LoopParts) -> io::Result<Box<dyn SteppedLoop>>>;

pub(crate) struct Settings {
    pub(crate) wait_timeout: Duration,
    pub(crate) wake_latency: RangeInclusive<Duration>,
    pub(crate) job_time: RangeInclusive<Duration>,
}

/// An event may be stale, so its handler checks that its subject exists and is due.
#[derive(Clone, Copy, Debug)]
pub(super) enum Event {
    Loop(LoopId),
    Job(JobId),
    Restart(HostId),
}

pub(super) struct HostEntry {
    pub(super) machine: Arc<Machine>,
    /// `None` if the host has no program, and while the function runs.
    pub(super) start: Option<StartFn>,
    /// The latest process, which may have exited or died.
    pub(super) process: Option<Arc<Process>>,
    pub(super) main_loop: Option<LoopId>,
    /// The main loop and those of `Workers`.
    pub(super) loops: Vec<LoopId>,
    /// The jobs that have a thread of their loop's pool.
    pub(super) jobs: Vec<JobId>,
    /// They belong to the latest process, since their thread-locals must not outlive it.
    pub(super) idle_threads: Vec<JobThread>,
    /// The state of a main loop that has ended, which the test may still inspect.
    pub(super) final_state: Option<Box<dyn Any>>,
    pub(super) stall_end: Time,
    /// When it is to be restarted after a disk error has ended its process.
    pub(super) restart_time: Option<Time>,
}

pub(super) struct LoopEntry {
    pub(super) process: Arc<Process>,
    /// `None` while its code runs.
    pub(super) runner: Option<Box<dyn SteppedLoop>>,
    pub(super) adapter: Rc<Adapter>,
    pub(super) job_queue: Rc<RefCell<JobQueue>>,
    /// If not, it has handled its events and has yet to run its before-sleep stages.
    pub(super) is_in_poll: bool,
    pub(super) wake_time: Time,
    /// The end of the time that its last blocking call has taken.
    pub(super) busy_until: Time,
    pub(super) timer: ResettableTimer,
    /// The number of iterations since it last slept.
    pub(super) busy_iteration_count: u32,
}

/// The pool of one loop, which outlives it. As in the real one, jobs take free threads in order.
#[derive(Default)]
pub(super) struct JobQueue {
    pub(super) waiting: VecDeque<Job>,
    pub(super) running_count: usize,
}

pub(super) enum JobState {
    NotStarted(Job),
    Suspended(JobThread),
    Executing,
}

pub(super) struct JobEntry {
    pub(super) process: Arc<Process>,
    pub(super) queue: Rc<RefCell<JobQueue>>,
    pub(super) state: JobState,
    pub(super) wait: Wait,
}

pub(super) struct State {
    pub(super) rng: Rng,
    pub(super) events: EventQueue<Event>,
    pub(super) hosts: Vec<HostEntry>,
    /// Indexed by [`LoopId`].
    pub(super) loops: Vec<Option<LoopEntry>>,
    pub(super) jobs: Slab<JobEntry>,
    pub(super) created_loop_count: u32,
}

impl State {
    pub(super) fn loop_mut(&mut self, id: LoopId) -> Option<&mut LoopEntry> {
        self.loops.get_mut(id)?.as_mut()
    }

    /// Does nothing if the loop has been removed, or is to wake earlier.
    #[inline]
    pub(super) fn wake_loop_at(&mut self, id: LoopId, time: Time) {
        if let Some(Some(entry)) = self.loops.get_mut(id)
            && time < entry.wake_time
        {
            entry.wake_time = time;
            entry.timer.set(&mut self.events, time, Event::Loop(id));
        }
    }
}

pub(crate) struct Engine {
    pub(crate) network: SharedNetwork,
    pub(crate) settings: RefCell<Settings>,
    pub(crate) notification_queue: Arc<NotificationQueue>,
    pub(super) state: RefCell<State>,
    /// The number of calls into hosts' code that are on the stack.
    pub(super) depth: Cell<usize>,
    /// A failure that has yet to reach the test, because a host's code is on the stack.
    pub(super) pending_failure: RefCell<Option<String>>,
    pub(crate) environment: Arc<Environment>,
}

impl Engine {
    pub(crate) fn new(seed: u64, rng: &mut Rng) -> Self {
        let settings = Settings {
            wait_timeout: Duration::from_hours(1),
            wake_latency: Duration::from_micros(5)..=Duration::from_micros(250),
            job_time: Duration::from_micros(50)..=Duration::from_millis(5),
        };
        let state = State {
            rng: rng.fork(),
            events: EventQueue::new(),
            hosts: Vec::new(),
            loops: Vec::new(),
            jobs: Slab::new(),
            created_loop_count: 0,
        };
        Self {
            network: Rc::new(RefCell::new(Network::new(rng.fork()))),
            settings: RefCell::new(settings),
            notification_queue: Arc::default(),
            state: RefCell::new(state),
            depth: Cell::new(0),
            pending_failure: RefCell::new(None),
            environment: Environment::new(seed),
        }
    }

    pub(crate) fn now(&self) -> Time {
        self.network.borrow().now
    }

    pub(crate) fn fork_rng(&self) -> Rng {
        self.state.borrow_mut().rng.fork()
    }

    pub(crate) fn record_event(&self, host: impl Into<Option<HostId>>, text: impl Into<String>) {
        let text = self.environment.hide_scratch_path(text.into());
        self.network.borrow_mut().record_text(host, text);
    }

    fn format_failure(&self, message: &str) -> String {
        format!("at {} with seed {}, {message}", Seconds(self.now()), self.environment.seed)
    }

    /// Fails the run because of the test's own call.
    #[track_caller]
    pub(crate) fn fail(&self, message: &str) -> ! {
        panic!("{}", self.format_failure(message))
    }

    /// Makes the run fail as soon as no host's code is on the stack. The first failure is the one reported.
    #[cold]
    pub(super) fn record_host_failure(&self, machine: &Machine, message: &str) {
        self.record_event(machine.id, message);
        let failure = self.format_failure(&format!("the host {:?} {message}", machine.name));
        self.pending_failure.borrow_mut().get_or_insert(failure);
    }

    #[inline]
    #[track_caller]
    pub(super) fn raise_pending_failure(&self) {
        if self.depth.get() == 0
            && let Some(failure) = self.pending_failure.take()
        {
            panic!("{failure}");
        }
    }
}
