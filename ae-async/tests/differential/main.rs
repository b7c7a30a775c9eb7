//! Runs seeded programs against scripted peers on ae and on tokio, and compares the results.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `AE_SEED=n`, `AE_SEED=a..b` | Runs these seeds, and does not stop early after failures. |
//! | `AE_HANG_TIMEOUT=seconds` | Replaces the time after which a run is reported as hung. |
//!
//! Checkpoints order a program and its peer. Sleeps only make a state likely, such as full socket
//! buffers, and no expected result depends on one.

// The expected results depend on Linux's TCP: other kernels discard received bytes on a reset.
#![cfg(target_os = "linux")]

mod checkpoint;
mod difference;
mod generator;
mod interpreter;
mod on_ae;
mod on_tokio;
mod oracle;
mod outcome;
mod payload;
mod peer;
mod runner;
mod runtime;
mod scenario;
mod tls;

use difference::Difference;
use runner::{Subject, check_seeds};

#[test]
fn ae_matches_tokio() {
    let subjects = [
        Subject::Ae,
        #[cfg(feature = "uring")]
        Subject::AeBatched,
    ];
    check_seeds(0..400, &subjects);
}

/// A failure here is a race or a wrong expectation in this test, since ae takes no part.
#[test]
fn tokio_matches_tokio() {
    check_seeds(0..100, &[Subject::Tokio]);
}

#[test]
fn manual_lists_each_intended_difference() {
    let manual = include_str!("../../../docs/async.md");
    // A sentence may be wrapped over several lines.
    let manual = manual.split_whitespace().collect::<Vec<_>>().join(" ");
    let mut missing = Difference::ALL.map(Difference::sentence).to_vec();
    missing.retain(|sentence| !manual.contains(sentence));
    assert!(missing.is_empty(), "docs/async.md lacks these sentences: {missing:#?}");
}
