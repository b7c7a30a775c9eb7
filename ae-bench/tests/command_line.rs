//! Runs the benchmark at small sizes. Each workload verifies its own result, and no test asserts a
//! timing threshold.

use std::fs;
use std::process::{Command, Output};

use serde_json::Value;

fn run_benchmark(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_ae-bench")).args(arguments).output().unwrap()
}

/// Runs the benchmark, asserts that it succeeds, and returns its stdout.
fn capture_stdout(arguments: &[&str]) -> String {
    let output = run_benchmark(arguments);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn every_workload_runs_and_prints_json() {
    let stdout = capture_stdout(&["--smoke", "--all", "--json"]);
    let results: Vec<Value> = stdout.lines().map(|line| line.parse().unwrap()).collect();

    for workload in ae_bench::WORKLOADS.iter().filter(|workload| workload.unit == "ns") {
        let result = results
            .iter()
            .filter(|result| result["subject"].as_str().unwrap().starts_with("ae-"))
            .find(|result| result["workload"] == workload.name)
            .unwrap_or_else(|| panic!("no ae subject has a result for {}", workload.name));
        assert!(result["size"].is_u64() && result["unit"] == "ns");
        assert!(["min", "median", "max"].map(|key| result[key].as_f64().unwrap()).is_sorted());
    }
}

#[test]
fn selected_sizes_and_subjects_appear_in_table_and_plot() {
    let plot_directory = format!("{}/plots-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let markdown_path = format!("{plot_directory}.md");
    let mut arguments =
        vec!["--only", "toggle", "--sizes", "2,5", "--subjects", "ae-select", "--millis", "0"];
    arguments.extend(["--plots", &plot_directory, "--markdown", &markdown_path]);

    let table = capture_stdout(&arguments);
    let first_columns: Vec<Vec<_>> =
        table.lines().take(3).map(|line| line.split_whitespace().take(2).collect()).collect();
    assert_eq!(first_columns, [["workload", "size"], ["toggle", "2"], ["toggle", "5"]]);

    let markdown = fs::read_to_string(markdown_path).unwrap();
    assert!(markdown.starts_with("| workload | size | ae-select |\n"));

    let plot = fs::read_to_string(format!("{plot_directory}/toggle.svg")).unwrap();
    assert!(plot.contains("ae-select"));
}

#[test]
fn heartbeat_reports_lateness() {
    let arguments = ["--smoke", "--only", "timer-heartbeat", "--subjects", "ae-select"];
    let json_arguments = [&arguments[..], &["--json"]].concat();

    let result: Value = capture_stdout(&json_arguments).parse().unwrap();
    // A smoke test has so few firings that the 99th percentile equals the maximum.
    assert!(["lateness_mean", "lateness_p99"].map(|key| result[key].as_u64().unwrap()).is_sorted());

    let table = capture_stdout(&arguments);
    assert!(table.contains("\n  mean lateness") && table.contains("\n  p99 lateness"));
}

#[test]
fn invalid_option_value_is_rejected_and_named_in_error() {
    for [option, value] in [
        ["--only", "nonsense"],
        ["--subjects", "unknown"],
        ["--sizes", "0"],
        ["--sizes", "99999999999"],
    ] {
        let output = run_benchmark(&[option, value]);
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains(value));
    }
}
