//! Readiness notifications for any fd.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard};

use ae_core::{FileId, Mask};
use event_listener::Event;

use crate::context::current;
use crate::context::interface::{AnyFd, LoopHandle};

/// Takes ownership of `io` and registers it with the loop. It is a pipe, a device or any other non-blocking fd.
///
/// ```
/// use std::io::{Read, Write};
///
/// ae_async::run(async {
///     let (socket, mut peer) = std::os::unix::net::UnixStream::pair()?;
///     socket.set_nonblocking(true)?;
///     let watch = ae_async::watch_file(socket)?;
///     peer.write_all(b"!")?;
///
///     let mut buffer = [0];
///     watch.read_with(|mut socket| socket.read(&mut buffer)).await
/// })?;
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// # Errors
/// The loop cannot register the fd, or this is called outside a task.
pub fn watch_file<T: AsFd + 'static>(io: T) -> io::Result<FileWatch<T>> {
    let io = Arc::new(io);
    let readiness = Arc::new(Readiness::default());
    let shared_readiness = Arc::clone(&readiness);
    let on_ready = Box::new(move |result| shared_readiness.notify_waiters(result));
    let (loop_handle, id) =
        current::open_resource(|el| el.watch_file(Arc::<T>::clone(&io), on_ready))?;
    Ok(FileWatch { loop_handle, id, io, readiness })
}

/// An fd that is registered by [`watch_file`]. Dropping it closes the fd. Its futures fail outside the tasks of its
/// loop.
#[derive(Debug)]
#[doc(alias = "AsyncFd")]
pub struct FileWatch<T> {
    loop_handle: Arc<LoopHandle>,
    id: FileId<AnyFd>,
    io: Arc<T>,
    readiness: Arc<Readiness>,
}

#[derive(Debug, Default)]
struct Readiness {
    readable: Event,
    writable: Event,
    /// The error with which the backend has stopped watching the fd, if the last notification was an error.
    watch_error: Mutex<Option<(ErrorKind, String)>>,
}

impl Readiness {
    fn lock_watch_error(&self) -> MutexGuard<'_, Option<(ErrorKind, String)>> {
        self.watch_error.lock().expect("no code panics while it holds `watch_error`")
    }

    /// Wakes the waiters of each direction in `result`, or of both directions if it is an error.
    fn notify_waiters(&self, result: io::Result<Mask>) {
        *self.lock_watch_error() =
            result.as_ref().err().map(|error| (error.kind(), error.to_string()));

        let ready = result.unwrap_or(Mask::BOTH);
        if ready.contains(Mask::READABLE) {
            self.readable.notify(usize::MAX);
        }
        if ready.contains(Mask::WRITABLE) {
            self.writable.notify(usize::MAX);
        }
    }
}

impl<T> FileWatch<T> {
    /// Returns the I/O object that was passed to [`watch_file`].
    #[must_use]
    pub fn get_ref(&self) -> &T {
        &self.io
    }

    /// Waits until a read would not block.
    ///
    /// # Cancel safety
    /// It is cancel safe: readiness is level-triggered, so a later call observes it.
    ///
    /// # Errors
    /// The system cannot watch the fd.
    pub async fn readable(&self) -> io::Result<()> {
        self.wait_until_ready(Mask::READABLE).await
    }

    /// Waits until a write would not block.
    ///
    /// # Cancel safety
    /// It is cancel safe: readiness is level-triggered, so a later call observes it.
    ///
    /// # Errors
    /// The system cannot watch the fd.
    pub async fn writable(&self) -> io::Result<()> {
        self.wait_until_ready(Mask::WRITABLE).await
    }

    /// Calls `read` until its result is not `WouldBlock`, and waits for readability between the calls.
    ///
    /// # Cancel safety
    /// If it is cancelled, every call of `read` has returned `WouldBlock`. It is cancel safe if those consume no input.
    ///
    /// # Errors
    /// Any other error of `read`, or as [`readable`](Self::readable).
    pub async fn read_with<R>(&self, read: impl FnMut(&T) -> io::Result<R>) -> io::Result<R> {
        self.retry_io(Mask::READABLE, read).await
    }

    /// Calls `write` until its result is not `WouldBlock`, and waits for writability between the calls.
    ///
    /// # Cancel safety
    /// If it is cancelled, every call of `write` has returned `WouldBlock`. It is cancel safe if those write nothing.
    ///
    /// # Errors
    /// Any other error of `write`, or as [`writable`](Self::writable).
    pub async fn write_with<R>(&self, write: impl FnMut(&T) -> io::Result<R>) -> io::Result<R> {
        self.retry_io(Mask::WRITABLE, write).await
    }

    async fn wait_until_ready(&self, direction: Mask) -> io::Result<()> {
        self.loop_handle.with(|el| el.add_file_interest(self.id, direction))??;

        let readiness = &self.readiness;
        let event =
            if direction == Mask::WRITABLE { &readiness.writable } else { &readiness.readable };
        event.listen().await;

        match readiness.lock_watch_error().clone() {
            Some((kind, message)) => Err(io::Error::new(kind, message)),
            None => Ok(()),
        }
    }

    async fn retry_io<R>(
        &self,
        direction: Mask,
        mut operation: impl FnMut(&T) -> io::Result<R>,
    ) -> io::Result<R> {
        let retry_loop = async {
            loop {
                match operation(&self.io) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {
                        self.wait_until_ready(direction).await?;
                    }
                    result => return result,
                }
            }
        };
        self.loop_handle.wait_for(retry_loop).await?
    }
}

impl<T> Drop for FileWatch<T> {
    fn drop(&mut self) {
        let id = self.id;
        self.loop_handle.run_or_post(move |el| el.close_file(id));
    }
}
