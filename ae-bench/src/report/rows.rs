//! Selects the medians that a row's ratios compare, and formats a row as JSON.

use serde_json::json;

use crate::measure::{Cell, Row};
use crate::sample::Summary;
use crate::subjects::{Category, get_subjects};

/// One subject's median value.
#[derive(Clone, Copy)]
pub(super) struct Median {
    pub(super) subject_name: &'static str,
    pub(super) value: f64,
}

impl Cell {
    /// Returns `None` if the subject was skipped.
    pub(super) fn median(&self) -> Option<Median> {
        let summary = self.result.as_ref().ok()?;
        Some(Median { subject_name: self.subject.name, value: summary.median.value })
    }
}

impl Row {
    fn iter_medians(&self, category: Category) -> impl Iterator<Item = Median> {
        let cells = self.cells.iter().filter(move |cell| cell.subject.category == category);
        cells.filter_map(Cell::median)
    }

    /// Returns the median of the ae subject that the ratios refer to. The workload specifies that
    /// subject, so it is not necessarily the fastest ae subject.
    pub(super) fn find_baseline(&self) -> Option<Median> {
        let name = self.workload.baseline_subject.unwrap_or(get_subjects()[0].name);
        self.iter_medians(Category::Ae).find(|median| median.subject_name == name)
    }

    pub(super) fn find_raw(&self) -> Option<Median> {
        self.iter_medians(Category::Raw).next()
    }

    pub(super) fn find_best_peer(&self) -> Option<Median> {
        self.iter_medians(Category::Peer).min_by(|a, b| a.value.total_cmp(&b.value))
    }

    /// Returns one line per subject: `Ok` with a JSON object, or `Err` with the skip reason.
    pub fn to_json_lines(&self) -> impl Iterator<Item = Result<String, String>> {
        self.cells.iter().map(|Cell { subject, result }| match result {
            Ok(summary) => Ok(self.format_json(subject.name, summary)),
            Err(reason) => Err(format!(
                "{} cannot run {} at {}: {reason}",
                subject.name, self.workload.name, self.size
            )),
        })
    }

    fn format_json(&self, subject_name: &str, summary: &Summary) -> String {
        let mut object = json!({
            "workload": self.workload.name,
            "size": self.size,
            "subject": subject_name,
            "unit": self.workload.unit,
            "median": round_to_hundredths(summary.median.value),
            "min": round_to_hundredths(summary.min),
            "max": round_to_hundredths(summary.max),
        });

        if let Some(cpu_utilization) = summary.median.cpu_utilization {
            object["cpu"] = round_to_hundredths(cpu_utilization).into();
        }
        if let Some(lateness) = summary.median.lateness {
            object["lateness_mean"] = (lateness.mean.as_nanos() as u64).into();
            object["lateness_p99"] = (lateness.p99.as_nanos() as u64).into();
        }
        if let Some(latency_p99) = summary.median.latency_p99 {
            object["latency_p99"] = (latency_p99.as_nanos() as u64).into();
        }
        object.to_string()
    }
}

fn round_to_hundredths(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}
