//! The read half of a stream.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::mem::DropGuard;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, str};

use ae_net::system::ReadBuffer;
use ae_net::{Conn, Driver, InputChunk, ShutdownPolicy};

use crate::context::budget;
use crate::context::interface::LoopHandle;

/// The read half of a stream, from [`Stream::split`](crate::Stream::split).
pub struct ReadHalf {
    pub(crate) loop_handle: Arc<LoopHandle>,
    pub(crate) conn: Conn,
    /// The connection's input buffer, while the caller of `poll_fill_buf` may refer to it. It is never empty.
    chunk: Option<InputChunk>,
}

impl ReadHalf {
    pub(super) fn new(loop_handle: Arc<LoopHandle>, conn: Conn) -> Self {
        Self { loop_handle, conn, chunk: None }
    }

    /// Polls `operation` with all unread input back in the connection.
    #[inline]
    pub(crate) fn poll_driver<T>(
        &mut self,
        cx: &mut Context<'_>,
        operation: impl FnOnce(&mut Driver, Conn, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        self.loop_handle.poll_driver(cx, |driver, cx| {
            if let Some(chunk) = self.chunk.take() {
                driver.return_input(self.conn, chunk);
            }
            operation(driver, self.conn, cx)
        })
    }

    pub(super) fn take_chunk(&mut self) -> Option<InputChunk> {
        self.chunk.take()
    }

    #[inline]
    pub(crate) fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuffer<'_>,
        policy: ShutdownPolicy,
    ) -> Poll<io::Result<usize>> {
        let len = ready!(self.poll_driver(cx, |driver, conn, cx| {
            apply_policy(driver, conn, policy);
            driver.poll_read(conn, cx, buffer)
        }))?;
        budget::charge_bytes(len);
        Poll::Ready(Ok(len))
    }

    /// Returns the buffered input, which is empty only at EOF.
    #[inline]
    pub(crate) fn poll_fill_buf(
        &mut self,
        cx: &mut Context<'_>,
        policy: ShutdownPolicy,
    ) -> Poll<io::Result<&[u8]>> {
        if self.chunk.is_some() {
            ready!(budget::poll_with_budget(cx, |_| Poll::Ready(())));
        } else {
            self.chunk = ready!(self.poll_driver(cx, |driver, conn, cx| {
                apply_policy(driver, conn, policy);
                ready!(driver.poll_fill_buf(conn, cx, 0))?;
                Poll::Ready(Ok(driver.take_input(conn)))
            }))?;
        }
        Poll::Ready(Ok(self.chunk.as_deref().unwrap_or_default()))
    }

    #[inline]
    pub(crate) fn consume(&mut self, len: usize) {
        let Some(chunk) = &mut self.chunk else { return };
        chunk.consume(len);
        budget::charge_bytes(len);
        if let Some(chunk) = self.chunk.take_if(|chunk| chunk.is_empty()) {
            // Outside the loop's tasks, the buffer is freed instead of being pooled.
            _ = self.loop_handle.with(|el| el.driver().return_input(self.conn, chunk));
        }
    }

    fn cancel_read(&self) {
        // Not posted, since it could then cancel a later read.
        _ = self.loop_handle.with(|el| el.driver().cancel_read(self.conn));
    }

