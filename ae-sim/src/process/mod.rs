//! What a host's code can reach while it runs: its process, its machine, and the scheduler of its thread.
//!
//! Blocking jobs run on other threads, so all of it is `Sync`. Only one thread of a simulation runs at a time,
//! so no lock here is ever contended.

mod clock;
mod context;
mod marks;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use ae_core::Time;
use fastrand::Rng;

use crate::disk::{Disk, ScratchDirectory};
use crate::trace::HostId;
use clock::{ClockSettings, WallClock};
pub(crate) use context::{Context, Report, Scheduler, Wait, exit_with_message, with_context};
use marks::Marks;
pub(crate) use marks::RandomFaultPoints;

/// How long a process may take to react to a disk error. It exceeds the default limit on a stall.
const DISK_ERROR_WINDOW: Duration = Duration::from_secs(30);

/// No user code runs under the locks of this crate, so their data is consistent even if they are poisoned.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What all hosts of one simulation share.
pub(crate) struct Environment {
    pub(crate) seed: u64,
    pub(crate) clock_settings: Mutex<ClockSettings>,
    pub(crate) marks: Mutex<Marks>,
    /// It is created with the first disk.
    pub(crate) scratch_directory: OnceLock<ScratchDirectory>,
}

impl Environment {
    pub(crate) fn new(seed: u64) -> Arc<Self> {
        Arc::new(Self {
            seed,
            clock_settings: Mutex::default(),
            marks: Mutex::default(),
            scratch_directory: OnceLock::new(),
        })
    }

    /// Replaces the path of the scratch directory in `text`, since it differs in each run.
    pub(crate) fn hide_scratch_path(&self, text: String) -> String {
        match self.scratch_directory.get() {
            Some(directory) => text.replace(&*directory.path().to_string_lossy(), "<disks>"),
            None => text,
        }
    }
}

/// The parts of a host that outlive its processes.
pub(crate) struct Machine {
    pub(crate) id: HostId,
    pub(crate) name: String,
    pub(crate) clock: Mutex<WallClock>,
    pub(crate) disk: OnceLock<Mutex<Disk>>,
    pub(crate) environment: Arc<Environment>,
}

impl Machine {
    pub(crate) fn new(
        id: HostId,
        name: &str,
        environment: &Arc<Environment>,
        rng: &mut Rng,
    ) -> Arc<Self> {
        Arc::new(Self {
            id,
            name: name.into(),
            clock: Mutex::new(WallClock::new(rng)),
            disk: OnceLock::new(),
            environment: Arc::clone(environment),
        })
    }
}

/// One run of a host's program, from a start to an exit or a crash.
pub(crate) struct Process {
    pub(crate) machine: Arc<Machine>,
    /// For the simulator's own choices.
    pub(crate) rng: Mutex<Rng>,
    /// For `getrandom`. It is separate, so that a library's first use of entropy changes no other choice.
    pub(crate) entropy: Mutex<Rng>,
    is_dead: AtomicBool,
    last_disk_error_time: Mutex<Option<Time>>,
    /// The latest time that any of its threads has read, in nanoseconds.
    latest_clock_reading: AtomicU64,
}

impl Process {
    pub(crate) fn new(machine: &Arc<Machine>, rng: &mut Rng) -> Arc<Self> {
        Arc::new(Self {
            machine: Arc::clone(machine),
            rng: Mutex::new(rng.fork()),
            entropy: Mutex::new(rng.fork()),
            is_dead: AtomicBool::new(false),
            last_disk_error_time: Mutex::new(None),
            latest_clock_reading: AtomicU64::new(0),
        })
    }

    pub(crate) fn host(&self) -> HostId {
        self.machine.id
    }

    /// The code of a dead process runs on only to release its memory and locks. It cannot change any file.
    pub(crate) fn is_dead(&self) -> bool {
        self.is_dead.load(Ordering::Relaxed)
    }

    pub(crate) fn mark_dead(&self) {
        self.is_dead.store(true, Ordering::Relaxed);
    }

    /// Returns `true` if a disk fault has made one of its calls fail shortly before `now`.
    pub(crate) fn has_recent_disk_error(&self, now: Time) -> bool {
        lock(&self.last_disk_error_time).is_some_and(|time| now <= time + DISK_ERROR_WINDOW)
    }

    pub(crate) fn record_disk_error(&self, now: Time) {
        *lock(&self.last_disk_error_time) = Some(now);
    }
}
