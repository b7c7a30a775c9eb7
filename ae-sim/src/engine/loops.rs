//! Creates, wakes and steps the loops of hosts.

use std::any::Any;
use std::cell::RefCell;
use std::mem::DropGuard;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{io, panic};

use ae_core::backend::Wait;
use ae_core::{ApiBackend, EventLoop, Time};
use ae_net::simulation::{LoopParts, LoopRunner, SteppedLoop};

use super::state::{Engine, Event, JobQueue, LoopEntry, LoopId};
use crate::event_queue::ResettableTimer;
use crate::process::{Context, Process};
use crate::random::RngExt;
use crate::system::{Adapter, SimSystem};
use crate::trace::HostId;

/// The time of an iteration that no sleep follows, so that time passes for a loop that is always busy.
const BUSY_ITERATION_TIME: Duration = Duration::from_micros(1);
const MAX_BUSY_ITERATIONS: u32 = 1_000_000;

/// The status of a loop when it returns to the engine.
enum LoopStatus {
    /// It has made blocking calls while it handled its events, so its output must wait.
    Blocked,
    Polling(Wait),
    Exited,
}

fn downcast<S: 'static, B: ApiBackend>(runner: &mut dyn SteppedLoop) -> &mut LoopRunner<S, B> {
    (runner as &mut dyn Any).downcast_mut().expect("a `Host` has the types of its main loop")
}

impl Engine {
    fn create_loop_parts(&self, adapter: &Rc<Adapter>, queue: &Rc<RefCell<JobQueue>>) -> LoopParts {
        let queue = Rc::clone(queue);
        LoopParts {
            number: self.state.borrow().created_loop_count,
            now: self.now(),
            waker: self.notification_queue.create_waker(adapter.table),
            system: Box::new(SimSystem(Rc::clone(adapter))),
            job_runner: Box::new(move |job| queue.borrow_mut().waiting.push_back(job)),
        }
    }

    /// Adds an entry for the loop that the caller is to create from the returned parts.
    pub(super) fn add_loop(&self, process: &Arc<Process>) -> (LoopId, LoopParts) {
        let adapter = Adapter::new(&self.network, &self.notification_queue, process.host());
        let job_queue = Rc::default();
        let parts = self.create_loop_parts(&adapter, &job_queue);
        let id = adapter.table;
        if process.is_dead() {
            self.network.borrow_mut().disable_table(id);
        }
        let mut state = self.state.borrow_mut();
        state.created_loop_count += 1;
        state.hosts[process.host()].loops.push(id);
        if state.loops.len() <= id {
            state.loops.resize_with(id + 1, || None);
        }
        state.loops[id] = Some(LoopEntry {
            process: Arc::clone(process),
            runner: None,
            adapter,
            job_queue,
            is_in_poll: false,
            wake_time: Time::MAX,
            busy_until: parts.now,
            timer: ResettableTimer::default(),
            busy_iteration_count: 0,
        });
        (id, parts)
    }

    /// Schedules the first iteration of a new loop.
    pub(super) fn install_runner(&self, id: LoopId, runner: Box<dyn SteppedLoop>, time: Time) {
        let mut state = self.state.borrow_mut();
        let entry = state.loop_mut(id).expect("only its creator removes a loop without a runner");
        entry.runner = Some(runner);
        entry.busy_until = time;
        drop(state);
        self.wake_loop_at(id, time);
    }

    /// Removes a loop that has exited, died or failed to start. A main loop leaves its state behind.
    pub(super) fn remove_loop(&self, id: LoopId, runner: Option<Box<dyn SteppedLoop>>) {
        let mut state = self.state.borrow_mut();
        let entry = state.loops[id].take().expect("a loop is removed once");
        let host = &mut state.hosts[entry.process.host()];
        host.loops.retain(|&other_id| other_id != id);
        let is_main = host.main_loop.take_if(|main_id| *main_id == id).is_some();
        drop(state);

        let final_state = self.run_host_code(&entry.process, |_| {
            Ok(runner.filter(|_| is_main).map(SteppedLoop::into_state))
        });
        if is_main {
            self.state.borrow_mut().hosts[entry.process.host()].final_state = final_state.flatten();
        }
        self.start_queued_jobs(&entry.process, &entry.job_queue);
    }

    /// Wakes a loop after the usual latency.
    pub(super) fn wake_loop(&self, id: LoopId) {
        let latency = self.sample_wake_latency();
        self.wake_loop_at(id, self.now() + latency);
    }

    pub(super) fn sample_wake_latency(&self) -> Duration {
        self.state.borrow_mut().rng.sample_duration(&self.settings.borrow().wake_latency)
    }

