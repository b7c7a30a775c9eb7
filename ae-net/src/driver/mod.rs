//! Connects the loop, the system, the connections and the application's callbacks. Start at `iteration.rs`.
//!
//! [`Driver`] holds all state and is not generic. Only `callbacks`, `extension`, `dispatch` and `iteration` name
//! the loop's type, and the others reach the loop through the trait in `reactor`.

mod accept_queue;
mod bind;
mod callbacks;
mod close;
mod config;
mod connect;
mod connection_table;
mod counters;
mod datagram;
mod dispatch;
mod events;
mod extension;
mod flush;
pub(crate) mod iteration;
mod keep_alive;
mod limiter;
mod listener;
mod listener_entry;
mod lookups;
mod open;
mod pending_connect;
mod reactor;
mod read;
mod relay;
mod send_file;
mod settings;
mod shutdown;
mod sockets;
mod state;
mod stream;
mod table;
#[cfg(feature = "tls")]
mod tls_config;
mod udp_entry;
mod wakers;
mod write;

pub use callbacks::Executor;
pub(crate) use callbacks::{Callbacks, OnDatagram, SentCallbacks};
pub(crate) use config::ServiceConfig;
pub use connection_table::Conn;
pub use counters::Counters;
pub(crate) use dispatch::report_accept_error;
pub(crate) use extension::{driver_mut, get_driver};
pub(crate) use limiter::ConnectionLimiter;
pub(crate) use listener::ListenSource;
pub use listener_entry::Listener;
pub(crate) use listener_entry::{AcceptResult, MAX_ACCEPTS_PER_ITERATION, RemoteSink};
pub use settings::Settings;
pub(crate) use shutdown::Deadline;
pub use state::Driver;
pub use stream::InputChunk;
#[cfg(feature = "tls")]
pub use tls_config::TlsConfig;
pub use udp_entry::Udp;
