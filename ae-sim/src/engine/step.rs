//! The simulation's main loop.

use ae_core::Time;
use ae_net::system::Setting;

use super::state::{Engine, Event};
use crate::notifications::Notification;
use crate::random::RngExt;

impl Engine {
    /// Handles the earliest event, and returns `false` if there is none up to `limit`.
    #[inline]
    fn step(&self, limit: Time) -> bool {
        if !self.notification_queue.is_empty() {
            self.handle_notifications();
        }
        let mut state = self.state.borrow_mut();
        let mut network = self.network.borrow_mut();
        while let Some(id) = network.woken_tables.pop() {
            let latency = state.rng.sample_duration(&self.settings.borrow().wake_latency);
            state.wake_loop_at(id, network.now + latency);
        }
        let now = network.next_time().min(state.events.next_time());
        if now > limit || now == Time::MAX {
            drop(network);
            drop(state);
            // Another host may have released a lock in a static.
            self.wake_all_unblocked_jobs();
            let next_time = self.state.borrow().events.next_time();
            return next_time <= limit && next_time < Time::MAX;
        }
        // The network goes first, so that a loop finds the packets that arrive when it wakes.
        if network.next_time() == now {
            network.advance(now);
            return true;
        }
        network.now = now;
        let event = state.events.pop_due(now).expect("the earliest event is not the network's");
        drop(network);
        drop(state);
        match event {
            Event::Loop(id) => self.handle_loop_timer(id),
            Event::Job(id) => self.handle_job_timer(id),
            Event::Restart(host) => self.handle_restart(host),
        }
        self.raise_pending_failure();
        true
    }

    #[cold]
    fn handle_notifications(&self) {
        for notification in self.notification_queue.take_all() {
            match notification {
                Notification::LoopWoken(id) => {
                    let mut state = self.state.borrow_mut();
                    let runner = state.loop_mut(id).and_then(|entry| entry.runner.as_ref());
                    // It may have handled its own post already.
                    if runner.is_some_and(|runner| runner.is_woken()) {
                        drop(state);
                        self.wake_loop(id);
                    }
                }
                Notification::SocketDropped(id) => {
                    let mut network = self.network.borrow_mut();
                    network.set_option(id, Setting::Abandoned).expect("a detached socket is open");
                    network.remove_table(id.table);
                }
            }
        }
    }

    #[track_caller]
    fn begin_run(&self) {
        assert_eq!(self.depth.get(), 0, "a host's own code cannot run the simulation");
        self.wake_all_unblocked_jobs();
    }

    /// A host that joins its workers can take the simulation past `end`.
    #[track_caller]
    pub(crate) fn run_to(&self, end: Time) {
        self.begin_run();
        while self.step(end) {}
        let mut network = self.network.borrow_mut();
        if network.now < end {
            network.advance(end);
        }
    }

    /// Runs until `attempt` returns a value. The error states why it never will.
    #[track_caller]
    pub(crate) fn run_until<R>(&self, attempt: impl FnMut() -> Option<R>) -> Result<R, String> {
        self.begin_run();
        self.step_until(attempt)
    }

    pub(super) fn step_until<R>(
        &self,
        mut attempt: impl FnMut() -> Option<R>,
    ) -> Result<R, String> {
        let timeout = self.settings.borrow().wait_timeout;
        let limit = self.now() + timeout;
        loop {
            if let Some(result) = attempt() {
                return Ok(result);
            }
            if !self.step(limit) {
                break;
            }
        }
        match self.network.borrow().next_time().min(self.state.borrow().events.next_time()) {
            Time::MAX => Err("can never end, since no event is pending".into()),
            _ => Err(format!(
                "has not ended within {timeout:?} of simulated time; see Sim::set_wait_timeout"
            )),
        }
    }
}
