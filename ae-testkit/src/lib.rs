//! Runs one test on every backend and kernel model. This crate is only a dev-dependency.
//!
//! Write a test as a plain function that uses [`TestBackend`], and list it in
//! [`on_every_backend!`]. Each run has a separate process, so a test may fork, handle signals,
//! exhaust the fd limit or depend on the next fd number.

mod isolate;
#[cfg(target_os = "linux")]
pub mod model;
mod resources;
mod skip;
mod test_backend;

pub use isolate::{
    create_example_command, create_test_binary_command, run_isolated, run_isolated_as,
};
pub use resources::{get_backend_fd_limit, get_cpu_time, get_fd_limit, set_fd_limit};
pub use skip::should_skip_test;
pub use test_backend::{
    BackendCall, CallCounts, TestBackend, fail_next_call, get_backend_name, take_call_counts,
};

/// Runs the manual's Rust code blocks as doctests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    struct Readme;
    #[doc = include_str!("../../docs/architecture.md")]
    struct Architecture;
    #[doc = include_str!("../../docs/async.md")]
    struct Tasks;
    #[doc = include_str!("../../docs/backends.md")]
    struct Backends;
    #[doc = include_str!("../../docs/guarantees.md")]
    struct Guarantees;
    #[doc = include_str!("../../docs/guide.md")]
    struct Guide;
    #[doc = include_str!("../../docs/net.md")]
    struct Net;
    #[doc = include_str!("../../docs/porting.md")]
    struct Porting;
    #[doc = include_str!("../../docs/recipes.md")]
    struct Recipes;
    #[doc = include_str!("../../docs/simulation.md")]
    struct Simulation;
    #[doc = include_str!("../../docs/tls.md")]
    struct Tls;
}

/// Generates a `#[test]` named `function::backend` for each listed function and each backend.
#[macro_export]
macro_rules! on_every_backend {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[cfg(any(target_os = "linux", target_os = "android"))]
            $crate::on_backends!($test: epoll);
            $crate::on_backends!($test: select);
            #[cfg(all(target_os = "linux", target_pointer_width = "64"))]
            $crate::on_backends!($test: uring);
            #[cfg(any(
                target_vendor = "apple",
                target_os = "dragonfly",
                target_os = "freebsd",
                target_os = "netbsd",
                target_os = "openbsd"
            ))]
            $crate::on_backends!($test: kqueue);
            #[cfg(any(target_os = "illumos", target_os = "solaris"))]
            $crate::on_backends!($test: evport);
            #[cfg(target_os = "linux")]
            $crate::on_backends!(
                $test: kqueue_model_macos, kqueue_model_freebsd, kqueue_model_netbsd, evport_model
            );
        }
    )+};
}

#[doc(hidden)]
#[macro_export]
macro_rules! on_backends {
    ($test:ident: $($backend:ident),+) => {$(
        #[test]
        fn $backend() {
            $crate::run_isolated(module_path!(), stringify!($backend), super::$test);
        }
    )+};
}
