//! The pull interface, through which tasks read and write the connections of a stream service.

use std::io::{self, ErrorKind, IoSlice};
use std::iter;
use std::ops::Deref;
use std::sync::Arc;
use std::task::{Context, Poll};

use smallvec::SmallVec;

use super::connection_table::{Conn, ConnectionEntry, ConnectionTable};
use super::counters::Counters;
use super::read::read_once;
use super::state::Driver;
use super::write::apply_write_state;
use crate::connection::{
    BufferManager, Connection, InputBuffer, MIN_BULK_LEN, ReadStep, Reason, ShutdownPolicy,
    WriteStep,
};
use crate::system::{ReadBuffer, ReadRequest, System};

/// The maximum number of a task's slices in one direct write.
const MAX_DIRECT_SLICES: usize = 128;

/// A stream's input buffer while its task holds it. See [`Driver::take_input`].
#[derive(Debug)]
pub struct InputChunk(Box<InputBuffer>);

impl InputChunk {
    /// Drops up to `count` bytes from the front.
    #[inline]
    pub fn consume(&mut self, count: usize) {
        self.0.consume(count.min(self.0.len()));
    }
}

/// For a read that is cancelled after it has consumed `bytes`, and has to return them.
impl From<&[u8]> for InputChunk {
    fn from(bytes: &[u8]) -> Self {
        let mut buffer = InputBuffer::default();
        buffer.push_front(bytes);
        Self(Box::new(buffer))
    }
}

impl Deref for InputChunk {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// Returns the entry of a stream, and marks it for the next flush.
#[inline]
fn get_stream(connections: &mut ConnectionTable, conn: Conn) -> io::Result<&mut ConnectionEntry> {
    match connections.mark_changed(conn) {
        Some(entry) if entry.connection.has_stream_state() => Ok(entry),
        _ => Err(new_stale_stream_error(conn)),
    }
}

#[cold]
fn new_stale_stream_error(conn: Conn) -> io::Error {
    io::Error::new(ErrorKind::NotConnected, format!("{conn:?} is not a stream of this loop"))
}

impl Driver {
    /// Has no effect if `conn` is not a stream.
    #[inline]
    fn update_stream<R>(
        &mut self,
        conn: Conn,
        change: impl FnOnce(&mut Connection, &mut BufferManager) -> R,
    ) -> Option<R> {
        let entry = self
            .connections
            .mark_changed(conn)
            .filter(|entry| entry.connection.has_stream_state())?;
        Some(change(&mut entry.connection, &mut self.buffers))
    }

    /// Completes once the stream has connected and has completed any TLS handshake.
    pub fn poll_open(&mut self, conn: Conn, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        get_stream(&mut self.connections, conn)?.connection.poll_open(cx.waker())
    }

