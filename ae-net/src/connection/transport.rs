//! What a connection reads from its socket and writes to it.

use std::io::{self, ErrorKind};
use std::ops::Range;

use ae_core::Mask;
use bytes::Bytes;

use super::buffer_manager::BufferManager;
use super::events::EventKind;
use super::input::READ_SIZE;
use super::lifecycle::Phase;
use super::output::QueuedFile;
use super::read_side::{ReadAhead, ReadState};
use super::reason::Reason;
use super::state_machine::{Connection, MIN_READ_SIZE};
use super::stream_state::StreamState;
use super::timers::Timer;
use super::tls_layer::TlsLayer;
use super::write_side::WriteState;

/// A dropped stream discards this much input, so that a late request cannot reset its output. Then it stops
/// reading, which stops the sender.
const MAX_DISCARDED_LEN: usize = u16::MAX as usize;

impl Connection {
    pub(crate) fn handle_connected(&mut self, buffers: &mut BufferManager) {
        if self.tls().is_some() {
            self.lifecycle.set_phase(Phase::Handshaking);
        } else {
            self.open();
            self.apply_state_change(buffers);
        }
    }

    /// With `batches_reads`, the driver reads for a waiting task, so that many reads share one system call.
    #[inline]
    pub(crate) fn handle_ready(&mut self, ready: Mask, batches_reads: bool) {
        if ready.contains(Mask::WRITABLE) {
            self.write.set_blocked(false);
        }
        if !ready.contains(Mask::READABLE) {
            return;
        }
        if self.is_stream() {
            let was_readable = self.read.state() == ReadState::Readable;
            // A bulk transfer is faster when the task reads into its own buffer.
            let prefetches = batches_reads && !self.read.is_bulk() && !self.read.has_new_input();
            let stream = self.stream_mut().expect("a stream has stream state");
            if stream.has_reader() {
                stream.set_prefetch_due(prefetches && !was_readable);
            } else if was_readable {
                stream.suspend_watch();
            }
        }
        self.read.mark_readable();
    }

    /// If the driver is to read, returns a vector to append to and the maximum length to append.
    /// [`handle_read`](Self::handle_read) must follow.
    #[inline]
    pub(crate) fn poll_read(&mut self, buffers: &mut BufferManager) -> Option<(Vec<u8>, usize)> {
        if !self.wants_to_read() {
            return None;
        }
        if self.is_reading_ahead() && !buffers.allows_read_ahead() {
            self.read.set_read_ahead(ReadAhead::Denied);
            return None;
        }
        self.begin_read(buffers)
    }

    /// As [`poll_read`](Self::poll_read), for a stream's task.
    #[inline]
    pub(crate) fn begin_read(&mut self, buffers: &mut BufferManager) -> Option<(Vec<u8>, usize)> {
        self.take_read_vec(self.get_max_read_len(), buffers)
    }

    /// As [`poll_read`](Self::poll_read), to buffer the received input before the driver stops reading the socket.
    pub(crate) fn begin_final_read(
        &mut self,
        buffers: &mut BufferManager,
    ) -> Option<(Vec<u8>, usize)> {
        if self.read.is_exhausted() || !self.buffers_input() {
            return None;
        }
        self.take_read_vec(READ_SIZE, buffers)
    }

    #[inline]
    fn take_read_vec(
        &mut self,
        max_len: usize,
        buffers: &mut BufferManager,
    ) -> Option<(Vec<u8>, usize)> {
        if let Some(stream) = self.stream_mut() {
            stream.set_prefetch_due(false);
        }
        if max_len == 0 {
            return None;
        }
        let result = match self.tls_mut() {
            Some(tls) => tls.begin_read(max_len.clamp(MIN_READ_SIZE, READ_SIZE), buffers),
            None => self.read.begin_append(buffers).and_then(|input| input.take_vec(max_len)),
        };
        if result.is_err() {
            self.read.discard_input(buffers);
            self.read.mark_failed();
            self.abort(Reason::Error(ErrorKind::OutOfMemory.into()), buffers);
        }
        result.ok()
    }

