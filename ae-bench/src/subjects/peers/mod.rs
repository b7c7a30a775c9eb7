//! The adapters for other event loops, each used as its documentation recommends, and for ae's C library.

mod ae_c;
mod c_support;
mod calloop;
mod compio;
mod libev;
mod libevent;
mod libuv;
mod list;
mod mio;
mod monoio;
mod smol;
mod tokio;
mod tokio_streams;
mod turmoil;

pub(super) use list::create_subjects;
