//! What ae-net does in an iteration of the loop.
//!
//! 1. After the application's before-sleep hook, the **flush** writes for each connection that has changed, and
//!    updates its interest and its timer.
//! 2. The system reports which sockets are ready. Listeners accept, and connections become due.
//! 3. The **dispatch** gives each due connection one read and its callbacks, and wakes the tasks that can proceed.
//! 4. Timers report the deadlines that have passed.
//!
//! A method of `Net` only changes a connection, and leaves the I/O to the next flush.

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc;
use std::{io, mem};

use ae_core::{ApiBackend, EventLoop, FileId, HookId, Mask, Stage, Time, TimerId};

use super::callbacks::Executor;
use super::connection_table::Conn;
use super::dispatch::{dispatch_datagrams, dispatch_events, report_accept_error};
use super::extension::{driver_mut, split_driver};
use super::listener::AcceptStep;
use super::listener_entry::MAX_ACCEPTS_PER_ITERATION;
use super::lookups::Lookup;
use super::reactor::{Reactor, TimerEvent};
use super::shutdown::Deadline;
use super::state::Driver;
use super::table::Slot;
use super::udp_entry::Udp;
use crate::connection::Reason;
use crate::system::{
    LookupHandle, ResolveJob, ResolveResult, ResolverPool, Target, Token, WatchedFd,
    run_resolve_job,
};

/// With this much queued per connection, further coalescing saves little, and the bytes would leave the CPU cache
/// before the iteration ends. An early flush then saves a quarter of the time of a 16 KiB echo.
const EARLY_FLUSH_LEN: usize = 4096;

/// With fewer tasks than this, a flush is cheaper as a separate system call than as part of a batch.
const MIN_COLLECTED_WRITES: usize = 4;

/// Returns the driver for a change, and schedules the flush that applies it.
#[inline(always)]
pub(crate) fn begin_update<S: 'static, B: ApiBackend>(el: &mut EventLoop<S, B>) -> &mut Driver {
    if !driver_mut(el).schedule.is_flush_scheduled {
        schedule_flush(el);
    }
    driver_mut(el)
}

/// As [`begin_update`], for the poll methods, which may write at once unless the loop has a hook.
#[inline(always)]
pub(crate) fn begin_poll<S: 'static, B: ApiBackend>(el: &mut EventLoop<S, B>) -> &mut Driver {
    let has_hook = el.has_before_sleep();
    let driver = begin_update(el);
    driver.schedule.is_output_gated = has_hook;
    driver
}

/// As [`begin_update`], for a change that needs the loop's timers or backend.
#[inline]
pub(crate) fn with_reactor<S: 'static, B: ApiBackend, R>(
    el: &mut EventLoop<S, B>,
    body: impl FnOnce(&mut Driver, &mut dyn Reactor) -> R,
) -> R {
    begin_update(el);
    split_driver(el, |driver, el| body(driver, el))
}

fn schedule_flush<S: 'static, B: ApiBackend>(el: &mut EventLoop<S, B>) {
    driver_mut(el).schedule.is_flush_scheduled = true;
    el.defer_to(Stage::Output, |el, _| {
        driver_mut(el).schedule.is_flush_scheduled = false;
        flush(el);
        if driver_mut(el).is_shutting_down() {
            stop_if_shut_down(el);
        }
    });
}

#[inline(always)]
fn flush<S: 'static, B: ApiBackend>(el: &mut EventLoop<S, B>) {
    let is_fair = !el.is_run_ending();
    let needs_flush = split_driver(el, |driver, el| {
        driver.flush(el, is_fair);
        driver.needs_flush()
    });
    if needs_flush {
        begin_update(el);
    }
    wake_tasks(el);
    schedule_dispatch(el);
}

/// Returns how many tasks it has woken.
#[inline(always)]
fn wake_tasks<S: 'static, B: ApiBackend>(el: &mut EventLoop<S, B>) -> usize {
    let count = driver_mut(el).wakers.len();
    if count > 0 {
        (el.extension::<Executor<S, B>>().schedule)(el);
        for waker in driver_mut(el).wakers.drain(..) {
            waker.wake();
        }
    }
    count
}

