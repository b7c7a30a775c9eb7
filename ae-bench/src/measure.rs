//! Samples the subjects round-robin on one workload, and summarizes the samples of each.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::sample::{Summary, extract_skip_reason};
use crate::subjects::Subject;
use crate::workloads::{Scale, Workload};

/// One subject's result: a cell of the report's table.
#[derive(Debug)]
pub struct Cell {
    /// The subject that was measured.
    pub subject: &'static Subject,
    /// The summary of the samples, or the reason why the subject was skipped.
    pub result: Result<Summary, String>,
}

/// Every subject's result for one workload at one size: a row of the report's table.
#[derive(Debug)]
pub struct Row {
    /// The workload that was measured.
    pub workload: &'static Workload,
    /// The workload's size parameter.
    pub size: usize,
    /// One cell per subject, in the order of the subjects.
    pub cells: Vec<Cell>,
}

/// Samples `subjects` round-robin, until those that are not skipped have used `time_per_subject` on
/// average.
///
/// # Errors
/// A subject produces an incorrect result, or a system call fails with an error other than `EMFILE`.
pub fn measure_workload(
    workload: &'static Workload,
    scale: Scale,
    subjects: &[&'static Subject],
    time_per_subject: Duration,
) -> Result<Row> {
    let (job, initial_result) = match workload.prepare_job(scale) {
        Ok(job) => (Some(job), Ok(Vec::new())),
        Err(error) => (None, Err(extract_skip_reason(error)?)),
    };
    // For each subject, its samples or its skip reason.
    let mut results = vec![initial_result; subjects.len()];

    let mut subject_order: Vec<usize> = (0..subjects.len()).collect();
    let mut rng = fastrand::Rng::with_seed(1);
    let start_time = Instant::now();
    for round in 1.. {
        let Some(job) = &job else { break };

        // Shuffling prevents a subject from always running after the same predecessor.
        rng.shuffle(&mut subject_order);
        for &index in &subject_order {
            let subject = subjects[index];
            let Ok(samples) = &mut results[index] else { continue };
            match subject.sample(job) {
                Ok(sample) => samples.push(sample),
                Err(error) => {
                    let skip_reason = extract_skip_reason(error).with_context(|| {
                        format!("{} on {} at size {}", subject.name, workload.name, scale.size)
                    })?;
                    results[index] = Err(skip_reason);
                }
            }
        }

        let needs_one_round = scale.is_smoke_test || workload.unit == "bytes";
        let active_count = results.iter().filter(|result| result.is_ok()).count() as u32;
        let time_budget = time_per_subject * active_count;
        if needs_one_round
            || (round >= workload.min_round_count && start_time.elapsed() >= time_budget)
        {
            break;
        }
    }

    let cells = subjects
        .iter()
        .zip(results)
        .map(|(subject, samples)| Cell { subject, result: samples.map(Summary::from_samples) })
        .collect();
    Ok(Row { workload, size: scale.size, cells })
}
