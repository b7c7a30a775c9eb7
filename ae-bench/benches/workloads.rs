//! Runs the workloads under criterion, grouped by subject: `cargo bench -- ae-epoll/timer`.
//!
//! One criterion iteration takes one sample, and reports it as the time of `OPERATION_COUNT`
//! operations.

use std::cell::LazyCell;
use std::time::Duration;

use ae_bench::{Job, Scale, Subject, WORKLOADS, get_subjects, prepare_process};
use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};

const OPERATION_COUNT: u64 = 1000;

fn main() -> anyhow::Result<()> {
    prepare_process()?;
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();

    for subject in get_subjects() {
        let mut group = criterion.benchmark_group(subject.name);
        group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements(OPERATION_COUNT));

        for workload in WORKLOADS {
            if !workload.runs_by_default || workload.unit != "ns" {
                continue;
            }

            // criterion cannot skip a benchmark, so a smoke test detects unsupported workloads.
            let smoke_scale = Scale { size: workload.sizes[0].min(10), is_smoke_test: true };
            if let Err(reason) = subject.sample(&workload.prepare_job(smoke_scale)?) {
                eprintln!("{} cannot run {}: {reason}", subject.name, workload.name);
                continue;
            }

            for &size in workload.sizes {
                let job = LazyCell::new(|| {
                    let scale = Scale { size, is_smoke_test: false };
                    workload.prepare_job(scale).expect("the fd limit is sufficient for this size")
                });
                group.bench_function(BenchmarkId::new(workload.name, size), |bencher| {
                    bencher.iter_custom(|sample_count| sum_samples(subject, &job, sample_count));
                });
            }
        }
    }

    criterion.final_summary();
    Ok(())
}

/// Returns the total time of `sample_count` samples, each scaled to `OPERATION_COUNT` operations.
fn sum_samples(subject: &Subject, job: &Job, sample_count: u64) -> Duration {
    let mut total_nanos = 0.0;
    for _ in 0..sample_count {
        total_nanos += subject.sample(job).expect("the subject supports this size").value;
    }
    Duration::from_nanos((total_nanos * OPERATION_COUNT as f64) as u64)
}
