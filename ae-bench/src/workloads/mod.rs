//! The workloads. Each is written once, against a small trait. `list.rs` defines them all.

pub(crate) mod datagrams;
pub(crate) mod files;
pub(crate) mod heartbeat;
mod list;
pub(crate) mod posts;
#[cfg(feature = "peers")]
pub(crate) mod programs;
mod scale;
pub(crate) mod servers;
pub(crate) mod simulations;
pub(crate) mod streams;
pub(crate) mod tasks;
pub(crate) mod timers;
mod workload;

pub use list::WORKLOADS;
pub use scale::Scale;
pub(crate) use workload::JobKind;
pub use workload::{Job, Workload};
