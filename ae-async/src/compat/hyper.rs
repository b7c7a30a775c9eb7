//! hyper's runtime traits: its executor, timer and I/O.

use std::io::{IoSlice, Result};
use std::mem::DropGuard;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use ae_net::system::ReadBuffer;
use hyper::rt::{self, ReadBufCursor};

use crate::context::{budget, current};
use crate::net::Stream;
use crate::net::hyper_role::{self, HyperRole};
use crate::task::spawn;
use crate::time::{Sleep, sleep, sleep_until};

/// hyper's executor and timer, on the loop of the task that uses them. A [`Stream`] needs no I/O adapter.
///
/// ```
/// use ae_async::Hyper;
///
/// let mut http2 = hyper::server::conn::http2::Builder::new(Hyper);
/// http2.timer(Hyper);
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Hyper;

impl<F: Future<Output: 'static> + 'static> rt::Executor<F> for Hyper {
    fn execute(&self, future: F) {
        let Some((conn, HyperRole::Http2Server { .. })) = hyper_role::get_served_stream() else {
            spawn(future);
            return;
        };
        // The stream is not idle while one of its requests is being handled.
        let deferred_reply = current::with_loop(|el| {
            el.driver().defer_reply(conn);
            DropGuard::new(Arc::clone(el.loop_handle()), move |loop_handle| {
                loop_handle.run_or_post(move |el| el.driver().complete_reply(conn));
            })
        });
        spawn(async move {
            let _deferred_reply = deferred_reply;
            future.await
        });
    }
}

impl rt::Timer for Hyper {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn rt::Sleep>> {
        Box::pin(sleep(duration))
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn rt::Sleep>> {
        // A server starts this timer when it waits for a request's head, and so has completed the last response.
        if let Some((conn, _)) = hyper_role::get_served_stream() {
            _ = current::with_loop(|el| el.driver().set_needs_explicit_close(conn, false));
        }
        Box::pin(sleep_until(deadline.into()))
    }

    fn now(&self) -> Instant {
        // HTTP/2 reads the clock on whichever thread polls a body.
        current::with_loop(|el| el.read_clock().into()).unwrap_or_else(|_| Instant::now())
    }
}

impl rt::Sleep for Sleep {}

impl rt::Read for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut cursor: ReadBufCursor<'_>,
    ) -> Poll<Result<()>> {
        let Self { reader, writer } = self.get_mut();
        // SAFETY: a `ReadBuffer` never de-initialises a byte.
        let mut buffer = ReadBuffer::uninit(unsafe { cursor.as_mut() });
        let len = ready!(reader.poll_driver(cx, |driver, conn, cx| {
            writer.hyper_role.begin_read(driver, conn, buffer.remaining());
            let len = ready!(driver.poll_read(conn, cx, &mut buffer))?;
            if len > 0 {
                writer.hyper_role.record_input(driver, conn);
            }
            Poll::Ready(Ok(len))
        }))?;
        // SAFETY: the read has initialised `len` bytes at the cursor.
        unsafe { cursor.advance(len) };
        budget::charge_bytes(len);
        Poll::Ready(Ok(()))
    }
}

impl rt::Write for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<Result<usize>> {
        let writer = &mut self.get_mut().writer;
        let len = ready!(writer.loop_handle.poll_driver(cx, |driver, cx| {
            writer.hyper_role.begin_write(driver, writer.conn);
            driver.poll_write(writer.conn, cx, slices)
        }))?;
        budget::charge_bytes(len);
        Poll::Ready(Ok(len))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let writer = &mut self.get_mut().writer;
        writer.loop_handle.poll_driver(cx, |driver, cx| {
            writer.hyper_role.begin_operation(driver, writer.conn);
            driver.poll_flush(writer.conn, cx)
        })
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.get_mut().writer.poll_shutdown(cx)
    }
}
