//! A multi-producer queue that the loop drains in batches.
//!
//! Unlike `std::sync::mpsc`, it detects the first message of a batch, so only that message's sender wakes
//! the loop, and a cache line moves between the two threads only once per batch.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::{convert, fmt, io, mem};

/// The error of a failed send. It contains the message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SendError<M> {
    /// The loop has been dropped.
    Closed(M),
    /// The bounded channel is full, and the call cannot block: it is
    /// [`try_send`](crate::Sender::try_send), or [`send`](crate::Sender::send) on the loop's thread.
    Full(M),
}

impl<M> SendError<M> {
    /// Returns the message that was not sent.
    pub fn into_inner(self) -> M {
        let (Self::Closed(message) | Self::Full(message)) = self;
        message
    }
}

impl<M> fmt::Debug for SendError<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Closed(_) => "Closed(..)",
            Self::Full(_) => "Full(..)",
        })
    }
}

impl<M> fmt::Display for SendError<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Closed(_) => "the event loop has been dropped",
            Self::Full(_) => {
                "the channel is full (try_send never blocks, and send would deadlock on the loop's thread)"
            }
        })
    }
}

impl<M> std::error::Error for SendError<M> {}

impl<M> From<SendError<M>> for crate::Error {
    fn from(error: SendError<M>) -> Self {
        let kind = match error {
            SendError::Full(_) => io::ErrorKind::WouldBlock,
            SendError::Closed(_) => io::ErrorKind::BrokenPipe,
        };
        Self::os("send a message", io::Error::new(kind, error.to_string()))
    }
}

impl<M> From<SendError<M>> for io::Error {
    fn from(error: SendError<M>) -> Self {
        crate::Error::from(error).into()
    }
}

/// A `send` call that is blocked on a full mailbox.
struct BlockedSender<M> {
    message: M,
    result_sender: mpsc::SyncSender<Result<(), SendError<M>>>,
}

// `repr(C)` keeps the fields that every push reads in the same cache line as the lock.
#[repr(C)]
struct MailboxState<M> {
    messages: Vec<M>,
    is_closed: bool,
    /// In arrival order. It is non-empty only while `messages` is full, so a new sender cannot
    /// overtake a blocked one, and the uncontended path never has to read it.
    blocked_senders: VecDeque<BlockedSender<M>>,
}

/// Aligned to avoid false sharing between the senders and the loop's reads of adjacent data.
#[repr(C, align(128))]
pub(super) struct Mailbox<M> {
    capacity: usize,
    state: Mutex<MailboxState<M>>,
}

impl<M> Mailbox<M> {
    pub(super) fn new(capacity: usize) -> Self {
        let state = MailboxState {
            messages: Vec::new(),
            is_closed: false,
            blocked_senders: VecDeque::new(),
        };
        Self { capacity, state: Mutex::new(state) }
    }

    /// No user code runs under the lock, so the state is consistent even if the mutex is poisoned.
    fn lock(&self) -> MutexGuard<'_, MailboxState<M>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues `wrap(value)`, or fails if the mailbox is full or closed. See [`MailboxState::push`] for
    /// `notify_loop`.
    #[inline]
    pub(super) fn try_push<V>(
        &self,
        value: V,
        wrap: impl FnOnce(V) -> M,
        notify_loop: impl FnOnce(),
    ) -> Result<(), SendError<V>> {
        let mut state = self.lock();
        if state.messages.len() >= self.capacity {
            return Err(SendError::Full(value));
        }
        state.push(value, wrap, notify_loop)
    }

    /// Queues `message`. If the mailbox is full, it blocks behind the senders that are already
    /// blocked, or fails if `can_block` returns `false`.
    #[inline]
    pub(super) fn push(
        &self,
        message: M,
        can_block: impl FnOnce() -> bool,
        notify_loop: impl FnOnce(),
    ) -> Result<(), SendError<M>> {
        let mut state = self.lock();
        if state.messages.len() < self.capacity {
            state.push(message, convert::identity, notify_loop)
        } else if can_block() {
            block_until_queued(state, message)
        } else {
            Err(SendError::Full(message))
        }
    }

    /// Moves every message to `batch`, which is empty, and refills the mailbox from the blocked
    /// senders. If there are any, it calls `notify_loop` for the new batch before they return.
    pub(super) fn take_all(&self, batch: &mut VecDeque<M>, notify_loop: impl FnOnce()) {
        let empty_buffer = Vec::from(mem::take(batch));
        let mut state = self.lock();
        *batch = mem::replace(&mut state.messages, empty_buffer).into();
        if state.blocked_senders.is_empty() {
            return;
        }

        notify_loop();
        while state.messages.len() < self.capacity
            && let Some(sender) = state.blocked_senders.pop_front()
        {
            state.messages.push(sender.message);
            // Cannot fail: the blocked thread holds the receiver until it has the result.
            _ = sender.result_sender.send(Ok(()));
        }
    }

    /// Rejects all further messages, drops the queued ones, and returns the blocked ones to their
    /// senders.
    pub(super) fn close(&self) {
        let mut state = self.lock();
        state.is_closed = true;
        let _unread_messages = mem::take(&mut state.messages);
        let blocked_senders = mem::take(&mut state.blocked_senders);
        // Unlock first, because dropping a message may send another.
        drop(state);

        for sender in blocked_senders {
            _ = sender.result_sender.send(Err(SendError::Closed(sender.message)));
        }
    }

    #[cfg(all(test, feature = "native"))]
    pub(super) fn blocked_sender_count(&self) -> usize {
        self.lock().blocked_senders.len()
    }
}

impl<M> MailboxState<M> {
    /// Queues `wrap(value)`. If the queue was empty it calls `notify_loop`, under the lock, so that no
    /// later send returns before the loop has been notified.
    #[inline]
    fn push<V>(
        &mut self,
        value: V,
        wrap: impl FnOnce(V) -> M,
        notify_loop: impl FnOnce(),
    ) -> Result<(), SendError<V>> {
        if self.is_closed {
            return Err(SendError::Closed(value));
        }

        self.messages.push(wrap(value));
        if self.messages.len() == 1 {
            notify_loop();
        }
        prefetch_slots(&mut self.messages);
        Ok(())
    }
}

/// Unlocks `state`, and blocks until the loop has queued `message` or closed the mailbox.
#[cold]
fn block_until_queued<M>(
    mut state: MutexGuard<'_, MailboxState<M>>,
    message: M,
) -> Result<(), SendError<M>> {
    let (result_sender, result_receiver) = mpsc::sync_channel(1);
    state.blocked_senders.push_back(BlockedSender { message, result_sender });
    drop(state);
    result_receiver.recv().expect("every blocked sender receives a result")
}

/// Prefetches the slots of the next small messages for writing, starting at the first message of a batch.
///
/// The loop's core owns those cache lines. Without this, each unlock stalls on one cache miss; with it,
/// the misses overlap, which reduces the cost of `post` by two thirds.
#[inline]
fn prefetch_slots<M>(messages: &mut Vec<M>) {
    const PREFETCH_COUNT: usize = 64;

    if messages.len() % PREFETCH_COUNT == 1 && size_of::<M>() <= 64 {
        for slot in messages.spare_capacity_mut().iter_mut().take(PREFETCH_COUNT) {
            *slot = MaybeUninit::zeroed();
        }
    }
}
