//! The example `store`, as a process.

use crate::support::get_word_after;

/// Returns whether it has passed, and its standard error.
fn run_store(variables: &[(&str, &str)], arguments: &[&str]) -> (bool, String) {
    let mut command = ae_testkit::create_example_command("store");
    command.args(arguments).env("AE_DIAGRAM", "/no/such/directory.svg").env_remove("AE_SEED");
    let output = command.envs(variables.iter().copied()).output().unwrap();
    (output.status.success(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn bug_is_found_and_its_shrunk_run_replays_in_a_fresh_process() {
    let (has_passed, report) = run_store(&[], &["--bug"]);
    assert!(!has_passed && report.contains("a confirmed payment is missing"), "{report}");
    assert!(
        report.contains("/no/such/directory.svg") && !report.contains("cargo test"),
        "{report}"
    );

    let variables =
        ["AE_SEED", "AE_FAULTS"].map(|name| (name, get_word_after(&report, &format!("{name}="))));
    assert!(variables[1].1.split(',').count() <= 3, "{report}");
    let (has_passed, replay) = run_store(&variables, &["--bug"]);
    assert!(!has_passed && replay.contains("backup starts"));
    assert_eq!(
        get_word_after(&replay, "has the fingerprint "),
        get_word_after(&report, "with the fingerprint ")
    );
}

#[test]
fn fixed_store_passes() {
    assert_eq!(run_store(&[], &[]), (true, String::new()));
    assert_eq!(run_store(&[("AE_SEED", "500..520")], &[]), (true, String::new()));
}

#[test]
fn invalid_variable_is_named() {
    for seed in ["x", "", "5..5", "-1"] {
        let (has_passed, output) = run_store(&[("AE_SEED", seed)], &[]);
        assert!(
            !has_passed && output.contains(&format!("AE_SEED={seed:?} is neither")),
            "{output}"
        );
    }
    let (has_passed, output) = run_store(&[("AE_SEED", "1"), ("AE_FAULTS", "1,x")], &[]);
    assert!(!has_passed && output.contains("AE_FAULTS=\"1,x\" is neither"), "{output}");
    let (has_passed, output) = run_store(&[("AE_FAULTS", "1")], &[]);
    assert!(!has_passed && output.contains("AE_FAULTS requires a single seed"), "{output}");
}
