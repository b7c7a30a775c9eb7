//! The workloads with one task per connection. A blocking client runs on another core, so the loop
//! blocks between requests.

mod client;
mod job;
mod protocol;
mod server;

pub(crate) use job::{StreamJob, StreamRuntime};
pub(super) use protocol::Protocol;
pub(crate) use server::ByteStream;
