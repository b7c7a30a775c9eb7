//! The workload on repeating timers with random phases. The loop blocks between firings.

use std::cell::{Cell, RefCell};
use std::iter;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::scale::Scale;
use super::timers::{TimerLoop, TimerOptions, check_timer_count};
use crate::machine::read_thread_cpu_time;
use crate::sample::{Lateness, Sample, spin_until};

const PERIOD: Duration = Duration::from_secs(1);
const SMOKE_TEST_PERIOD: Duration = Duration::from_millis(20);

/// A probe is a timer that reads the clock when it fires. This limit keeps the overhead negligible.
const MAX_PROBE_COUNT: usize = 2048;

/// The timers are started over at least this interval, so that their deadlines are spread out even in
/// a loop that rounds delays to milliseconds.
const MIN_SETUP_TIME: Duration = Duration::from_millis(4);

/// An event loop with repeating timers, each identified by an index below the loop's capacity. Their
/// handlers call [`record_firing`].
pub(crate) trait HeartbeatLoop: Sized {
    /// `true` if the loop guarantees that no timer fires before its deadline.
    const NEVER_FIRES_EARLY: bool;

    fn with_capacity(timer_count: usize) -> Result<Self>;

    /// `initial_delay` is relative to a new clock reading.
    fn start_heartbeat(&mut self, index: usize, initial_delay: Duration, period: Duration);

    /// Completes the work that `start_heartbeat` has deferred.
    fn finish_setup(&mut self) -> Result<()>;

    /// Runs blocking iterations until [`get_fired_count`] reaches `target_count`.
    fn run_until_fired(&mut self, target_count: usize) -> Result<()>;
}

/// A [`TimerLoop`] with repeating timers. A blanket implementation makes it a [`HeartbeatLoop`].
pub(crate) trait RepeatingTimerLoop: TimerLoop {
    const NEVER_FIRES_EARLY: bool = false;

    fn start_repeating_timer(&mut self, index: usize, initial_delay: Duration, period: Duration);
}

impl<L: RepeatingTimerLoop> HeartbeatLoop for L {
    const NEVER_FIRES_EARLY: bool = <L as RepeatingTimerLoop>::NEVER_FIRES_EARLY;

    fn with_capacity(timer_count: usize) -> Result<Self> {
        check_timer_count::<L>(timer_count)?;
        L::new(TimerOptions { capacity: timer_count, is_precise: false })
    }

    fn start_heartbeat(&mut self, index: usize, initial_delay: Duration, period: Duration) {
        self.start_repeating_timer(index, initial_delay, period);
    }

    fn finish_setup(&mut self) -> Result<()> {
        self.run_iteration(false)?;
        Ok(())
    }

    fn run_until_fired(&mut self, target_count: usize) -> Result<()> {
        while get_fired_count() < target_count {
            self.run_iteration(true)?;
        }
        Ok(())
    }
}

/// Determines a timer's next requested deadline. Lateness is relative to that deadline, regardless of
/// the clock that the loop uses.
#[derive(Clone, Copy)]
pub(crate) enum RepeatMode {
    /// One period after the previous deadline.
    FixedRate,
    /// One period after the handler runs.
    #[cfg_attr(not(feature = "peers"), expect(dead_code))]
    FixedDelay,
}

// These are thread-local because a C callback has only one user-data pointer, which holds the index of
// its timer.
thread_local! {
    static FIRED_COUNT: Cell<usize> = const { Cell::new(0) };
    /// A timer is a probe if its index is a multiple of `1 << PROBE_SHIFT`.
    static PROBE_SHIFT: Cell<u32> = const { Cell::new(0) };
    static PROBES: RefCell<Probes> = RefCell::default();
}

/// Returns the number of firings in the current sample.
#[inline]
pub(crate) fn get_fired_count() -> usize {
    FIRED_COUNT.get()
}

