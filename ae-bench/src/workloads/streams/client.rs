//! The blocking client. It keeps one request in flight on each connection, and verifies each reply.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, ensure};

use super::protocol::{
    Coverage, HEADER_LEN, Handler, Protocol, compute_reply_header, update_checksum, write_header,
};
use crate::workloads::servers::{READ_BUFFER_LEN, generate_payload};

pub(super) struct Client {
    protocol: Protocol,
    sockets: Vec<TcpStream>,
    request_chunk: Vec<u8>,
    /// Each reply chunk must equal this, except for the header.
    reply_payload: Vec<u8>,
    /// Its length is a multiple of the reply chunk length.
    read_buffer: Vec<u8>,
    sent_chunk_count: u64,
}

impl Client {
    pub(super) fn new(protocol: Protocol, sockets: Vec<TcpStream>) -> Result<Self> {
        if protocol.flushes_each_chunk() {
            // Otherwise each message to the socket that the client is blocked on costs the server a
            // wake-up, and the result depends on the order in which the runtime polls its tasks.
            for socket in &sockets {
                set_low_watermark(socket, protocol.reply.len * protocol.reply.count)?;
            }
        }

        let request_chunk = generate_payload(protocol.request.len);
        let reply_payload = match protocol.handler {
            Handler::Echo => request_chunk.clone(),
            _ => generate_payload(protocol.reply.len),
        };
        let read_buffer = vec![0; READ_BUFFER_LEN.next_multiple_of(protocol.reply.len)];
        Ok(Self {
            protocol,
            sockets,
            request_chunk,
            reply_payload,
            read_buffer,
            sent_chunk_count: 0,
        })
    }

    pub(super) fn reply_payload(&self) -> &[u8] {
        &self.reply_payload
    }

    /// Sends `round_count` requests on each connection, and receives all replies.
    pub(super) fn run_rounds(&mut self, round_count: usize, coverage: Coverage) -> Result<()> {
        let mut expected_headers: Vec<u64> = (0..self.sockets.len())
            .map(|socket_index| self.send_request(socket_index, coverage))
            .collect::<Result<_>>()?;

        for round in 1..=round_count {
            for (socket_index, expected_header) in expected_headers.iter_mut().enumerate() {
                self.verify_reply(socket_index, *expected_header).with_context(|| {
                    format!("reply {round} of {round_count} on connection {socket_index}")
                })?;
                if round < round_count {
                    *expected_header = self.send_request(socket_index, coverage)?;
                }
            }
        }
        Ok(())
    }

    /// Makes the server's tasks exit.
    pub(super) fn disconnect(&mut self) {
        for socket in self.sockets.drain(..) {
            _ = socket.shutdown(Shutdown::Both);
        }
    }

    /// Returns the expected header of the reply's first chunk.
    fn send_request(&mut self, socket_index: usize, coverage: Coverage) -> Result<u64> {
        let mut checksum = 0;
        for _ in 0..self.protocol.request.count {
            self.sent_chunk_count += 1;
            write_header(&mut self.request_chunk, self.sent_chunk_count);
            checksum = update_checksum(checksum, &self.request_chunk, coverage);
            self.sockets[socket_index]
                .write_all(&self.request_chunk)
                .with_context(|| format!("request on connection {socket_index}"))?;
        }
        Ok(if self.protocol.handler == Handler::Echo { self.sent_chunk_count } else { checksum })
    }

    fn verify_reply(&mut self, socket_index: usize, first_header: u64) -> Result<()> {
        let reply = self.protocol.reply;
        let mut chunk_index = 0;
        while chunk_index < reply.count {
            let remaining_len = (reply.count - chunk_index) * reply.len;
            let read_len = remaining_len.min(self.read_buffer.len());
            let received = &mut self.read_buffer[..read_len];
            if self.protocol.flushes_each_chunk() {
                // After a partial read, the remainder would never reach the low watermark.
                self.sockets[socket_index].peek(received)?;
            }
            self.sockets[socket_index].read_exact(received)?;

            for chunk in received.chunks(reply.len) {
                let (header, payload) = chunk.split_at(HEADER_LEN);
                let expected = compute_reply_header(first_header, chunk_index).to_le_bytes();
                ensure!(
                    header == expected,
                    "chunk {chunk_index} has header {header:?}, expected {expected:?}"
                );
                ensure!(
                    payload == &self.reply_payload[HEADER_LEN..],
                    "chunk {chunk_index} differs from the expected payload"
                );
                chunk_index += 1;
            }
        }
        Ok(())
    }
}

/// A thread that is blocked on `socket` is woken only once `len` bytes have arrived.
fn set_low_watermark(socket: &TcpStream, len: usize) -> Result<()> {
    let value = libc::c_int::try_from(len)?;
    let value_len = size_of_val(&value) as libc::socklen_t;
    // SAFETY: the pointer and the length describe `value`, which outlives the call.
    let status = unsafe {
        let pointer = (&raw const value).cast();
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_RCVLOWAT,
            pointer,
            value_len,
        )
    };
    ensure!(status == 0, "cannot set SO_RCVLOWAT: {}", io::Error::last_os_error());
    Ok(())
}
