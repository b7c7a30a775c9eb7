//! The loop's side of the posts, messages and wake-ups that other threads send to it.

mod channel;
mod handle;
#[cfg(feature = "jobs")]
pub(crate) mod jobs;
mod mailbox;
mod waker;

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;

use ae_backend::ApiBackend;
use smallbox::{SmallBox, smallbox};

use crate::error::Result;
use crate::event_loop::EventLoop;
use crate::fork::ForkGeneration;
use crate::serial::Serial;
use crate::shrink::shrink_if_drained;
use channel::ChannelReceiver;
pub use channel::Sender;
pub use handle::Handle;
use mailbox::Mailbox;
pub use mailbox::SendError;
pub(crate) use waker::Waker;

/// Limits the messages that one iteration handles, so that they cannot starve files and timers.
const MAX_MESSAGES_PER_ITERATION: usize = 1024;

/// A posted closure. It is `FnMut` because only a `Box` can call an unsized `FnOnce`.
type PostedCallback<S, B> = SmallBox<dyn FnMut(&mut EventLoop<S, B>, &mut S) + Send, [u64; 4]>;

fn box_callback<S, B: ApiBackend>(
    callback: impl FnOnce(&mut EventLoop<S, B>, &mut S) + Send + 'static,
) -> PostedCallback<S, B> {
    let mut callback = Some(callback);
    smallbox!(move |el: &mut EventLoop<S, B>, state: &mut S| {
        if let Some(callback) = callback.take() {
            callback(el, state);
        }
    })
}

/// The state that the loop shares with its handles.
struct HandleShared<S, B: ApiBackend> {
    waker: Arc<Waker>,
    posts: Mailbox<PostedCallback<S, B>>,
}

pub(crate) struct Remote<S, B: ApiBackend> {
    shared: Arc<HandleShared<S, B>>,
    waker: Arc<Waker>,
    /// Whether a handle or a signal can wake the loop. While `false`, a sleep skips the waker's atomics.
    is_waker_shared: bool,
    /// The loop has been woken since it last drained the mailbox.
    has_unread_posts: bool,
    /// Posts that have been taken from the mailbox and have not run yet.
    pending_posts: VecDeque<PostedCallback<S, B>>,
    /// The number of messages that this iteration may still handle.
    message_budget: usize,
    channels: BTreeMap<Serial, ChannelReceiver<S, B>>,
    /// The number of blocking jobs whose results have not been handled yet.
    pending_job_count: usize,
    fork_generation: ForkGeneration,
}

impl<S, B: ApiBackend> Remote<S, B> {
    pub(crate) fn new(waker: Waker) -> Self {
        let waker = Arc::new(waker);
        let shared = HandleShared { waker: Arc::clone(&waker), posts: Mailbox::new(usize::MAX) };
        Self {
            shared: Arc::new(shared),
            waker,
            is_waker_shared: false,
            has_unread_posts: false,
            pending_posts: VecDeque::new(),
            message_budget: 0,
            channels: BTreeMap::new(),
            pending_job_count: 0,
            fork_generation: ForkGeneration::current(),
        }
    }

    pub(crate) fn waker(&self) -> &Waker {
        &self.waker
    }

    #[cfg(feature = "signals")]
    pub(crate) fn share_waker(&mut self) -> Arc<Waker> {
        self.is_waker_shared = true;
        Arc::clone(&self.waker)
    }

    pub(crate) fn has_channels_or_jobs(&self) -> bool {
        !self.channels.is_empty() || self.has_pending_jobs()
    }

    pub(crate) fn has_pending_jobs(&self) -> bool {
        self.pending_job_count > 0
    }

    /// Marks the loop as sleeping. Returns `false` if a wake-up is already pending.
    pub(crate) fn try_begin_sleep(&self) -> bool {
        !self.is_waker_shared || self.waker.try_begin_sleep()
    }

    /// Marks the loop as awake, and records whether it was woken.
    pub(crate) fn end_sleep(&mut self) {
        if self.is_waker_shared && self.waker.end_sleep() {
            self.has_unread_posts = true;
        }
    }

    /// Charges one message to the budget, and returns `true` if this iteration may handle another.
    fn charge_message(&mut self) -> bool {
        self.message_budget = self.message_budget.saturating_sub(1);
        self.message_budget > 0
    }

    pub(crate) fn reinit_after_fork(&mut self) -> Result<()> {
        self.fork_generation = ForkGeneration::current();
        self.pending_job_count = 0;
        self.waker.reopen_fds()
    }
}

impl<S, B: ApiBackend> Drop for Remote<S, B> {
    fn drop(&mut self) {
        // In a forked child, a mailbox may be locked by a thread that exists only in the parent.
        if !self.fork_generation.is_inherited() {
            for receiver in self.channels.values() {
                (receiver.close_mailbox)();
            }
            self.shared.posts.close();
        }
    }
}

impl<S, B: ApiBackend> EventLoop<S, B> {
    #[inline]
    pub(crate) fn has_remote_work(&self) -> bool {
        #[cfg(feature = "signals")]
        if self.signals.has_pending() {
            return true;
        }
        self.remote.has_unread_posts || !self.remote.pending_posts.is_empty()
    }

    /// Dispatches signals and messages, and returns `true` if there were any.
    #[inline(never)]
    pub(crate) fn dispatch_remote_work(&mut self, state: &mut S) -> bool {
        if self.remote.pending_posts.is_empty() && mem::take(&mut self.remote.has_unread_posts) {
            // Posts never block, so this mailbox is never refilled from blocked senders.
            self.remote.shared.posts.take_all(&mut self.remote.pending_posts, || {});
        }

        let mut has_dispatched = false;
        #[cfg(feature = "signals")]
        {
            has_dispatched |= self.dispatch_signals(state);
        }

        self.remote.message_budget = MAX_MESSAGES_PER_ITERATION;
        while let Some(mut callback) = self.remote.pending_posts.pop_front() {
            has_dispatched = true;
            callback(self, state);
            if !self.remote.charge_message() {
                break;
            }
        }
        shrink_if_drained(&mut self.remote.pending_posts);
        has_dispatched
    }
}
