//! Tests of a connection without a socket or a loop, for states that are hard to reach with them.

mod fixture;
mod foreign_sockets;
mod output_queue;
mod random;
mod timeouts;
mod transitions;