    /// Takes back the vector of a read of up to `max_len` bytes.
    #[inline]
    pub(crate) fn handle_read(
        &mut self,
        vec: Vec<u8>,
        max_len: usize,
        result: io::Result<usize>,
        buffers: &mut BufferManager,
    ) {
        let count = *result.as_ref().unwrap_or(&0);
        let is_eof = if self.tls().is_some() {
            self.decrypt(vec, result, buffers)
        } else {
            self.read.restore_vec(vec);
            self.read.end_append(count > 0, buffers);
            result.map(|count| count == 0)
        };
        if !self.buffers_input() {
            self.discard_read(count, buffers);
        }
        self.handle_read_result(count, max_len, is_eof, buffers);
        if !self.is_stream() && self.get_next_event() != Some(EventKind::Input) {
            self.read.compact_input(buffers);
        }
    }

    fn discard_read(&mut self, count: usize, buffers: &mut BufferManager) {
        self.read.discard_input(buffers);
        if self.phase() == Phase::Closing
            && let Some(stream) = self.stream_mut()
            && stream.add_discarded_len(count) >= MAX_DISCARDED_LEN
        {
            self.read.set_stopped(true);
            self.timers.reset_delivery_check();
        }
    }

    /// The socket has returned `count` of up to `max_len` bytes.
    #[inline]
    pub(super) fn handle_read_result(
        &mut self,
        count: usize,
        max_len: usize,
        is_eof: io::Result<bool>,
        buffers: &mut BufferManager,
    ) {
        if count > 0 && self.phase() != Phase::Closing {
            self.record_progress();
            self.read.record_read_len(count);
        }
        // After a failure no readiness is reported, and no more input arrives than has arrived.
        let has_failed = self.phase() == Phase::Failing || self.lifecycle.is_closed();
        let task_reads_again = self.is_stream() && self.phase() == Phase::Open && count == max_len;
        let is_readable = has_failed || task_reads_again;
        self.read.set_state(if is_readable { ReadState::Readable } else { ReadState::Blocked });
        match is_eof {
            Ok(false) => {}
            Ok(true) if has_failed && !self.is_genuine_eof() => self.read.mark_failed(),
            Ok(true) => self.read.set_state(ReadState::Eof),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(_) if has_failed => self.read.mark_failed(),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            // A FIN without `close_notify` fails a task's reads, but the peer may still receive.
            Err(error)
                if error.kind() == ErrorKind::UnexpectedEof
                    && self.is_stream()
                    && self.phase() == Phase::Open =>
            {
                self.lifecycle.set_reason(Reason::Error(error));
                self.read.mark_failed();
            }
            Err(error) => {
                let is_stream = self.is_stream();
                self.handle_error(error, buffers);
                if is_stream {
                    // The kernel reports an error only after all input.
                    self.read.mark_failed();
                }
            }
        }
        self.apply_state_change(buffers);
    }

    /// Once a write or a probe has consumed a socket's error, a read returns 0 although no FIN has arrived. The
    /// error is `EPIPE` only if one had. Under TLS, EOF is a `close_notify`.
    fn is_genuine_eof(&self) -> bool {
        !self.read.is_reset() || self.tls().is_some()
    }

    /// Moves the plaintext of a read to the input. Returns `true` at EOF.
    fn decrypt(
        &mut self,
        records: Vec<u8>,
        result: io::Result<usize>,
        buffers: &mut BufferManager,
    ) -> io::Result<bool> {
        let (tls, read, write) = self.split_tls().expect("the connection has TLS");
        let old_len = read.bytes().len();
        let has_close_notify = match read.begin_append(buffers) {
            Ok(input) => tls.decrypt(&records, input),
            Err(_) => Err(ErrorKind::OutOfMemory.into()),
        };
        tls.end_read(records, buffers);
        read.end_append(read.bytes().len() > old_len, buffers);
        let has_sent_close_notify = tls.has_queued_close_notify() && tls.records().is_none();
        if has_sent_close_notify || write.state() == WriteState::FinSent {
            // No record may follow `close_notify` or FIN, not even the response to a key update.
            tls.discard_new_records();
        }
        if !tls.session().is_handshaking() && self.phase() == Phase::Handshaking {
            self.open();
        }

        let has_close_notify = has_close_notify?;
        let has_fin = result? == 0;
        let context = match self.phase() {
            Phase::Handshaking if has_close_notify || has_fin => "during the TLS handshake",
            // Input that is being discarded cannot be truncated.
            _ if has_fin && self.buffers_input() => "without TLS's close_notify",
            _ => return Ok(has_close_notify || has_fin),
        };
        Err(io::Error::new(ErrorKind::UnexpectedEof, format!("closed by the peer {context}")))
    }