/// Counts a firing, and records its time if the timer is a probe. A handler does nothing else.
#[inline]
pub(crate) fn record_firing(timer_index: usize, repeat_mode: RepeatMode) {
    FIRED_COUNT.set(get_fired_count() + 1);
    if let Some(probe_index) = get_probe_index(timer_index) {
        PROBES.with_borrow_mut(|probes| probes.record_firing(probe_index, repeat_mode));
    }
}

#[inline]
fn get_probe_index(timer_index: usize) -> Option<usize> {
    let shift = PROBE_SHIFT.get();
    (timer_index.trailing_zeros() >= shift).then_some(timer_index >> shift)
}

#[derive(Clone, Copy)]
struct Firing {
    deadline: Instant,
    fired_at: Instant,
}

impl Firing {
    /// An early firing has a lateness of zero, so that it cannot offset a late one.
    fn lateness(&self) -> Duration {
        self.fired_at.saturating_duration_since(self.deadline)
    }
}

#[derive(Default)]
struct Probes {
    period: Duration,
    /// The next requested deadline of each probe.
    deadlines: Vec<Instant>,
    firings: Vec<Firing>,
}

impl Probes {
    #[cold]
    fn record_firing(&mut self, probe_index: usize, repeat_mode: RepeatMode) {
        let deadline = self.deadlines[probe_index];
        let fired_at = Instant::now();
        self.firings.push(Firing { deadline, fired_at });
        self.deadlines[probe_index] = match repeat_mode {
            RepeatMode::FixedRate => deadline + self.period,
            RepeatMode::FixedDelay => fired_at + self.period,
        };
    }
}

/// The measured interval of a run.
struct MeasurementWindow {
    start_time: Instant,
    elapsed: Duration,
    cpu_time: Duration,
    fired_count: usize,
}

/// Runs `el` for at least `min_fired_count` firings. A count ends the window, and not a deadline, so
/// that the benchmark does not read the clock between iterations.
fn measure_window(
    el: &mut impl HeartbeatLoop,
    min_fired_count: usize,
) -> Result<MeasurementWindow> {
    let start_count = get_fired_count();
    let start_time = Instant::now();
    let start_cpu_time = read_thread_cpu_time()?;

    el.run_until_fired(start_count + min_fired_count)?;

    let cpu_time = read_thread_cpu_time()? - start_cpu_time;
    let elapsed = start_time.elapsed();
    let fired_count = get_fired_count() - start_count;
    Ok(MeasurementWindow { start_time, elapsed, cpu_time, fired_count })
}

#[derive(Debug)]
pub(crate) struct HeartbeatJob {
    period: Duration,
    phases: Vec<Duration>,
}

impl HeartbeatJob {
    pub(super) fn new(scale: Scale) -> Self {
        let period = if scale.is_smoke_test { SMOKE_TEST_PERIOD } else { PERIOD };
        let mut rng = fastrand::Rng::with_seed(7);
        let phases = iter::repeat_with(|| period.mul_f64(rng.f64())).take(scale.size).collect();
        Self { period, phases }
    }

    pub(crate) fn sample<L: HeartbeatLoop>(&self) -> Result<Sample> {
        let timer_count = self.phases.len();
        let mut el = self.create_loop::<L>()?;
        // The timer queue reaches its steady state only after every timer has been re-armed.
        el.run_until_fired(timer_count + timer_count / 100)?;
        let window = measure_window(&mut el, timer_count.div_ceil(4))?;

        let firings = PROBES.take().firings;
        let early_count = firings.iter().filter(|firing| firing.fired_at < firing.deadline).count();
        ensure!(
            early_count == 0 || !L::NEVER_FIRES_EARLY,
            "{early_count} timers fired before their deadlines"
        );

        let warm_up_count = firings.partition_point(|firing| firing.fired_at < window.start_time);
        let measured_firings = &firings[warm_up_count..];
        ensure!(!measured_firings.is_empty(), "no probe fired in the measurement window");
        self.check_fired_count(&window, &firings)?;

        let lateness_values = measured_firings.iter().map(Firing::lateness).collect();
        Ok(Sample {
            cpu_utilization: Some(window.cpu_time.div_duration_f64(window.elapsed)),
            lateness: Some(Lateness::from_values(lateness_values)),
            ..Sample::from_elapsed(window.fired_count, window.cpu_time)
        })
    }

