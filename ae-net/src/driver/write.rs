//! Writes the output that connections have queued.

use std::io::{self, IoSlice};
use std::mem;

use super::connection_table::{Conn, ConnectionEntry};
use super::state::{Driver, WriteResult};
use crate::connection::BufferManager;
use crate::system::{Setting, System, WriteRequest};

/// After a write of this length a connection waits for the next iteration. A fast reader could otherwise block
/// the loop for an entire file, or for the encryption of a long queue.
const MAX_FAIR_WRITE_LEN: usize = 64 << 10;

impl Driver {
    /// Writes for each connection in `batches.writers` until it has nothing left, its socket is full, or, with
    /// `is_fair`, it has used its quota for the iteration.
    pub(super) fn write_queued(&mut self, is_fair: bool) {
        let batch_size =
            if self.schedule.batches_reads { self.sockets.system.batch_size() } else { 1 };
        while !self.batches.writers.is_empty() {
            while self.batches.write_results.len() < batch_size
                && let Some(conn) = self.batches.writers.pop_front()
            {
                self.prepare_write(conn, is_fair);
            }
            self.write_batch();
            while let Some(WriteResult { conn, offered_len, result }) =
                self.batches.write_results.pop()
            {
                let len = *result.as_ref().unwrap_or(&0);
                let entry =
                    self.connections.get_mut(conn).expect("no callback has run since the lookup");
                entry.connection.handle_written(offered_len, result, &mut self.buffers);
                self.finish_write(conn, len, is_fair);
            }
        }
    }

    /// Adds `conn` to the batch, or sends or reads a part of the file that it has queued next.
    #[inline]
    fn prepare_write(&mut self, conn: Conn, is_fair: bool) {
        let Some(entry) = self.connections.get_mut(conn) else { return };
        if entry.socket().is_none() || !entry.connection.wants_to_write() {
            return;
        }
        if entry.connection.next_file().is_some() {
            let len = self.advance_file(conn);
            return self.finish_write(conn, len, is_fair);
        }
        entry.connection.prepare_write(&mut self.buffers);
        self.batches.write_results.push(WriteResult { conn, offered_len: 0, result: Ok(0) });
    }

    #[inline]
    fn write_batch(&mut self) {
        let mut requests = recycle_allocation(mem::take(&mut self.batches.writes));
        for WriteResult { conn, offered_len, .. } in &mut self.batches.write_results {
            let entry = self.connections.get(*conn).expect("no callback has run since the lookup");
            let socket =
                entry.socket().expect("prepare_write has checked that the connection has a socket");
            let request = requests.push_mut(WriteRequest::new(socket));
            request.has_more = entry.connection.has_plain_file();
            entry.connection.for_each_output_slice(|slice| {
                request.io_slices.push(IoSlice::new(slice));
                *offered_len += slice.len();
            });
        }
        self.sockets.system.write_batch(&mut requests);
        for (request, write) in requests.iter_mut().zip(&mut self.batches.write_results) {
            mem::swap(&mut write.result, &mut request.result);
        }
        self.batches.writes = recycle_allocation(requests);
    }

    #[inline]
    fn finish_write(&mut self, conn: Conn, len: usize, is_fair: bool) {
        self.record_write(conn, len);
        let has_used_quota = is_fair && len >= MAX_FAIR_WRITE_LEN;
        if !has_used_quota
            && self.get_connection(conn).is_some_and(|connection| connection.wants_to_write())
        {
            self.batches.writers.push_back(conn);
        }
    }

    /// Writes for one connection now, instead of in the next flush.
    pub(super) fn write_now(&mut self, conn: Conn) {
        self.batches.writers.push_back(conn);
        self.write_queued(true);
        if let Some(entry) = self.connections.get_mut(conn) {
            apply_write_state(&mut *self.sockets.system, entry, &mut self.buffers);
        }
    }
}

/// Sets whether a close is to reset the connection, and sends FIN if that is due.
#[inline(always)]
pub(super) fn apply_write_state(
    system: &mut dyn System,
    entry: &mut ConnectionEntry,
    buffers: &mut BufferManager,
) {
    if entry.connection.resets_on_close() == entry.resets_on_close
        && !entry.connection.wants_to_send_fin()
    {
        return;
    }
    if let Err(error) = change_write_state(system, entry, buffers) {
        entry.connection.handle_error(error, buffers);
    }
}

fn change_write_state(
    system: &mut dyn System,
    entry: &mut ConnectionEntry,
    buffers: &mut BufferManager,
) -> io::Result<()> {
    let Some(socket) = entry.socket() else { return Ok(()) };
    let resets = entry.connection.resets_on_close();
    if mem::replace(&mut entry.resets_on_close, resets) != resets {
        let result = system.set(socket, Setting::ResetOnClose(resets));
        // A failure to set the option only loses the reset, but a failure to clear it would destroy undelivered output.
        if !resets {
            result?;
        }
    }
    if entry.connection.wants_to_send_fin() {
        system.shutdown_write(socket)?;
        entry.connection.handle_fin_sent(buffers);
    }
    Ok(())
}

/// Returns the same allocation, empty and with a new lifetime.
fn recycle_allocation<'b>(mut requests: Vec<WriteRequest<'_>>) -> Vec<WriteRequest<'b>> {
    requests.clear();
    requests.into_iter().map_while(|_| None).collect()
}
