//! The write half of a stream.

use std::fs::File;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::mem::DropGuard;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, thread};

use ae_net::{Conn, Reason};

#[cfg(feature = "hyper")]
use super::hyper_role::HyperRole;
use crate::context::budget;
use crate::context::interface::LoopHandle;

/// The write half of a stream, from [`Stream::split`](crate::Stream::split). Dropping it sends FIN after all that was
/// written.
pub struct WriteHalf {
    pub(crate) loop_handle: Arc<LoopHandle>,
    pub(crate) conn: Conn,
    #[cfg(feature = "hyper")]
    pub(crate) hyper_role: HyperRole,
}

impl WriteHalf {
    pub(super) fn new(loop_handle: Arc<LoopHandle>, conn: Conn, _is_accepted: bool) -> Self {
        Self {
            loop_handle,
            conn,
            #[cfg(feature = "hyper")]
            hyper_role: HyperRole::new(_is_accepted),
        }
    }

    #[inline]
    pub(crate) fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let len = ready!(self.loop_handle.poll_driver(cx, |driver, cx| {
            #[cfg(feature = "hyper")]
            self.hyper_role.leave_hyper(driver, self.conn);
            driver.poll_write(self.conn, cx, slices)
        }))?;
        budget::charge_bytes(len);
        Poll::Ready(Ok(len))
    }

    #[inline]
    pub(crate) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.loop_handle.poll_driver(cx, |driver, cx| driver.poll_flush(self.conn, cx)))?;
        budget::charge_flush();
        Poll::Ready(Ok(()))
    }

    pub(crate) fn poll_shutdown(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.loop_handle.poll_driver(cx, |driver, cx| driver.poll_shutdown(self.conn, cx))
    }

    /// Fails later writes, which the peer would otherwise parse as the remainder of an incomplete message.
    fn truncate(&self) {
        let conn = self.conn;
        self.loop_handle.run_or_post(move |el| el.driver().truncate(conn));
    }

    /// As [`Stream::write_all`](crate::Stream::write_all).
    ///
    /// # Cancel safety
    /// It is not cancel safe. If it is cancelled after it has written a prefix of `bytes`, later writes fail, and the
    /// peer receives that prefix and then a reset. If it is cancelled while it waits to write the first byte, later
    /// writes succeed, but the connection is reset if this half is dropped next.
    pub fn write_all<'a>(
        &'a mut self,
        mut bytes: &'a [u8],
    ) -> impl Future<Output = io::Result<()>> + 'a {
        let mut guard = DropGuard::new((self, false), |(half, is_partly_written)| {
            if is_partly_written {
                half.truncate();
            }
        });
        poll_fn(move |cx| {
            let (half, is_partly_written) = &mut *guard;
            loop {
                let len = ready!(half.poll_write(cx, &[IoSlice::new(bytes)]))?;
                bytes = &bytes[len..];
                *is_partly_written = !bytes.is_empty();
                if bytes.is_empty() {
                    return Poll::Ready(Ok(()));
                }
            }
        })
    }

    /// As [`Stream::send_file`](crate::Stream::send_file).
    ///
    /// # Cancel safety
    /// It is not cancel safe. If it is cancelled after it has queued the file, the connection is reset. It first
    /// flushes earlier output, and a cancellation during that flush has no effect.
    ///
    /// # Errors
    /// The connection has failed, or `range` is not within `file`.
    pub async fn send_file(
        &mut self,
        file: impl Into<Arc<File>>,
        range: impl RangeBounds<u64>,
    ) -> io::Result<()> {
        // Until the earlier output has been written, a cancellation has nothing to undo.
        self.flush().await?;
        self.loop_handle.with(|el| {
            let driver = el.driver();
            if driver.send_file(self.conn, file.into(), range) {
                Ok(())
            } else {
                Err(driver.get_write_error(self.conn))
            }
        })??;
        let mut guard = DropGuard::new(self, |half| half.truncate());
        let result = guard.flush().await;
        DropGuard::dismiss(guard);
        result
    }

    /// As [`Stream::flush`](crate::Stream::flush).
    ///
    /// # Cancel safety
    /// It is cancel safe: the output stays queued, and the loop continues to send it.
    pub fn flush(&mut self) -> impl Future<Output = io::Result<()>> {
        poll_fn(|cx| self.poll_flush(cx))
    }

    /// As [`Stream::close_write`](crate::Stream::close_write).
    ///
    /// # Cancel safety
    /// It is cancel safe: a half-close that has started completes without the future, and another call waits for it.
    #[doc(alias = "shutdown", alias = "shutdown_write", alias = "half-close", alias = "half_close")]
    pub fn close_write(&mut self) -> impl Future<Output = io::Result<()>> {
        poll_fn(|cx| self.poll_shutdown(cx))
    }

    /// As [`Stream::abort`](crate::Stream::abort).
    pub fn abort(self) {
        let conn = self.conn;
        self.loop_handle.run_or_post(move |el| el.driver().abort(conn, Reason::Aborted));
    }
}

impl Drop for WriteHalf {
    fn drop(&mut self) {
        let conn = self.conn;
        #[cfg(feature = "hyper")]
        if self.hyper_role.has_moved_to_other_task() {
            _ = self.loop_handle.with(|el| self.hyper_role.leave_hyper(el.driver(), conn));
        }
        let is_panicking = thread::panicking();
        self.loop_handle.run_or_post(move |el| {
            let driver = el.driver();
            if is_panicking {
                driver.abort(conn, Reason::Panicked);
            }
            driver.drop_write_half(conn);
        });
    }
}

impl fmt::Debug for WriteHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WriteHalf").field(&self.conn).finish()
    }
}
