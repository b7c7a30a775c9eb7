//! The layer between a connection's plaintext and its socket.
//!
//! Plaintext stays in the connection's output queue until the socket has accepted all of its records. So every
//! count of unsent bytes is a count of plaintext.

use std::collections::TryReserveError;
use std::{io, mem};

use super::buffer_manager::BufferManager;
use super::input::InputBuffer;
#[cfg(not(feature = "tls"))]
pub(crate) use super::no_tls::Tls;
use super::output::OutputQueue;
#[cfg(feature = "tls")]
pub use super::tls::Tls;

#[derive(Debug)]
pub(super) struct TlsLayer {
    session: Tls,
    /// The owner of the vector that a read in progress fills with records.
    read_buffer: Option<Box<InputBuffer>>,
    /// Records for the socket. The queue is never empty.
    records: Option<Box<OutputQueue>>,
    /// The length of the plaintext that `records` holds.
    encrypted_len: usize,
    /// The peer has violated the protocol, so the records end in an alert.
    has_failed: bool,
    has_queued_close_notify: bool,
}

impl TlsLayer {
    pub(super) fn new(session: Tls) -> Self {
        Self {
            session,
            read_buffer: None,
            records: None,
            encrypted_len: 0,
            has_failed: false,
            has_queued_close_notify: false,
        }
    }

    pub(super) fn session(&self) -> &Tls {
        &self.session
    }

    pub(super) fn has_failed(&self) -> bool {
        self.has_failed
    }

    pub(super) fn has_queued_close_notify(&self) -> bool {
        self.has_queued_close_notify
    }

    /// Returns a vector for a read of up to `max_len` bytes, and the length that fits.
    pub(super) fn begin_read(
        &mut self,
        max_len: usize,
        buffers: &mut BufferManager,
    ) -> Result<(Vec<u8>, usize), TryReserveError> {
        self.read_buffer.insert(buffers.acquire_input()).take_vec(max_len)
    }

    /// Appends the plaintext of `records` to `input`. Returns `true` if the peer has sent `close_notify`.
    pub(super) fn decrypt(&mut self, records: &[u8], input: &mut InputBuffer) -> io::Result<bool> {
        let result = self.session.decrypt(records, input);
        self.has_failed |= result.is_err();
        result
    }

    /// Takes back the vector from [`begin_read`](Self::begin_read).
    pub(super) fn end_read(&mut self, vec: Vec<u8>, buffers: &mut BufferManager) {
        let mut read_buffer = self.read_buffer.take().expect("a read is in progress");
        read_buffer.restore_vec(vec);
        buffers.release_input(read_buffer);
    }

    /// Encrypts a prefix of `output` if the previous records have been sent, and collects the session's own
    /// records.
    pub(super) fn encrypt(
        &mut self,
        output: Option<&OutputQueue>,
        buffers: &mut BufferManager,
    ) -> io::Result<()> {
        if let Some(output) = output
            && self.records.is_none()
        {
            self.encrypted_len = self.session.encrypt(output)?;
        }
        if self.session.has_records() {
            let records = self.records.get_or_insert_with(|| buffers.acquire_output());
            records.append_with(|vec| self.session.take_records(vec), buffers.usage_mut());
        }
        Ok(())
    }

    pub(super) fn records(&self) -> Option<&OutputQueue> {
        self.records.as_deref()
    }

    pub(super) fn has_records(&self) -> bool {
        self.records.is_some() || self.session.has_records()
    }

    /// Drops `count` bytes of records, which the socket has accepted. Returns the length of the plaintext that
    /// this completes.
    pub(super) fn advance(&mut self, count: usize, buffers: &mut BufferManager) -> usize {
        buffers.advance_output(&mut self.records, count as u64);
        if self.records.is_none() { mem::take(&mut self.encrypted_len) } else { 0 }
    }

    pub(super) fn queue_close_notify(&mut self) {
        self.has_queued_close_notify = true;
        self.session.send_close_notify();
    }

    /// Discards the records that have not been queued for the socket yet.
    pub(super) fn discard_new_records(&mut self) {
        self.session.take_records(&mut Vec::new());
    }

    pub(super) fn discard_records(&mut self, buffers: &mut BufferManager) {
        if let Some(records) = self.records.take() {
            buffers.release_output(records);
        }
        self.discard_new_records();
    }
}
