//! Selects [`DefaultBackend`] from the features and the target.

#[cfg(feature = "select")]
pub use ae_select::Select;
#[cfg(all(feature = "uring", target_os = "linux", target_pointer_width = "64"))]
pub use ae_uring::Uring;

#[allow(unused_macros, reason = "unused if no feature selects a backend")]
macro_rules! define_default_backend {
    ($backend:ty) => {
        /// The backend that the features and the target select.
        pub type DefaultBackend = $backend;

        impl<S> NeedsBackend for S {}
    };
}

/// Selects the default backend on a target whose native backend is `$native`. In order of precedence,
/// the features are `$feature` (which enables `$native`), `select`, `uring` and `native`.
#[allow(unused_macros, reason = "unused with `select` on a target that has no native backend")]
macro_rules! select_default_backend {
    ($feature:literal, $package:ident::$native:ident) => {
        #[cfg(any(feature = $feature, feature = "native"))]
        pub use $package::$native;

        cfg_select! {
            feature = $feature => {
                define_default_backend!($native);
            }
            feature = "select" => {
                define_default_backend!(Select);
            }
            all(feature = "uring", target_os = "linux", target_pointer_width = "64") => {
                define_default_backend!(Uring);
            }
            feature = "native" => {
                define_default_backend!($native);
            }
            _ => {
                // Not a `compile_error!`, because a library that is generic over the backend
                // enables no backend feature.
                mod no_backend;
                pub use no_backend::DefaultBackend;
            }
        }
    };
}

cfg_select! {
    any(target_os = "illumos", target_os = "solaris") => {
        select_default_backend!("evport", ae_evport::EvPort);
    }
    any(target_os = "linux", target_os = "android") => {
        select_default_backend!("epoll", ae_epoll::Epoll);
    }
    any(
        target_vendor = "apple",
        target_os = "dragonfly",
        target_os = "freebsd",
        target_os = "netbsd",
        target_os = "openbsd"
    ) => {
        select_default_backend!("kqueue", ae_kqueue::Kqueue);
    }
    feature = "select" => {
        define_default_backend!(Select);
    }
    _ => {
        select_default_backend!("select", ae_select::Select);
    }
}

/// Implemented for every type if a feature selects a backend. It exists only for its compile error.
#[doc(hidden)]
#[diagnostic::on_unimplemented(
    message = "ae-core has no backend for this target",
    label = "this call requires a default backend",
    note = "enable ae-core's feature `native`, or one of `epoll`, `kqueue`, `evport`, `select` and `uring` that the target supports"
)]
pub trait NeedsBackend {}