    /// Completes with the reason once a [relayed](Self::relay) stream has closed.
    pub fn poll_closed(
        &mut self,
        conn: Conn,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<Arc<Reason>>> {
        get_stream(&mut self.connections, conn)?.connection.poll_closed(cx.waker()).map(Ok)
    }

    /// Appends input to `buffer`, and returns its length, which is 0 at EOF. Received bytes precede any error.
    ///
    /// If nothing is buffered, a large read goes directly from the system to `buffer`. A `buffer` that is partly
    /// filled counts as an incomplete message, so a shutdown does not fail the read.
    #[inline]
    pub fn poll_read(
        &mut self,
        conn: Conn,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuffer<'_>,
    ) -> Poll<io::Result<usize>> {
        let entry = get_stream(&mut self.connections, conn)?;
        let max_len = buffer.remaining();
        if max_len == 0 {
            return Poll::Ready(Ok(0));
        }
        let is_in_message = buffer.filled_len() > 0;
        let system = &mut *self.sockets.system;
        let buffers = &mut self.buffers;
        let mut has_read_socket = false;
        loop {
            match entry.connection.get_read_step(
                0,
                is_in_message,
                has_read_socket,
                cx.waker(),
                buffers,
            ) {
                ReadStep::UseBuffer => {
                    let input = entry.connection.buffered_input();
                    let len = input.len().min(max_len);
                    buffer.put_slice(&input[..len]);
                    entry.connection.consume(len, buffers);
                    return Poll::Ready(Ok(len));
                }
                ReadStep::ReadSocket => match entry.socket() {
                    Some(socket) if entry.connection.reads_directly(max_len) => {
                        let result = buffer.fill_with(|buffer| system.read(socket, buffer));
                        let len = *result.as_ref().unwrap_or(&0);
                        self.counters.bytes_received += len as u64;
                        entry.connection.handle_direct_read(max_len, result, buffers);
                        if len > 0 {
                            return Poll::Ready(Ok(len));
                        }
                    }
                    _ => fill_input_buffer(system, entry, buffers, &mut self.counters),
                },
                ReadStep::Eof => return Poll::Ready(Ok(0)),
                ReadStep::Fail(error) => return Poll::Ready(Err(error)),
                ReadStep::Wait => return Poll::Pending,
            }
            has_read_socket = true;
        }
    }

    /// Returns all buffered input once there are more than `known_len` bytes, or at EOF. Nothing is consumed.
    ///
    /// A `known_len` above 0 is an incomplete message. One that reaches the input limit closes the connection.
    #[inline]
    pub fn poll_fill_buf(
        &mut self,
        conn: Conn,
        cx: &mut Context<'_>,
        known_len: usize,
    ) -> Poll<io::Result<&[u8]>> {
        let entry = get_stream(&mut self.connections, conn)?;
        let buffers = &mut self.buffers;
        let mut has_read_socket = false;
        loop {
            match entry.connection.get_read_step(
                known_len,
                known_len > 0,
                has_read_socket,
                cx.waker(),
                buffers,
            ) {
                ReadStep::UseBuffer | ReadStep::Eof => {
                    return Poll::Ready(Ok(entry.connection.buffered_input()));
                }
                ReadStep::ReadSocket => {
                    fill_input_buffer(
                        &mut *self.sockets.system,
                        entry,
                        buffers,
                        &mut self.counters,
                    );
                }
                ReadStep::Fail(error) => return Poll::Ready(Err(error)),
                ReadStep::Wait => return Poll::Pending,
            }
            has_read_socket = true;
        }
    }

    /// Drops `count` bytes from the front of what [`poll_fill_buf`](Self::poll_fill_buf) has returned.
    #[inline]
    pub fn consume(&mut self, conn: Conn, count: usize) {
        self.update_stream(conn, |connection, buffers| connection.consume(count, buffers));
    }

    /// Moves the buffered input out without a copy, for a caller that must keep a reference to it. Pass it to
    /// [`return_input`](Self::return_input) before the next read.
    #[inline]
    pub fn take_input(&mut self, conn: Conn) -> Option<InputChunk> {
        self.update_stream(conn, Connection::take_input)?.map(InputChunk)
    }

    /// Returns a `chunk` to the stream. Its remaining bytes are read next.
    #[inline]
    pub fn return_input(&mut self, conn: Conn, chunk: InputChunk) {
        self.update_stream(conn, |connection, buffers| connection.return_input(chunk.0, buffers));
    }

    /// Records that a pending read has been cancelled, so that the stream's timeouts stop counting it as waiting for
    /// the peer.
    pub fn cancel_read(&mut self, conn: Conn) {
        self.update_stream(conn, |connection, _| connection.cancel_read());
    }

    /// Accepts a prefix of `slices`, and returns its length.
    ///
    /// Small writes are queued until a flush or the end of the iteration. A large write goes directly to the
    /// system, unless a before-sleep hook has to run first.
    #[inline]
    pub fn poll_write(
        &mut self,
        conn: Conn,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let len = slices.iter().fold(0, |len: usize, slice| len.saturating_add(slice.len()));
        let may_write = !self.schedule.is_output_gated;
        let mut may_drain = may_write;
        loop {
            let connection = &mut get_stream(&mut self.connections, conn)?.connection;
            match connection.get_write_step(len, may_write) {
                WriteStep::Queue(_) if len == 0 => return Poll::Ready(Ok(0)),
                WriteStep::Queue(max_len) => {
                    let count = connection.queue_slices(slices, max_len, &mut self.buffers);
                    connection.record_task_write(count, len);
                    if may_write && len >= MIN_BULK_LEN {
                        self.write_now(conn);
                    }
                    self.enforce_budget();
                    return Poll::Ready(Ok(count));
                }
                WriteStep::WriteDirectly => match self.write_directly(conn, slices, len) {
                    // The socket is now full or has failed, which the next step reports.
                    0 => may_drain = false,
                    count => return Poll::Ready(Ok(count)),
                },
                WriteStep::Drain if may_drain => {
                    may_drain = false;
                    self.write_now(conn);
                }
                WriteStep::Drain => {
                    connection.begin_write_wait(len, cx.waker());
                    return Poll::Pending;
                }
                WriteStep::Fail(error) => return Poll::Ready(Err(error)),
            }
        }
    }

    /// Writes the queue and `slices`, which hold `len` bytes, in one call. Returns how many of those were accepted.
    fn write_directly(&mut self, conn: Conn, slices: &[IoSlice<'_>], len: usize) -> usize {
        let entry =
            self.connections.get_mut(conn).expect("the caller has checked that conn is a stream");
        let socket = entry.socket().expect("an open connection has a socket");
        let queued = IoSlice::new(entry.connection.queued_bytes());
        let mut all_slices = SmallVec::<IoSlice<'_>, 8>::new();
        let mut offered_len = 0;
        let nonempty_slices = iter::once(&queued).chain(slices).filter(|slice| !slice.is_empty());
        for slice in nonempty_slices.take(MAX_DIRECT_SLICES) {
            all_slices.push(*slice);
            offered_len += slice.len();
        }
        let result = self.sockets.system.write(socket, &all_slices, false);
        drop(all_slices);

        let written_len = *result.as_ref().unwrap_or(&0);
        let count = entry.connection.handle_direct_write(offered_len, result, &mut self.buffers);
        if count > 0 {
            entry.connection.record_task_write(count, len);
        }
        apply_write_state(&mut *self.sockets.system, entry, &mut self.buffers);
        self.record_write(conn, written_len);
        count
    }

    /// Completes once the kernel has accepted all written bytes.
    #[inline]
    pub fn poll_flush(&mut self, conn: Conn, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let connection = &mut get_stream(&mut self.connections, conn)?.connection;
        let may_write = !self.schedule.is_output_gated && !self.schedule.is_collecting_writes;
        if !(may_write && connection.wants_to_write()) {
            return connection.poll_flush(cx.waker());
        }
        if connection.can_write_directly() {
            self.write_directly(conn, &[], 0);
        } else {
            self.write_now(conn);
        }
        get_stream(&mut self.connections, conn)?.connection.poll_flush(cx.waker())
    }

    /// Half-closes the stream. Completes once the kernel has accepted all output, `close_notify` and FIN.
    pub fn poll_shutdown(&mut self, conn: Conn, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        get_stream(&mut self.connections, conn)?.connection.close_write();
        if !self.schedule.is_output_gated {
            self.write_now(conn);
        }
        get_stream(&mut self.connections, conn)?.connection.poll_fin_sent(cx.waker())
    }

    /// Returns the reason why a stream accepts no more output, for example after [`send_file`](Self::send_file) fails.
    #[must_use]
    pub fn get_write_error(&self, conn: Conn) -> io::Error {
        match self.get_connection(conn) {
            Some(connection) => connection.get_write_error(),
            None => new_stale_stream_error(conn),
        }
    }

    /// Records that a message has been abandoned after a partial write. Further writes fail, and the connection is
    /// reset once the peer has received the written part.
    pub fn truncate(&mut self, conn: Conn) {
        self.update_stream(conn, Connection::truncate);
    }

    /// While this is set, a stream that ends without [`poll_shutdown`](Self::poll_shutdown) is
    /// [truncated](Self::truncate). It is for protocols in which EOF can delimit a message.
    #[inline]
    pub fn set_needs_explicit_close(&mut self, conn: Conn, needs_explicit_close: bool) {
        self.update_stream(conn, |connection, _| {
            connection.set_needs_explicit_close(needs_explicit_close)
        });
    }

    /// Sets how a shutdown affects the stream's reads, unless a more lenient policy has been set.
    #[inline]
    pub fn set_shutdown_policy(&mut self, conn: Conn, policy: ShutdownPolicy) {
        self.update_stream(conn, |connection, _| connection.raise_shutdown_policy(policy));
    }

    /// Releases the read half. The connection closes once both halves have been released.
    pub fn drop_read_half(&mut self, conn: Conn) {
        self.update_stream(conn, Connection::drop_read_half);
        self.remove_if_unused(conn);
    }

    /// Releases the write half, which sends FIN after the queued output, but no `close_notify`.
    pub fn drop_write_half(&mut self, conn: Conn) {
        self.update_stream(conn, Connection::drop_write_half);
        self.remove_if_unused(conn);
    }

    fn remove_if_unused(&mut self, conn: Conn) {
        let Some(entry) = self.connections.get(conn) else { return };
        if entry.is_retained() && !entry.connection.is_held_by_task() {
            self.remove_connection(conn);
        }
    }

    pub(crate) fn begin_drain(&mut self) {
        let has_output = |entry: &ConnectionEntry| {
            entry.connection.is_stream() && entry.connection.unsent_len() > 0
        };
        self.draining = self
            .connections
            .iter()
            .filter(|(_, entry)| has_output(entry))
            .map(|(conn, _)| conn)
            .collect();
        for &conn in &self.draining {
            if let Some(entry) = self.connections.mark_changed(conn) {
                entry.connection.begin_drain();
            }
        }
    }

    pub(crate) fn is_draining(&mut self) -> bool {
        while let Some(&conn) = self.draining.last() {
            if self.get_connection(conn).is_some_and(Connection::is_draining) {
                return true;
            }
            self.draining.pop();
        }
        false
    }
}

/// Reads once from a stream's socket into its input buffer.
#[inline]
fn fill_input_buffer(
    system: &mut dyn System,
    entry: &mut ConnectionEntry,
    buffers: &mut BufferManager,
    counters: &mut Counters,
) {
    if let Some(socket) = entry.socket()
        && let Some((buffer, max_len)) = entry.connection.begin_read(buffers)
    {
        read_once(system, entry, ReadRequest::new(socket, buffer, max_len), buffers, counters);
    } else {
        entry.connection.handle_socket_closed();
    }
}
