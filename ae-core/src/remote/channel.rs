//! Typed channels whose receiver is a callback. Sending the first message of a batch posts a callback
//! that delivers the batch.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem::DropGuard;
use std::rc::Rc;
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::{convert, fmt};

use ae_backend::ApiBackend;

use super::mailbox::{Mailbox, SendError};
use super::{Handle, box_callback};
use crate::event_loop::EventLoop;
use crate::serial::Serial;
use crate::shrink::shrink_if_drained;

/// The reason for a call to a channel's receiver.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DeliveryReason {
    /// The mailbox has become non-empty.
    NewBatch,
    /// The previous call left messages, because the message budget was exhausted or the handler panicked.
    UnfinishedBatch,
    SendersDropped,
}

/// The state that a channel's senders share. Dropping it notifies the receiver.
struct SenderShared<M> {
    mailbox: Arc<Mailbox<M>>,
    notify_receiver: Box<dyn Fn(DeliveryReason) + Send + Sync>,
    /// The loop is not `Send`, so the thread that creates the channel is the one that drains it.
    loop_thread: ThreadId,
}

impl<M> Drop for SenderShared<M> {
    fn drop(&mut self) {
        (self.notify_receiver)(DeliveryReason::SendersDropped);
    }
}

/// Sends messages to a callback from any thread. See [`EventLoop::channel`].
pub struct Sender<M>(Arc<SenderShared<M>>);

impl<M> Sender<M> {
    /// Sends `message`, and blocks while a bounded channel is full. Blocked senders are served in
    /// arrival order, and no later `send` or `try_send` overtakes them.
    ///
    /// # Errors
    /// [`SendError::Closed`] if the loop has been dropped. [`SendError::Full`] if the channel is full
    /// and this is the loop's thread, where blocking would deadlock. The error contains `message`.
    ///
    /// ```
    /// use ae_core::{EventLoop, SendError};
    ///
    /// let mut el = EventLoop::<()>::unbounded()?;
    /// let sender = el.bounded_channel(1, |_, _, _: u32| {});
    /// sender.send(1)?;
    /// assert_eq!(sender.send(2), Err(SendError::Full(2)));
    /// # Ok::<(), ae_core::Error>(())
    /// ```
    pub fn send(&self, message: M) -> Result<(), SendError<M>> {
        let can_block = || thread::current().id() != self.0.loop_thread;
        self.0.mailbox.push(message, can_block, || self.notify_new_batch())
    }

    /// Sends `message` without blocking.
    ///
    /// # Errors
    /// The channel is full, or the loop has been dropped. The error contains `message`.
    pub fn try_send(&self, message: M) -> Result<(), SendError<M>> {
        self.0.mailbox.try_push(message, convert::identity, || self.notify_new_batch())
    }

    fn notify_new_batch(&self) {
        (self.0.notify_receiver)(DeliveryReason::NewBatch);
    }
}

impl<M> Clone for Sender<M> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<M> fmt::Debug for Sender<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").finish_non_exhaustive()
    }
}

type DeliverFn<S, B> = Rc<dyn Fn(&mut EventLoop<S, B>, &mut S, DeliveryReason)>;

/// The loop's side of a channel, with the message type erased.
pub(super) struct ChannelReceiver<S, B: ApiBackend> {
    /// Passes the pending messages to the channel's handler.
    deliver: DeliverFn<S, B>,
    pub(super) close_mailbox: Box<dyn Fn()>,
}

