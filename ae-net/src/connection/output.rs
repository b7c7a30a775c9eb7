//! A connection's unsent bytes. An offset counts from the first byte that the queue was given.

use std::collections::{TryReserveError, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::byte_queue::ByteQueue;
use super::memory_usage::MemoryUsage;
use crate::system::File;

#[derive(Debug)]
pub(crate) struct QueuedFile {
    pub(crate) file: Arc<File>,
    /// The socket may refer to the file's pages instead of a copy.
    pub(crate) allows_zero_copy: bool,
}

/// A shorter payload is cheaper to copy than to share.
const MIN_SHARED_LEN: usize = 1024;

/// The number of slices that every system accepts in one write.
const MAX_SLICES: usize = 1024;

/// Enough for a pipeline of small replies.
const INITIAL_CAPACITY: usize = 512;

#[derive(Debug)]
enum ZeroCopyChunk {
    Shared(Bytes),
    File(QueuedFile, Range<u64>),
}

impl ZeroCopyChunk {
    fn len(&self) -> u64 {
        match self {
            Self::Shared(payload) => payload.len() as u64,
            Self::File(_, range) => range.end - range.start,
        }
    }
}

#[derive(Debug)]
pub(super) struct OutputQueue {
    /// All the bytes that lie between the chunks.
    copied: ByteQueue,
    /// Each with its offset.
    chunks: VecDeque<(u64, ZeroCopyChunk)>,
    /// The unsent ranges that reply to the connection's own input, and their total length.
    replies: VecDeque<Range<u64>>,
    reply_len: u64,
    /// The offset of the first unsent byte.
    start: u64,
    /// The offset of the next byte to be queued.
    end: u64,
    /// How many chunks are files, and how many unsent bytes they hold.
    file_count: usize,
    file_len: u64,
    charged_len: usize,
}

impl Default for OutputQueue {
    fn default() -> Self {
        Self {
            copied: ByteQueue::with_capacity(INITIAL_CAPACITY),
            chunks: VecDeque::new(),
            replies: VecDeque::new(),
            reply_len: 0,
            start: 0,
            end: 0,
            file_count: 0,
            file_len: 0,
            charged_len: 0,
        }
    }
}

impl OutputQueue {
    #[inline]
    pub(super) fn len(&self) -> u64 {
        self.end - self.start
    }

    /// The number of unsent bytes that are not in files.
    #[inline]
    pub(super) fn len_in_memory(&self) -> usize {
        (self.len() - self.file_len) as usize
    }

    #[inline]
    pub(super) fn reply_len(&self) -> u64 {
        self.reply_len
    }

    #[inline]
    pub(super) fn file_count(&self) -> usize {
        self.file_count
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.copied.capacity() + self.chunks.capacity() * size_of::<(u64, ZeroCopyChunk)>()
    }

    /// Returns the entire queue, if it is contiguous.
    #[inline]
    pub(super) fn as_slice(&self) -> Option<&[u8]> {
        if self.chunks.is_empty() { Some(&self.copied) } else { None }
    }

    /// Queues `bytes`, which must not be empty. Given their `owner`, it can avoid the copy.
    #[inline]
    pub(super) fn push(
        &mut self,
        bytes: &[u8],
        owner: Option<&Bytes>,
        is_reply: bool,
        usage: &mut MemoryUsage,
    ) -> Result<(), TryReserveError> {
        match owner {
            Some(payload) if bytes.len() >= MIN_SHARED_LEN => {
                self.chunks.try_reserve(1)?;
                self.chunks.push_back((self.end, ZeroCopyChunk::Shared(payload.clone())));
                usage.retain_shared(payload);
            }
            _ => self.copied.push(bytes)?,
        }
        self.extend_len(bytes.len() as u64, is_reply, usage);
        Ok(())
    }

    /// Queues a `range` of `file`, which must not be empty.
    pub(super) fn push_file(
        &mut self,
        file: QueuedFile,
        range: Range<u64>,
        is_reply: bool,
        usage: &mut MemoryUsage,
    ) {
        let len = range.end - range.start;
        self.chunks.push_back((self.end, ZeroCopyChunk::File(file, range)));
        self.file_count += 1;
        self.file_len += len;
        self.extend_len(len, is_reply, usage);
    }

    /// Queues the bytes that `fill` appends to the vector.
    pub(super) fn append_with(&mut self, fill: impl FnOnce(&mut Vec<u8>), usage: &mut MemoryUsage) {
        let old_len = self.copied.len();
        fill(self.copied.as_mut_vec());
        self.extend_len((self.copied.len() - old_len) as u64, false, usage);
    }

    #[inline]
    fn extend_len(&mut self, len: u64, is_reply: bool, usage: &mut MemoryUsage) {
        let added = self.end..self.end + len;
        self.end = added.end;
        if is_reply {
            self.reply_len += len;
            match self.replies.back_mut() {
                Some(last) if last.end == added.start => last.end = added.end,
                _ => self.replies.push_back(added),
            }
        }
        self.charge(usage);
    }

    /// Returns the unsent range of the file at the front of the queue, if a file is at the front.
    #[inline]
    pub(super) fn front_file(&self) -> Option<(&QueuedFile, Range<u64>)> {
        let (offset, ZeroCopyChunk::File(file, range)) = self.chunks.front()? else { return None };
        let sent_len = self.start.checked_sub(*offset)?;
        Some((file, range.start + sent_len..range.end))
    }

    /// Replaces the first bytes of the [front file](Self::front_file) with `contents`, which were read from it.
    pub(super) fn load_file_contents(&mut self, contents: Bytes, usage: &mut MemoryUsage) {
        let Some((offset, ZeroCopyChunk::File(file, range))) = self.chunks.pop_front() else {
            return;
        };
        let contents_end = self.start + contents.len() as u64;
        let remainder = range.start + (contents_end - offset)..range.end;
        self.file_len -= contents.len() as u64;
        if remainder.is_empty() {
            self.file_count -= 1;
        } else {
            self.chunks.push_front((contents_end, ZeroCopyChunk::File(file, remainder)));
        }
        usage.retain_shared(&contents);
        self.chunks.push_front((self.start, ZeroCopyChunk::Shared(contents)));
    }

    /// Passes `visit` as many slices from the front as one write accepts, up to the first file.
    #[inline]
    pub(super) fn for_each_slice<'a>(&'a self, mut visit: impl FnMut(&'a [u8])) {
        let mut position = self.start;
        let mut copied: &[u8] = &self.copied;
        for (index, (offset, chunk)) in self.chunks.iter().enumerate() {
            if *offset > position {
                let (before_chunk, remainder) = copied.split_at((offset - position) as usize);
                visit(before_chunk);
                copied = remainder;
            }
            match chunk {
                ZeroCopyChunk::Shared(payload) if index < MAX_SLICES / 2 - 1 => {
                    visit(&payload[position.saturating_sub(*offset) as usize..]);
                }
                _ => return,
            }
            position = offset + chunk.len();
        }
        if !copied.is_empty() {
            visit(copied);
        }
    }

    /// Drops `count` bytes from the front.
    #[inline]
    pub(super) fn advance(&mut self, count: u64, usage: &mut MemoryUsage) {
        let dropped = self.start..self.start + count;
        let get_overlap =
            |start: u64, end: u64| end.min(dropped.end).saturating_sub(start.max(dropped.start));
        let mut copied_count = count;
        while let Some((offset, chunk)) = self.chunks.front() {
            let chunk_end = offset + chunk.len();
            copied_count -= get_overlap(*offset, chunk_end);
            if let ZeroCopyChunk::File(..) = chunk {
                self.file_len -= get_overlap(*offset, chunk_end);
            }
            if chunk_end > dropped.end {
                break;
            }
            match chunk {
                ZeroCopyChunk::Shared(payload) => usage.release_shared(payload),
                ZeroCopyChunk::File(..) => self.file_count -= 1,
            }
            self.chunks.pop_front();
        }
        while let Some(reply) = self.replies.front() {
            self.reply_len -= get_overlap(reply.start, reply.end);
            if reply.end > dropped.end {
                break;
            }
            self.replies.pop_front();
        }
        self.copied.advance(copied_count as usize);
        self.start = dropped.end;
        self.charge(usage);
    }

    /// Frees spare capacity, for a queue that has to wait for its peer.
    pub(super) fn compact(&mut self, usage: &mut MemoryUsage) {
        if let Some(compact) = self.copied.to_compact() {
            self.copied = compact;
        }
        self.chunks.shrink_to(4 * self.chunks.len());
        self.replies.shrink_to(4 * self.replies.len());
        self.charge(usage);
    }

    #[inline]
    fn charge(&mut self, usage: &mut MemoryUsage) {
        let list_cost = size_of::<(u64, ZeroCopyChunk)>() * self.chunks.len()
            + size_of::<Range<u64>>() * self.replies.len();
        usage.charge(&mut self.charged_len, self.copied.memory_cost() + list_cost);
    }
}
