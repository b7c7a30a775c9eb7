//! Implementations of the traits of futures-io, hyper and tokio.

mod halves;

mod futures;
#[cfg(feature = "hyper")]
mod hyper;
#[cfg(feature = "hyper")]
mod reply;
#[cfg(feature = "tokio")]
mod tokio;

#[cfg(feature = "hyper")]
pub use self::{
    hyper::Hyper,
    reply::{ReplyWatch, WatchedBody, WatchedPiece},
};
