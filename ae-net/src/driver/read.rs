//! The reads that the driver makes into a connection's input buffer.

use super::connection_table::{Conn, ConnectionEntry};
use super::counters::Counters;
use super::state::Driver;
use crate::connection::BufferManager;
use crate::system::{ReadRequest, Socket, Spliced, System};

/// The limit of `read_arrived_input`. It exceeds any receive buffer, and ends the loop if the peer keeps sending.
const MAX_ARRIVED_LEN: usize = 16 << 20;

impl Driver {
    /// Reads once for each of the first due connections that has read interest, in one batch of at most `max_count`.
    /// Returns the length of the batch.
    #[inline]
    pub(super) fn read_due_batch(&mut self, max_count: usize) -> usize {
        let batch_size =
            if self.schedule.batches_reads { self.sockets.system.batch_size() } else { 1 };
        let count = max_count.min(batch_size).min(self.connections.due().len());
        // A splice can close other connections, so it must precede the moves of their buffers into read requests.
        for index in 0..count {
            let conn = self.connections.due()[index];
            if let Some(&Some(partner)) = self.relay_partners.get(conn.0.slot) {
                self.try_splice(conn, partner);
            }
        }
        for index in 0..count {
            let conn = self.connections.due()[index];
            if let Some(entry) = self.connections.get_mut(conn)
                && let Some(socket) = entry.socket()
                && let Some((buffer, max_len)) = entry.connection.poll_read(&mut self.buffers)
            {
                self.batches.reads.push(ReadRequest::new(socket, buffer, max_len));
                self.batches.readers.push(conn);
            }
        }
        if self.batches.reads.is_empty() {
            return count;
        }
        self.sockets.system.read_batch(&mut self.batches.reads);
        while let Some(request) = self.batches.reads.pop()
            && let Some(conn) = self.batches.readers.pop()
        {
            let entry =
                self.connections.get_mut(conn).expect("no callback has run since the lookup");
            complete_read(entry, request, &mut self.buffers, &mut self.counters);
        }
        count
    }

    /// Buffers all input that the kernel holds for `conn`, before the driver stops reading the socket.
    pub(super) fn read_arrived_input(&mut self, conn: Conn) {
        let Some(entry) = self.connections.mark_changed(conn) else { return };
        let Some(socket) = entry.socket() else { return };
        let mut total_len = 0;
        while total_len < MAX_ARRIVED_LEN
            && let Some((buffer, max_len)) = entry.connection.begin_final_read(&mut self.buffers)
        {
            let request = ReadRequest::new(socket, buffer, max_len);
            let system = &mut *self.sockets.system;
            match read_once(system, entry, request, &mut self.buffers, &mut self.counters) {
                0 => break,
                len => total_len += len,
            }
        }
    }

    /// Moves input from socket to socket, if no hook gates output and no buffered bytes must go first.
    #[inline(never)]
    fn try_splice(&mut self, source: Conn, destination: Conn) {
        let Some((source_socket, destination_socket)) =
            self.get_splice_sockets(source, destination)
        else {
            return;
        };
        match self.sockets.system.splice(source_socket, destination_socket) {
            Some(Spliced::Moved { sent_len, remainder }) => {
                let received_len = sent_len + remainder.len();
                self.counters.bytes_received += received_len as u64;
                self.record_write(destination, sent_len);
                self.update(source, |connection, _| {
                    connection.handle_spliced_from(received_len, !remainder.is_empty());
                });
                self.update(destination, |connection, buffers| {
                    connection.handle_spliced_to(sent_len, &remainder, buffers);
                });
            }
            Some(Spliced::ReadFailed(error)) => {
                self.update(source, |connection, buffers| connection.handle_error(error, buffers));
            }
            Some(Spliced::WriteFailed(error)) => {
                self.update(destination, |connection, buffers| {
                    connection.handle_error(error, buffers)
                });
            }
            None => {}
        }
    }

    fn get_splice_sockets(&self, source: Conn, destination: Conn) -> Option<(Socket, Socket)> {
        let source = self.connections.get(source)?;
        let destination = self.connections.get(destination)?;
        let may_splice = !self.schedule.is_output_gated
            && source.connection.may_splice_from()
            && destination.connection.may_splice_to();
        if may_splice { source.socket().zip(destination.socket()) } else { None }
    }
}

/// Makes one read outside a batch, and returns its length.
#[inline]
pub(super) fn read_once(
    system: &mut dyn System,
    entry: &mut ConnectionEntry,
    mut request: ReadRequest,
    buffers: &mut BufferManager,
    counters: &mut Counters,
) -> usize {
    let socket = request.socket;
    request.complete_with(|buffer| system.read(socket, buffer));
    complete_read(entry, request, buffers, counters)
}

#[inline]
fn complete_read(
    entry: &mut ConnectionEntry,
    request: ReadRequest,
    buffers: &mut BufferManager,
    counters: &mut Counters,
) -> usize {
    let len = *request.result.as_ref().unwrap_or(&0);
    counters.bytes_received += len as u64;
    entry.connection.handle_read(request.buffer, request.max_len, request.result, buffers);
    len
}
