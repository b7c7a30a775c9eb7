//! The workloads on one-shot timers.

use std::iter;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::scale::Scale;
use crate::sample::{Sample, Summary, create_skip_error, measure_time, spin_until};

/// The maximum delay in the workloads whose timers fire.
const MAX_FIRE_DELAY: Duration = Duration::from_millis(20);

/// The number of additional timers that `verify_adapter` uses.
const VERIFICATION_TIMER_COUNT: usize = 3;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TimerOptions {
    pub(crate) capacity: usize,
    /// Selects precision over speed, in a loop that offers the choice.
    #[cfg_attr(not(feature = "peers"), expect(dead_code))]
    pub(crate) is_precise: bool,
}

/// An event loop whose timers are identified by an index below `TimerOptions::capacity`. Their
/// handlers only increment a counter.
pub(crate) trait TimerLoop: Sized {
    /// Larger sizes are skipped. A loop whose total cost is quadratic in the timer count sets this.
    const MAX_TIMER_COUNT: usize = usize::MAX;

    /// Like `start_timer`, with a closure that captures 64 bytes. `None` if the loop stores no closures.
    const START_WITH_LARGE_CLOSURE: Option<fn(&mut Self, usize, Self::Delay)> = None;

    /// A delay in the loop's native unit, so that the conversion is not measured.
    type Delay: Copy;

    fn new(options: TimerOptions) -> Result<Self>;

    fn convert_delay(delay: Duration) -> Self::Delay;

    /// `delay` is relative to a new clock reading if `READS_CLOCK` is `true`, and otherwise to the
    /// loop's cached time.
    fn start_timer<const READS_CLOCK: bool>(&mut self, index: usize, delay: Self::Delay);

    fn cancel_timer(&mut self, index: usize);

    fn reset_timer<const READS_CLOCK: bool>(&mut self, index: usize, delay: Self::Delay) {
        self.cancel_timer(index);
        self.start_timer::<READS_CLOCK>(index, delay);
    }

    /// Runs `body` in a context where the loop uses its cached time.
    fn with_cached_clock(&mut self, body: impl FnOnce(&mut Self)) {
        body(self);
    }