#[inline(always)]
fn schedule_dispatch<S: 'static, B: ApiBackend>(el: &mut EventLoop<S, B>) {
    let driver = driver_mut(el);
    let has_work = !driver.connections.due().is_empty() || !driver.wakers.is_empty();
    if has_work && !mem::replace(&mut driver.schedule.is_dispatch_scheduled, true) {
        el.defer_to(Stage::AfterEvents, dispatch_due_connections);
    }
}

/// The socket of `token` is ready, or can no longer be watched.
#[inline]
pub(crate) fn handle_ready<S: 'static, B: ApiBackend>(
    el: &mut EventLoop<S, B>,
    state: &mut S,
    token: Token,
    ready: io::Result<Mask>,
) {
    match token.0 {
        Target::Connection(slot) => {
            if let Some(conn) = begin_update(el).handle_connection_ready(slot, ready) {
                with_reactor(el, |driver, reactor| driver.advance_connect(reactor, conn));
            }
            wake_tasks(el);
        }
        Target::Listener(slot) => accept_pending_connections(el, state, slot, ready),
        Target::Udp(slot) => receive_datagrams(el, state, slot, ready),
    }
    schedule_dispatch(el);
}

/// Connections that become due meanwhile wait for the next iteration. If a callback panics or runs a nested
/// iteration, the scheduled flush schedules a dispatch for the remaining connections.
fn dispatch_due_connections<S: 'static, B: ApiBackend>(el: &mut EventLoop<S, B>, state: &mut S) {
    let driver = driver_mut(el);
    driver.schedule.is_dispatch_scheduled = false;
    let batches_reads = driver.schedule.batches_reads;
    let mut remaining_count = driver.connections.due().len();
    while let count @ 1.. = begin_poll(el).read_due_batch(remaining_count) {
        for _ in 0..count {
            let Some(conn) = driver_mut(el).connections.pop_due() else { break };
            dispatch_connection(el, state, conn);
            let driver = driver_mut(el);
            let changed_count = driver.connections.changed().len().max(1);
            if driver.send_counters.queued_len / EARLY_FLUSH_LEN >= changed_count
                && !el.has_before_sleep()
            {
                flush(el);
            }
        }
        if batches_reads {
            run_prefetched_tasks(el, state);
        }
        remaining_count -= count;
        if remaining_count == 0 {
            break;
        }
    }
    wake_tasks(el);
}

/// Runs the tasks of a batch of reads while its buffers are in the cache, and makes their writes as one batch.
fn run_prefetched_tasks<S: 'static, B: ApiBackend>(el: &mut EventLoop<S, B>, state: &mut S) {
    let woken_count = wake_tasks(el);
    if woken_count == 0 {
        return;
    }
    let run_tasks = el.extension::<Executor<S, B>>().run;
    if woken_count < MIN_COLLECTED_WRITES || el.has_before_sleep() {
        return run_tasks(el, state);
    }
    driver_mut(el).schedule.is_collecting_writes = true;
    let mut guard =
        mem::DropGuard::new(el, |el| driver_mut(el).schedule.is_collecting_writes = false);
    run_tasks(&mut guard, state);
    if !guard.has_before_sleep() {
        flush(&mut guard);
        run_tasks(&mut guard, state);
    }
}

#[inline]
fn dispatch_connection<S: 'static, B: ApiBackend>(
    el: &mut EventLoop<S, B>,
    state: &mut S,
    conn: Conn,
) {
    let mut is_closed = false;
    let result =
        panic::catch_unwind(AssertUnwindSafe(|| dispatch_events(el, state, conn, &mut is_closed)));
    // A nested iteration may have run the scheduled flush.
    let driver = begin_update(el);
    let isolates_panics = driver.isolates_panics;
    if result.is_err() {
        driver.handle_callback_panic(conn);
    }
    if is_closed {
        with_reactor(el, |driver, reactor| driver.release_connection(reactor, conn));
    }
    if let Err(payload) = result
        && !isolates_panics
    {
        panic::resume_unwind(payload);
    }
}

