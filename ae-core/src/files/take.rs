//! Returns ownership of a registered file to the application.

use std::rc::Rc;

use ae_backend::ApiBackend;

use super::registration::{FileId, IoAndData, Registration};
use super::table::FileTable;
use crate::error::{Error, Result};
use crate::event_loop::EventLoop;

type SharedFile<S, B> = Rc<dyn Registration<S, B>>;
type TakeCallback<S, B> = Box<dyn FnOnce(&mut EventLoop<S, B>, &mut S, SharedFile<S, B>)>;

/// A file that has been removed from the table, but that its running handler may still borrow.
pub(super) struct PendingTake<S, B: ApiBackend> {
    file: SharedFile<S, B>,
    callback: TakeCallback<S, B>,
}

fn is_borrowed<S, B: ApiBackend>(file: &SharedFile<S, B>) -> bool {
    Rc::strong_count(file) > 1
}

fn unwrap_file<S, B: ApiBackend, T: 'static, D: 'static>(file: SharedFile<S, B>) -> (T, D) {
    let erased = file.into_io_and_data().expect("no handler borrows the file");
    let IoAndData::<T, D> { io, data } =
        *erased.downcast().expect("the type parameters of a FileId match its file");
    (io, data.into_inner())
}

impl<S, B: ApiBackend> FileTable<S, B> {
    /// Returns `true` if a pending take can complete, because no handler borrows its file.
    pub(crate) fn has_ready_take(&self) -> bool {
        // Fast path: this runs in every iteration, and the queue is almost always empty.
        !self.pending_takes.is_empty()
            && self.pending_takes.iter().any(|take| !is_borrowed(&take.file))
    }
}

impl<S, B: ApiBackend> EventLoop<S, B> {
    /// Deregisters a file and returns it, still open, with its data.
    ///
    /// # Errors
    /// [`Error::DeadId`] if `id` is stale. [`Error::InUse`] if the file's handler is running; use
    /// [`take_file_then`](Self::take_file_then) there.
    #[doc(alias = "deregister")]
    pub fn take_file<T: 'static, D: 'static>(&mut self, id: FileId<T, D>) -> Result<(T, D)> {
        if self.files.get(id.key).is_some_and(|slot| is_borrowed(&slot.file)) {
            return Err(Error::InUse { fd: id.fd() });
        }

        let slot = self.files.remove(id.key).ok_or(Error::DeadId)?;
        Ok(unwrap_file(slot.file))
    }

    /// Deregisters a file immediately, and passes it with its data to `callback` once no handler borrows
    /// it: at the end of this iteration, or else before the next sleep.
    ///
    /// ```
    /// use std::os::unix::net::UnixStream;
    /// use std::sync::mpsc;
    ///
    /// use ae_core::{EventLoop, Mask};
    ///
    /// let (socket, _peer) = UnixStream::pair()?;
    /// let (mut sender, receiver) = mpsc::channel();
    /// let mut el = EventLoop::<mpsc::Sender<UnixStream>>::unbounded()?;
    /// el.create_file_event(socket, Mask::WRITABLE, |el, _, event| {
    ///     el.take_file_then(event.id, |_, sender, socket, ()| sender.send(socket).unwrap()).unwrap();
    ///     el.stop();
    /// })?;
    /// el.run(&mut sender)?;
    /// drop(sender);
    /// assert!(receiver.recv().is_ok());
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::DeadId`] if `id` is stale.
    pub fn take_file_then<T: 'static, D: 'static>(
        &mut self,
        id: FileId<T, D>,
        callback: impl FnOnce(&mut Self, &mut S, T, D) + 'static,
    ) -> Result<()> {
        let file = self.files.remove(id.key).ok_or(Error::DeadId)?.file;
        let callback: TakeCallback<S, B> = Box::new(|el, state, file| {
            let (io, data) = unwrap_file(file);
            callback(el, state, io, data);
        });
        self.files.pending_takes.push_back(PendingTake { file, callback });
        Ok(())
    }

    #[cold]
    pub(crate) fn complete_pending_takes(&mut self, state: &mut S) {
        for _ in 0..self.files.pending_takes.len() {
            match self.files.pending_takes.pop_front() {
                Some(take) if is_borrowed(&take.file) => self.files.pending_takes.push_back(take),
                Some(PendingTake { file, callback }) => callback(self, state, file),
                None => break,
            }
        }
    }
}
