//! The subjects: a thin adapter for each implementation under test. `list.rs` defines them all.

mod ae;
mod list;
mod net;
#[cfg(feature = "peers")]
mod peers;
#[cfg(feature = "peers")]
mod programs;
#[cfg(target_os = "linux")]
mod raw;
#[cfg(feature = "peers")]
mod raw_batched;
mod sim;
mod subject;
mod tasks;

pub use list::get_subjects;
#[cfg(feature = "peers")]
pub use list::run_server;
pub(crate) use subject::Category;
pub use subject::Subject;