    fn wake_loop_at(&self, id: LoopId, time: Time) {
        self.state.borrow_mut().wake_loop_at(id, time);
    }

    pub(super) fn handle_loop_timer(&self, id: LoopId) {
        if let Some(entry) = self.state.borrow_mut().loop_mut(id) {
            entry.timer.expire(self.now());
        }
        self.run_loop_if_due(id);
    }

    pub(super) fn run_loop_if_due(&self, id: LoopId) {
        let now = self.now();
        let mut guard = self.state.borrow_mut();
        let state = &mut *guard;
        let Some(Some(entry)) = state.loops.get_mut(id) else { return };
        let stall_end = state.hosts[entry.process.host()].stall_end;
        let due_time = entry.wake_time.max(entry.busy_until).max(stall_end);
        if due_time > now {
            return entry.timer.set(&mut state.events, due_time, Event::Loop(id));
        }
        entry.wake_time = Time::MAX;
        // Without a runner it is further up the stack, and checks for events when it returns.
        let Some(mut runner) = entry.runner.take() else { return };
        let process = Arc::clone(&entry.process);
        let adapter = entry.is_in_poll.then(|| Rc::clone(&entry.adapter));
        drop(guard);

        self.network.borrow_mut().trace.record_iteration(now, process.host());
        let result = self.run_host_code(&process, |context| {
            let status = self.step_loop(context, &mut *runner, adapter.as_deref())?;
            Ok((status, context.now()))
        });
        match result {
            Some((LoopStatus::Exited, _)) => self.handle_exit(id, &process, runner),
            Some((LoopStatus::Blocked, busy_until)) => {
                self.return_runner(id, runner, busy_until, false);
                self.wake_loop_at(id, busy_until);
            }
            Some((LoopStatus::Polling(wait), busy_until)) => {
                self.return_runner(id, runner, busy_until, true);
                self.schedule_wake_up(id, wait);
            }
            None => self.return_runner(id, runner, now, true),
        }
        self.reap_if_dead(&process);
        self.wake_unblocked_jobs(process.host());
    }

    /// Runs a loop up to its next poll. `adapter` is given if it is returning from one.
    fn step_loop(
        &self,
        context: &Context<'_>,
        runner: &mut dyn SteppedLoop,
        adapter: Option<&Adapter>,
    ) -> io::Result<LoopStatus> {
        if let Some(adapter) = adapter {
            if runner.end_iteration(context.now(), &mut |report| adapter.poll(report))? {
                return Ok(LoopStatus::Exited);
            }
            if context.now() > self.now() || context.process.is_dead() {
                return Ok(LoopStatus::Blocked);
            }
        }
        runner.begin_iteration().map(LoopStatus::Polling)
    }

    fn return_runner(
        &self,
        id: LoopId,
        runner: Box<dyn SteppedLoop>,
        busy_until: Time,
        is_in_poll: bool,
    ) {
        let mut state = self.state.borrow_mut();
        let entry = state.loop_mut(id).expect("a loop without a runner is not removed");
        let has_jobs = !entry.job_queue.borrow().waiting.is_empty();
        entry.runner = Some(runner);
        entry.busy_until = entry.busy_until.max(busy_until);
        entry.is_in_poll = is_in_poll;
        if has_jobs {
            let process = Arc::clone(&entry.process);
            let job_queue = Rc::clone(&entry.job_queue);
            drop(state);
            self.start_queued_jobs(&process, &job_queue);
        }
    }

    fn schedule_wake_up(&self, id: LoopId, wait: Wait) {
        let now = self.now();
        let has_events = !self.network.borrow_mut().try_sleep(id);
        let is_busy = match wait {
            Wait::No => true,
            Wait::Until(deadline) => has_events || deadline <= now,
            Wait::Forever => has_events,
        };
        if is_busy {
            self.wake_loop_at(id, now + BUSY_ITERATION_TIME);
        } else if let Wait::Until(deadline) = wait {
            self.wake_loop_at(id, deadline + self.sample_wake_latency());
        }

        let mut state = self.state.borrow_mut();
        let entry = state.loop_mut(id).expect("the loop has just run");
        entry.busy_iteration_count = if is_busy { entry.busy_iteration_count + 1 } else { 0 };
        if entry.busy_iteration_count > MAX_BUSY_ITERATIONS {
            let message = format!(
                "never sleeps, after {MAX_BUSY_ITERATIONS} iterations; check for a timer or a deferred call \
                 that repeats without a delay, or for set_dont_wait"
            );
            self.record_host_failure(&entry.process.machine, &message);
        }
    }

