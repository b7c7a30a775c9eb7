//! One run: its hosts, its clock and its trace.

use std::marker::PhantomData;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{fmt, fs, io};

use ae_core::{ApiBackend, DefaultBackend, EventLoop, Time};
use ae_net::simulation::{LoopParts, LoopRunner, SteppedLoop};
use fastrand::Rng;

use crate::disk::{Disk, ScratchDirectory};
use crate::engine::{Engine, TEST_HOST};
use crate::fault_log::FaultLog;
use crate::panics::install_panic_filter;
use crate::process::{Machine, lock};
use crate::system::{Adapter, Plug};
use crate::trace::{HostId, render_diagram};

/// A longer run is taken to be a mistake, such as `Duration::MAX`.
const MAX_RUN_DURATION: Duration = Duration::from_hours(10 * 366 * 24);

/// Simulated hosts. Only one of their loops or jobs runs at a time, and a seed decides all that happens.
///
/// ```
/// use std::time::Duration;
///
/// let mut sim = ae_sim::Sim::new(7);
/// let clock = sim.host("clock", |el| {
///     el.call_after(Duration::from_secs(3600), |_, tick_count| *tick_count += 1);
///     Ok(0)
/// });
/// sim.run_for(Duration::from_secs(7200)); // Returns at once.
/// assert_eq!(sim.with(clock, |_, tick_count| *tick_count), 1);
/// ```
///
/// # Panics
/// A run fails with a panic, whose message has the time and the seed: when a host panics, fails to start, never
/// sleeps or does what cannot be simulated, and when a method is given an unknown host.
pub struct Sim {
    /// Shared with the test's own sockets, which run the simulation while they block.
    pub(crate) engine: Rc<Engine>,
    /// Separate from the engine's, so that the test's own samples change no delay or split.
    pub(crate) rng: Rng,
    pub(crate) fault_log: FaultLog,
    /// Distinguishes this simulation's `Host`s from those of any other.
    id: u64,
}

/// Identifies a host, with the type of its state.
pub struct Host<S, B: ApiBackend = DefaultBackend> {
    id: HostId,
    sim_id: u64,
    types: PhantomData<fn(S, B)>,
}

impl Sim {
    /// Creates a simulation with no hosts, at time zero.
    ///
    /// Prefer [`check`](crate::check), which also resets the state that libraries keep for each thread, such as
    /// the keys of `HashMap` and the random generator of TLS.
    #[must_use]
    pub fn new(seed: u64) -> Self {
        Self::with_timing(seed, 0)
    }