    /// Creates a loop and starts its timers. No timer may expire during the setup, because fixed-delay
    /// timers that fire together stay synchronized. A setup that exceeds its time budget is retried
    /// with a larger one.
    fn create_loop<L: HeartbeatLoop>(&self) -> Result<L> {
        let timer_count = self.phases.len();
        let mut time_budget = MIN_SETUP_TIME * 2 + Duration::from_nanos(200) * timer_count as u32;
        loop {
            let mut el = L::with_capacity(timer_count)?;
            let start_time = Instant::now();
            self.start_all_timers(&mut el, start_time, start_time + time_budget);
            el.finish_setup()?;

            let setup_time = start_time.elapsed();
            if setup_time <= time_budget {
                return Ok(el);
            }
            time_budget = setup_time * 3 / 2;
        }
    }

    /// A timer's first deadline is `phase_origin` plus its phase.
    fn start_all_timers(
        &self,
        el: &mut impl HeartbeatLoop,
        start_time: Instant,
        phase_origin: Instant,
    ) {
        let timer_count = self.phases.len();
        FIRED_COUNT.set(0);
        PROBE_SHIFT.set(timer_count.div_ceil(MAX_PROBE_COUNT).next_power_of_two().ilog2());

        let mut deadlines = Vec::new();
        for (index, &phase) in self.phases.iter().enumerate() {
            let now = spin_until(start_time + MIN_SETUP_TIME * index as u32 / timer_count as u32);
            let initial_delay = (phase_origin + phase).saturating_duration_since(now);
            el.start_heartbeat(index, initial_delay, self.period);
            if get_probe_index(index).is_some() {
                deadlines.push(now + initial_delay);
            }
        }

        let firings = Vec::with_capacity(4 * MAX_PROBE_COUNT);
        PROBES.set(Probes { period: self.period, deadlines, firings });
    }

    /// Verifies that `window.fired_count` matches the timers' rate. The bounds widen with the maximum
    /// lateness, since a loop that is overloaded or preempted can deviate by that much.
    fn check_fired_count(&self, window: &MeasurementWindow, firings: &[Firing]) -> Result<()> {
        // These tolerances cover the variance that the random phases cause.
        const RELATIVE_TOLERANCE: f64 = 1.5;
        const ABSOLUTE_TOLERANCE: f64 = 16.0;

        let estimate_count =
            |interval: Duration| self.phases.len() as f64 * interval.div_duration_f64(self.period);
        let max_lateness = firings.iter().map(Firing::lateness).max().unwrap_or_default();
        let probed_time =
            firings.last().map_or(Duration::ZERO, |firing| firing.fired_at - window.start_time);
        // With `RepeatMode::FixedDelay`, lateness lengthens every period.
        let slowdown = (self.period + max_lateness).div_duration_f64(self.period);

        let low_estimate = estimate_count(probed_time.saturating_sub(max_lateness)) / slowdown;
        let high_estimate = estimate_count(window.elapsed + max_lateness);
        let min_count = low_estimate / RELATIVE_TOLERANCE - ABSOLUTE_TOLERANCE;
        let max_count = high_estimate * RELATIVE_TOLERANCE + ABSOLUTE_TOLERANCE;
        ensure!(
            (min_count..=max_count).contains(&(window.fired_count as f64)),
            "{} timers fired in {:?}, expected about {:.0}",
            window.fired_count,
            window.elapsed,
            estimate_count(window.elapsed)
        );
        Ok(())
    }
}
