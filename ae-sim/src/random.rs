//! The distributions that the simulation samples.

use std::ops::RangeInclusive;
use std::time::Duration;

use fastrand::Rng;

pub(crate) trait RngExt {
    /// Returns `true` with a probability of `1 / count`.
    fn one_in(&mut self, count: u32) -> bool;

    fn sample_duration(&mut self, range: &RangeInclusive<Duration>) -> Duration;

    /// Returns a number in `range`, with each order of magnitude about equally likely.
    fn sample_log_uniform(&mut self, range: RangeInclusive<u64>) -> u64;

    fn sample_log_duration(&mut self, range: RangeInclusive<Duration>) -> Duration {
        let nanos = self.sample_log_uniform(to_nanos(*range.start())..=to_nanos(*range.end()));
        Duration::from_nanos(nanos)
    }
}

fn to_nanos(duration: Duration) -> u64 {
    duration.as_secs().saturating_mul(1_000_000_000).saturating_add(duration.subsec_nanos().into())
}

impl RngExt for Rng {
    fn one_in(&mut self, count: u32) -> bool {
        self.u32(..count) == 0
    }

    #[inline]
    fn sample_duration(&mut self, range: &RangeInclusive<Duration>) -> Duration {
        // Each packet and each wake-up samples one, and `Rng::u64` spends most of its time on removing a bias that
        // is below 2^-30 for a range of seconds.
        let min = to_nanos(*range.start());
        let span = u128::from(to_nanos(*range.end()) - min) + 1;
        Duration::from_nanos(min + ((u128::from(self.u64(..)) * span) >> 64) as u64)
    }

    fn sample_log_uniform(&mut self, range: RangeInclusive<u64>) -> u64 {
        let (min, max) = range.into_inner();
        let octave_count = (max / min.max(1)).max(2).ilog2();
        let upper_bound = max >> self.u32(..octave_count);
        self.u64((upper_bound / 2).max(min)..=upper_bound)
    }
}

#[test]
fn log_uniform_samples_fill_each_octave_equally() {
    let mut rng = Rng::with_seed(0);
    let mut counts = [0; 4];
    for _ in 0..1000 {
        let octave = (rng.sample_log_uniform(1000..=16_000) / 1000).ilog2();
        counts[octave.min(3) as usize] += 1;
    }
    assert!(counts.iter().all(|count| (200..300).contains(count)), "{counts:?}");
}
