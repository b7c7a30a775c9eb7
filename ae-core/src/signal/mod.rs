//! Signals and child exits as ordinary callbacks (feature `signals`).
//!
//! See [`EventLoop::watch_signal`] and [`EventLoop::watch_child`].

mod child;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::rc::Rc;
use std::sync::Arc;

use ae_backend::ApiBackend;
use ae_signal::{Subscription, check_watchable};
pub use libc::{SIGCHLD, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};

use crate::clock::Advance;
use crate::error::{Error, Result};
use crate::event_loop::EventLoop;
use crate::remote::Waker;
use crate::serial::Serial;
pub use child::ChildId;
use child::Children;

type SignalHandler<S, B> = Rc<RefCell<dyn FnMut(&mut EventLoop<S, B>, &mut S, i32)>>;

/// Identifies a watch created by [`EventLoop::watch_signal`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SignalId(Serial, i32);

type Watches<S, B> = BTreeMap<SignalId, SignalHandler<S, B>>;

pub(crate) struct Signals<S, B: ApiBackend> {
    /// The subscription is `None` in a simulated loop, which must not receive the process's signals.
    by_signal: BTreeMap<i32, (Option<Subscription>, Watches<S, B>)>,
    /// The watches whose signal has been received. A watch stays pending while its handler runs a
    /// nested iteration.
    pending: Watches<S, B>,
    children: Children<S, B>,
}

impl<S, B: ApiBackend> Signals<S, B> {
    pub(crate) fn new() -> Self {
        Self { by_signal: BTreeMap::new(), pending: BTreeMap::new(), children: Children::new() }
    }

    pub(crate) fn has_watches(&self) -> bool {
        !self.by_signal.is_empty() || !self.children.running.is_empty()
    }

    pub(crate) fn has_pending(&self) -> bool {
        !self.pending.is_empty() && self.find_next_pending(Serial::MIN).is_some()
    }

    /// Returns the first pending watch, from `min_serial` on, whose handler is not running.
    fn find_next_pending(&self, min_serial: Serial) -> Option<(SignalId, SignalHandler<S, B>)> {
        let mut watches = self.pending.range(SignalId(min_serial, 0)..);
        let (id, handler) = watches.find(|(_, handler)| handler.try_borrow().is_ok())?;
        Some((*id, Rc::clone(handler)))
    }

    fn collect_raised_signals(&mut self) {
        for (subscription, watches) in self.by_signal.values() {
            if subscription.as_ref().is_some_and(Subscription::take_raised) {
                self.pending.extend(watches.clone());
            }
        }
    }
}

impl<S, B: ApiBackend> EventLoop<S, B> {
    /// Calls `handler` with the signal number in the iteration after `signal` is received. Deliveries
    /// between two iterations are coalesced into one call.
    ///
    /// Any number of watches, loops and other libraries can share a signal, and no thread's signal mask
    /// changes. A previously installed signal handler is still called, and the previous action is
    /// restored when the last watch is removed.
    ///
    /// ```
    /// use ae_core::signal::{SIGINT, SIGTERM};
    ///
    /// let mut el = ae_core::EventLoop::<()>::unbounded()?;
    /// for signal in [SIGINT, SIGTERM] {
    ///     el.watch_signal(signal, |el, _, _| el.stop())?;
    /// }
    /// # Ok::<(), ae_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// `signal` is invalid, cannot be caught (SIGKILL, SIGSTOP), or reports a fault that cannot be
    /// deferred to the next iteration (SIGSEGV, SIGBUS, SIGILL, SIGFPE).
    #[doc(alias = "sigaction", alias = "ctrl_c")]
    pub fn watch_signal(
        &mut self,
        signal: i32,
        handler: impl FnMut(&mut Self, &mut S, i32) + 'static,
    ) -> Result<SignalId> {
        // A signal that was received before this call must trigger only the existing watches.
        self.signals.collect_raised_signals();

        let (_, watches) = match self.signals.by_signal.entry(signal) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) if self.clock.advance_mode() == Some(Advance::Externally) => {
                check_watchable(signal).map_err(|source| create_watch_error(signal, source))?;
                entry.insert((None, Watches::new()))
            }
            Entry::Vacant(entry) => {
                let subscription = subscribe_to_signal(signal, self.remote.share_waker())?;
                entry.insert((Some(subscription), Watches::new()))
            }
        };

        let id = SignalId(self.serials.allocate(), signal);
        watches.insert(id, Rc::new(RefCell::new(handler)));
        Ok(id)
    }

    /// Removes a watch, and returns `true` if it existed.
    pub fn unwatch_signal(&mut self, id: SignalId) -> bool {
        self.signals.pending.remove(&id);

        let SignalId(_, signal) = id;
        let Some((_, watches)) = self.signals.by_signal.get_mut(&signal) else { return false };
        let existed = watches.remove(&id).is_some();
        if watches.is_empty() {
            self.signals.by_signal.remove(&signal);
        }
        existed
    }

    /// For tests: delivers `signal` to this loop only, and returns `true` if the loop watches it.
    ///
    /// ```
    /// use ae_core::signal::SIGHUP;
    ///
    /// let mut el = ae_core::EventLoop::<()>::unbounded()?;
    /// el.watch_signal(SIGHUP, |el, _, _| el.stop())?;
    /// assert!(el.simulate_signal(SIGHUP));
    /// el.run(&mut ())?;
    /// # Ok::<(), ae_core::Error>(())
    /// ```
    pub fn simulate_signal(&mut self, signal: i32) -> bool {
        let Some((_, watches)) = self.signals.by_signal.get(&signal) else { return false };
        self.signals.pending.extend(watches.clone());
        true
    }

    /// Calls each pending handler at most once, so that repeated signals cannot starve other events.
    /// Returns `true` if it called any handler.
    pub(crate) fn dispatch_signals(&mut self, state: &mut S) -> bool {
        self.reap_exited_children();
        self.signals.collect_raised_signals();

        let mut min_serial = Serial::MIN;
        while let Some((id, handler)) = self.signals.find_next_pending(min_serial) {
            self.signals.pending.remove(&id);
            let SignalId(serial, signal) = id;
            min_serial = serial.saturating_add(1);
            handler.borrow_mut()(self, state, signal);
        }
        min_serial > Serial::MIN
    }
}

fn subscribe_to_signal(signal: i32, waker: Arc<Waker>) -> Result<Subscription> {
    // SAFETY: `Waker::wake` uses only atomics and write(2), which are async-signal-safe.
    unsafe { Subscription::new(signal, move || waker.wake()) }
        .map_err(|source| create_watch_error(signal, source))
}

fn create_watch_error(signal: i32, source: std::io::Error) -> Error {
    Error::os(format_args!("watch signal {signal}"), source)
}
