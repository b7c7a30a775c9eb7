//! Runs a test with many seeds, checks that runs repeat, and shrinks and reports a failure.

mod run;

mod divergence;
mod selection;
mod shrink;

mod verdict;

mod in_process;
mod isolated;

pub use in_process::check;
pub use isolated::check_isolated;
