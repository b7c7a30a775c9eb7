//! A model of a TCP socket and its peer, with Linux's error reporting.

use std::io::{self, ErrorKind};
use std::sync::LazyLock;

use ae_core::Mask;
use bytes::Bytes;
use fastrand::Rng;

use crate::system::Probe;

/// Each direction carries a prefix of this, so a lost, duplicated or reordered byte fails a comparison.
pub(super) static PAYLOAD: LazyLock<Bytes> = LazyLock::new(|| {
    let mut bytes = vec![0; 4 << 20];
    Rng::with_seed(1).fill(&mut bytes);
    bytes.into()
});

/// Returns a length below 100,000, with each order of magnitude about equally likely.
pub(super) fn sample_len(rng: &mut Rng) -> usize {
    rng.usize(..100_000) >> rng.u32(..17)
}

#[derive(Debug, Default)]
pub(super) struct MockSocket {
    pub(super) arrived_len: usize,
    pub(super) read_len: usize,
    pub(super) has_received_fin: bool,
    pub(super) is_reset: bool,
    /// The reset has yet to be reported.
    has_error: bool,
    /// How many more bytes it accepts.
    pub(super) window: usize,
    pub(super) written_len: usize,
    undelivered_len: u32,
    pub(super) has_sent_fin: bool,
    pub(super) is_closed: bool,
}

impl MockSocket {
    pub(super) fn run_peer_action(&mut self, rng: &mut Rng) {
        if self.is_reset || self.is_closed {
            return;
        }
        let len = sample_len(rng);
        match rng.u8(..40) {
            0 => {
                self.is_reset = true;
                self.has_error = true;
            }
            1 | 2 => self.has_received_fin = true,
            3..20 if !self.has_received_fin => {
                self.arrived_len = PAYLOAD.len().min(self.arrived_len + len);
            }
            20..30 => self.window += len,
            _ => self.undelivered_len = self.undelivered_len.saturating_sub(len as u32),
        }
    }

    /// The peer sends FIN, and accepts all further output.
    pub(super) fn finish_peer(&mut self) {
        if !self.is_reset && !self.is_closed {
            self.has_received_fin = true;
            self.window = PAYLOAD.len();
        }
    }

    pub(super) fn take_error(&mut self) -> Option<io::Error> {
        if !std::mem::take(&mut self.has_error) {
            return None;
        }
        let kind =
            if self.has_received_fin { ErrorKind::BrokenPipe } else { ErrorKind::ConnectionReset };
        Some(kind.into())
    }

    pub(super) fn get_readiness(&self) -> Mask {
        if self.is_reset {
            return Mask::READABLE | Mask::WRITABLE | Mask::HANGUP;
        }
        let mut ready = Mask::NONE;
        ready.set(Mask::READABLE, self.arrived_len > self.read_len || self.has_received_fin);
        ready.set(Mask::WRITABLE, self.window > 0);
        ready
    }

    pub(super) fn probe(&mut self) -> Probe {
        let ready = self.get_readiness();
        Probe {
            error: self.take_error(),
            is_readable: ready.contains(Mask::READABLE),
            is_writable: ready.contains(Mask::WRITABLE),
            undelivered_len: self.undelivered_len,
        }
    }

    /// Appends up to `max_len` bytes to `buffer`.
    pub(super) fn read(
        &mut self,
        buffer: &mut Vec<u8>,
        max_len: usize,
        rng: &mut Rng,
    ) -> io::Result<usize> {
        assert!(!self.is_closed);
        assert!(max_len > 0 && buffer.capacity() - buffer.len() >= max_len);
        match max_len.min(self.arrived_len - self.read_len) {
            0 if self.has_received_fin => Ok(0),
            0 if self.is_reset => self.take_error().map_or(Ok(0), Err),
            0 => Err(ErrorKind::WouldBlock.into()),
            available_len => {
                let count = if rng.bool() { available_len } else { rng.usize(1..=available_len) };
                buffer.extend_from_slice(&PAYLOAD[self.read_len..][..count]);
                self.read_len += count;
                Ok(count)
            }
        }
    }

    /// Asserts that `slices` continue the payload. Returns their total length, and the result of the write.
    pub(super) fn write(&mut self, slices: &[&[u8]], rng: &mut Rng) -> (usize, io::Result<usize>) {
        assert!(!self.is_closed && !self.has_sent_fin && !slices.is_empty());
        let mut offered_len = 0;
        for slice in slices {
            let offset = self.written_len + offered_len;
            assert!(!slice.is_empty());
            assert!(PAYLOAD[offset..].starts_with(slice), "wrong output at offset {offset}");
            offered_len += slice.len();
        }
        let result = match offered_len.min(self.window) {
            _ if rng.u8(..20) == 0 => Err(ErrorKind::Interrupted.into()),
            _ if self.is_reset => Err(self.take_error().unwrap_or(ErrorKind::BrokenPipe.into())),
            0 => Err(ErrorKind::WouldBlock.into()),
            count => {
                self.window -= count;
                self.written_len += count;
                self.undelivered_len += count as u32;
                Ok(count)
            }
        };
        (offered_len, result)
    }

    pub(super) fn shutdown_write(&mut self) -> io::Result<()> {
        assert!(!self.is_closed && !self.has_sent_fin);
        self.take_error().map_or(Ok(()), Err)?;
        self.has_sent_fin = true;
        Ok(())
    }
}
