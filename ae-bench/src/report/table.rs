//! The result tables: one row per workload and size, and one column per subject.

use std::collections::BTreeMap;

use super::numbers::{format_size, format_value};
use crate::measure::Row;
use crate::sample::Sample;

const LEGEND: &str = "Medians in ns per operation, unless another unit is given; lower is better. \
    Ratios refer to the default backend, unless another subject is named.";

/// A skip reason that applies to more workloads than this is printed without their names.
const MAX_LISTED_WORKLOADS: usize = 3;

/// The text of a table's cells, line by line. The first line is the header.
type Grid = Vec<Vec<String>>;

/// A metric's label, and a function that formats the metric if the sample has it.
type Metric = (&'static str, fn(Sample) -> Option<String>);

/// Each of these adds a line below a workload's main line, if the workload's samples have it.
const SECONDARY_METRICS: [Metric; 4] = [
    ("CPU utilization", |sample| Some(format!("{:.0}%", sample.cpu_utilization? * 100.0))),
    ("p99 latency", |sample| Some(format_value(sample.latency_p99?.as_nanos() as f64))),
    ("mean lateness", |sample| Some(format_value(sample.lateness?.mean.as_nanos() as f64))),
    ("p99 lateness", |sample| Some(format_value(sample.lateness?.p99.as_nanos() as f64))),
];

/// Formats the tables for a terminal.
#[must_use]
pub fn format_text_report(rows: &[Row]) -> String {
    format_report(rows, format_text_table)
}

/// Formats the tables in Markdown.
#[must_use]
pub fn format_markdown_report(rows: &[Row]) -> String {
    format_report(rows, format_markdown_table)
}

fn format_report(rows: &[Row], format_table: fn(Grid) -> String) -> String {
    let mut tables = String::new();
    for table_rows in split_tables(rows) {
        tables += &format_table(build_grid(table_rows));
        tables.push('\n');
    }
    format!("{tables}{LEGEND}\n{}", format_skip_reasons(rows))
}

fn format_text_table(grid: Grid) -> String {
    let mut table = String::new();
    for line in &grid {
        let mut padded_line = String::new();
        for (column, text) in line.iter().enumerate() {
            let width = grid.iter().map(|line| line[column].len()).max().unwrap_or(0);
            padded_line += &match column {
                0 => format!("{text:<width$}"),
                _ => format!("  {text:>width$}"),
            };
        }
        table += padded_line.trim_end();
        table.push('\n');
    }
    table
}

fn format_markdown_table(mut grid: Grid) -> String {
    let get_alignment = |column| String::from(if column == 0 { "---" } else { "--:" });
    let delimiter_line = (0..grid[0].len()).map(get_alignment).collect();
    grid.insert(1, delimiter_line);
    grid.iter().map(|line| format!("| {} |\n", line.join(" | ").trim_start())).collect()
}

/// Splits `rows` into one slice per table.
fn split_tables(rows: &[Row]) -> impl Iterator<Item = &[Row]> {
    rows.chunk_by(|row, next_row| row.workload.shares_table_with(next_row.workload))
}

fn build_grid(rows: &[Row]) -> Grid {
    let mut header = vec!["workload", "size"];
    if let Some(first_row) = rows.first() {
        header.extend(first_row.cells.iter().map(|cell| cell.subject.name));
    }
    header.extend(["ae / raw", "best peer / ae"]);
    let column_count = header.len();

    let mut grid: Grid = vec![header.into_iter().map(String::from).collect()];
    for row in rows {
        grid.push(build_main_line(row));
        for (label, format_metric) in SECONDARY_METRICS {
            let values = format_medians(row, format_metric);
            if values.iter().any(|text| text != "-") {
                let mut line = vec![format!("  {label}"), String::new()];
                line.extend(values);
                line.resize(column_count, String::new());
                grid.push(line);
            }
        }
    }

    // Removes the columns without values: subjects that are skipped throughout, and unused ratios.
    for column in (0..column_count).rev() {
        if grid[1..].iter().all(|line| matches!(line[column].as_str(), "" | "-")) {
            for line in &mut grid {
                line.remove(column);
            }
        }
    }
    grid
}

fn build_main_line(row: &Row) -> Vec<String> {
    let label = match row.workload.unit {
        "ns" => row.workload.name.to_string(),
        unit => format!("{} ({unit})", row.workload.name),
    };
    let prefix = row.workload.baseline_subject.map_or(String::new(), |name| format!("{name}: "));
    let raw_ratio = match (row.find_baseline(), row.find_raw()) {
        (Some(baseline), Some(raw)) => format!("{prefix}{:.2}", baseline.value / raw.value),
        _ => String::new(),
    };
    let peer_ratio = match (row.find_baseline(), row.find_best_peer()) {
        (Some(baseline), Some(peer)) => {
            format!("{prefix}{:.2} ({})", peer.value / baseline.value, peer.subject_name)
        }
        _ => String::new(),
    };

    let mut line = vec![label, format_size(row.size)];
    line.extend(format_medians(row, |sample| Some(format_value(sample.value))));
    line.extend([raw_ratio, peer_ratio]);
    line
}

/// Applies `format_metric` to each subject's median sample. A missing value becomes a dash.
fn format_medians(row: &Row, format_metric: fn(Sample) -> Option<String>) -> Vec<String> {
    let mut values = Vec::new();
    for cell in &row.cells {
        let text = cell.result.as_ref().ok().and_then(|summary| format_metric(summary.median));
        values.push(text.unwrap_or_else(|| "-".into()));
    }
    values
}

/// The subjects and workloads that were skipped for one reason.
#[derive(Default)]
struct SkipGroup {
    subject_names: Vec<&'static str>,
    workload_names: Vec<&'static str>,
}

/// Lists the reason for each dash, and for each subject that appears in no table.
fn format_skip_reasons(rows: &[Row]) -> String {
    let mut groups = BTreeMap::<&str, SkipGroup>::new();
    for table_rows in split_tables(rows) {
        for row in table_rows {
            for (column, cell) in row.cells.iter().enumerate() {
                let Err(reason) = &cell.result else { continue };
                if has_any_result(table_rows, column) || !has_any_result(rows, column) {
                    let group = groups.entry(reason).or_default();
                    push_unique(&mut group.subject_names, cell.subject.name);
                    push_unique(&mut group.workload_names, row.workload.name);
                }
            }
        }
    }
    if groups.is_empty() {
        return String::new();
    }

    let mut text = String::from("\nA dash means that the subject was skipped:\n\n");
    for (reason, group) in groups {
        text += &format!("- {}", group.subject_names.join(", "));
        if group.workload_names.len() <= MAX_LISTED_WORKLOADS {
            text += &format!(" on {}", group.workload_names.join(", "));
        }
        text += &format!(": {reason}.\n");
    }
    text
}

fn has_any_result(rows: &[Row], column: usize) -> bool {
    rows.iter().any(|row| row.cells[column].result.is_ok())
}

fn push_unique(names: &mut Vec<&'static str>, name: &'static str) {
    if !names.contains(&name) {
        names.push(name);
    }
}
