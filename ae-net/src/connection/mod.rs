//! The state of one connection, with no socket, clock, loop or callback. Start at `state_machine.rs`.
//!
//! Each part of the state has private fields in a separate file: `lifecycle`, `read_side`, `write_side`,
//! `stream_state`, `timers`, `events` and `tls_layer`. The files that implement `Connection` only call their
//! methods.

mod application;
mod buffer_manager;
mod byte_queue;
mod events;
mod input;
mod lifecycle;
mod limits;
mod memory_usage;
#[cfg(not(feature = "tls"))]
mod no_tls;
mod output;
mod read_side;
mod reason;
mod relay;
mod state_machine;
mod stream;
mod stream_state;
#[cfg(test)]
mod tests;
mod timeout;
mod timers;
#[cfg(feature = "tls")]
mod tls;
mod tls_layer;
mod transport;
mod write_side;

pub(crate) use buffer_manager::BufferManager;
pub(crate) use events::Event;
pub use input::Input;
pub(crate) use input::InputBuffer;
pub(crate) use limits::{Consumer, Limits};
pub(crate) use output::QueuedFile;
pub(crate) use read_side::MIN_BULK_LEN;
pub use reason::Reason;
pub(crate) use state_machine::Connection;
pub(crate) use stream::{ReadStep, WriteStep};
pub use stream_state::ShutdownPolicy;
#[cfg(not(feature = "tls"))]
pub(crate) use tls_layer::Tls;
#[cfg(feature = "tls")]
pub use tls_layer::Tls;
