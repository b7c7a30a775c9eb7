//! An async connection.

use std::fs::File;
use std::io;
use std::ops::RangeBounds;
use std::sync::Arc;

use ae_net::{Address, Conn, ShutdownPolicy};

use super::read::ReadHalf;
use super::write::WriteHalf;
use crate::context::interface::LoopHandle;

/// A TCP, Unix or TLS connection, which behaves as a socket does.
///
/// Dropping it sends FIN after all that was written. If its last write was interrupted, the peer sees a reset
/// instead. Under TLS, only [`close_write`](Self::close_write) sends `close_notify`.
///
/// It is `Send`, but works only in the tasks of its own loop, and fails with
/// [`LoopAccessError`](crate::LoopAccessError) elsewhere. It implements the I/O traits of futures-io, and those of
/// tokio and hyper with the features of those names.
///
/// ```
/// ae_async::run(async {
///     let listener = ae_async::listen("127.0.0.1:0")?;
///     let mut client = ae_async::connect(listener.address()).await?;
///     client.write_all(b"hello\n").await?;
///
///     let mut line = String::new();
///     listener.accept().await?.read_line(&mut line).await?;
///     assert_eq!(line, "hello\n");
///     std::io::Result::Ok(())
/// })?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
#[doc(alias = "TcpStream", alias = "UnixStream", alias = "TlsStream")]
pub struct Stream {
    pub(crate) reader: ReadHalf,
    pub(crate) writer: WriteHalf,
}

impl Stream {
    pub(super) fn new_accepted(loop_handle: Arc<LoopHandle>, conn: Conn) -> Self {
        Self::new(loop_handle, conn, true)
    }

    pub(super) fn new_outbound(loop_handle: Arc<LoopHandle>, conn: Conn) -> Self {
        Self::new(loop_handle, conn, false)
    }

    fn new(loop_handle: Arc<LoopHandle>, conn: Conn, is_accepted: bool) -> Self {
        Self {
            reader: ReadHalf::new(Arc::clone(&loop_handle), conn),
            writer: WriteHalf::new(loop_handle, conn, is_accepted),
        }
    }

    /// Waits for input, reads it into `buffer`, and returns its length. Zero means EOF.
    ///
    /// # Cancel safety
    /// It is cancel safe: a cancelled call has read nothing.
    ///
    /// # Errors
    /// The connection has failed or exceeded a limit, or a shutdown has begun. Input that has arrived is returned
    /// before any error.
    pub fn read<'a>(
        &'a mut self,
        buffer: &'a mut [u8],
    ) -> impl Future<Output = io::Result<usize>> + 'a {
        self.reader.read(buffer)
    }

    /// Reads exactly `buffer.len()` bytes into `buffer`.
    ///
    /// # Cancel safety
    /// It is cancel safe: after a call that is cancelled or fails, the next read returns the same bytes.
    ///
    /// # Errors
    /// As [`read`](Self::read), or EOF comes before `buffer` is full.
    pub fn read_exact<'a>(
        &'a mut self,
        buffer: &'a mut [u8],
    ) -> impl Future<Output = io::Result<()>> + 'a {
        self.reader.read_exact(buffer)
    }

    /// Appends the next line with its `\n`, or the remaining input at EOF, to `line`, and returns its length.
    ///
    /// # Cancel safety
    /// It is cancel safe: a cancelled call has consumed nothing, and has not changed `line`.
    ///
    /// # Errors
    /// As [`read`](Self::read). A line longer than `input_limit` closes the connection, and one that is not UTF-8
    /// is left unread.
    pub fn read_line<'a>(
        &'a mut self,
        line: &'a mut String,
    ) -> impl Future<Output = io::Result<usize>> + 'a {
        self.reader.read_line(line)
    }

    /// Writes all of `bytes`, and waits while the socket is full. Small writes are coalesced, and reach the kernel
    /// at a [`flush`](Self::flush) or before the loop sleeps.
    ///
    /// # Cancel safety
    /// It is not cancel safe. If it is cancelled after it has written a prefix of `bytes`, later writes fail, and the
    /// peer receives that prefix and then a reset. If it is cancelled while it waits to write the first byte, later
    /// writes succeed, but the connection is reset if the stream is dropped next.
    ///
    /// # Errors
    /// The connection has failed, or has been closed for writing.
    pub fn write_all<'a>(
        &'a mut self,
        bytes: &'a [u8],
    ) -> impl Future<Output = io::Result<()>> + 'a {
        self.writer.write_all(bytes)
    }

    /// Sends a `range` of `file` as [`Net::send_file`](ae_net::Net::send_file) does, and flushes.
    ///
    /// # Cancel safety
    /// It is not cancel safe. If it is cancelled after it has queued the file, the connection is reset. It first
    /// flushes earlier output, and a cancellation during that flush has no effect.
    ///
    /// # Errors
    /// As [`flush`](Self::flush), or `range` is not within `file`.
    pub async fn send_file(
        &mut self,
        file: impl Into<Arc<File>>,
        range: impl RangeBounds<u64>,
    ) -> io::Result<()> {
        self.writer.send_file(file, range).await
    }

    /// Waits until the kernel has accepted all that was written.
    ///
    /// # Cancel safety
    /// It is cancel safe: the output stays queued, and the loop continues to send it.
    ///
    /// # Errors
    /// The connection has failed first.
    pub fn flush(&mut self) -> impl Future<Output = io::Result<()>> {
        self.writer.flush()
    }

    /// Half-closes the stream, and waits until the kernel has accepted all output, `close_notify` and FIN. Reading
    /// continues.
    ///
    /// # Cancel safety
    /// It is cancel safe: a half-close that has started completes without the future, and another call waits for it.
    ///
    /// # Errors
    /// As [`flush`](Self::flush).
    #[doc(alias = "shutdown", alias = "shutdown_write", alias = "half-close", alias = "half_close")]
    pub fn close_write(&mut self) -> impl Future<Output = io::Result<()>> {
        self.writer.close_write()
    }

    /// Discards the queued output and resets the connection, as a panic of its task does too.
    #[doc(alias = "reset")]
    pub fn abort(self) {
        self.writer.abort();
    }

    /// Splits the stream into halves that two tasks can own. The connection closes when both are dropped.
    #[must_use]
    #[doc(alias = "into_split")]
    pub fn split(self) -> (ReadHalf, WriteHalf) {
        (self.reader, self.writer)
    }

    /// Keeps a [`shutdown`](crate::shutdown) from failing its reads. Drop it before the shutdown's deadline.
    pub fn keep_reading_during_shutdown(&self) {
        let conn = self.conn();
        self.reader.loop_handle.run_or_post(move |el| {
            el.driver().set_shutdown_policy(conn, ShutdownPolicy::KeepReading)
        });
    }

    /// Returns the peer's address, or `None` if the system does not have it or the loop is not accessible.
    #[must_use]
    #[doc(alias = "peer_addr", alias = "getpeername")]
    pub fn peer_address(&self) -> Option<Address> {
        self.reader.loop_handle.with(|el| el.driver().peer_address(self.conn())).ok().flatten()
    }

    /// Returns the connection's id, with which callbacks and [`Task::with`](crate::Task::with) can send to it, set its
    /// idle timeout, or inspect its socket and its TLS session.
    #[must_use]
    #[doc(alias = "set_nodelay", alias = "nodelay", alias = "nagle", alias = "TCP_NODELAY")]
    pub fn conn(&self) -> Conn {
        self.reader.conn
    }
}
