//! Integration tests of ae-net, on every backend and kernel model.

mod addresses;
mod back_pressure;
mod before_sleep;
mod closing;
mod connection_data;
mod control;
mod counters;
mod datagrams;
#[cfg(target_os = "linux")]
mod dead_peers;
mod deferred_replies;
mod delivery;
mod dns;
mod fairness;
mod final_output;
#[cfg(feature = "tls")]
mod full_size;
mod kv;
mod load_balancing;
mod memory;
mod memory_budget;
mod misbehaving_peers;
mod opening;
mod options;
mod peers;
mod progress_timeouts;
mod proxy;
#[cfg(target_os = "linux")]
mod pseudo_files;
mod read_ahead;
mod reading;
mod reentrancy;
mod relay;
mod resets;
mod resource_usage;
mod send_file;
mod shutdown;
mod shutdown_input;
mod simulated;
mod support;
mod timeouts;
#[cfg(feature = "tls")]
mod tls;
#[cfg(feature = "tls")]
mod tls_after_close;
#[cfg(feature = "tls")]
mod tls_early_data;
#[cfg(feature = "tls")]
mod tls_support;
mod worker_panics;
mod workers;
mod writing;
