//! A rustls session. It buffers no plaintext: all that it decrypts moves to the connection's input at once, so
//! limits and pauses are independent of TLS.

use std::io::{self, BufRead, ErrorKind, IoSlice, Write};
use std::panic::{self, AssertUnwindSafe};

use rustls::pki_types::CertificateDer;
use smallvec::SmallVec;

use super::input::InputBuffer;
use super::output::OutputQueue;

/// The limit on plaintext that is encrypted before the socket has accepted it.
const MAX_ENCRYPT_LEN: usize = 64 << 10;

/// The parameters that a connection's handshake has negotiated. See [`Net::tls`](crate::Net::tls).
#[derive(Debug)]
pub struct Tls(rustls::Connection);

impl Tls {
    /// Returns the protocol that ALPN has negotiated.
    #[must_use]
    pub fn alpn_protocol(&self) -> Option<&[u8]> {
        self.0.alpn_protocol()
    }

    /// On a server, returns the server name that the client has requested (SNI).
    #[must_use]
    pub fn server_name(&self) -> Option<&str> {
        if let rustls::Connection::Server(server) = &self.0 { server.server_name() } else { None }
    }

    /// Returns the peer's certificate chain, leaf first. A client sends none unless the server requests one.
    #[must_use]
    pub fn peer_certificates(&self) -> &[CertificateDer<'static>] {
        self.0.peer_certificates().unwrap_or_default()
    }

    /// Returns the negotiated TLS version.
    #[must_use]
    pub fn version(&self) -> Option<rustls::ProtocolVersion> {
        self.0.protocol_version()
    }

    pub(crate) fn new(mut session: rustls::Connection) -> Self {
        session.set_buffer_limit(None);
        if let rustls::Connection::Server(server) = &mut session {
            // Early data can be replayed, and `Input` cannot mark it. The client resends it after the handshake.
            server.reject_early_data();
        }
        Self(session)
    }

    pub(super) fn is_handshaking(&self) -> bool {
        self.0.is_handshaking()
    }

    /// Appends the plaintext of `records` to `input`, also when an error follows it. Returns `true` if the peer
    /// has sent `close_notify`.
    pub(super) fn decrypt(
        &mut self,
        mut records: &[u8],
        input: &mut InputBuffer,
    ) -> io::Result<bool> {
        while !records.is_empty() {
            self.0.read_tls(&mut records)?;
            let result = self.process_records();
            while let Ok(plaintext @ [_, ..]) = self.0.reader().into_first_chunk() {
                let len = plaintext.len();
                input.push(plaintext).map_err(|_| ErrorKind::OutOfMemory)?;
                self.0.reader().consume(len);
            }
            if result?.peer_has_closed() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// rustls 0.23 fails a debug assertion when an invalid record follows a sent `close_notify`. A peer must not
    /// be able to unwind the loop, so a panic becomes this connection's error.
    fn process_records(&mut self) -> io::Result<rustls::IoState> {
        match panic::catch_unwind(AssertUnwindSafe(|| self.0.process_new_packets())) {
            Ok(result) => result.map_err(|error| io::Error::new(ErrorKind::InvalidData, error)),
            Err(_) => {
                let message = "rustls panicked while processing a TLS record from the peer";
                Err(io::Error::new(ErrorKind::InvalidData, message))
            }
        }
    }

    /// Encrypts a prefix of `output`, and returns its length.
    pub(super) fn encrypt(&mut self, output: &OutputQueue) -> io::Result<usize> {
        let mut slices = SmallVec::<IoSlice<'_>, 8>::new();
        let mut remaining_len = MAX_ENCRYPT_LEN;
        output.for_each_slice(|slice| {
            let len = slice.len().min(remaining_len);
            if len > 0 {
                slices.push(IoSlice::new(&slice[..len]));
                remaining_len -= len;
            }
        });
        self.0.writer().write_vectored(&slices)
    }

    pub(super) fn send_close_notify(&mut self) {
        self.0.send_close_notify();
    }

    pub(super) fn has_records(&self) -> bool {
        self.0.wants_write()
    }

    /// Appends the records that are ready to be sent to `records`.
    pub(super) fn take_records(&mut self, records: &mut Vec<u8>) {
        while self.0.wants_write() {
            self.0.write_tls(records).expect("a write to a vector cannot fail");
        }
    }
}
