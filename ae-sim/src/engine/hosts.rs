//! The lifecycle of a host's process: start, exit, crash and restart.

use std::cell::Cell;
use std::mem::DropGuard;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use ae_core::Time;

use super::state::{Engine, Event, HostEntry, StartFn, TEST_HOST};
use crate::disk::CrashKind;
use crate::panics::get_panic_message;
use crate::process::{Context, Machine, Process, lock};
use crate::trace::HostId;

/// How long a supervisor takes to restart a process that a disk error has ended.
const RESTART_DELAY: Duration = Duration::from_secs(1);

/// Enough for the jobs of a dead process to fail in their next call. A periodic one waits for its state's drop.
const MAX_RESUMES_AT_CRASH: usize = 100;

impl Engine {
    #[track_caller]
    pub(crate) fn add_host(&self, name: &str) -> HostId {
        let result = self.network.borrow_mut().add_host(name);
        let host = match result {
            Ok(host) => host,
            Err(message) => self.fail(&message),
        };
        let mut state = self.state.borrow_mut();
        let machine = Machine::new(host, name, &self.environment, &mut state.rng);
        state.hosts.push(HostEntry {
            machine,
            start: None,
            process: None,
            main_loop: None,
            loops: Vec::new(),
            jobs: Vec::new(),
            idle_threads: Vec::new(),
            final_state: None,
            stall_end: Time::from_nanos(0),
            restart_time: None,
        });
        host
    }

    pub(crate) fn try_find_host(&self, name: &str) -> Option<HostId> {
        self.network.borrow().lock_dns().find_host(name)
    }

    #[track_caller]
    pub(crate) fn find_host(&self, name: &str) -> HostId {
        match self.try_find_host(name) {
            Some(host) => host,
            None if name == TEST_HOST => self.add_host(name),
            None => {
                let message = self.network.borrow().lock_dns().describe_unknown_name(name);
                self.fail(&message)
            }
        }
    }

    pub(crate) fn host_count(&self) -> usize {
        self.state.borrow().hosts.len()
    }

    pub(crate) fn get_machine(&self, host: HostId) -> Arc<Machine> {
        Arc::clone(&self.state.borrow().hosts[host].machine)
    }

    pub(crate) fn has_program(&self, host: HostId) -> bool {
        self.state.borrow().hosts[host].process.is_some()
    }

    /// Returns the latest process of `host`, and fails the run if it has no program.
    #[track_caller]
    pub(crate) fn get_process(&self, host: HostId) -> Arc<Process> {
        let process = self.state.borrow().hosts[host].process.clone();
        match process {
            Some(process) => process,
            None => {
                self.fail(&format!("the host {:?} has no program", self.get_machine(host).name))
            }
        }
    }

    pub(crate) fn is_running(&self, host: HostId) -> bool {
        !self.state.borrow().hosts[host].loops.is_empty()
    }

