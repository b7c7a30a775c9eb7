//! Tests of ae-async's public API.

mod accept;
mod back_pressure;
mod executor;
mod fairness;
mod final_output;
mod fixture;
mod flush;
mod hyper;
mod idle_timeout;
mod input_before_errors;
mod interrupted_writes;
mod memory;
mod outside_tasks;
mod panics;
mod postgres;
mod relay;
#[cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]
mod replay;
mod scheduling_cost;
mod send_file;
mod service_errors;
mod shutdown;
mod streams;
mod support;
mod system;
mod task_order;
mod time;
mod truncation;
mod udp;
mod write_timeout;
