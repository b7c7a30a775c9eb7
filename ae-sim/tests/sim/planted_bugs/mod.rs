//! With default settings, `check` finds each bug within 200 seeds, and passes the fixed program.

mod election;
mod lease;
mod log;
mod wake_up;

use crate::support::*;

#[track_caller]
fn assert_is_found(expected: &str, test: impl FnMut(&mut Sim)) {
    let report = assert_fails_with(&[expected], || check(200, test));
    assert!(!report.contains("does not repeat"), "{report}");
    println!("{}", report.split("\nThe last events").next().unwrap());
}

#[track_caller]
fn assert_passes(test: impl FnMut(&mut Sim)) {
    let is_full_size = std::env::var_os("AE_TEST_FULL_SIZE").is_some();
    check(if is_full_size { 10_000 } else { 20 }, test);
}
