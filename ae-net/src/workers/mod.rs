//! One loop per thread, all serving the same ports.
//!
//! A separate acceptor thread distributes the connections round-robin. That balances evenly on every system and works
//! for Unix sockets. `SO_REUSEPORT` balances on only a few systems, lets a second server bind the port without an
//! error, and keeps assigning connections to a thread that is blocked.

mod accept_queues;
mod acceptor;
mod builder;
mod control;
mod loop_thread;
mod threads;
mod worker;

pub use builder::WorkersBuilder;
pub use control::Stopper;
pub use threads::Workers;
