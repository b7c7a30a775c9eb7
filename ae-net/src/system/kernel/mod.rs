//! The default system, which uses the kernel's sockets.

mod listener;
#[cfg(any(
    target_os = "linux",
    target_os = "android",
    target_vendor = "apple",
    target_os = "illumos",
    target_os = "solaris"
))]
mod pktinfo;
mod probe;
#[cfg_attr(
    not(all(feature = "uring", target_os = "linux", target_pointer_width = "64")),
    path = "no_ring.rs"
)]
mod ring;
mod send_file;
#[cfg(any(target_os = "linux", target_os = "android"))]
mod sigpipe;
mod sockets;
#[cfg(target_os = "linux")]
mod splice;
mod syscalls;
mod udp;
mod unix_path;

pub use sockets::Kernel;
