//! Benchmarks ae's backends against each other and against other event loops.
//!
//! Each workload is written once against a small trait, and each subject (an implementation under
//! test) has a thin adapter for each trait that it supports. docs/performance.md describes the method.

// Each module imports only from the modules that are declared after it.
pub mod report;

mod measure;

mod subjects;

mod workloads;

mod machine;
mod sample;

pub use machine::{describe_machine, prepare_process};
pub use measure::{Cell, Row, measure_workload};
pub use sample::{Lateness, Sample, Summary};
#[cfg(feature = "peers")]
pub use subjects::run_server;
pub use subjects::{Subject, get_subjects};
pub use workloads::{Job, Scale, WORKLOADS, Workload};
