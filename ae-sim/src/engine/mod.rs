//! Advances the one clock, and runs each loop and job when it is due.
//!
//! A host's code can call back into the engine, to start a worker or to block. So methods take `&self`, and no
//! `RefCell` is borrowed while that code runs. `state.rs` defines [`Engine`], and the other modules add methods.

mod state;

mod hosts;
mod jobs;
mod loops;

mod callbacks;
mod step;

pub(crate) use state::{Engine, TEST_HOST};
