//! What ae-sim promises. ae-net's tests also compare its network with the kernel's.

mod chaos;
mod determinism;
mod example;
mod faults;
mod hosts;
mod isolated;
mod network;
mod reports;
mod scheduler;
mod shrinking;
mod support;
mod tls;
mod workers;

#[cfg(target_os = "linux")]
mod kernel_errors;

#[cfg(has_hooks)]
mod clocks;
#[cfg(has_hooks)]
mod disk;
#[cfg(has_hooks)]
mod disk_faults;
#[cfg(has_hooks)]
mod escapes;
#[cfg(has_hooks)]
mod planted_bugs;
#[cfg(has_hooks)]
mod process_end;
