//! The arguments of a system's reads and writes.

use std::fmt;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;

use smallvec::SmallVec;

/// A system's identifier for one of its sockets. It may be reused after the socket has been closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Socket(pub u32);

/// Memory that a read fills from the front, and that need not be initialised.
///
/// ```
/// let mut bytes = [0; 8];
/// let mut buffer = ae_net::system::ReadBuffer::new(&mut bytes, 0);
/// buffer.put_slice(b"ping");
/// assert_eq!((buffer.filled_len(), buffer.remaining()), (4, 4));
/// ```
pub struct ReadBuffer<'a> {
    /// No method writes an uninitialised byte to it.
    memory: &'a mut [MaybeUninit<u8>],
    filled_len: usize,
}

impl<'a> ReadBuffer<'a> {
    /// Wraps `bytes`, of which the first `filled_len` hold the results of earlier reads.
    ///
    /// # Panics
    /// `filled_len` exceeds the length of `bytes`.
    #[inline]
    pub fn new(bytes: &'a mut [u8], filled_len: usize) -> Self {
        assert!(filled_len <= bytes.len(), "filled_len {filled_len} exceeds {} bytes", bytes.len());
        // SAFETY: the layouts are equal, and no method de-initialises a byte.
        let memory = unsafe { &mut *(std::ptr::from_mut(bytes) as *mut [MaybeUninit<u8>]) };
        Self { memory, filled_len }
    }

    /// Wraps `memory`. After a read, its first [`filled_len`](Self::filled_len) bytes are initialised.
    #[inline]
    pub fn uninit(memory: &'a mut [MaybeUninit<u8>]) -> Self {
        Self { memory, filled_len: 0 }
    }

    /// The number of bytes that have been filled.
    #[inline]
    #[must_use]
    pub fn filled_len(&self) -> usize {
        self.filled_len
    }

    /// The number of bytes that can still be filled.
    #[inline]
    #[must_use]
    pub fn remaining(&self) -> usize {
        self.memory.len() - self.filled_len
    }

    /// Appends `bytes`.
    ///
    /// # Panics
    /// `bytes` is longer than [`remaining`](Self::remaining).
    #[inline]
    pub fn put_slice(&mut self, bytes: &[u8]) {
        self.memory[self.filled_len..][..bytes.len()].write_copy_of_slice(bytes);
        self.filled_len += bytes.len();
    }

    /// Lets a system's `read` append, and returns how many bytes it has appended.
    #[inline]
    pub(crate) fn fill_with(
        &mut self,
        read: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<usize> {
        let old_pointer = self.memory.as_ptr();
        let old_len = self.filled_len;
        let result = read(self);
        // Unsafe code relies on `filled_len`, which would mean nothing for a buffer that had been swapped.
        assert_eq!(self.memory.as_ptr(), old_pointer, "the system has replaced the read buffer");
        result.map(|()| self.filled_len - old_len)
    }

    /// Appends the bytes of one `recv` on `socket`.
    #[inline]
    pub(super) fn receive_from(&mut self, socket: &socket2::Socket) -> io::Result<()> {
        self.filled_len += socket.recv(&mut self.memory[self.filled_len..])?;
        Ok(())
    }
}

impl fmt::Debug for ReadBuffer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReadBuffer").field("filled_len", &self.filled_len).finish_non_exhaustive()
    }
}

/// One read of a batch.
#[derive(Debug)]
#[non_exhaustive]
pub struct ReadRequest {
    /// The socket to read from.
    pub socket: Socket,
    /// The vector to append to. It has capacity for `max_len` more bytes.
    pub buffer: Vec<u8>,
    /// The maximum length to append, which is never 0.
    pub max_len: usize,
    /// To be set to the number of bytes appended, which is 0 at EOF.
    pub result: io::Result<usize>,
}

impl ReadRequest {
    #[inline]
    pub(crate) fn new(socket: Socket, buffer: Vec<u8>, max_len: usize) -> Self {
        Self { socket, buffer, max_len, result: Ok(0) }
    }

    /// Lets `read` append to the buffer, and sets the result.
    #[inline]
    pub(crate) fn complete_with(
        &mut self,
        read: impl FnOnce(&mut ReadBuffer<'_>) -> io::Result<()>,
    ) {
        let mut buffer = ReadBuffer::uninit(&mut self.buffer.spare_capacity_mut()[..self.max_len]);
        self.result = buffer.fill_with(read);
        let count = buffer.filled_len;
        // SAFETY: the buffer still wraps the spare capacity, and has initialised `count` bytes of it.
        unsafe { self.buffer.set_len(self.buffer.len() + count) };
    }
}

/// One write of a batch.
#[derive(Debug)]
pub struct WriteRequest<'a> {
    /// The socket to write to.
    pub socket: Socket,
    /// To be set to the number of bytes accepted. A short write means that the send buffer is full.
    pub result: io::Result<usize>,
    /// A file follows immediately, so the last of these bytes can share a packet with it (`MSG_MORE`).
    pub has_more: bool,
    pub(crate) io_slices: SmallVec<IoSlice<'a>, 8>,
}

impl<'a> WriteRequest<'a> {
    #[inline]
    pub(crate) fn new(socket: Socket) -> Self {
        Self { socket, result: Ok(0), has_more: false, io_slices: SmallVec::new() }
    }

    /// Returns the bytes to write, in at most 1,024 slices, none of them empty.
    #[must_use]
    pub fn io_slices(&self) -> &[IoSlice<'a>] {
        &self.io_slices
    }
}