impl<S: 'static, B: ApiBackend> EventLoop<S, B> {
    /// Creates an unbounded channel. `handler` receives each message, in FIFO order.
    ///
    /// Once every [`Sender`] is dropped and every message is handled, the loop drops `handler`.
    ///
    /// ```
    /// let mut el = ae_core::EventLoop::<u64>::unbounded()?;
    /// let sender = el.channel(|el, sum, number: u64| {
    ///     *sum += number;
    ///     if number == 100 {
    ///         el.stop();
    ///     }
    /// });
    /// std::thread::spawn(move || (1..=100).try_for_each(|number| sender.send(number)));
    /// let mut sum = 0;
    /// el.run(&mut sum)?;
    /// assert_eq!(sum, 5050);
    /// # Ok::<(), ae_core::Error>(())
    /// ```
    #[doc(alias = "mpsc", alias = "unbounded_channel")]
    pub fn channel<M: Send + 'static>(
        &mut self,
        handler: impl FnMut(&mut Self, &mut S, M) + 'static,
    ) -> Sender<M> {
        self.bounded_channel(usize::MAX, handler)
    }

    /// As [`channel`](Self::channel), but at most `capacity` messages are queued, in addition to the batch
    /// that the loop is handling. A `capacity` of 0 is treated as 1.
    #[doc(alias = "mpsc", alias = "sync_channel", alias = "backpressure")]
    pub fn bounded_channel<M: Send + 'static>(
        &mut self,
        capacity: usize,
        handler: impl FnMut(&mut Self, &mut S, M) + 'static,
    ) -> Sender<M> {
        let serial = self.serials.allocate();
        let handle = self.handle();
        let mailbox = Arc::new(Mailbox::new(capacity.max(1)));

        let deliver = create_deliver_fn(serial, Arc::clone(&mailbox), handler);
        let receiver_mailbox = Arc::clone(&mailbox);
        let close_mailbox = Box::new(move || receiver_mailbox.close());
        self.remote.channels.insert(serial, ChannelReceiver { deliver, close_mailbox });

        let notify_receiver = Box::new(move |reason| post_delivery(&handle, serial, reason));
        let loop_thread = thread::current().id();
        Sender(Arc::new(SenderShared { mailbox, notify_receiver, loop_thread }))
    }

    fn deliver_messages(&mut self, state: &mut S, serial: Serial, reason: DeliveryReason) {
        if let Some(receiver) = self.remote.channels.get(&serial) {
            Rc::clone(&receiver.deliver)(self, state, reason);
        }
    }
}

/// Returns the closure that passes the messages in `mailbox` to `handler`, for the channel `serial`.
fn create_deliver_fn<S: 'static, B: ApiBackend, M: 'static>(
    serial: Serial,
    mailbox: Arc<Mailbox<M>>,
    handler: impl FnMut(&mut EventLoop<S, B>, &mut S, M) + 'static,
) -> DeliverFn<S, B> {
    let handler = RefCell::new(handler);
    let batch = RefCell::new(VecDeque::new());
    let has_new_batch = Cell::new(false);
    let are_senders_dropped = Cell::new(false);

    Rc::new(move |el, state, reason| {
        match reason {
            DeliveryReason::NewBatch => has_new_batch.set(true),
            DeliveryReason::SendersDropped => are_senders_dropped.set(true),
            DeliveryReason::UnfinishedBatch => {}
        }

        // If this iteration is nested in the handler, the outer call checks both flags when it returns.
        let Ok(mut handler) = handler.try_borrow_mut() else { return };
        let mut batch = batch.borrow_mut();
        if batch.is_empty() && has_new_batch.take() {
            // The delivery of a refill is posted to the back of the queue, so that a sender that is
            // always blocked cannot starve the other posts.
            mailbox.take_all(&mut batch, || {
                post_delivery(&el.handle(), serial, DeliveryReason::NewBatch);
            });
        }

        let mut guard = DropGuard::new((el, batch), |(el, mut batch)| {
            shrink_if_drained(&mut batch);
            if !batch.is_empty() || has_new_batch.get() {
                // Pushed to the front, so that a later `Handle::stop` does not overtake these messages.
                let deliver_remainder = box_callback(move |el, state| {
                    el.deliver_messages(state, serial, DeliveryReason::UnfinishedBatch);
                });
                el.remote.pending_posts.push_front(deliver_remainder);
            } else if are_senders_dropped.get() {
                el.remote.channels.remove(&serial);
            }
        });

        let (el, batch) = &mut *guard;
        while let Some(message) = batch.pop_front() {
            handler(el, state, message);
            if !el.remote.charge_message() {
                break;
            }
        }
    })
}

