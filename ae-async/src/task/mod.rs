//! Tasks, which are futures that the event loop polls.

// Each file imports only from those before it.
mod cell;

pub(crate) mod executor;

mod join;
pub(crate) mod schedule;

mod spawn;

pub use cell::TaskError;
pub use join::JoinHandle;
pub use spawn::{Spawn, Task, run, spawn, yield_now};
