//! The hosts' network stacks and the links between them. It knows nothing of loops, and calls no user code.
//!
//! `state.rs` defines [`Network`]. The modules listed after it add its methods.

// Parts that do not depend on `Network`.
mod connection;
mod dns;
mod flow;
mod links;
mod sockets;
mod tls_masking;

mod state;

mod tcp;
mod udp;

mod open;
mod readiness;
mod syscalls;

use std::cell::RefCell;
use std::rc::Rc;

pub(crate) use links::Link;
pub(crate) use sockets::{SocketId, TableId};
pub(crate) use state::Network;

/// It is never borrowed while user code runs.
pub(crate) type SharedNetwork = Rc<RefCell<Network>>;
