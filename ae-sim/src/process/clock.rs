//! A host's wall clock. All hosts share the monotonic clock, which is the simulation's time.

use std::time::Duration;

use ae_core::Time;
use fastrand::Rng;

/// 2027-01-01 00:00:00 UTC.
const DEFAULT_START_TIME: Duration = Duration::from_secs(1_798_761_600);
const DEFAULT_MAX_SKEW: Duration = Duration::from_millis(100);

/// The tolerance of an ordinary quartz oscillator.
const MAX_DEFAULT_DRIFT_PPM: f64 = 50.0;

#[derive(Clone, Copy, Debug)]
pub(crate) struct ClockSettings {
    /// The true time at the start of the run, since the Unix epoch.
    pub(crate) start_time: Duration,
    /// The limit on a host's initial offset from the true time.
    pub(crate) max_skew: Duration,
}

impl Default for ClockSettings {
    fn default() -> Self {
        Self { start_time: DEFAULT_START_TIME, max_skew: DEFAULT_MAX_SKEW }
    }
}

#[derive(Debug)]
pub(crate) struct WallClock {
    /// Its initial offset as a fraction of `max_skew`, from -1 to 1.
    skew_fraction: f64,
    /// The sum of its jumps.
    adjustment_nanos: i128,
    drift_ppm: f64,
}

impl WallClock {
    pub(crate) fn new(rng: &mut Rng) -> Self {
        Self {
            skew_fraction: rng.f64() * 2.0 - 1.0,
            adjustment_nanos: 0,
            drift_ppm: (rng.f64() * 2.0 - 1.0) * MAX_DEFAULT_DRIFT_PPM,
        }
    }

    /// Returns the time since the Unix epoch. Like Linux's clock, it cannot be set before the epoch.
    pub(crate) fn read(&self, now: Time, settings: ClockSettings) -> Duration {
        let skew_nanos = (settings.max_skew.as_nanos() as f64 * self.skew_fraction) as i128;
        let true_nanos = settings.start_time.as_nanos() as i128 + i128::from(now.as_nanos());
        let nanos = true_nanos + skew_nanos + self.get_drift_nanos(now) + self.adjustment_nanos;
        Duration::from_nanos(nanos.clamp(0, i64::MAX.into()) as u64)
    }

    fn get_drift_nanos(&self, now: Time) -> i128 {
        (now.as_nanos() as f64 * self.drift_ppm / 1e6) as i128
    }

    pub(crate) fn jump(&mut self, nanos: i128) {
        self.adjustment_nanos += nanos;
    }

    /// Changes the rate from `now` on, without a jump.
    pub(crate) fn set_drift(&mut self, drift_ppm: f64, now: Time) {
        self.adjustment_nanos += self.get_drift_nanos(now);
        self.drift_ppm = drift_ppm;
        self.adjustment_nanos -= self.get_drift_nanos(now);
    }
}
