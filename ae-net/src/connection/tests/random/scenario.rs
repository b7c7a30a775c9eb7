//! Runs seeded sequences of events. `AE_TEST_SEEDS` sets the number of seeds.

use std::collections::BTreeSet;
use std::mem::DropGuard;
use std::time::Duration;

use ae_core::Time;
use fastrand::Rng;

use super::callbacks::CallbackApplication;
use super::driver::{Application, MockDriver};
use super::tasks::TaskApplication;
use crate::connection::{Consumer, Limits};

const DEFAULT_SEED_COUNT: u64 = 3000;

const SECOND: Duration = Duration::from_secs(1);

/// More consecutive iterations than this without sleep or progress are a busy loop.
const MAX_SPIN_COUNT: usize = 12;

struct Scenario<A> {
    driver: MockDriver,
    application: A,
    spin_count: usize,
}

fn sample_limits(consumer: Consumer, rng: &mut Rng) -> Limits {
    Limits {
        max_input_len: rng.choice([7, 5000, 16 << 20]).unwrap(),
        max_output_len: rng.choice([20_000, 64 << 20]).unwrap(),
        output_high_watermark: rng.choice([None, Some(0), Some(3000)]).unwrap(),
        idle_timeout: rng.bool().then_some(10 * SECOND),
        write_timeout: (rng.u8(..4) == 0).then_some(15 * SECOND),
        message_timeout: (rng.u8(..4) == 0).then_some(15 * SECOND),
        close_timeout: rng.bool().then_some(30 * SECOND),
        reports_drained: consumer == Consumer::Callbacks && rng.bool(),
        consumer,
        ..Limits::default()
    }
}

impl<A: Application> Scenario<A> {
    fn is_finished(&self) -> bool {
        self.driver.socket.is_closed && !self.driver.connection.is_held_by_task()
    }

    fn get_progress(&self) -> (usize, usize, usize, Time) {
        let socket = &self.driver.socket;
        (socket.read_len, socket.written_len, self.application.consumed_len(), self.driver.now)
    }

    /// With `may_sleep`, a loop that has nothing to do advances the time to the deadline.
    fn run_iteration(&mut self, may_sleep: bool) {
        let old_progress = self.get_progress();
        let Self { driver, application, .. } = self;
        driver.flush();
        let is_idle = !driver.connection.has_work()
            && driver.poll_backend().is_empty()
            && !driver.is_timer_due()
            && !application.has_woken_task();
        if is_idle {
            application.check_before_sleep(driver);
            if may_sleep && let Some(deadline) = driver.deadline {
                driver.now = deadline;
            }
        }

        driver.handle_readiness();
        if driver.connection.has_work() {
            driver.read_if_due();
            driver.is_changed = true;
            driver.wake_tasks();
            for _ in 0..driver.rng.u8(1..4) {
                application.dispatch_event(driver);
            }
        }
        if driver.is_timer_due() {
            if driver.connection.is_paused() {
                application.allow_input_loss();
            }
            driver.handle_timer();
        }
        application.run_woken_tasks(driver);

        let is_spinning = !is_idle && self.get_progress() == old_progress;
        self.spin_count = if is_spinning { self.spin_count + 1 } else { 0 };
        assert!(self.spin_count <= MAX_SPIN_COUNT, "busy loop on {:?}", self.driver.socket);
    }

    fn run_iterations(&mut self, count: usize) {
        for _ in 0..count {
            if !self.is_finished() {
                self.run_iteration(false);
            }
        }
    }

    fn run_random_step(&mut self) {
        let Self { driver, application, .. } = self;
        match driver.rng.u16(..600) {
            0 if !driver.socket.is_closed => {
                application.allow_input_loss();
                let probe = driver.socket.probe();
                let drains_output = driver.rng.bool();
                driver.update(|connection, buffers| {
                    connection.handle_shutdown(buffers);
                    connection.handle_shutdown_deadline(probe, drains_output, buffers);
                });
            }
            0..10 => driver.now += SECOND * driver.rng.u32(..20),
            10..180 => driver.socket.run_peer_action(&mut driver.rng),
            180..300 => application.run_action(driver),
            // A busy loop is detectable only while neither the peer nor the application acts.
            590.. => return self.run_iterations(MAX_SPIN_COUNT + 4),
            choice => return self.run_iteration(choice < 320),
        }
        self.spin_count = 0;
    }

    /// Either both endpoints complete their streams, or the application closes and the peer does nothing.
    fn run_until_closed(&mut self) {
        let is_peer_responsive = self.driver.rng.bool();
        if is_peer_responsive {
            self.driver.socket.finish_peer();
        }
        self.application.begin_finish(&mut self.driver, is_peer_responsive);
        self.spin_count = 0;
        // An unresponsive peer is probed once a second until the close timeout, which is at most 150 seconds.
        let max_iteration_count = 500 + self.driver.socket.arrived_len;
        for _ in 0..max_iteration_count {
            if self.is_finished() {
                return;
            }
            self.run_iteration(true);
        }
        panic!("the connection is still open after {max_iteration_count} iterations");
    }

    /// Returns the name of the close reason.
    fn run(&mut self) -> &'static str {
        for _ in 0..self.driver.rng.usize(..300) {
            if !self.is_finished() {
                self.run_random_step();
            }
        }
        self.run_until_closed();
        let MockDriver { connection, buffers, .. } = &mut self.driver;
        assert!(!connection.has_work());
        assert!(connection.get_interest().is_empty());
        connection.release_buffers(buffers);
        assert_eq!(buffers.used_bytes(), 0);
        self.application.close_reason_name().unwrap()
    }
}

/// Returns the names of the close reasons that have occurred.
fn run_seeds<A: Application>(
    consumer: Consumer,
    create_application: fn(&mut Rng) -> A,
) -> BTreeSet<&'static str> {
    let seed_count =
        std::env::var("AE_TEST_SEEDS").map_or(DEFAULT_SEED_COUNT, |count| count.parse().unwrap());
    let mut reason_names = BTreeSet::new();
    for seed in 0..seed_count {
        let _seed_reporter = DropGuard::new((), |()| {
            if std::thread::panicking() {
                eprintln!("failed with seed {seed}");
            }
        });
        let mut rng = Rng::with_seed(seed);
        let application = create_application(&mut rng);
        let driver = MockDriver::new(sample_limits(consumer, &mut rng), rng);
        reason_names.insert(Scenario { driver, application, spin_count: 0 }.run());
    }
    reason_names
}

/// The reasons that both kinds of consumer must reach, or else the scenarios are too narrow.
const COMMON_REASON_NAMES: [&str; 11] = [
    "aborted",
    "close_timeout",
    "closed",
    "connect_timeout",
    "error",
    "idle_timeout",
    "input_limit",
    "message_timeout",
    "peer_closed",
    "shutdown",
    "write_timeout",
];

#[test]
fn callbacks_lose_no_byte_and_close_once_in_any_order_of_events() {
    let mut expected = BTreeSet::from(COMMON_REASON_NAMES);
    expected.extend(["output_limit", "send_refused", "truncated"]);
    assert_eq!(run_seeds(Consumer::Callbacks, CallbackApplication::new), expected);
}

#[test]
fn tasks_lose_no_byte_or_wake_up_and_close_once_in_any_order_of_events() {
    let expected = BTreeSet::from(COMMON_REASON_NAMES);
    assert_eq!(run_seeds(Consumer::Stream, TaskApplication::new), expected);
}
