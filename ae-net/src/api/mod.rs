//! The public API: the `Net` trait, services and deferred replies.

mod methods;
mod net;
mod reply;
mod service;
mod setters;

pub use net::Net;
pub use reply::Reply;
pub use service::Service;