#[inline(never)]
fn accept_pending_connections<S: 'static, B: ApiBackend>(
    el: &mut EventLoop<S, B>,
    state: &mut S,
    slot: Slot,
    ready: io::Result<Mask>,
) {
    let Some((key, socket_count)) = driver_mut(el).begin_accepting(slot) else { return };
    let mut watch_error = ready.err();
    for socket_index in 0..socket_count {
        for _ in 0..MAX_ACCEPTS_PER_ITERATION {
            let step = split_driver(el, |driver, el| match watch_error.take() {
                Some(error) => driver.handle_accept_error(el, key, 0, error),
                None => driver.accept_next(el, key, socket_index),
            });
            match step {
                // Dispatched immediately, since the open callback may pause the listener.
                AcceptStep::Accepted(conn) => dispatch_connection(el, state, conn),
                AcceptStep::Distributed => {}
                AcceptStep::Stop => break,
                AcceptStep::Failed(config, error) => {
                    return report_accept_error(el, state, &config, &error);
                }
            }
        }
    }
}

#[inline(never)]
fn receive_datagrams<S: 'static, B: ApiBackend>(
    el: &mut EventLoop<S, B>,
    state: &mut S,
    slot: Slot,
    ready: io::Result<Mask>,
) {
    let Some(udp) = driver_mut(el).udp.get_key(slot).map(Udp) else { return };
    // After an error, the flush registers the interest again.
    if ready.unwrap_or(Mask::WRITABLE).contains(Mask::WRITABLE) {
        begin_update(el).mark_udp_changed(udp);
    }
    let mut socket_index = 0;
    while let Some(datagrams) = driver_mut(el).receive_datagrams(udp, socket_index) {
        dispatch_datagrams(el, state, udp, datagrams);
        socket_index += 1;
    }
}

type ShutdownCallback<S, B> = Box<dyn FnOnce(&mut EventLoop<S, B>, &mut S)>;

/// The loop's extension for the parts of a shutdown that name its types.
struct ShutdownHooks<S, B: ApiBackend> {
    /// These run when the next shutdown begins.
    callbacks: Vec<ShutdownCallback<S, B>>,
    /// During a shutdown, the hook that checks whether the last blocking job has completed.
    job_check: Option<HookId>,
}

impl<S, B: ApiBackend> Default for ShutdownHooks<S, B> {
    fn default() -> Self {
        Self { callbacks: Vec::new(), job_check: None }
    }
}

pub(crate) fn add_shutdown_callback<S: 'static, B: ApiBackend>(
    el: &mut EventLoop<S, B>,
    callback: ShutdownCallback<S, B>,
) {
    if driver_mut(el).is_shutting_down() {
        el.defer_to(Stage::AfterEvents, callback);
    } else {
        el.extension::<ShutdownHooks<S, B>>().callbacks.push(callback);
    }
}

pub(crate) fn begin_shutdown<S: 'static, B: ApiBackend>(
    el: &mut EventLoop<S, B>,
    deadline: Deadline,
) {
    if !driver_mut(el).is_shutting_down() {
        let job_check = el.add_before_sleep(|el, _| stop_if_shut_down(el));
        let hooks = el.extension::<ShutdownHooks<S, B>>();
        hooks.job_check = Some(job_check);
        for callback in mem::take(&mut hooks.callbacks) {
            el.defer_to(Stage::AfterEvents, callback);
        }
    }
    with_reactor(el, |driver, reactor| driver.begin_shutdown(reactor, deadline));
}