    /// Each `timing` has other delays, splits and disk losses, but the same faults and the same [`rng`](Self::rng).
    pub(crate) fn with_timing(seed: u64, timing: u64) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Engine::register_callbacks();
        install_panic_filter();
        let mut rng = Rng::with_seed(seed);
        let mut engine_rng = Rng::with_seed(rng.u64(..) ^ timing);
        Self {
            engine: Rc::new(Engine::new(seed, &mut engine_rng)),
            rng,
            fault_log: FaultLog::default(),
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
        }
    }

    /// Creates a host, and calls `start` for its state, as `main` would before it runs the loop. Each
    /// [`restart`](Self::restart) calls it again. The host exits when its loop stops.
    ///
    /// Other hosts reach it as `name:port`. A `name` that is an IPv4 address is also the host's address.
    #[track_caller]
    pub fn host<S: 'static>(
        &mut self,
        name: &str,
        start: impl FnMut(&mut EventLoop<S>) -> io::Result<S> + 'static,
    ) -> Host<S> {
        self.host_with_backend(name, start)
    }

    /// As [`host`](Self::host), for a program that names its backend.
    #[track_caller]
    pub fn host_with_backend<S: 'static, B: ApiBackend>(
        &mut self,
        name: &str,
        mut start: impl FnMut(&mut EventLoop<S, B>) -> io::Result<S> + 'static,
    ) -> Host<S, B> {
        let is_awaiting_program = |&host: &HostId| {
            self.engine.get_machine(host).disk.get().is_some() && !self.engine.has_program(host)
        };
        let host = match self.engine.try_find_host(name).filter(is_awaiting_program) {
            Some(host) => host,
            None => self.engine.add_host(name),
        };
        let create_main_loop = move |parts: LoopParts| {
            let mut el = parts.create_loop()?;
            let state = start(&mut el)?;
            Ok(Box::new(LoopRunner::new(el, state)) as Box<dyn SteppedLoop>)
        };
        self.engine.install_program(host, Box::new(create_main_loop));
        Host { id: host, sim_id: self.id, types: PhantomData }
    }

    /// Gives the host `name` a disk, and returns its directory. Call it before [`host`](Self::host), so that the
    /// start function can capture the path. A second call returns the same directory.
    ///
    /// The host uses the directory with `std::fs`, SQLite or any library that calls libc. Its contents survive a
    /// restart, but a [`crash`](Self::crash) loses or tears what was not synced. The test itself can read it, and
    /// prepare files in it, which are durable at once. It is deleted with the simulation.
    ///
    /// ```
    /// # if !cfg!(all(target_os = "linux", target_env = "gnu")) { return }
    /// use std::fs::{self, File};
    ///
    /// ae_sim::check(20, |sim| {
    ///     let directory = sim.create_disk("db");
    ///     let path = directory.join("settings");
    ///     let host_path = path.clone();
    ///     sim.host("db", move |_| {
    ///         fs::write(&host_path, "port = 7000")?;
    ///         File::open(&host_path)?.sync_all()?;
    ///         File::open(&directory)?.sync_all()
    ///     });
    ///     sim.crash("db");
    ///     assert_eq!(fs::read_to_string(path).unwrap(), "port = 7000");
    /// });
    /// ```
    ///
    /// # Panics
    /// The target is not 64-bit Linux with glibc, or the directory cannot be created.
    #[track_caller]
    pub fn create_disk(&mut self, name: &str) -> PathBuf {
        if !cfg!(has_hooks) {
            self.engine
                .fail("create_disk requires 64-bit Linux with a shared glibc, and no sanitizer");
        }
        let host = match self.engine.try_find_host(name) {
            Some(host) => host,
            None => self.engine.add_host(name),
        };
        match get_or_create_disk(&self.engine.get_machine(host), self.engine.fork_rng()) {
            Ok(directory) => directory,
            Err(error) => self.engine.fail(&format!("cannot create the disk of {name:?}: {error}")),
        }
    }

    #[track_caller]
    fn get_host_id<S, B: ApiBackend>(&self, host: Host<S, B>) -> HostId {
        if host.sim_id != self.id {
            self.engine.fail("the host belongs to another simulation");
        }
        host.id
    }

    /// Calls `body` with a host's loop and state, as a callback of that host. What it sends leaves when the
    /// simulation next runs.
    ///
    /// A host that has exited or crashed still has its last state, and an empty loop.
    #[track_caller]
    pub fn with<S: 'static, B: ApiBackend, R>(
        &mut self,
        host: Host<S, B>,
        body: impl FnOnce(&mut EventLoop<S, B>, &mut S) -> R,
    ) -> R {
        self.engine.with_main_loop(self.get_host_id(host), body)
    }

    /// Runs all hosts for `duration` of simulated time, which is at most ten years.
    #[track_caller]
    pub fn run_for(&mut self, duration: Duration) {
        self.engine.run_to(self.get_end_time(duration));
    }

    #[track_caller]
    pub(crate) fn get_end_time(&self, duration: Duration) -> Time {
        if duration > MAX_RUN_DURATION {
            self.engine
                .fail(&format!("a run for {duration:?} can never end; the limit is ten years"));
        }
        self.engine.now() + duration
    }

    /// Runs all hosts until `is_done` returns `true` for the state of `host`. The run fails if no event is
    /// pending, or after the [wait timeout](Self::set_wait_timeout).
    #[track_caller]
    pub fn run_until<S: 'static, B: ApiBackend>(
        &mut self,
        host: Host<S, B>,
        mut is_done: impl FnMut(&S) -> bool,
    ) {
        let host = self.get_host_id(host);
        let engine = &self.engine;
        let attempt = || engine.inspect_state::<S, B, _>(host, &mut is_done)?.then_some(());
        if let Err(reason) = engine.run_until(attempt) {
            let name = &engine.get_machine(host).name;
            let status = if engine.is_running(host) { "" } else { ", which is not running," };
            engine.fail(&format!("the wait for the host {name:?}{status} {reason}"));
        }
    }

    /// Returns the simulated time since the run began.
    #[must_use]
    pub fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.engine.now().as_nanos())
    }

    /// Returns the seed of this run.
    #[must_use]
    pub fn seed(&self) -> u64 {
        self.engine.environment.seed
    }

    /// Returns a new random generator that follows from the seed, for the test or for a program.
    ///
    /// ```
    /// let sample = |seed| ae_sim::Sim::new(seed).rng().u64(..);
    /// assert_eq!(sample(7), sample(7));
    /// ```
    pub fn rng(&mut self) -> Rng {
        self.rng.fork()
    }

    /// Returns the IP address of the host `name`.
    #[must_use]
    #[track_caller]
    pub fn address(&self, name: &str) -> IpAddr {
        let host = self.engine.find_host(name);
        self.engine.network.borrow().get_host_address(host)
    }

    /// Returns `true` if the program of the host `name` has neither exited nor crashed.
    #[must_use]
    #[track_caller]
    pub fn is_running(&self, name: &str) -> bool {
        self.engine.is_running(self.engine.find_host(name))
    }

    /// Makes [`check`](crate::check) fail unless some seed reaches the state `name`, which a program marks with
    /// [`ae_core::simulation::require_reachable`]. Without this call, a mark that never runs goes unnoticed.
    pub fn require_reachable(&mut self, name: &str) {
        lock(&self.engine.environment.marks).record_state(name, false);
    }

    /// Returns a hash of all that has happened: each iteration, byte, sync and fault, with its time.
    #[must_use]
    pub fn fingerprint(&self) -> u64 {
        self.engine.network.borrow().trace.fingerprint()
    }

    /// Adds a line to the trace.
    #[doc(alias = "add_trace_event")]
    pub fn note(&mut self, text: impl fmt::Display) {
        self.engine.record_event(None, text.to_string());
    }

    /// Adds a fault or a repair to the list that a report begins with.
    pub(crate) fn log_fault(&mut self, description: String) {
        self.fault_log.record(self.engine.now(), description);
    }

    /// Sets how many of the latest events the trace keeps. The default is 10,000.
    #[doc(alias = "set_trace_capacity")]
    pub fn keep_events(&mut self, capacity: usize) {
        self.engine.network.borrow_mut().trace.set_capacity(capacity);
    }

    /// Returns the events, one on each line.
    #[must_use]
    pub fn trace(&self) -> String {
        self.engine.network.borrow().trace.format_text(usize::MAX)
    }

    /// Writes the last thousand events to `path` as a sequence diagram, in SVG.
    ///
    /// # Errors
    /// The file cannot be written.
    pub fn write_diagram(&self, path: impl AsRef<Path>) -> io::Result<()> {
        fs::write(&path, render_diagram(&self.engine.network.borrow().trace)).map_err(|source| {
            let action = format!("write {}", path.as_ref().display());
            ae_core::Error::Os { action, source }.into()
        })
    }

    /// Puts the sockets of a loop that you run yourself on the host `test`. It keeps its own clock and jobs.
    ///
    /// ```
    /// use ae_net::{Net, Service};
    ///
    /// let mut sim = ae_sim::Sim::new(7);
    /// let mut el = ae_core::EventLoop::<()>::unbounded()?;
    /// let adapter = sim.plug_in(&mut el)?;
    /// el.listen(":80", &Service::new(|_, _, _, input| input.len()))?;
    /// let _client = sim.connect("test:80")?;
    /// sim.run_for(std::time::Duration::from_secs(1));
    /// assert!(adapter.is_ready());
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    /// The loop already has a socket.
    #[doc(alias = "attach_loop")]
    pub fn plug_in<S: 'static, B: ApiBackend>(
        &mut self,
        el: &mut EventLoop<S, B>,
    ) -> io::Result<Plug<S, B>> {
        let host = self.engine.find_host(TEST_HOST);
        Plug::new(el, Adapter::new(&self.engine.network, &self.engine.notification_queue, host))
    }
}

fn get_or_create_disk(machine: &Machine, rng: Rng) -> io::Result<PathBuf> {
    if let Some(disk) = machine.disk.get() {
        return Ok(lock(disk).data_directory().into());
    }
    let scratch_directory = match machine.environment.scratch_directory.get() {
        Some(directory) => directory,
        None => {
            let directory = ScratchDirectory::create()?;
            machine.environment.scratch_directory.get_or_init(|| directory)
        }
    };
    let disk = Disk::create(scratch_directory.path().join(&machine.name), rng)?;
    let directory = disk.data_directory().into();
    machine.disk.get_or_init(|| Mutex::new(disk));
    Ok(directory)
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sim").field("elapsed", &self.elapsed()).finish_non_exhaustive()
    }
}

// Not derived, which would require the same traits of `S` and `B`.
impl<S, B: ApiBackend> Copy for Host<S, B> {}

impl<S, B: ApiBackend> Clone for Host<S, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S, B: ApiBackend> fmt::Debug for Host<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Host").field(&self.id).finish()
    }
}