fn post_delivery<S: 'static, B: ApiBackend>(
    handle: &Handle<S, B>,
    serial: Serial,
    reason: DeliveryReason,
) {
    // The post fails only if the loop has been dropped, and the channel with it.
    _ = handle.post(move |el, state| el.deliver_messages(state, serial, reason));
}

#[cfg(all(test, feature = "native"))]
mod tests {
    use std::thread::JoinHandle;

    use super::*;
    use crate::Flags;

    type SendThread = JoinHandle<Result<(), SendError<usize>>>;

    /// Starts a thread that sends `message` to a full channel, and returns once it is blocked.
    fn spawn_blocked_sender(sender: &Sender<usize>, message: usize) -> SendThread {
        let initial_count = sender.0.mailbox.blocked_sender_count();
        let thread_sender = sender.clone();
        let send_thread = thread::spawn(move || thread_sender.send(message));
        while sender.0.mailbox.blocked_sender_count() == initial_count {
            assert!(!send_thread.is_finished(), "message {message} was sent without blocking");
            thread::yield_now();
        }
        send_thread
    }

    fn run_iteration(el: &mut EventLoop<Vec<usize>>, received: &mut Vec<usize>) {
        el.process_events(received, Flags::FULL_TURN).unwrap();
    }

    #[test]
    fn blocked_senders_are_served_in_arrival_order() {
        for capacity in [1, 3] {
            let mut el = EventLoop::<Vec<usize>>::unbounded().unwrap();
            let sender = el.bounded_channel(capacity, |_, received, index| received.push(index));
            for index in 0..capacity {
                sender.send(index).unwrap();
            }
            let mut send_threads = Vec::new();
            for index in capacity..16 {
                send_threads.push(spawn_blocked_sender(&sender, index));
            }
            let mut received = Vec::new();
            while received.len() < 16 {
                let previous_count = received.len();
                run_iteration(&mut el, &mut received);
                assert!(received.len() - previous_count <= capacity);
            }
            assert_eq!(received, Vec::from_iter(0..16));
            for send_thread in send_threads {
                assert_eq!(send_thread.join().unwrap(), Ok(()));
            }
        }
    }

    #[test]
    fn later_senders_do_not_overtake_a_blocked_sender() {
        let mut el = EventLoop::<Vec<usize>>::unbounded().unwrap();
        let sender = el.bounded_channel(1, |_, received, index| received.push(index));
        sender.send(0).unwrap();
        let first_thread = spawn_blocked_sender(&sender, 1);
        let mut received = Vec::new();
        run_iteration(&mut el, &mut received);

        // The freed slot belongs to the blocked sender, even if its thread has not been scheduled yet.
        assert_eq!(sender.try_send(9), Err(SendError::Full(9)));
        let second_thread = spawn_blocked_sender(&sender, 2);
        while received.len() < 3 {
            run_iteration(&mut el, &mut received);
        }
        assert_eq!(received, [0, 1, 2]);
        assert_eq!(first_thread.join().unwrap(), Ok(()));
        assert_eq!(second_thread.join().unwrap(), Ok(()));
        assert_eq!(sender.try_send(3), Ok(()));
    }

    #[test]
    fn dropping_the_loop_returns_each_blocked_message_to_its_sender() {
        let mut el = EventLoop::<()>::unbounded().unwrap();
        let sender = el.bounded_channel(1, |_, _, _| {});
        sender.send(0).unwrap();
        let send_threads = [1, 2, 3].map(|index| (index, spawn_blocked_sender(&sender, index)));
        drop(el);
        for (index, send_thread) in send_threads {
            assert_eq!(send_thread.join().unwrap(), Err(SendError::Closed(index)));
        }
    }
}