    /// Runs one iteration, and returns the total number of timers that have fired. Even if `may_block`
    /// is `false`, it does the work that precedes a blocking poll, such as finding the next deadline.
    fn run_iteration(&mut self, may_block: bool) -> Result<usize>;
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum DelayDistribution {
    Uniform,
    Equal,
    /// 90% of the delays are near 0, and 10% are near `MAX_FIRE_DELAY`.
    Bimodal,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum TimerScenario {
    Cancel {
        reads_clock: bool,
        has_large_closure: bool,
    },
    Reset {
        reads_clock: bool,
    },
    Fire(DelayDistribution),
    /// Each iteration resets the earliest timer to the latest deadline, as happens when clients with
    /// equal timeouts are served round-robin.
    Queue,
    Iteration,
    /// The size is the delay in microseconds.
    Lateness,
}

#[derive(Debug)]
pub(crate) struct TimerJob {
    scenario: TimerScenario,
    scale: Scale,
    /// `scale.size` delays per pass. They differ between passes, so that the branch predictor cannot
    /// learn the sequence at a small size.
    delays: Vec<Duration>,
    /// `scale.size` timer indices per pass, in random order.
    timer_indices: Vec<u32>,
}

fn generate_delay(scenario: TimerScenario, rng: &mut fastrand::Rng) -> Duration {
    let max_nanos = MAX_FIRE_DELAY.as_nanos() as u64;
    let nanos = match scenario {
        TimerScenario::Fire(DelayDistribution::Uniform) => rng.u64(..max_nanos),
        TimerScenario::Fire(DelayDistribution::Equal) => max_nanos / 2,
        TimerScenario::Fire(DelayDistribution::Bimodal) => {
            let jitter = rng.u64(..max_nanos / 100);
            let is_long = rng.u8(..10) == 0;
            if is_long { jitter + max_nanos * 9 / 10 } else { jitter }
        }
        _ => rng.u64(10_000_000_000..70_000_000_000),
    };
    Duration::from_nanos(nanos)
}

impl TimerJob {
    pub(super) fn new(scenario: TimerScenario, scale: Scale) -> Self {
        let mut rng = fastrand::Rng::with_seed(7);
        let pass_count = match scenario {
            TimerScenario::Cancel { .. } | TimerScenario::Reset { .. } => {
                scale.count_passes(100_000)
            }
            TimerScenario::Fire(_) => 2,
            _ => 1,
        };
        let operation_count = pass_count * scale.size;
        let delays = iter::repeat_with(|| generate_delay(scenario, &mut rng))
            .take(operation_count)
            .collect();

        let timer_count = scale.size as u32;
        let mut timer_indices: Vec<u32> = (0..timer_count).cycle().take(operation_count).collect();
        if let TimerScenario::Reset { .. } = scenario {
            timer_indices.fill_with(|| rng.u32(..timer_count));
        } else {
            for pass_indices in timer_indices.chunks_mut(scale.size) {
                rng.shuffle(pass_indices);
            }
        }

        Self { scenario, scale, delays, timer_indices }
    }

    pub(crate) fn measures_lateness(&self) -> bool {
        matches!(self.scenario, TimerScenario::Lateness)
    }

    pub(crate) fn sample<L: TimerLoop>(&self) -> Result<Sample> {
        if self.measures_lateness() {
            return self.measure_lateness::<L>();
        }

        let size = self.scale.size;
        check_timer_count::<L>(size)?;
        let capacity = size + VERIFICATION_TIMER_COUNT;
        let el = &mut L::new(TimerOptions { capacity, is_precise: false })?;
        let delays: Vec<_> = self.delays.iter().copied().map(L::convert_delay).collect();

        let sample = match self.scenario {
            TimerScenario::Cancel { has_large_closure: true, .. } => {
                let start_timer = L::START_WITH_LARGE_CLOSURE
                    .ok_or_else(|| create_skip_error("timers do not store closures"))?;
                self.measure_cancel::<L, false>(el, &delays, start_timer)?
            }
            TimerScenario::Cancel { reads_clock: true, .. } => {
                self.measure_cancel::<L, true>(el, &delays, L::start_timer::<true>)?
            }
            TimerScenario::Cancel { .. } => {
                self.measure_cancel::<L, false>(el, &delays, L::start_timer::<false>)?
            }
            TimerScenario::Reset { reads_clock: true } => {
                self.measure_reset::<L, true>(el, &delays)?
            }
            TimerScenario::Reset { .. } => self.measure_reset::<L, false>(el, &delays)?,
            TimerScenario::Fire(_) => self.measure_fire(el, &delays)?,
            TimerScenario::Queue => self.measure_queue(el)?,
            TimerScenario::Iteration | TimerScenario::Lateness => {
                self.measure_iteration(el, &delays)?
            }
        };

        let expected_fired_count = match self.scenario {
            TimerScenario::Fire(_) => delays.len(),
            _ => 0,
        };
        verify_adapter(el, size, expected_fired_count)?;
        Ok(sample)
    }

    fn measure_cancel<L: TimerLoop, const READS_CLOCK: bool>(
        &self,
        el: &mut L,
        delays: &[L::Delay],
        start_timer: impl Fn(&mut L, usize, L::Delay),
    ) -> Result<Sample> {
        let size = self.scale.size;
        let iter_passes = || delays.chunks(size).zip(self.timer_indices.chunks(size));
        let mut run_pass = |(delays, indices): (&[L::Delay], &[u32])| {
            run_batch::<L, READS_CLOCK>(el, |el| {
                for (index, &delay) in delays.iter().enumerate() {
                    start_timer(el, index, delay);
                }
            })?;
            run_batch::<L, READS_CLOCK>(el, |el| {
                for &index in indices {
                    el.cancel_timer(index as usize);
                }
            })
        };

        // A warm-up pass makes the loop allocate its memory and fault it in.
        iter_passes().take(1).try_for_each(&mut run_pass)?;
        let elapsed = measure_time(|| iter_passes().try_for_each(run_pass))?;
        Ok(Sample::from_elapsed(delays.len(), elapsed))
    }

    fn measure_reset<L: TimerLoop, const READS_CLOCK: bool>(
        &self,
        el: &mut L,
        delays: &[L::Delay],
    ) -> Result<Sample> {
        let size = self.scale.size;
        start_all_timers(el, &delays[..size])?;

        let iter_passes = || delays.chunks(size).zip(self.timer_indices.chunks(size));
        let run_pass = |(delays, indices): (&[L::Delay], &[u32])| {
            run_batch::<L, READS_CLOCK>(el, |el| {
                for (&index, &delay) in indices.iter().zip(delays) {
                    el.reset_timer::<READS_CLOCK>(index as usize, delay);
                }
            })
        };
        let elapsed = measure_time(|| iter_passes().try_for_each(run_pass))?;
        Ok(Sample::from_elapsed(delays.len(), elapsed))
    }

    /// The first pass is a warm-up, and the second is reported.
    fn measure_fire<L: TimerLoop>(&self, el: &mut L, delays: &[L::Delay]) -> Result<Sample> {
        let mut elapsed = Duration::ZERO;
        for (pass_index, delays) in delays.chunks(self.scale.size).enumerate() {
            el.run_iteration(false)?;
            elapsed = measure_time(|| {
                el.with_cached_clock(|el| {
                    for (index, &delay) in delays.iter().enumerate() {
                        el.start_timer::<false>(index, delay);
                    }
                });
                Ok(())
            })?;

            // Busy-waits, because a sleep would leave the caches cold. The extra 5 ms cover the
            // resolution of coarse clocks.
            spin_until(Instant::now() + MAX_FIRE_DELAY + Duration::from_millis(5));
            elapsed += measure_time(|| run_until_fired(el, (pass_index + 1) * delays.len()))?;
        }
        Ok(Sample::from_elapsed(self.scale.size, elapsed))
    }

    fn measure_queue<L: TimerLoop>(&self, el: &mut L) -> Result<Sample> {
        let size = self.scale.size;
        let iteration_count = Scale { size: 1, ..self.scale }.count_passes(20_000);
        let compute_delay = |position: usize| {
            L::convert_delay(Duration::from_secs(60) + Duration::from_millis(position as u64))
        };

        run_batch::<L, false>(el, |el| {
            for (position, &index) in self.timer_indices.iter().enumerate() {
                el.start_timer::<false>(index as usize, compute_delay(position));
            }
        })?;
        let resets: Vec<_> = self
            .timer_indices
            .iter()
            .cycle()
            .zip(size..size + iteration_count)
            .map(|(&index, position)| (index as usize, compute_delay(position)))
            .collect();

        let elapsed = measure_time(|| {
            for &(index, delay) in &resets {
                el.reset_timer::<false>(index, delay);
                el.run_iteration(false)?;
            }
            Ok(())
        })?;
        Ok(Sample::from_elapsed(iteration_count, elapsed))
    }

    fn measure_iteration<L: TimerLoop>(&self, el: &mut L, delays: &[L::Delay]) -> Result<Sample> {
        let iteration_count = Scale { size: 1, ..self.scale }.count_passes(50_000);
        start_all_timers(el, delays)?;

        let elapsed = measure_time(|| {
            for _ in 0..iteration_count {
                el.run_iteration(false)?;
            }
            Ok(())
        })?;
        Ok(Sample::from_elapsed(iteration_count, elapsed))
    }

    fn measure_lateness<L: TimerLoop>(&self) -> Result<Sample> {
        let delay = Duration::from_micros(self.scale.size as u64);
        let el = &mut L::new(TimerOptions { capacity: 1, is_precise: true })?;

        let mut samples = Vec::new();
        for target_count in 1..=15 {
            let start_time = Instant::now();
            el.start_timer::<true>(0, L::convert_delay(delay));
            run_until_fired(el, target_count)?;

            let Some(lateness) = start_time.elapsed().checked_sub(delay) else {
                return Err(create_skip_error("a timer fired before its deadline"));
            };
            samples.push(Sample::from_elapsed(1, lateness));
        }
        Ok(Summary::from_samples(samples).median)
    }
}

pub(super) fn check_timer_count<L: TimerLoop>(timer_count: usize) -> Result<()> {
    if timer_count > L::MAX_TIMER_COUNT {
        return Err(create_skip_error("the cost is quadratic in the number of timers"));
    }
    Ok(())
}

/// Runs `body` and then one iteration, so that the measurement includes work that the loop defers.
fn run_batch<L: TimerLoop, const READS_CLOCK: bool>(
    el: &mut L,
    body: impl FnOnce(&mut L),
) -> Result<()> {
    if READS_CLOCK {
        body(el);
    } else {
        el.with_cached_clock(body);
    }
    el.run_iteration(false)?;
    Ok(())
}

fn start_all_timers<L: TimerLoop>(el: &mut L, delays: &[L::Delay]) -> Result<()> {
    run_batch::<L, false>(el, |el| {
        for (index, &delay) in delays.iter().enumerate() {
            el.start_timer::<false>(index, delay);
        }
    })
}

/// Runs blocking iterations until `target_count` timers have fired in total.
fn run_until_fired<L: TimerLoop>(el: &mut L, target_count: usize) -> Result<()> {
    while el.run_iteration(true)? < target_count {}
    Ok(())
}

/// Verifies that the adapter starts, cancels and resets timers correctly, and that exactly
/// `previous_fired_count` timers fired before this call. It uses three timers from `first_index`.
fn verify_adapter<L: TimerLoop>(
    el: &mut L,
    first_index: usize,
    previous_fired_count: usize,
) -> Result<()> {
    let [zero_delay, short_delay, long_delay] =
        [0, 1, 100_000].map(|millis| L::convert_delay(Duration::from_millis(millis)));
    el.start_timer::<true>(first_index, zero_delay);
    el.start_timer::<true>(first_index + 1, zero_delay);
    el.start_timer::<true>(first_index + 2, short_delay);
    el.cancel_timer(first_index);
    el.reset_timer::<true>(first_index + 1, long_delay);

    let expected_count = previous_fired_count + 1;
    run_until_fired(el, expected_count)?;
    let fired_count = el.run_iteration(false)?;
    ensure!(fired_count == expected_count, "{fired_count} timers fired, expected {expected_count}");
    Ok(())
}