fn stop_if_shut_down<S: 'static, B: ApiBackend>(el: &mut EventLoop<S, B>) {
    let job_count = el.running_jobs();
    let timer_count = el.metrics().timers;
    if job_count == 0
        && !el.has_deferred_calls()
        && driver_mut(el).close_unused_streams(timer_count)
    {
        begin_update(el);
    }
    if split_driver(el, |driver, el| driver.try_end_shutdown(el, job_count)) {
        if let Some(job_check) = el.extension::<ShutdownHooks<S, B>>().job_check.take() {
            el.remove_before_sleep(job_check);
        }
        el.stop();
    }
}

/// For a loop that must not run another iteration: resets every connection, and runs its close callback.
pub(crate) fn abandon_connections<S: 'static, B: ApiBackend>(
    el: &mut EventLoop<S, B>,
    state: &mut S,
    get_reason: impl Fn() -> Reason,
) {
    begin_shutdown(el, Deadline::After(std::time::Duration::ZERO));
    for conn in driver_mut(el).abort_all(get_reason) {
        dispatch_connection(el, state, conn);
    }
}

fn handle_lookup_result<S: 'static, B: ApiBackend>(
    el: &mut EventLoop<S, B>,
    lookup: &Lookup,
    result: &ResolveResult,
) {
    with_reactor(el, |driver, reactor| driver.handle_lookup_result(reactor, lookup, result));
    schedule_dispatch(el);
}

impl<S: 'static, B: ApiBackend> Reactor for EventLoop<S, B> {
    fn now(&self) -> Time {
        EventLoop::now(self)
    }

    fn read_clock(&mut self) -> Time {
        self.refresh_now();
        EventLoop::now(self)
    }

    fn set_timer(
        &mut self,
        previous: Option<TimerId>,
        deadline: Time,
        event: TimerEvent,
    ) -> TimerId {
        if let Some(timer) = previous
            && self.reset_time_event_at(timer, deadline)
        {
            return timer;
        }
        self.call_at(deadline, move |el, _| {
            with_reactor(el, |driver, reactor| driver.handle_timer(reactor, event));
            wake_tasks(el);
        })
    }

    fn cancel_timer(&mut self, timer: Option<TimerId>) {
        if let Some(timer) = timer {
            self.delete_time_event(timer);
        }
    }

    fn register_fd(
        &mut self,
        fd: WatchedFd,
        interest: Mask,
        token: Token,
    ) -> io::Result<FileId<WatchedFd>> {
        Ok(self.create_file_event(fd, interest, move |el, state, event| {
            let ready = match event.watch_error() {
                Some(error) => Err(error),
                None => Ok(event.ready),
            };
            handle_ready(el, state, token, ready);
        })?)
    }

    fn set_fd_interest(&mut self, file: FileId<WatchedFd>, interest: Mask) -> io::Result<()> {
        Ok(self.set_file_events(file, interest)?)
    }

    fn unregister_fd(&mut self, file: FileId<WatchedFd>) {
        self.close_file(file);
    }

    fn start_lookup(
        &mut self,
        lookup: Lookup,
        job: ResolveJob,
        pool: &mut ResolverPool,
    ) -> LookupHandle {
        let result_sender =
            self.channel(move |el, _, result| handle_lookup_result(el, &lookup, &result));
        let (pending_sender, pending_receiver) = mpsc::channel::<()>();
        if self.has_virtual_time() {
            // Only a running job keeps virtual time from jumping to the connect's timeout. This one ends when the
            // lookup completes or is abandoned.
            self.spawn_blocking(move || _ = pending_receiver.recv(), |_, _, _| {});
        }
        pool.submit(job, move |result| {
            // The send fails only if the loop has been dropped.
            _ = result_sender.send(result);
            drop(pending_sender);
        })
    }

    fn start_simulated_lookup(&mut self, lookup: Lookup, job: ResolveJob) {
        self.spawn_blocking(
            || run_resolve_job(job),
            move |el, _, result| {
                driver_mut(el).lookups.job_count -= 1;
                let result = result.unwrap_or_else(|error| Err(error.into()));
                handle_lookup_result(el, &lookup, &result);
            },
        );
    }
}
