//! The queue through which wakers and other `Send` values reach the engine.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use crate::network::{SocketId, TableId};
use crate::process::lock;

#[derive(Debug)]
pub(crate) enum Notification {
    /// Something has been posted to the loop that owns this socket table.
    LoopWoken(TableId),
    /// No worker will attach this accepted socket.
    SocketDropped(SocketId),
}

#[derive(Default)]
pub(crate) struct NotificationQueue {
    /// Saves each step of the simulation from taking the lock.
    has_notifications: AtomicBool,
    notifications: Mutex<Vec<Notification>>,
}

impl NotificationQueue {
    pub(crate) fn push(&self, notification: Notification) {
        lock(&self.notifications).push(notification);
        self.has_notifications.store(true, Ordering::Release);
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        !self.has_notifications.load(Ordering::Acquire)
    }

    pub(crate) fn take_all(&self) -> Vec<Notification> {
        self.has_notifications.store(false, Ordering::Release);
        mem::take(&mut lock(&self.notifications))
    }

    pub(crate) fn create_waker(self: &Arc<Self>, table: TableId) -> Waker {
        Arc::new(LoopWaker { notification_queue: Arc::clone(self), table }).into()
    }
}

struct LoopWaker {
    notification_queue: Arc<NotificationQueue>,
    table: TableId,
}

impl Wake for LoopWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.notification_queue.push(Notification::LoopWoken(self.table));
    }
}