    /// Runs `body` as code of `process`, and catches its panic.
    #[inline]
    pub(super) fn enter<R>(
        &self,
        process: &Arc<Process>,
        body: impl FnOnce(&Context<'_>) -> R,
    ) -> thread::Result<R> {
        let context = Context::new(process, self, self.now());
        self.depth.update(|depth| depth + 1);
        let result = context.enter(|| panic::catch_unwind(AssertUnwindSafe(|| body(&context))));
        self.depth.update(|depth| depth - 1);
        result
    }

    /// As [`enter`](Self::enter), but returns `None` after an error or a panic, which it handles.
    #[inline]
    pub(super) fn run_host_code<R>(
        &self,
        process: &Arc<Process>,
        body: impl FnOnce(&Context<'_>) -> io::Result<R>,
    ) -> Option<R> {
        let has_unprovoked_panic = Cell::new(false);
        let result = self.enter(process, |context| {
            let context = DropGuard::new(context, |context| {
                has_unprovoked_panic.set(context.has_unprovoked_panic.get());
            });
            body(&context)
        });
        let is_unprovoked = result.is_err() && has_unprovoked_panic.get();
        let message = match result {
            Ok(Ok(result)) => return Some(result),
            Ok(Err(error)) => format!("failed: {error}"),
            Err(payload) => format!("panicked: {}", get_panic_message(&*payload)),
        };
        if is_unprovoked {
            self.record_host_failure(&process.machine, &message);
        } else if process.is_dead() {
            // It has only reacted to its failing calls.
        } else if process.has_recent_disk_error(self.now()) {
            self.record_event(process.host(), format!("exits after a disk error, as it {message}"));
            self.end_process(process, CrashKind::Kill);
            self.schedule_restart(process.host());
        } else {
            self.record_host_failure(&process.machine, &message);
        }
        None
    }

    pub(super) fn schedule_restart(&self, host: HostId) {
        let restart_time = self.now() + RESTART_DELAY;
        let mut state = self.state.borrow_mut();
        state.hosts[host].restart_time = Some(restart_time);
        state.events.push(restart_time, Event::Restart(host));
    }

    pub(crate) fn is_restart_scheduled(&self, host: HostId) -> bool {
        self.state.borrow().hosts[host].restart_time.is_some()
    }

    pub(super) fn handle_restart(&self, host: HostId) {
        if self.state.borrow().hosts[host].restart_time.is_none_or(|time| time > self.now()) {
            return;
        }
        // A loop of the old process is still on the stack, or its workers are still shutting down.
        if self.is_running(host) {
            self.schedule_restart(host);
        } else {
            self.start(host);
        }
    }

    pub(crate) fn install_program(&self, host: HostId, start: StartFn) {
        self.state.borrow_mut().hosts[host].start = Some(start);
        self.start(host);
    }

    /// Starts a new process on `host`, which has a program and is not running.
    pub(crate) fn start(&self, host: HostId) {
        self.release_process(host);
        let now = self.now();
        let mut state = self.state.borrow_mut();
        let process = Process::new(&Arc::clone(&state.hosts[host].machine), &mut state.rng);
        let entry = &mut state.hosts[host];
        entry.process = Some(Arc::clone(&process));
        entry.stall_end = now;
        entry.restart_time = None;
        let mut start = entry.start.take().expect("the host has a program, which is not starting");
        drop(state);

        self.network.borrow_mut().set_power(host, true);
        self.record_event(host, "starts");
        let (id, parts) = self.add_loop(&process);
        self.state.borrow_mut().hosts[host].main_loop = Some(id);
        let result = self.run_host_code(&process, |context| Ok((start(parts)?, context.now())));
        self.state.borrow_mut().hosts[host].start = Some(start);
        match result {
            Some((runner, busy_until)) => {
                self.install_runner(id, runner, busy_until);
                self.run_loop_if_due(id);
            }
            None => self.remove_loop(id, None),
        }
        self.reap_if_dead(&process);
        self.raise_pending_failure();
    }

    /// Drops what remains of the previous process. After an exit, as at the end of `main`, its destructors and
    /// jobs still reach the disk.
    fn release_process(&self, host: HostId) {
        let mut state = self.state.borrow_mut();
        let Some(process) = state.hosts[host].process.clone() else { return };
        let final_state = state.hosts[host].final_state.take();
        drop(state);
        self.run_host_code(&process, |_| {
            drop(final_state);
            Ok(())
        });
        self.release_jobs(&process);
    }

    /// Crashes `host` between two calls of its code.
    #[track_caller]
    pub(crate) fn crash(&self, host: HostId, kind: CrashKind) {
        let process = self.get_process(host);
        self.start_some_jobs_early(&process);
        self.record_event(host, kind.describe());
        self.end_process(&process, kind);
        self.reap_if_dead(&process);
        self.raise_pending_failure();
    }

    /// Applies a crash to the network and the disk. It runs no user code, so a hook may call it.
    pub(super) fn end_process(&self, process: &Process, kind: CrashKind) {
        let host = process.host();
        process.mark_dead();
        self.state.borrow_mut().hosts[host].restart_time = None;
        let mut network = self.network.borrow_mut();
        if kind == CrashKind::PowerFailure {
            network.set_power(host, false);
        }
        for &id in &self.state.borrow().hosts[host].loops {
            network.disable_table(id);
        }
        drop(network);

        let Some(disk) = process.machine.disk.get() else { return };
        let result = lock(disk).recover(kind);
        match result {
            Ok(losses) => {
                for loss in losses {
                    self.record_event(host, loss);
                }
            }
            Err(error) => {
                let message =
                    format!("cannot have its disk's files rewritten after a crash: {error}");
                self.record_host_failure(&process.machine, &message);
            }
        }
    }

    /// Must follow every call into `process`. If it is dead, this drops its loops and ends its jobs, except for
    /// those that are on the stack.
    #[inline]
    pub(super) fn reap_if_dead(&self, process: &Process) {
        if process.is_dead() {
            self.reap(process);
        }
    }

    #[cold]
    fn reap(&self, process: &Process) {
        let host = process.host();
        let loops = self.state.borrow().hosts[host].loops.clone();
        for id in loops {
            let runner = self.state.borrow_mut().loop_mut(id).and_then(|entry| entry.runner.take());
            if runner.is_some() {
                self.remove_loop(id, runner);
            }
        }
        self.finish_jobs(process, MAX_RESUMES_AT_CRASH);
    }

    pub(crate) fn stall(&self, host: HostId, duration: Duration) {
        let stall_end = self.now() + duration;
        let entry = &mut self.state.borrow_mut().hosts[host];
        entry.stall_end = entry.stall_end.max(stall_end);
    }
}

impl Drop for Engine {
    /// Each process ends as if `main` had returned, so that a destructor can still wait for a job. A panic then
    /// is only printed.
    fn drop(&mut self) {
        for host in 0..self.host_count() {
            let state = self.state.get_mut();
            let entry = &mut state.hosts[host];
            let Some(process) = entry.process.clone() else { continue };
            let final_state = entry.final_state.take();
            // The main loop is last, since its state may join the workers.
            let runners: Vec<_> = (entry.loops.iter().rev())
                .filter_map(|&id| state.loops[id].as_mut()?.runner.take())
                .collect();
            _ = self.enter(&process, |_| drop((runners, final_state)));
            process.mark_dead();
            self.release_jobs(&process);
        }
        if let Some(directory) = self.environment.scratch_directory.get() {
            directory.delete();
        }
    }
}
