//! All I/O that leaves the process. Implement [`System`] to replace the kernel.

mod address;
mod datagrams;
mod file;
mod interface;
mod kernel;
mod requests;
mod resolver_pool;
mod scope;
mod watched_fd;

// The upper layers store files, but only a `System` makes calls on them.
pub(crate) use std::fs::File;

pub use address::{Address, ToAddress};
pub use datagrams::{DatagramBatch, Datagrams, Peer};
pub use file::FileKind;
pub(crate) use interface::Target;
pub use interface::{
    AckStatus, ConnectStatus, DetachedSocket, End, Options, Probe, ResolveJob, Role, Setting,
    Spliced, System, Token,
};
pub use kernel::Kernel;
pub use requests::{ReadBuffer, ReadRequest, Socket, WriteRequest};
pub(crate) use resolver_pool::{LookupHandle, ResolveResult, ResolverPool, run_resolve_job};
pub(crate) use watched_fd::WatchedFd;
