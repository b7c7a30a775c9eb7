//! The loop operations that the driver uses, without the loop's type parameters.

use std::io;

use ae_core::{FileId, Mask, Time, TimerId};

use super::lookups::Lookup;
use super::table::Slot;
use crate::system::{LookupHandle, ResolveJob, ResolverPool, Token, WatchedFd};

/// The purpose of one of the driver's timers. The driver cancels a timer before it reuses the slot.
#[derive(Clone, Copy, Debug)]
pub(crate) enum TimerEvent {
    Connection(Slot),
    ConnectAttempt(Slot),
    ResumeListener(Slot),
    CheckAcks,
    TrimPools,
    ShutdownDeadline,
}

pub(crate) trait Reactor {
    fn now(&self) -> Time;

    /// Reads the clock, instead of returning the time of the iteration.
    fn read_clock(&mut self) -> Time;

    /// Moves the timer `previous` to `deadline` if it is still pending, and otherwise creates a timer.
    fn set_timer(
        &mut self,
        previous: Option<TimerId>,
        deadline: Time,
        event: TimerEvent,
    ) -> TimerId;

    fn cancel_timer(&mut self, timer: Option<TimerId>);

    fn register_fd(
        &mut self,
        fd: WatchedFd,
        interest: Mask,
        token: Token,
    ) -> io::Result<FileId<WatchedFd>>;

    fn set_fd_interest(&mut self, file: FileId<WatchedFd>, interest: Mask) -> io::Result<()>;

    fn unregister_fd(&mut self, file: FileId<WatchedFd>);

    /// Runs `job` on a thread of `pool`, and passes its result to `Driver::handle_lookup_result`.
    fn start_lookup(
        &mut self,
        lookup: Lookup,
        job: ResolveJob,
        pool: &mut ResolverPool,
    ) -> LookupHandle;

    /// As [`start_lookup`](Self::start_lookup), as a blocking job that a simulation schedules.
    fn start_simulated_lookup(&mut self, lookup: Lookup, job: ResolveJob);
}
