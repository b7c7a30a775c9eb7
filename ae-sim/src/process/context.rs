//! The thread-local record of which host's code is running. Without one, every hook forwards to libc.

use std::any::Any;
use std::cell::Cell;
use std::io::{self, Write};
use std::mem::DropGuard;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{fmt, ptr};

use ae_core::Time;

use super::Process;
use crate::disk::CrashKind;
use crate::trace::Seconds;

/// Code takes no simulated time, so a loop that spins on the clock would never end. After this many readings
/// without a wait, each one takes `CLOCK_READ_TIME`.
const FREE_CLOCK_READINGS: u32 = 10_000;
const CLOCK_READ_TIME: Duration = Duration::from_micros(10);

thread_local! {
    /// It has no destructor, so that a hook can read it in a signal handler or while its thread exits.
    static CURRENT: Cell<*const Context<'static>> = const { Cell::new(ptr::null()) };
}

/// What a hook reports to the engine.
#[derive(Debug)]
pub(crate) enum Report {
    /// A line for the trace.
    Event(String),
    /// The host has done what cannot be simulated, so the run must fail.
    Unsupported(String),
    /// The disk's crash trigger has fired.
    Crash(CrashKind),
}

/// The condition on which a blocked thread continues.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wait {
    pub(crate) deadline: Time,
    /// The address of a futex word, and the value that it must leave.
    futex: Option<(usize, u32)>,
}

impl Wait {
    pub(crate) fn until(deadline: Time) -> Self {
        Self { deadline, futex: None }
    }

    /// Every lock and channel changes its word before it wakes a waiter, so the wake call needs no hook.
    ///
    /// # Safety
    /// `word` must be aligned, and stay valid for as long as the result is used.
    pub(crate) unsafe fn for_futex(word: *const u32, expected: u32, deadline: Time) -> Self {
        Self { deadline, futex: Some((word.expose_provenance(), expected)) }
    }

    pub(crate) fn has_futex_changed(&self) -> bool {
        let Some((address, expected)) = self.futex else { return false };
        // SAFETY: the caller of `for_futex` keeps the word valid, and all its users access it atomically.
        let word = unsafe { AtomicU32::from_ptr(ptr::with_exposed_provenance_mut(address)) };
        word.load(Ordering::Acquire) != expected
    }
}

/// The side of the engine that a loop or a job calls.
pub(crate) trait Scheduler: Any {
    /// Lets other code run until `wait` is satisfied, and advances the time of `context` accordingly.
    /// Returns `false` if no simulated thread will ever satisfy it.
    fn block(&self, context: &Context<'_>, wait: Wait) -> bool;

    fn report(&self, process: &Process, report: Report);
}

pub(crate) struct Context<'a> {
    pub(crate) process: &'a Arc<Process>,
    pub(crate) scheduler: &'a dyn Scheduler,
    /// It is ahead of the simulation's time by what this thread has spent in calls since it was scheduled.
    now: Cell<Time>,
    clock_reading_count: Cell<u32>,
    /// The number of calls that have failed because the process is dead.
    pub(crate) rejected_call_count: Cell<u32>,
    /// Its last panic began before any crash or disk error, although one may have happened during the unwinding.
    pub(crate) has_unprovoked_panic: Cell<bool>,
}

impl<'a> Context<'a> {
    pub(crate) fn new(process: &'a Arc<Process>, scheduler: &'a dyn Scheduler, now: Time) -> Self {
        Self {
            process,
            scheduler,
            now: Cell::new(now),
            clock_reading_count: Cell::new(0),
            rejected_call_count: Cell::new(0),
            has_unprovoked_panic: Cell::new(false),
        }
    }

    /// Runs `body` as code of this context's process.
    #[inline]
    pub(crate) fn enter<R>(&self, body: impl FnOnce() -> R) -> R {
        let previous = CURRENT.replace(ptr::from_ref(self).cast());
        let _guard = DropGuard::new(previous, |previous| CURRENT.set(previous));
        body()
    }

    pub(crate) fn now(&self) -> Time {
        self.now.get()
    }

    pub(crate) fn advance_to(&self, time: Time) {
        self.now.set(self.now().max(time));
    }

    /// Returns a time that is not before any reading by another thread of the process.
    pub(crate) fn read_clock(&self) -> Time {
        self.clock_reading_count.update(|count| count.saturating_add(1));
        if self.clock_reading_count.get() > FREE_CLOCK_READINGS {
            self.advance_to(self.now() + CLOCK_READ_TIME);
        }
        let latest_reading = &self.process.latest_clock_reading;
        self.advance_to(Time::from_nanos(latest_reading.load(Ordering::Relaxed)));
        latest_reading.store(self.now().as_nanos(), Ordering::Relaxed);
        self.now()
    }

    /// See [`Scheduler::block`].
    pub(crate) fn block(&self, wait: Wait) -> bool {
        self.clock_reading_count.set(0);
        self.scheduler.block(self, wait)
    }

    pub(crate) fn sleep(&self, duration: Duration) {
        if !self.block(Wait::until(self.now() + duration)) {
            exit_with_message(
                self,
                format_args!("sleeps on its loop for longer than the wait timeout"),
            );
        }
    }

    pub(crate) fn report(&self, report: Report) {
        if !self.process.is_dead() {
            self.scheduler.report(self.process, report);
        }
    }
}

/// Calls `body` if a host's code is running on this thread. Calls that `body` itself makes are not intercepted.
#[inline]
pub(crate) fn with_context<R>(body: impl FnOnce(&Context<'_>) -> R) -> Option<R> {
    let context = CURRENT.get();
    if context.is_null() {
        return None;
    }
    CURRENT.set(ptr::null());
    let _guard = DropGuard::new(context, |context| CURRENT.set(context));
    // SAFETY: `Context::enter` sets the pointer only while it borrows the context, further up this stack.
    Some(body(unsafe { &*context }))
}

/// Ends the test process, for a failure inside a C function that can neither return nor unwind.
pub(crate) fn exit_with_message(context: &Context<'_>, message: impl fmt::Display) -> ! {
    let machine = &context.process.machine;
    let time = Seconds(context.now());
    let seed = machine.environment.seed;
    // Not `eprintln!`, whose output the test harness would capture and never print.
    _ = writeln!(io::stderr(), "at {time} with seed {seed}, the host {:?} {message}", machine.name);
    if let Some(directory) = machine.environment.scratch_directory.get() {
        directory.delete();
    }
    // SAFETY: it takes no pointer. `process::exit` cannot be used, since the host may be inside it.
    unsafe { libc::_exit(101) }
}
