//! Queues a file on a connection, and sends it in chunks.

use std::io::{self, ErrorKind};
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use bytes::Bytes;

use super::connection_table::Conn;
use super::state::Driver;
use crate::connection::{QueuedFile, Reason};
use crate::system::{File, FileKind, System};

/// The maximum length of one zero-copy send.
const SEND_CHUNK_LEN: u64 = 1 << 20;

/// The maximum length of one read, where the file has to be copied.
const READ_CHUNK_LEN: usize = 64 << 10;

impl Driver {
    /// As [`Net::send_file`](crate::Net::send_file).
    pub fn send_file(&mut self, conn: Conn, file: Arc<File>, range: impl RangeBounds<u64>) -> bool {
        let bounds = (range.start_bound().cloned(), range.end_bound().cloned());
        self.queue_file(conn, file, bounds).unwrap_or_else(|source| {
            let error = ae_core::Error::Os { action: "send a file".into(), source };
            self.abort(conn, Reason::Error(error.into()));
            false
        })
    }

    fn queue_file(
        &mut self,
        conn: Conn,
        file: Arc<File>,
        bounds: (Bound<u64>, Bound<u64>),
    ) -> io::Result<bool> {
        let Some(connection) = self.get_connection(conn) else { return Ok(false) };
        let max_output_len = connection.limits().max_output_len;
        let system = &mut *self.sockets.system;
        match system.inspect_file(&file)? {
            FileKind::Stored { len, is_writable } => {
                let file = QueuedFile { file, allows_zero_copy: !is_writable };
                let range = resolve_range(bounds, len)?;
                let result = self
                    .update(conn, |connection, buffers| connection.send_file(file, range, buffers));
                Ok(result == Some(true))
            }
            FileKind::Generated => {
                let contents = read_generated_file(system, &file, bounds.1, max_output_len)?;
                let range = resolve_range(bounds, contents.len() as u64)?;
                Ok(self.send(conn, &contents[range.start as usize..range.end as usize], None))
            }
        }
    }

    /// Sends a chunk of the file that `conn` has queued next, or else reads one. Returns the length sent.
    #[inline(never)]
    pub(super) fn advance_file(&mut self, conn: Conn) -> usize {
        let Some(entry) = self.connections.get_mut(conn) else { return 0 };
        let Some((socket, (QueuedFile { file, allows_zero_copy }, range))) =
            entry.socket().zip(entry.connection.next_file())
        else {
            return 0;
        };
        let system = &mut *self.sockets.system;
        let len = (range.end - range.start).min(SEND_CHUNK_LEN) as usize;
        if *allows_zero_copy
            && !entry.connection.is_encrypted()
            && let Some(result) = system.send_file(socket, file, range.start, len)
        {
            let sent_len = *result.as_ref().unwrap_or(&0);
            entry.connection.handle_file_sent(len, result, &mut self.buffers);
            return sent_len;
        }
        let mut chunk = vec![0; len.min(READ_CHUNK_LEN)];
        let result = system.read_file(file, range.start, &mut chunk).map(|count| {
            chunk.truncate(count);
            Bytes::from(chunk)
        });
        entry.connection.handle_file_read(result, &mut self.buffers);
        0
    }
}

/// Reads `file` to EOF, or at least to `end`.
fn read_generated_file(
    system: &mut dyn System,
    file: &File,
    end: Bound<u64>,
    max_len: usize,
) -> io::Result<Vec<u8>> {
    let mut contents = Vec::new();
    let mut chunk = vec![0; READ_CHUNK_LEN];
    while (Bound::Unbounded, end).contains(&(contents.len() as u64)) {
        if contents.len() > max_len {
            let message = format!("the file's contents exceed the output limit of {max_len} bytes");
            return Err(io::Error::new(ErrorKind::FileTooLarge, message));
        }
        match system.read_file(file, contents.len() as u64, &mut chunk)? {
            0 => break,
            count => contents.extend_from_slice(&chunk[..count]),
        }
    }
    Ok(contents)
}

/// Returns the offsets that `bounds` denote in a file of `len` bytes.
fn resolve_range(bounds: (Bound<u64>, Bound<u64>), len: u64) -> io::Result<Range<u64>> {
    let start = match bounds.0 {
        Bound::Included(start) => start,
        Bound::Excluded(before_start) => before_start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match bounds.1 {
        Bound::Included(last) => last.saturating_add(1),
        Bound::Excluded(end) => end,
        Bound::Unbounded => len,
    };
    if start > end || end > len {
        let message = format!("the range {start}..{end} is not within its {len} bytes");
        return Err(io::Error::new(ErrorKind::InvalidInput, message));
    }
    Ok(start..end)
}
