//! The text of a panic, and which panics are printed.

use std::any::Any;
use std::cell::Cell;
use std::sync::Once;
use std::{panic, thread};

use crate::process::with_context;

thread_local! {
    /// Set on the threads of a run that only repeats a failure which has been printed already.
    pub(crate) static IS_QUIET: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn get_panic_message(payload: &(dyn Any + Send)) -> &str {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    text.or(payload.downcast_ref().copied()).unwrap_or("a panic with no message")
}

/// Wraps the panic hook, so that it skips the panics of a quiet run, and those of a dead process, which are the
/// usual reaction to its failing calls.
pub(crate) fn install_panic_filter() {
    static INSTALL: Once = Once::new();
    // `set_hook` is not allowed on a panicking thread.
    if thread::panicking() {
        return;
    }
    INSTALL.call_once(|| {
        let previous_hook = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            let is_dead = with_context(|context| {
                let process = context.process;
                context
                    .has_unprovoked_panic
                    .set(!process.is_dead() && !process.has_recent_disk_error(context.now()));
                process.is_dead()
            });
            if !IS_QUIET.get() && is_dead != Some(true) {
                previous_hook(info);
            }
        }));
    });
}
