//! Samples, their summary statistics, and the error that skips a subject.

use std::time::{Duration, Instant};
use std::{fmt, hint, io};

use anyhow::Result;

/// One measurement. Lower is better.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// The cost of one operation, in the workload's unit.
    pub value: f64,
    /// The fraction of a core that the loop used, for workloads where it differs between subjects.
    pub cpu_utilization: Option<f64>,
    /// The timers' lateness, for workloads where a subject can trade it for CPU time.
    pub lateness: Option<Lateness>,
    /// The 99th percentile of the request latency that the client observed.
    pub latency_p99: Option<Duration>,
}

/// The time from a timer's requested deadline to its firing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lateness {
    /// The mean.
    pub mean: Duration,
    /// The 99th percentile.
    pub p99: Duration,
}

impl Lateness {
    pub(crate) fn from_values(mut values: Vec<Duration>) -> Self {
        values.sort();
        let mean = values.iter().sum::<Duration>() / values.len() as u32;
        let p99_index = (values.len() * 99).div_ceil(100) - 1;
        Self { mean, p99: values[p99_index] }
    }

    /// Takes the median of each field separately, because one stall can make the lateness an outlier
    /// in the sample that has the median cost.
    fn compute_median(samples: &[Sample]) -> Option<Self> {
        let compute_field_median = |get_field: fn(Self) -> Duration| {
            let mut values: Vec<_> =
                samples.iter().filter_map(|sample| sample.lateness).map(get_field).collect();
            values.sort();
            values.get(values.len() / 2).copied()
        };

        let mean = compute_field_median(|lateness| lateness.mean)?;
        let p99 = compute_field_median(|lateness| lateness.p99)?;
        Some(Self { mean, p99 })
    }
}

impl Sample {
    pub(crate) fn new(value: f64) -> Self {
        Self { value, cpu_utilization: None, lateness: None, latency_p99: None }
    }

    /// Creates a sample whose value is `elapsed / operation_count`, in nanoseconds.
    pub(crate) fn from_elapsed(operation_count: usize, elapsed: Duration) -> Self {
        Self::new(elapsed.as_nanos() as f64 / operation_count as f64)
    }
}

/// Returns the wall-clock time that `body` takes.
pub(crate) fn measure_time(body: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start_time = Instant::now();
    body()?;
    Ok(start_time.elapsed())
}

/// Busy-waits until `deadline`, and returns the last clock reading.
pub(crate) fn spin_until(deadline: Instant) -> Instant {
    loop {
        let now = Instant::now();
        if now >= deadline {
            return now;
        }
        hint::spin_loop();
    }
}

/// The reason why a subject cannot run a workload. Any other error aborts the benchmark.
#[derive(Debug)]
struct SkipError(String);

impl fmt::Display for SkipError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for SkipError {}

/// Creates an error that skips the subject for this workload, instead of aborting the benchmark.
pub(crate) fn create_skip_error(reason: impl fmt::Display) -> anyhow::Error {
    SkipError(reason.to_string()).into()
}

/// Returns the skip reason if `error` is a `SkipError` or `EMFILE`, and otherwise fails with `error`.
pub(crate) fn extract_skip_reason(error: anyhow::Error) -> Result<String> {
    let errno = error.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error);
    if errno == Some(libc::EMFILE) {
        return Ok("the fd limit is too low for this size".into());
    }
    error.downcast::<SkipError>().map(|SkipError(reason)| reason)
}

/// Summary statistics of one subject's samples.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    /// The sample with the median value.
    pub median: Sample,
    /// The minimum value.
    pub min: f64,
    /// The maximum value.
    pub max: f64,
}

impl Summary {
    pub(crate) fn from_samples(mut samples: Vec<Sample>) -> Self {
        samples.sort_by(|a, b| a.value.total_cmp(&b.value));
        let lateness = Lateness::compute_median(&samples);
        Self {
            median: Sample { lateness, ..samples[samples.len() / 2] },
            min: samples[0].value,
            max: samples[samples.len() - 1].value,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_lateness(mean_micros: u64, p99_micros: u64) -> Lateness {
        Lateness {
            mean: Duration::from_micros(mean_micros),
            p99: Duration::from_micros(p99_micros),
        }
    }

    #[test]
    fn p99_excludes_largest_one_percent_of_values() {
        let values = (1..=200).rev().map(|step| Duration::from_micros(2 * step)).collect();
        assert_eq!(Lateness::from_values(values), create_lateness(201, 396));
        assert_eq!(Lateness::from_values(vec![Duration::from_micros(5)]), create_lateness(5, 5));
    }

    #[test]
    fn lateness_outlier_in_median_sample_is_ignored() {
        let create_sample =
            |value, lateness| Sample { lateness: Some(lateness), ..Sample::new(value) };
        let samples = vec![
            create_sample(1.0, create_lateness(10, 40)),
            create_sample(2.0, create_lateness(900, 9000)),
            create_sample(3.0, create_lateness(20, 30)),
        ];

        let median = Summary::from_samples(samples).median;
        assert_eq!((median.value, median.lateness), (2.0, Some(create_lateness(20, 40))));
    }
}