    /// Returns a future of `poll` that, if it is dropped while pending, stops the stream's read timeouts.
    #[inline]
    fn read_with<T>(
        &mut self,
        mut poll: impl FnMut(&mut Self, &mut Context<'_>) -> Poll<T>,
    ) -> impl Future<Output = T> {
        let mut guard = DropGuard::new((self, false), |(half, is_pending)| {
            if is_pending {
                half.cancel_read();
            }
        });
        poll_fn(move |cx| {
            let (half, is_pending) = &mut *guard;
            let result = poll(half, cx);
            *is_pending = result.is_pending();
            result
        })
    }

    /// As [`Stream::read`](crate::Stream::read).
    ///
    /// # Cancel safety
    /// It is cancel safe: a cancelled call has read nothing.
    pub fn read<'a>(
        &'a mut self,
        buffer: &'a mut [u8],
    ) -> impl Future<Output = io::Result<usize>> + 'a {
        self.read_with(move |half, cx| {
            half.poll_read(cx, &mut ReadBuffer::new(buffer, 0), ShutdownPolicy::FailIdleReads)
        })
    }

    /// As [`Stream::read_exact`](crate::Stream::read_exact).
    ///
    /// # Cancel safety
    /// It is cancel safe: after a call that is cancelled or fails, the next read returns the same bytes.
    pub fn read_exact<'a>(
        &'a mut self,
        buffer: &'a mut [u8],
    ) -> impl Future<Output = io::Result<()>> + 'a {
        let mut read = ExactRead { half: self, buffer, filled_len: 0, is_pending: false };
        poll_fn(move |cx| {
            let result = read.poll_fill(cx);
            read.is_pending = result.is_pending();
            result
        })
    }

    /// As [`Stream::read_line`](crate::Stream::read_line).
    ///
    /// # Cancel safety
    /// It is cancel safe: a cancelled call has consumed nothing, and has not changed `line`.
    pub fn read_line<'a>(
        &'a mut self,
        line: &'a mut String,
    ) -> impl Future<Output = io::Result<usize>> + 'a {
        let mut searched_len = 0;
        self.read_with(move |half, cx| {
            half.poll_driver(cx, |driver, conn, cx| {
                poll_line(driver, conn, cx, &mut searched_len, line)
            })
        })
    }
}

#[inline]
fn apply_policy(driver: &mut Driver, conn: Conn, policy: ShutdownPolicy) {
    if policy != ShutdownPolicy::default() {
        driver.set_shutdown_policy(conn, policy);
    }
}

/// Consumes nothing until the whole line has arrived. The first `searched_len` bytes hold no newline.
fn poll_line(
    driver: &mut Driver,
    conn: Conn,
    cx: &mut Context<'_>,
    searched_len: &mut usize,
    line: &mut String,
) -> Poll<io::Result<usize>> {
    loop {
        let input = ready!(driver.poll_fill_buf(conn, cx, *searched_len))?;
        let new_input = input.get(*searched_len..).unwrap_or_default();
        let len = match memchr::memchr(b'\n', new_input) {
            Some(offset) => *searched_len + offset + 1,
            None if new_input.is_empty() => input.len(),
            None => {
                *searched_len = input.len();
                continue;
            }
        };
        let text = str::from_utf8(&input[..len])
            .map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
        line.push_str(text);
        driver.consume(conn, len);
        budget::charge_bytes(len);
        return Poll::Ready(Ok(len));
    }
}

/// The state of `read_exact`. It reads directly into `buffer`, and copies the bytes back to the stream only if it is
/// cancelled or fails.
struct ExactRead<'a> {
    half: &'a mut ReadHalf,
    buffer: &'a mut [u8],
    filled_len: usize,
    is_pending: bool,
}

impl ExactRead<'_> {
    #[inline]
    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            let mut buffer = ReadBuffer::new(self.buffer, self.filled_len);
            let len = ready!(self.half.poll_read(cx, &mut buffer, ShutdownPolicy::FailIdleReads))?;
            self.filled_len += len;
            if self.filled_len == self.buffer.len() {
                self.filled_len = 0;
                return Poll::Ready(Ok(()));
            }
            if len == 0 {
                let message = format!(
                    "unexpected EOF after {} of {} bytes",
                    self.filled_len,
                    self.buffer.len()
                );
                return Poll::Ready(Err(io::Error::new(ErrorKind::UnexpectedEof, message)));
            }
        }
    }
}

impl Drop for ExactRead<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.filled_len > 0 {
            self.half.chunk = Some(InputChunk::from(&self.buffer[..self.filled_len]));
        }
        if self.is_pending {
            self.half.cancel_read();
        }
    }
}

impl Drop for ReadHalf {
    fn drop(&mut self) {
        let conn = self.conn;
        self.loop_handle.run_or_post(move |el| el.driver().drop_read_half(conn));
    }
}

impl fmt::Debug for ReadHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReadHalf").field(&self.conn).finish()
    }
}
