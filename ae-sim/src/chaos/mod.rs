//! Faults that are sampled from the seed.

mod config;

mod inject;

mod schedule;

pub use config::{Fault, Faults};
