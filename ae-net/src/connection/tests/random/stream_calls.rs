//! The mock driver's counterparts of the real driver's poll methods.

use std::io::{self, IoSlice};
use std::task::{Poll, Waker};

use super::driver::MockDriver;
use crate::connection::{MIN_BULK_LEN, ReadStep, WriteStep};

/// More steps than this in one poll are a busy loop. Only consecutive interrupted writes take more than three.
const MAX_STEP_COUNT: usize = 16;

impl MockDriver {
    /// Consumes and returns up to `max_len` bytes, and none at EOF.
    pub(super) fn poll_read(&mut self, max_len: usize, waker: &Waker) -> Poll<io::Result<Vec<u8>>> {
        self.is_changed = true;
        for step_index in 0..MAX_STEP_COUNT {
            let has_read_socket = step_index > 0;
            match self.connection.get_read_step(0, false, has_read_socket, waker, &mut self.buffers)
            {
                ReadStep::UseBuffer => {
                    let input = self.connection.buffered_input();
                    let bytes = input[..input.len().min(max_len)].to_vec();
                    self.connection.consume(bytes.len(), &mut self.buffers);
                    return Poll::Ready(Ok(bytes));
                }
                ReadStep::ReadSocket
                    if !self.socket.is_closed && self.connection.reads_directly(max_len) =>
                {
                    let mut bytes = Vec::with_capacity(max_len);
                    let result = self.socket.read(&mut bytes, max_len, &mut self.rng);
                    self.connection.handle_direct_read(max_len, result, &mut self.buffers);
                    if !bytes.is_empty() {
                        return Poll::Ready(Ok(bytes));
                    }
                }
                ReadStep::ReadSocket => self.fill_input_buffer(),
                ReadStep::Eof => return Poll::Ready(Ok(Vec::new())),
                ReadStep::Fail(error) => return Poll::Ready(Err(error)),
                ReadStep::Wait => return Poll::Pending,
            }
        }
        panic!("poll_read has taken {MAX_STEP_COUNT} steps");
    }

    /// Returns the buffered input once it is longer than `known_len`, or at EOF.
    pub(super) fn poll_fill_buf(
        &mut self,
        known_len: usize,
        waker: &Waker,
    ) -> Poll<io::Result<Vec<u8>>> {
        self.is_changed = true;
        for step_index in 0..MAX_STEP_COUNT {
            let has_read_socket = step_index > 0;
            match self.connection.get_read_step(
                known_len,
                known_len > 0,
                has_read_socket,
                waker,
                &mut self.buffers,
            ) {
                ReadStep::UseBuffer | ReadStep::Eof => {
                    return Poll::Ready(Ok(self.connection.buffered_input().to_vec()));
                }
                ReadStep::ReadSocket => self.fill_input_buffer(),
                ReadStep::Fail(error) => return Poll::Ready(Err(error)),
                ReadStep::Wait => return Poll::Pending,
            }
        }
        panic!("poll_fill_buf has taken {MAX_STEP_COUNT} steps");
    }

    fn fill_input_buffer(&mut self) {
        if !self.socket.is_closed
            && let Some((buffer, max_len)) = self.connection.begin_read(&mut self.buffers)
        {
            self.read_once(buffer, max_len);
        } else {
            self.connection.handle_socket_closed();
        }
    }

    /// `may_write` is `false` while a before-sleep hook gates the output. `bytes` must not be empty.
    pub(super) fn poll_write(
        &mut self,
        bytes: &[u8],
        may_write: bool,
        waker: &Waker,
    ) -> Poll<io::Result<usize>> {
        self.is_changed = true;
        let mut may_drain = may_write;
        for _ in 0..MAX_STEP_COUNT {
            match self.connection.get_write_step(bytes.len(), may_write) {
                WriteStep::Queue(max_len) => {
                    let slices = [IoSlice::new(bytes)];
                    let count = self.connection.queue_slices(&slices, max_len, &mut self.buffers);
                    self.connection.record_task_write(count, bytes.len());
                    self.sent_len += count;
                    if may_write && bytes.len() >= MIN_BULK_LEN {
                        self.write_queued();
                    }
                    return Poll::Ready(Ok(count));
                }
                WriteStep::WriteDirectly => match self.write_directly(bytes) {
                    0 => may_drain = false,
                    count => return Poll::Ready(Ok(count)),
                },
                WriteStep::Drain if may_drain => {
                    may_drain = false;
                    self.write_queued();
                }
                WriteStep::Drain => {
                    self.connection.begin_write_wait(bytes.len(), waker);
                    return Poll::Pending;
                }
                WriteStep::Fail(error) => return Poll::Ready(Err(error)),
            }
        }
        panic!("poll_write has taken {MAX_STEP_COUNT} steps");
    }

    fn write_directly(&mut self, bytes: &[u8]) -> usize {
        let mut slices = vec![self.connection.queued_bytes(), bytes];
        slices.retain(|slice| !slice.is_empty());
        let (offered_len, result) = self.socket.write(&slices, &mut self.rng);
        let count = self.connection.handle_direct_write(offered_len, result, &mut self.buffers);
        if count > 0 {
            self.connection.record_task_write(count, bytes.len());
        }
        self.sent_len += count;
        count
    }

    pub(super) fn poll_flush(&mut self, may_write: bool, waker: &Waker) -> Poll<io::Result<()>> {
        if may_write && self.connection.wants_to_write() {
            self.write_queued();
        }
        self.update(|connection, _| connection.poll_flush(waker))
    }

    pub(super) fn poll_shutdown(&mut self, may_write: bool, waker: &Waker) -> Poll<io::Result<()>> {
        self.connection.close_write();
        if may_write {
            self.write_queued();
        }
        self.update(|connection, _| connection.poll_fin_sent(waker))
    }
}
