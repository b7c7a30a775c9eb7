//! Marks that a program places in its code for a simulator, such as ae-sim.
//!
//! Without the feature `simulation` they compile to nothing. ae-sim enables that feature, so as a
//! dev-dependency it does so only for tests and examples.
//!
//! ```
//! use ae_core::simulation::{require_reachable, should_inject_fault};
//!
//! fn get_batch_limit(queued_count: usize) -> usize {
//!     let limit = if should_inject_fault("small batch") { 1 } else { 1000 };
//!     require_reachable("a batch is full", queued_count >= limit);
//!     limit
//! }
//! assert_eq!(get_batch_limit(5), 1000);
//! ```

use ae_backend::Time;

/// A fault-injection point. Returns `true` if the simulator wants the code to take the rare path called `name`,
/// such as an early timeout or a dropped message. Outside a simulation it returns `false`.
#[inline(always)]
#[must_use]
#[doc(alias("buggify", "failpoint"))]
pub fn should_inject_fault(name: &str) -> bool {
    get_simulator().is_some_and(|simulator| simulator.should_inject_fault(name))
}

/// Requires that `is_reached` is `true` in at least one call with this `name`, in at least one seed of a test.
/// That shows that the test exercises the state.
#[inline(always)]
#[doc(alias("sometimes", "cover"))]
pub fn require_reachable(name: &str, is_reached: bool) {
    if let Some(simulator) = get_simulator() {
        simulator.record_state(name, is_reached);
    }
}

/// For libraries: lets the simulator choose among `count` alternatives that are all valid, such as the orders of
/// two tasks. `count` must be at least 1. Outside a simulation it returns `None`.
#[inline(always)]
#[must_use]
pub fn choose_index(count: usize) -> Option<usize> {
    get_simulator()?.choose_index(count)
}

/// What a simulator implements. Each method is called on any thread, also outside a simulation.
pub trait Simulator: Sync {
    /// Returns the time that the calling code has reached, which a blocking call advances within a callback.
    fn get_time(&self) -> Option<Time>;

    /// See [`choose_index`].
    fn choose_index(&self, count: usize) -> Option<usize>;

    /// See [`should_inject_fault`].
    fn should_inject_fault(&self, name: &str) -> bool;

    /// See [`require_reachable`].
    fn record_state(&self, name: &str, is_reached: bool);
}

cfg_select! {
    feature = "simulation" => {
        static SIMULATOR: std::sync::OnceLock<&dyn Simulator> = std::sync::OnceLock::new();

        /// Sets the simulator of this process. Only the first call has an effect.
        pub fn set_simulator(simulator: &'static dyn Simulator) {
            SIMULATOR.get_or_init(|| simulator);
        }

        #[inline(always)]
        pub(crate) fn get_simulator() -> Option<&'static dyn Simulator> {
            SIMULATOR.get().copied()
        }
    }
    _ => {
        #[inline(always)]
        pub(crate) fn get_simulator() -> Option<&'static dyn Simulator> {
            None
        }
    }
}
