//! What a task's reads and writes do to a connection.

use std::io::{self, ErrorKind, IoSlice};
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::buffer_manager::BufferManager;
use super::input::InputBuffer;
use super::lifecycle::Phase;
use super::read_side::{MIN_BULK_LEN, ReadState};
use super::reason::Reason;
use super::state_machine::Connection;
use super::stream_state::{ReadWait, ShutdownPolicy, StreamState};
use super::timers::Timer;
use super::write_side::WriteState;

/// Small writes are coalesced until this much is queued.
const MAX_COALESCED_LEN: usize = 64 << 10;

/// The limit on one write that is queued because the socket is full, or output must wait for a before-sleep hook.
const MAX_QUEUED_WRITE_LEN: usize = 256 << 10;

/// What the driver is to do next for a task's read.
#[derive(Debug)]
pub(crate) enum ReadStep {
    UseBuffer,
    ReadSocket,
    Eof,
    Fail(io::Error),
    /// The waker has been stored.
    Wait,
}

/// What the driver is to do next for a task's write.
#[derive(Debug)]
pub(crate) enum WriteStep {
    /// Queue up to this many bytes.
    Queue(usize),
    /// Write the queue and the caller's bytes in one call.
    WriteDirectly,
    /// The queue has to be written first.
    Drain,
    Fail(io::Error),
}

impl Connection {
    #[inline]
    fn stream_state(&mut self) -> &mut StreamState {
        self.stream_mut().expect("the driver has checked that the connection is a stream")
    }

    /// Returns `true` if the poll methods apply to it, as they still do after it has been relayed.
    #[inline]
    pub(crate) fn has_stream_state(&self) -> bool {
        self.stream().is_some()
    }

    pub(crate) fn get_close_error(&self) -> io::Error {
        match self.lifecycle.reason() {
            Some(reason) => reason.to_io_error(),
            None => Arc::new(Reason::PeerClosed).to_io_error(),
        }
    }

    pub(crate) fn poll_open(&mut self, waker: &Waker) -> Poll<io::Result<()>> {
        if self.has_opened() {
            return Poll::Ready(Ok(()));
        }
        if self.lifecycle.is_closed() {
            return Poll::Ready(Err(self.get_close_error()));
        }
        self.stream_state().set_writer(waker);
        Poll::Pending
    }

    /// Returns the reason once the close event has been dispatched.
    pub(crate) fn poll_closed(&mut self, waker: &Waker) -> Poll<Arc<Reason>> {
        if self.is_reported() {
            let reason = self.lifecycle.reason().cloned();
            return Poll::Ready(reason.unwrap_or_else(|| Arc::new(Reason::PeerClosed)));
        }
        self.stream_state().begin_read_wait(waker);
        Poll::Pending
    }

    /// The task needs more than `known_len` buffered bytes. `is_in_message` means that it holds a part of a
    /// message, and `has_read_socket` that the driver has just read for it.
    #[inline]
    pub(crate) fn get_read_step(
        &mut self,
        known_len: usize,
        is_in_message: bool,
        has_read_socket: bool,
        waker: &Waker,
        buffers: &mut BufferManager,
    ) -> ReadStep {
        if self.read.is_paused() && self.phase() == Phase::Open || self.is_relayed() {
            self.stream_state().begin_read_wait(waker);
            return ReadStep::Wait;
        }
        let max_input_len = self.limits().max_input_len;
        if known_len >= max_input_len {
            self.abort(Reason::InputLimit(max_input_len), buffers);
        }
        if self.read.bytes().len() > known_len {
            return ReadStep::UseBuffer;
        }
        match self.read.state() {
            _ if self.phase() == Phase::Closing => return ReadStep::Fail(self.get_close_error()),
            ReadState::Eof | ReadState::EofReported => return ReadStep::Eof,
            ReadState::Failed => return ReadStep::Fail(self.get_close_error()),
            ReadState::Readable if self.buffers_input() => return ReadStep::ReadSocket,
            ReadState::Readable | ReadState::Blocked => {}
        }
        if self.stream_state().read_wait() == ReadWait::Expired {
            self.stream_state().cancel_read_wait();
            if self.has_incomplete_message() {
                // The reset has to wait until the peer has received what the kernel has accepted.
                self.truncate(buffers);
                self.close_after_replies(Reason::IdleTimeout, buffers);
                return ReadStep::Fail(self.get_close_error());
            }
            self.close_on_expiry(Reason::IdleTimeout, 0, buffers);
            return ReadStep::ReadSocket;
        }
        let is_outbound = self.is_outbound();
        if !is_in_message && self.stream_state().fails_idle_reads(is_outbound) {
            // Input may have arrived since the last poll of the backend.
            if !has_read_socket && self.buffers_input() {
                return ReadStep::ReadSocket;
            }
            return ReadStep::Fail(Arc::new(Reason::Shutdown).to_io_error());
        }
        self.read.mark_examined();
        self.stream_state().begin_read_wait(waker);
        ReadStep::Wait
    }

