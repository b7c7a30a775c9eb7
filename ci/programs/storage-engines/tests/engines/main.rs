//! The simulated disk is right in both directions, as judged by storage engines that know nothing of it: one that
//! is configured to be durable loses nothing, and one that is not does.

mod redb;
mod sqlite;
mod workload;