    /// Returns the unsent range of the file that is to be written next, if a file is next.
    #[inline]
    pub(crate) fn next_file(&self) -> Option<(&QueuedFile, Range<u64>)> {
        let file = self.write.output()?.front_file()?;
        let has_records = self.tls().is_some_and(|tls| tls.records().is_some());
        (self.lifecycle.is_sending() && !has_records).then_some(file)
    }

    #[inline]
    pub(crate) fn is_encrypted(&self) -> bool {
        self.tls().is_some()
    }

    /// Returns `true` if a file that needs no encryption is queued.
    #[inline]
    pub(crate) fn has_plain_file(&self) -> bool {
        self.write.has_file() && !self.is_encrypted()
    }

    /// The driver has read `contents` from the [next file](Self::next_file).
    pub(crate) fn handle_file_read(
        &mut self,
        contents: io::Result<Bytes>,
        buffers: &mut BufferManager,
    ) {
        match contents {
            Ok(contents) if contents.is_empty() => {
                self.handle_error(new_truncated_file_error(), buffers)
            }
            Ok(contents) => self.write.load_file_contents(contents, buffers),
            Err(error) => self.handle_error(error, buffers),
        }
    }

    /// The driver has offered the socket `offered_len` bytes of the [next file](Self::next_file).
    pub(crate) fn handle_file_sent(
        &mut self,
        offered_len: usize,
        result: io::Result<usize>,
        buffers: &mut BufferManager,
    ) {
        match result {
            Ok(0) => self.handle_error(new_truncated_file_error(), buffers),
            result => self.handle_written(offered_len, result, buffers),
        }
    }

    /// Produces the TLS records for the next [`for_each_output_slice`](Self::for_each_output_slice).
    #[inline]
    pub(crate) fn prepare_write(&mut self, buffers: &mut BufferManager) {
        if !self.is_encrypted() {
            return;
        }
        let is_sending = self.lifecycle.is_sending();
        let needs_close_notify = self.needs_close_notify();
        let (tls, _, write) = self.split_tls().expect("the connection has TLS");
        if needs_close_notify && !write.has_output() {
            tls.queue_close_notify();
        }
        if let Err(error) = tls.encrypt(write.output().filter(|_| is_sending), buffers) {
            self.handle_error(error, buffers);
        }
    }

    /// Passes `visit` the bytes to write now.
    #[inline]
    pub(crate) fn for_each_output_slice<'a>(&'a self, visit: impl FnMut(&'a [u8])) {
        if let Some(output) = self.tls().map_or(self.write.output(), TlsLayer::records) {
            output.for_each_slice(visit);
        }
    }

    /// The driver has offered the socket `offered_len` bytes of the output.
    #[inline]
    pub(crate) fn handle_written(
        &mut self,
        offered_len: usize,
        result: io::Result<usize>,
        buffers: &mut BufferManager,
    ) {
        if self.write.state() == WriteState::Broken {
            // That was a TLS alert, which gets one attempt.
            if let Some(tls) = self.tls_mut() {
                tls.discard_records(buffers);
            }
            return;
        }
        let count = self.handle_write_result(offered_len, result, buffers);
        let plaintext_len = self.tls_mut().map_or(count, |tls| tls.advance(count, buffers));
        self.advance_output(plaintext_len, buffers);
    }

    /// Returns how many of the `offered_len` bytes the socket has accepted.
    #[inline]
    pub(super) fn handle_write_result(
        &mut self,
        offered_len: usize,
        result: io::Result<usize>,
        buffers: &mut BufferManager,
    ) -> usize {
        let count = match result {
            Ok(count) => count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            Err(error) if error.kind() == ErrorKind::Interrupted => return 0,
            Err(error) => {
                self.write.record_lost_output();
                self.handle_error(error, buffers);
                return 0;
            }
        };
        self.record_progress();
        self.write.set_blocked(count < offered_len);
        if self.limits().write_timeout.is_some() {
            self.timers.record_write(count);
        }
        count
    }