    /// When the main loop exits, its workers shut down, as they would when `main` dropped them.
    fn handle_exit(&self, id: LoopId, process: &Arc<Process>, runner: Box<dyn SteppedLoop>) {
        let host = process.host();
        let was_main = self.state.borrow().hosts[host].main_loop == Some(id);
        self.remove_loop(id, Some(runner));
        if process.is_dead() {
            return;
        }
        if was_main {
            self.for_each_runner(host, |runner| runner.request_exit());
            if process.has_recent_disk_error(self.now()) {
                self.schedule_restart(host);
            }
        }
        if !self.is_running(host) {
            self.record_event(host, "exits");
        }
    }

    /// `visit` must not run user code.
    fn for_each_runner(&self, host: HostId, mut visit: impl FnMut(&mut dyn SteppedLoop)) {
        let state = &mut *self.state.borrow_mut();
        for &id in &state.hosts[host].loops {
            if let Some(LoopEntry { runner: Some(runner), .. }) = &mut state.loops[id] {
                visit(&mut **runner);
            }
        }
    }

    /// Sends `signal` to each loop of `host`, and returns `true` if any of them watches it.
    pub(crate) fn deliver_signal(&self, host: HostId, signal: i32) -> bool {
        let mut is_watched = false;
        self.for_each_runner(host, |runner| is_watched |= runner.simulate_signal(signal));
        if is_watched {
            let loops = self.state.borrow().hosts[host].loops.clone();
            for id in loops {
                self.wake_loop(id);
            }
        }
        is_watched
    }

    /// Returns `None` if the latest start of `host` has failed.
    pub(crate) fn inspect_state<S: 'static, B: ApiBackend, R>(
        &self,
        host: HostId,
        inspect: impl FnOnce(&S) -> R,
    ) -> Option<R> {
        let state = &mut *self.state.borrow_mut();
        match state.hosts[host].main_loop {
            Some(id) => {
                let runner = state.loop_mut(id)?.runner.as_deref_mut()?;
                Some(inspect(&downcast::<S, B>(runner).state))
            }
            None => state.hosts[host].final_state.as_ref()?.downcast_ref().map(inspect),
        }
    }

    /// Runs `body` as a callback of the host's main loop. Its panic is the test's own, and is passed on.
    #[track_caller]
    pub(crate) fn with_main_loop<S: 'static, B: ApiBackend, R>(
        &self,
        host: HostId,
        body: impl FnOnce(&mut EventLoop<S, B>, &mut S) -> R,
    ) -> R {
        let process = self.get_process(host);
        let mut state = self.state.borrow_mut();
        let Some(id) = state.hosts[host].main_loop else {
            drop(state);
            return self.with_final_state(host, body);
        };
        let entry = state.loop_mut(id).expect("the main loop has an entry");
        let mut runner = entry.runner.take().expect("no host's code is on the stack");
        let is_in_poll = entry.is_in_poll;
        let busy_until = entry.busy_until;
        drop(state);

        let result = self.enter(&process, |context| {
            context.advance_to(busy_until);
            // A callback runs after a poll. Before one, a `stop` in `body` would be ignored.
            if !is_in_poll {
                runner.begin_iteration().expect("no iteration of this loop is in progress");
            }
            let LoopRunner { el, state, .. } = downcast(&mut *runner);
            el.refresh_now();
            (body(el, state), context.now())
        });
        let busy_until = result.as_ref().map_or(busy_until, |(_, time)| *time);
        self.return_runner(id, runner, busy_until, true);
        self.wake_loop_at(id, self.now());
        self.reap_if_dead(&process);
        self.raise_pending_failure();
        match result {
            Ok((result, _)) => result,
            Err(payload) => panic::resume_unwind(payload),
        }
    }

    /// Passes `body` the state of a process that has ended, and a loop that never runs.
    #[track_caller]
    fn with_final_state<S: 'static, B: ApiBackend, R>(
        &self,
        host: HostId,
        body: impl FnOnce(&mut EventLoop<S, B>, &mut S) -> R,
    ) -> R {
        let adapter = Adapter::new(&self.network, &self.notification_queue, host);
        let el = self.create_loop_parts(&adapter, &Rc::default()).create_loop();
        let mut el = match el {
            Ok(el) => el,
            Err(error) => self.fail(&format!("cannot create a loop: {error}")),
        };
        let Some(final_state) = self.state.borrow_mut().hosts[host].final_state.take() else {
            let name = &self.get_machine(host).name;
            self.fail(&format!("the host {name:?} has no state, since its start has failed"))
        };
        let mut final_state = DropGuard::new(final_state, |final_state| {
            self.state.borrow_mut().hosts[host].final_state = Some(final_state);
        });
        body(&mut el, final_state.downcast_mut().expect("a `Host` has the type of its state"))
    }
}
