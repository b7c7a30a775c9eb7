//! Schedules blocking jobs. A job overlaps with others and with its loop wherever it blocks: in a disk call, in
//! a sleep, or on a lock.

use std::cell::RefCell;
use std::mem;
use std::rc::Rc;
use std::sync::Arc;

use ae_core::Time;

use super::state::{Engine, Event, JobEntry, JobId, JobQueue, JobState};
use crate::job_thread::{Command, JobThread, Progress};
use crate::process::{Context, Process, Scheduler, Wait};
use crate::random::RngExt;
use crate::trace::HostId;

/// The jobs of a process that has ended are resumed this many times. Any that remains loops for ever.
const MAX_FINAL_RESUMES: usize = 2000;

impl JobEntry {
    /// Returns when it can continue, if that is `now` or later, or [`Time::MAX`].
    fn get_ready_time(&self, now: Time) -> Time {
        match self.state {
            JobState::Executing => Time::MAX,
            _ if self.wait.has_futex_changed() => now,
            _ => self.wait.deadline.max(now),
        }
    }
}

impl Engine {
    /// Assigns waiting jobs to the free threads of their pool. Each then takes a while before its first effect.
    pub(super) fn start_queued_jobs(&self, process: &Arc<Process>, queue: &Rc<RefCell<JobQueue>>) {
        let now = self.now();
        let state = &mut *self.state.borrow_mut();
        let mut pool = queue.borrow_mut();
        while pool.waiting.back().is_some_and(|job| pool.running_count < job.max_threads())
            && let Some(job) = pool.waiting.pop_front()
        {
            pool.running_count += 1;
            let start_time = now + state.rng.sample_duration(&self.settings.borrow().job_time);
            let id = state.jobs.insert(JobEntry {
                process: Arc::clone(process),
                queue: Rc::clone(queue),
                state: JobState::NotStarted(job),
                wait: Wait::until(start_time),
            });
            state.hosts[process.host()].jobs.push(id);
            state.events.push(start_time, Event::Job(id));
        }
    }

    pub(super) fn handle_job_timer(&self, id: JobId) {
        let now = self.now();
        let mut state = self.state.borrow_mut();
        let Some(job) = state.jobs.get(id).filter(|job| job.get_ready_time(now) == now) else {
            return;
        };
        let process = Arc::clone(&job.process);
        if process.is_dead() {
            return;
        }
        let stall_end = state.hosts[process.host()].stall_end;
        if stall_end > now {
            return state.events.push(stall_end, Event::Job(id));
        }
        drop(state);
        self.run_job(id, now);
        self.reap_if_dead(&process);
        self.wake_unblocked_jobs(process.host());
    }

    /// Runs a job, whose clock reads `now`, until it blocks or finishes.
    fn run_job(&self, id: JobId, now: Time) {
        let mut state = self.state.borrow_mut();
        let process = Arc::clone(&state.jobs[id].process);
        let job_state = mem::replace(&mut state.jobs[id].state, JobState::Executing);
        drop(state);

        let (thread, command) = match job_state {
            JobState::Suspended(thread) => (thread, Command::Resume(now)),
            // Without hooks a job cannot block in simulated time, so it needs no thread.
            JobState::NotStarted(job) if !cfg!(has_hooks) => {
                self.run_host_code(&process, |_| {
                    job.run();
                    Ok(())
                });
                return self.remove_job(id);
            }
            JobState::NotStarted(job) => (
                self.take_idle_thread(process.host()),
                Command::Start(job, Arc::clone(&process), now),
            ),
            JobState::Executing => unreachable!("a job that is executing is never ready"),
        };
        let Progress { reports, wait } = thread.execute(command);
        for report in reports {
            self.report(&process, report);
        }

        let mut state = self.state.borrow_mut();
        let Some(wait) = wait else {
            state.hosts[process.host()].idle_threads.push(thread);
            drop(state);
            return self.remove_job(id);
        };
        state.jobs[id].state = JobState::Suspended(thread);
        state.jobs[id].wait = wait;
        if wait.deadline < Time::MAX && !process.is_dead() {
            state.events.push(wait.deadline.max(self.now()), Event::Job(id));
        }
    }

    fn take_idle_thread(&self, host: HostId) -> JobThread {
        let mut state = self.state.borrow_mut();
        state.hosts[host].idle_threads.pop().unwrap_or_else(|| JobThread::spawn(state.rng.u64(..)))
    }

    fn remove_job(&self, id: JobId) {
        let mut state = self.state.borrow_mut();
        let job = state.jobs.remove(id);
        state.hosts[job.process.host()].jobs.retain(|&other_id| other_id != id);
        drop(state);
        job.queue.borrow_mut().running_count -= 1;
        self.start_queued_jobs(&job.process, &job.queue);
    }