    /// Returns `true` if a read into a task's buffer of `capacity` bytes is to bypass the input buffer.
    #[inline]
    pub(crate) fn reads_directly(&self, capacity: usize) -> bool {
        capacity >= MIN_BULK_LEN && !self.is_encrypted() && !self.read.is_exhausted()
    }

    /// The driver has read up to `max_len` bytes into the task's buffer.
    #[inline]
    pub(crate) fn handle_direct_read(
        &mut self,
        max_len: usize,
        result: io::Result<usize>,
        buffers: &mut BufferManager,
    ) {
        let count = *result.as_ref().unwrap_or(&0);
        self.stream_state().set_prefetch_due(false);
        if count > 0 {
            self.stream_state().record_read();
        }
        self.handle_read_result(count, max_len, result.map(|count| count == 0), buffers);
    }

    /// The buffered input, up to the input limit.
    #[inline]
    pub(crate) fn buffered_input(&self) -> &[u8] {
        let bytes = self.read.bytes();
        &bytes[..bytes.len().min(self.limits().max_input_len)]
    }

    #[inline]
    pub(crate) fn consume(&mut self, count: usize, buffers: &mut BufferManager) {
        self.read.consume(count, buffers);
        self.record_consumption();
    }

    /// Moves the input buffer out to the task.
    #[inline]
    pub(crate) fn take_input(&mut self, buffers: &mut BufferManager) -> Option<Box<InputBuffer>> {
        self.record_consumption();
        self.read.take_input(buffers)
    }

    #[inline]
    fn record_consumption(&mut self) {
        self.timers.stop(Timer::Message);
        self.stream_state().record_read();
    }

    /// Takes back the buffer from [`take_input`](Self::take_input).
    #[inline]
    pub(crate) fn return_input(&mut self, input: Box<InputBuffer>, buffers: &mut BufferManager) {
        if !input.is_empty() && self.buffers_input() {
            self.read.restore_input(input, true, buffers);
        } else {
            buffers.release_input(input);
        }
    }

    pub(crate) fn cancel_read(&mut self) {
        self.stream_state().cancel_read_wait();
    }

    /// The socket is being closed, so no more input can be read from it.
    pub(crate) fn handle_socket_closed(&mut self) {
        self.read.mark_failed();
    }

    #[inline]
    pub(crate) fn raise_shutdown_policy(&mut self, policy: ShutdownPolicy) {
        self.stream_state().raise_shutdown_policy(policy);
    }

    /// The loop's shutdown has reached this stream.
    pub(crate) fn fail_idle_reads(&mut self) {
        self.stream_state().mark_shutdown_due();
        self.retry_pending_read();
    }

    /// Makes a pending read try the socket, and so evaluate its conditions again.
    fn retry_pending_read(&mut self) {
        self.stream_state().set_prefetch_due(false);
        self.read.mark_readable();
    }

    /// `may_write` is `false` while output has to wait for the before-sleep hook.
    #[inline]
    pub(crate) fn get_write_step(&self, len: usize, may_write: bool) -> WriteStep {
        if !self.accepts_output() {
            return WriteStep::Fail(self.get_write_error());
        }
        if len == 0 {
            return WriteStep::Queue(0);
        }
        let queued_len = self.write.len_in_memory();
        let capacity = self.limits().max_output_len.max(1).saturating_sub(queued_len);
        let is_full = queued_len >= MAX_COALESCED_LEN || capacity == 0 || self.write.has_file();
        if is_full || self.write.is_blocked() && self.must_await_socket(len) {
            return WriteStep::Drain;
        }
        if !may_write || self.write.is_blocked() {
            return WriteStep::Queue(capacity.min(MAX_QUEUED_WRITE_LEN));
        }
        if len >= MIN_BULK_LEN && self.can_write_directly() {
            return WriteStep::WriteDirectly;
        }
        WriteStep::Queue(capacity.min(MAX_COALESCED_LEN))
    }

