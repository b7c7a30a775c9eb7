//! A connection between a simulated socket and a simulated application, which both act at random.

mod callbacks;
mod driver;
mod scenario;
mod socket;
mod stream_calls;
mod tasks;