    /// Drops `count` bytes, which the kernel has accepted, from the output queue.
    #[inline]
    pub(super) fn advance_output(&mut self, count: usize, buffers: &mut BufferManager) {
        self.write.advance(count, buffers);
        if count > 0 && !self.write.has_output() {
            if self.limits().reports_drained {
                self.lifecycle.events.insert(EventKind::Drained);
            }
            if let Some(stream) = self.stream_mut() {
                stream.set_draining(false);
            }
        }
    }

    /// Returns `true` if FIN is to be sent now.
    #[inline]
    pub(crate) fn wants_to_send_fin(&self) -> bool {
        self.write.is_sealed()
            && self.lifecycle.is_sending()
            && !self.has_unsent_bytes()
            && !self.needs_close_notify()
    }

    pub(crate) fn handle_fin_sent(&mut self, buffers: &mut BufferManager) {
        self.write.mark_fin_sent();
        self.write.set_blocked(false);
        self.apply_state_change(buffers);
    }

    /// The system or TLS has reported an error. Input that has arrived is still delivered.
    #[cold]
    pub(crate) fn handle_error(&mut self, error: io::Error, buffers: &mut BufferManager) {
        if error.kind() != ErrorKind::BrokenPipe {
            self.read.mark_reset();
        }
        match self.phase() {
            Phase::Open => {
                self.fail_output(Reason::Error(error), buffers);
                self.lifecycle.set_phase(Phase::Failing);
                self.timers.stop(Timer::Close);
                self.read.mark_readable();
                if self.read.is_stopped() {
                    self.read.mark_failed();
                }
                self.apply_state_change(buffers);
            }
            Phase::Connecting | Phase::Handshaking | Phase::Closing => {
                self.abort(Reason::Error(error), buffers);
            }
            Phase::Failing | Phase::Closed | Phase::Reported => {}
        }
    }

    /// The directions to watch, once it has a socket.
    #[inline]
    pub(crate) fn get_interest(&self) -> Mask {
        let is_reading = match self.phase() {
            Phase::Open if self.is_stream() => {
                let is_suspended = self.stream().is_some_and(StreamState::is_watch_suspended);
                !is_suspended && !self.read.is_exhausted() && !self.read.is_paused()
            }
            // It reads nothing, but is watched until the first event, which may be a reset.
            Phase::Open if self.read.is_paused() => {
                self.read.state() == ReadState::Blocked && !self.read.has_new_input()
            }
            Phase::Handshaking | Phase::Open | Phase::Closing => self.get_max_read_len() > 0,
            Phase::Connecting | Phase::Failing | Phase::Closed | Phase::Reported => false,
        };
        let mut interest = Mask::NONE;
        interest.set(Mask::READABLE, is_reading);
        interest.set(Mask::WRITABLE, self.write.is_blocked());
        interest
    }

    /// Returns `true` if the peer must see a reset when the socket is closed, also by the exit of the process.
    #[inline]
    pub(crate) fn resets_on_close(&self) -> bool {
        match self.write.state() {
            // A reset could destroy the TLS alert, which names the cause.
            WriteState::Broken => !self.tls().is_some_and(TlsLayer::has_failed),
            WriteState::Truncated => true,
            WriteState::Open if self.is_relayed() => true,
            WriteState::Open if self.is_write_interrupted() => true,
            _ => self.write.has_output(),
        }
    }

    /// Returns `true` if the socket's unread input is to be discarded before the close, which would otherwise
    /// make the kernel reset the connection and destroy the output that it has accepted.
    pub(crate) fn discards_input_on_close(&self) -> bool {
        let has_timed_out = matches!(
            self.close_reason(),
            Reason::IdleTimeout
                | Reason::WriteTimeout
                | Reason::MessageTimeout
                | Reason::CloseTimeout
        );
        !self.resets_on_close() && (has_timed_out || self.is_overdue())
    }

    /// Returns `true` if the peer must see a reset when the loop is dropped.
    pub(crate) fn is_incomplete(&self) -> bool {
        let has_pending_reply = self.write.is_open() && self.write.has_pending_reply();
        self.resets_on_close()
            || self.has_incomplete_message()
            || has_pending_reply && !self.is_stream()
    }
}

fn new_truncated_file_error() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "a file was truncated while it was being sent")
}