    /// Returns `true` if a write of `len` bytes has to wait for the socket in any case, so that a copy gains nothing.
    #[inline]
    fn must_await_socket(&self, len: usize) -> bool {
        len > MAX_QUEUED_WRITE_LEN || self.stream().is_some_and(StreamState::awaits_socket)
    }

    #[inline]
    pub(crate) fn can_write_directly(&self) -> bool {
        self.phase() == Phase::Open
            && !self.is_encrypted()
            && self.write.output().is_none_or(|output| output.as_slice().is_some())
    }

    /// The bytes that precede those of a [direct write](WriteStep::WriteDirectly).
    pub(crate) fn queued_bytes(&self) -> &[u8] {
        self.write.output().and_then(|output| output.as_slice()).unwrap_or_default()
    }

    /// The driver has offered the socket `offered_len` bytes: the queue, and then the task's. Returns how many
    /// of the task's bytes were accepted.
    pub(crate) fn handle_direct_write(
        &mut self,
        offered_len: usize,
        result: io::Result<usize>,
        buffers: &mut BufferManager,
    ) -> usize {
        let queued_len = self.write.len_in_memory();
        let count = self.handle_write_result(offered_len, result, buffers);
        self.advance_output(count.min(queued_len), buffers);
        count.saturating_sub(queued_len)
    }