    /// Must follow any code that may have released a lock or sent a message to a job of `host`.
    #[inline]
    pub(super) fn wake_unblocked_jobs(&self, host: HostId) {
        let job_count = self.state.borrow().hosts[host].jobs.len();
        for index in 0..job_count {
            let id = self.state.borrow().hosts[host].jobs[index];
            if self.state.borrow().jobs[id].wait.has_futex_changed() {
                let wake_time = self.now() + self.sample_wake_latency();
                let mut state = self.state.borrow_mut();
                state.jobs[id].wait = Wait::until(wake_time);
                state.events.push(wake_time, Event::Job(id));
            }
        }
    }

    /// As [`wake_unblocked_jobs`](Self::wake_unblocked_jobs) for every host.
    pub(super) fn wake_all_unblocked_jobs(&self) {
        let jobs =
            &self.state.borrow().jobs.iter().map(|(_, job)| job.process.host()).collect::<Vec<_>>();
        for &host in jobs {
            self.wake_unblocked_jobs(host);
        }
    }

    /// Returns the job of `host` that can continue first, and when.
    fn find_next_job(
        &self,
        host: HostId,
        now: Time,
        includes_unstarted: bool,
    ) -> Option<(Time, JobId)> {
        let state = self.state.borrow();
        (state.hosts[host].jobs.iter())
            .filter(|&&id| {
                includes_unstarted || !matches!(state.jobs[id].state, JobState::NotStarted(_))
            })
            .map(|&id| (state.jobs[id].get_ready_time(now), id))
            .filter(|&(ready_time, _)| ready_time < Time::MAX)
            .min_by_key(|&(ready_time, _)| ready_time)
    }

    /// Blocks a loop. Its host's jobs run meanwhile, ahead of the simulation's time, and the loop then stays
    /// busy until that time has caught up.
    pub(super) fn block_loop(&self, context: &Context<'_>, wait: Wait) -> bool {
        let process = context.process;
        let loops = self.state.borrow().hosts[process.host()].loops.clone();
        for id in loops {
            let queue =
                self.state.borrow_mut().loop_mut(id).map(|entry| Rc::clone(&entry.job_queue));
            self.start_queued_jobs(process, &queue.expect("a host's loop has an entry"));
        }

        // It counts from the start of the callback, so that a loop which polls with sleeps is stopped too.
        let limit = self.now() + self.settings.borrow().wait_timeout;
        if context.now() > limit {
            return false;
        }
        while !wait.has_futex_changed() {
            match self.find_next_job(process.host(), context.now(), true) {
                Some((ready_time, id)) if ready_time <= wait.deadline.min(limit) => {
                    context.advance_to(ready_time);
                    self.run_job(id, ready_time);
                }
                _ if wait.deadline == Time::MAX => return false,
                _ => {
                    context.advance_to(wait.deadline);
                    break;
                }
            }
        }
        true
    }

    /// A real job may do its work just before its process dies.
    pub(super) fn start_some_jobs_early(&self, process: &Process) {
        if process.is_dead() {
            return;
        }
        let host = process.host();
        let jobs = self.state.borrow().hosts[host].jobs.clone();
        for id in jobs {
            let mut state = self.state.borrow_mut();
            let is_waiting = matches!(state.jobs[id].state, JobState::NotStarted(_));
            if is_waiting && state.rng.bool() {
                drop(state);
                self.run_job(id, self.now());
            }
        }
    }

    /// Runs the jobs of a process that has ended, as far as they can go, in no simulated time. A dead process
    /// starts a job only if one of its destructors blocks.
    pub(super) fn finish_jobs(&self, process: &Process, max_resumes: usize) {
        let mut now = self.now();
        for _ in 0..max_resumes {
            let next_job = self.find_next_job(process.host(), now, !process.is_dead());
            let Some((ready_time, id)) = next_job else { return };
            now = ready_time;
            self.run_job(id, now);
        }
    }

    /// Ends the jobs and threads of a process whose state has been dropped.
    pub(super) fn release_jobs(&self, process: &Arc<Process>) {
        let host = process.host();
        self.finish_jobs(process, MAX_FINAL_RESUMES);
        process.mark_dead();
        while let Some(id) = self.find_unstarted_job(host) {
            let job =
                mem::replace(&mut self.state.borrow_mut().jobs[id].state, JobState::Executing);
            // A dead process's panic is ignored.
            _ = self.enter(process, |_| drop(job));
            self.remove_job(id);
        }
        self.finish_jobs(process, MAX_FINAL_RESUMES);

        // The threads of the jobs that remain stay blocked for ever.
        let mut state = self.state.borrow_mut();
        let ids = mem::take(&mut state.hosts[host].jobs);
        let stuck_jobs: Vec<JobEntry> = ids.into_iter().map(|id| state.jobs.remove(id)).collect();
        let idle_threads = mem::take(&mut state.hosts[host].idle_threads);
        drop(state);
        drop(stuck_jobs);
        for thread in idle_threads {
            thread.join();
        }
    }

    fn find_unstarted_job(&self, host: HostId) -> Option<JobId> {
        let state = self.state.borrow();
        let is_unstarted = |&id: &JobId| matches!(state.jobs[id].state, JobState::NotStarted(_));
        state.hosts[host].jobs.iter().copied().find(is_unstarted)
    }
}
