//! Synchronisation between a program and its peer, outside their connection.

use std::future::poll_fn;
use std::sync::{Condvar, Mutex};
use std::task::{Poll, Waker};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Checkpoint {
    /// The program has its stream and has set the socket's options.
    Connected,
    /// The program's runtime and stream have been dropped.
    Exited,
    Numbered(u32),
}

#[derive(Default)]
pub(crate) struct Checkpoints {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    reached: Vec<Checkpoint>,
    is_aborted: bool,
    wakers: Vec<Waker>,
}

impl State {
    fn has_reached(&self, checkpoint: Checkpoint) -> bool {
        self.is_aborted || self.reached.contains(&checkpoint)
    }
}

impl Checkpoints {
    pub(crate) fn signal(&self, checkpoint: Checkpoint) {
        self.update_state(|state| state.reached.push(checkpoint));
    }

    /// Ends all waits, so that the threads of a failed run can exit.
    pub(crate) fn abort(&self) {
        self.update_state(|state| state.is_aborted = true);
    }

    pub(crate) fn block_until(&self, checkpoint: Checkpoint) {
        let mut state = self.state.lock().unwrap();
        while !state.has_reached(checkpoint) {
            state = self.changed.wait(state).unwrap();
        }
    }

    pub(crate) async fn wait_until(&self, checkpoint: Checkpoint) {
        poll_fn(|cx| {
            let mut state = self.state.lock().unwrap();
            if state.has_reached(checkpoint) {
                return Poll::Ready(());
            }
            state.wakers.push(cx.waker().clone());
            Poll::Pending
        })
        .await;
    }

    fn update_state(&self, update: impl FnOnce(&mut State)) {
        let mut state = self.state.lock().unwrap();
        update(&mut state);
        let wakers = std::mem::take(&mut state.wakers);
        drop(state);
        self.changed.notify_all();
        for waker in wakers {
            waker.wake();
        }
    }
}
