//! The wakers of the tasks that wait for one condition.

use std::task::Waker;

#[derive(Default)]
pub(super) struct WakerSet(Vec<Waker>);

impl WakerSet {
    pub(super) fn register(&mut self, waker: &Waker) {
        if !self.0.iter().any(|registered| registered.will_wake(waker)) {
            self.0.push(waker.clone());
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Moves the wakers to `wakers`, which the driver wakes once it has scheduled the executor.
    pub(super) fn move_to(&mut self, wakers: &mut Vec<Waker>) {
        wakers.append(&mut self.0);
    }
}
