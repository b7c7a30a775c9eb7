//! The record of a run's events.

mod diagram;
mod event;
mod log;

pub(crate) use diagram::render_diagram;
pub(crate) use event::{HostId, Seconds, Traffic, TrafficKind};
pub(crate) use log::Trace;
