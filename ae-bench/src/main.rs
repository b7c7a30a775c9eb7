//! The benchmark's command-line interface.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use ae_bench::{
    Row, Scale, Subject, WORKLOADS, Workload, describe_machine, get_subjects, measure_workload,
    prepare_process, report,
};
use anyhow::{Context, Result};
use clap::Parser;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser};
use indicatif::{ProgressBar, ProgressStyle};

/// Limits memory usage: a run needs about 400 bytes per timer.
const MAX_SIZE: u64 = 20_000_000;

/// Benchmarks ae's backends. ci/bench-peers adds other event loops and servers.
#[derive(Debug, Parser)]
struct Arguments {
    /// Runs only these workloads
    #[arg(long, value_name = "WORKLOAD", value_delimiter = ',', value_parser = create_workload_parser())]
    only: Vec<String>,
    /// Also runs the workloads that are disabled by default
    #[arg(long)]
    all: bool,
    /// Overrides each workload's default sizes
    #[arg(long, value_delimiter = ',', value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_SIZE))]
    sizes: Vec<usize>,
    /// Runs only these subjects
    #[arg(long, value_delimiter = ',', value_parser = create_subject_parser())]
    subjects: Vec<String>,
    /// The measurement time per subject and size, in milliseconds
    #[arg(long, default_value_t = 200, value_parser = 0..=60_000)]
    millis: i64,
    /// Runs a smoke test: one sample of each workload, at a size of at most 10
    #[arg(long, conflicts_with = "sizes")]
    smoke: bool,
    /// Prints one JSON object per result instead of the tables
    #[arg(long)]
    json: bool,
    /// Also writes the tables to FILE in Markdown
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
    /// Also writes SVG plots to DIRECTORY
    #[arg(long, value_name = "DIRECTORY")]
    plots: Option<PathBuf>,
    #[cfg(feature = "peers")]
    #[arg(long, hide = true, num_args = 1..)]
    serve: Vec<String>,
}

fn create_workload_parser() -> PossibleValuesParser {
    PossibleValuesParser::new(WORKLOADS.iter().map(|workload| workload.name))
}

fn create_subject_parser() -> PossibleValuesParser {
    PossibleValuesParser::new(get_subjects().iter().map(|subject| subject.name))
}

impl Arguments {
    fn select_subjects(&self) -> Vec<&'static Subject> {
        let is_selected = |subject: &&Subject| {
            self.subjects.is_empty() || self.subjects.iter().any(|name| name == subject.name)
        };
        get_subjects().iter().filter(is_selected).collect()
    }

    /// Returns each selected workload, once for each of its sizes.
    fn select_runs(&self) -> Vec<(&'static Workload, Scale)> {
        let mut runs = Vec::new();
        for workload in WORKLOADS {
            let is_selected = match self.only.as_slice() {
                [] => workload.runs_by_default || self.all,
                names => names.iter().any(|name| name == workload.name),
            };
            if !is_selected {
                continue;
            }

            let sizes = match self.sizes.as_slice() {
                [] if self.smoke => &[workload.sizes[0].min(10)],
                [] => workload.sizes,
                sizes => sizes,
            };
            for &size in sizes {
                runs.push((workload, Scale { size, is_smoke_test: self.smoke }));
            }
        }
        runs
    }
}

/// Prints the results to stdout, and the skip reasons to stderr.
fn print_json(row: &Row) -> io::Result<()> {
    for line in row.to_json_lines() {
        match line {
            Ok(object) => writeln!(io::stdout(), "{object}")?,
            Err(skip_reason) => writeln!(io::stderr(), "{skip_reason}")?,
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    prepare_process()?;
    #[cfg(feature = "peers")]
    if !arguments.serve.is_empty() {
        return ae_bench::run_server(&arguments.serve);
    }

    eprintln!("{}", describe_machine()?);
    let subjects = arguments.select_subjects();
    let runs = arguments.select_runs();
    let time_per_subject = Duration::from_millis(arguments.millis as u64);

    // The progress bar is drawn only on a terminal, and only between measurements.
    let progress_bar = ProgressBar::new(runs.len() as u64)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?);
    let mut rows = Vec::new();
    for (workload, scale) in runs {
        progress_bar.set_message(format!("{} at {}", workload.name, scale.size));
        let row = measure_workload(workload, scale, &subjects, time_per_subject)?;
        if arguments.json {
            progress_bar.suspend(|| print_json(&row))?;
        }
        rows.push(row);
        progress_bar.inc(1);
    }
    progress_bar.finish_and_clear();

    if !arguments.json {
        write!(io::stdout(), "{}", report::format_text_report(&rows))?;
    }
    if let Some(path) = &arguments.markdown {
        fs::write(path, report::format_markdown_report(&rows))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    if let Some(output_directory) = &arguments.plots {
        report::write_plots(&rows, output_directory)
            .with_context(|| format!("cannot write plots to {}", output_directory.display()))?;
    }
    Ok(())
}