    /// Queues up to `max_len` bytes of `slices`, and returns how many.
    #[inline]
    pub(crate) fn queue_slices(
        &mut self,
        slices: &[IoSlice<'_>],
        max_len: usize,
        buffers: &mut BufferManager,
    ) -> usize {
        let mut count = 0;
        for slice in slices {
            let len = slice.len().min(max_len - count);
            if len > 0 && self.write.push(&slice[..len], None, false, buffers).is_err() {
                self.abort(Reason::Error(ErrorKind::OutOfMemory.into()), buffers);
                break;
            }
            count += len;
        }
        count
    }

    /// The stream has accepted `count` bytes of a task's write of `len` bytes.
    #[inline]
    pub(crate) fn record_task_write(&mut self, count: usize, len: usize) {
        let awaits_socket = count == 0 || self.must_await_socket(len);
        let is_outbound = self.is_outbound();
        let stream = self.stream_state();
        stream.record_write(count == len, awaits_socket);
        if stream.fails_idle_reads(is_outbound) {
            self.retry_pending_read();
        }
    }

    pub(crate) fn begin_write_wait(&mut self, len: usize, waker: &Waker) {
        self.stream_state().set_writer(waker);
        self.record_task_write(0, len);
    }

    #[inline]
    pub(crate) fn set_needs_explicit_close(&mut self, needs_explicit_close: bool) {
        self.stream_state().set_needs_explicit_close(needs_explicit_close);
    }

    /// Explains why the stream accepts no more output.
    pub(crate) fn get_write_error(&self) -> io::Error {
        match self.lifecycle.reason() {
            Some(reason) if !reason.is_clean() => reason.to_io_error(),
            _ if self.write.state() == WriteState::Truncated => {
                let message = "an earlier write was cancelled after a partial write";
                io::Error::new(ErrorKind::ConnectionAborted, message)
            }
            _ => io::Error::new(ErrorKind::BrokenPipe, "the stream is closed for writing"),
        }
    }

    /// Completes once the kernel has accepted all output.
    #[inline]
    pub(crate) fn poll_flush(&mut self, waker: &Waker) -> Poll<io::Result<()>> {
        if self.write.state() == WriteState::Broken {
            if self.write.has_lost_output() {
                return Poll::Ready(Err(self.get_write_error()));
            }
        } else if self.has_unsent_bytes() {
            self.stream_state().set_writer(waker);
            return Poll::Pending;
        }
        Poll::Ready(Ok(()))
    }

    /// Completes once the kernel has accepted FIN, after [`close_write`](Self::close_write).
    pub(crate) fn poll_fin_sent(&mut self, waker: &Waker) -> Poll<io::Result<()>> {
        match self.write.state() {
            WriteState::FinSent => Poll::Ready(Ok(())),
            WriteState::Sealed { .. } if !self.lifecycle.is_closed() => {
                self.stream_state().set_writer(waker);
                Poll::Pending
            }
            _ => Poll::Ready(Err(self.get_write_error())),
        }
    }

    /// The task has abandoned a message, so the stream must end in a reset.
    pub(crate) fn truncate(&mut self, buffers: &mut BufferManager) {
        if self.write.has_file() {
            // The task no longer expects the file to be read.
            self.abort(Reason::Aborted, buffers);
        } else {
            self.write.truncate();
        }
    }

    /// Sends FIN after the queued output. There is no `close_notify`, since a drop may be a cancellation.
    pub(crate) fn drop_write_half(&mut self, buffers: &mut BufferManager) {
        if self.is_stream() {
            if self.has_incomplete_message() {
                self.truncate(buffers);
            }
            self.write.seal(false);
        }
        self.stream_state().take_writer();
        self.drop_half(buffers);
    }

    pub(crate) fn drop_read_half(&mut self, buffers: &mut BufferManager) {
        self.stream_state().cancel_read_wait();
        self.drop_half(buffers);
    }

    fn drop_half(&mut self, buffers: &mut BufferManager) {
        self.stream_state().record_dropped_half();
        if !self.stream_state().is_dropped() || !self.is_stream() {
            return;
        }
        if self.lifecycle.is_opening() {
            self.abort(Reason::Aborted, buffers);
        }
        self.close_after_replies(Reason::Closed, buffers);
    }

    /// Puts the queued output under the close timeout.
    pub(crate) fn begin_drain(&mut self) {
        self.stream_state().set_draining(true);
        self.timers.stop(Timer::Close);
    }

    /// Returns `true` until the queue has been empty since [`begin_drain`](Self::begin_drain).
    pub(crate) fn is_draining(&self) -> bool {
        self.write.has_output()
            && self.stream().is_some_and(StreamState::is_draining)
            && !self.is_write_abandoned()
    }

    /// Ends an iteration, in which the stream's tasks have been able to run.
    #[inline]
    pub(crate) fn end_task_iteration(&mut self, buffers: &mut BufferManager) {
        let Some(stream) = self.stream_mut() else { return };
        if stream.read_wait() == ReadWait::Expired && !stream.has_reader() {
            stream.cancel_read_wait();
        }
        if self.is_stream() {
            self.read.compact_input(buffers);
        }
    }

    /// Moves the wakers of the tasks that can proceed to `wakers`.
    #[inline]
    pub(crate) fn collect_wakers(&mut self, wakers: &mut Vec<Waker>) {
        let Some(stream) = self.stream() else { return };
        let wakes_reader = stream.has_reader() && self.can_read_proceed(stream);
        let wakes_writer =
            stream.has_writer() && (stream.is_writer_wake_due() || self.can_write_proceed());
        if wakes_reader {
            wakers.extend(self.stream_state().take_reader());
        }
        if wakes_writer {
            wakers.extend(self.stream_state().take_writer());
        }
    }

    #[inline]
    fn can_read_proceed(&self, stream: &StreamState) -> bool {
        match self.phase() {
            _ if self.is_relayed() => self.is_reported(),
            Phase::Connecting | Phase::Handshaking => false,
            Phase::Open if self.read.is_paused() => false,
            Phase::Open => {
                self.read.has_new_input()
                    || self.read.state() != ReadState::Blocked && !stream.is_prefetch_due()
                    || stream.read_wait() == ReadWait::Expired
            }
            Phase::Closing | Phase::Failing | Phase::Closed | Phase::Reported => true,
        }
    }

    fn can_write_proceed(&self) -> bool {
        match self.write.state() {
            _ if self.lifecycle.is_closed() => true,
            WriteState::Broken | WriteState::FinSent => true,
            WriteState::Sealed { .. } => false,
            WriteState::Open | WriteState::Truncated => {
                !self.lifecycle.is_opening() && !self.has_unsent_bytes() && !self.write.is_blocked()
            }
        }
    }
}
