//! The ae event loop as a C library, `libae`, that replaces Redis's `ae.c`.
//!
//! `include/ae.h` declares and documents these functions. `ae-core` implements event ordering,
//! timers and the filtering of stale events. This crate adds what C programs need: integer ids,
//! callbacks that re-enter the loop through a global pointer, and calls from any thread.
#![allow(non_snake_case, reason = "the names must match ae.h")]

mod dispatch;
mod errno;
mod event_loop;
mod fields;
mod files;
mod lock;
mod process;
mod shared;
mod thread;
mod ticket_lock;
mod timer_ids;
mod timers;
mod watches;

pub use event_loop::*;
pub use files::*;
pub use shared::{FileProc, Loop};
pub use timers::*;
