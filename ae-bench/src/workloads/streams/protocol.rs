//! The requests and replies of each workload, and the checksum by which the client verifies them.

const KIB: usize = 1 << 10;

/// The first bytes of a chunk hold a `u64`, so that no two chunks are equal.
pub(super) const HEADER_LEN: usize = size_of::<u64>();

/// A request or a reply: `count` chunks of `len` bytes. The server makes one call for each chunk.
#[derive(Clone, Copy, Debug)]
pub(super) struct Chunks {
    pub(super) len: usize,
    pub(super) count: usize,
}

impl Chunks {
    const HEADER: Self = Self::single(HEADER_LEN);
    const SMALL: Self = Self::single(64);
    const BULK: Self = Self { len: 64 * KIB, count: 512 };

    const fn single(len: usize) -> Self {
        Self { len, count: 1 }
    }
}

/// How the server computes a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Handler {
    /// The reply is the request.
    Echo,
    /// The header of each reply chunk is the request's checksum plus the chunk's index.
    Checksum { flushes_each_chunk: bool },
    /// Like `Checksum`, with the checksum computed by `spawn_blocking`.
    BlockingChecksum,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Protocol {
    pub(super) request: Chunks,
    pub(super) reply: Chunks,
    pub(super) handler: Handler,
    /// The minimum number of requests in one sample, summed over all connections.
    pub(super) request_count: usize,
}

impl Protocol {
    pub(crate) const UPLOAD: Self = Self::new(Chunks::BULK, Chunks::HEADER, 4);
    pub(crate) const DOWNLOAD: Self = Self::new(Chunks::HEADER, Chunks::BULK, 4);
    pub(crate) const LARGE_REQUEST: Self =
        Self::new(Chunks::single(256 * KIB), Chunks::HEADER, 512);
    pub(crate) const LARGE_REPLY: Self = Self::new(Chunks::HEADER, Chunks::single(1024 * KIB), 128);
    pub(crate) const EVENT_STREAM: Self = Self {
        handler: Handler::Checksum { flushes_each_chunk: true },
        ..Self::new(Chunks::HEADER, Chunks { len: 64, count: 200 }, 80)
    };
    pub(crate) const ECHO: Self =
        Self { handler: Handler::Echo, ..Self::new(Chunks::SMALL, Chunks::SMALL, 2000) };
    pub(crate) const BLOCKING_JOB: Self = Self {
        handler: Handler::BlockingChecksum,
        ..Self::new(Chunks::SMALL, Chunks::SMALL, 1000)
    };

    const fn new(request: Chunks, reply: Chunks, request_count: usize) -> Self {
        let handler = Handler::Checksum { flushes_each_chunk: false };
        Self { request, reply, handler, request_count }
    }

    pub(super) fn flushes_each_chunk(&self) -> bool {
        self.handler == Handler::Checksum { flushes_each_chunk: true }
    }

    /// One operation is one chunk, in the direction that has more of them.
    pub(super) fn count_operations(self, request_count: usize) -> usize {
        request_count * self.request.count.max(self.reply.count)
    }
}

/// Which words of a request chunk the checksum covers.
#[derive(Clone, Copy, Debug)]
pub(super) enum Coverage {
    Full,
    /// One word in each KiB of a large chunk. A full checksum would cost about as much as the read.
    Sampled,
}

/// Adds `chunk` to `checksum`. The result depends on the order of the words.
pub(super) fn update_checksum(checksum: u64, chunk: &[u8], coverage: Coverage) -> u64 {
    const FNV_PRIME: u64 = 0x100_0000_01b3;
    let stride = match coverage {
        Coverage::Sampled if chunk.len() > KIB => KIB / HEADER_LEN,
        _ => 1,
    };
    let (words, _) = chunk.as_chunks::<HEADER_LEN>();
    words.iter().step_by(stride).fold(checksum, |checksum, word| {
        (checksum.rotate_left(5) ^ u64::from_le_bytes(*word)).wrapping_mul(FNV_PRIME)
    })
}

pub(super) fn write_header(chunk: &mut [u8], value: u64) {
    chunk[..HEADER_LEN].copy_from_slice(&value.to_le_bytes());
}

pub(super) fn compute_reply_header(checksum: u64, chunk_index: usize) -> u64 {
    checksum.wrapping_add(chunk_index as u64)
}
