//! The connection handlers. Every runtime runs this same code.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;

use super::protocol::{
    Coverage, Handler, Protocol, compute_reply_header, update_checksum, write_header,
};
use crate::workloads::tasks::Notifier;

/// A runtime's TCP stream. Each `buffer` is a `Vec` whose length equals its capacity, so that a
/// completion-based runtime can take ownership of it during the call.
pub(crate) trait ByteStream: 'static {
    fn read_exact(&mut self, buffer: &mut Vec<u8>) -> impl Future<Output = io::Result<()>>;
    fn write_all(&mut self, buffer: &mut Vec<u8>) -> impl Future<Output = io::Result<()>>;
    fn flush(&mut self) -> impl Future<Output = io::Result<()>>;
    /// Runs `job` on the thread pool of the stream's runtime.
    fn spawn_blocking(
        job: impl FnOnce() -> u64 + Send + 'static,
    ) -> impl Future<Output = io::Result<u64>>;
}

/// The state that all connection tasks share.
pub(super) struct Server {
    protocol: Protocol,
    reply_payload: Vec<u8>,
    coverage: Cell<Coverage>,
    pending_reply_count: Cell<usize>,
    open_connection_count: Cell<usize>,
    first_error: RefCell<Option<io::Error>>,
    /// Notified when `pending_reply_count` reaches 0 or a connection task exits.
    state_changed: Notifier,
}

impl Server {
    pub(super) fn new(protocol: Protocol, reply_payload: Vec<u8>, connection_count: usize) -> Self {
        Self {
            protocol,
            reply_payload,
            coverage: Cell::new(Coverage::Full),
            pending_reply_count: Cell::new(0),
            open_connection_count: Cell::new(connection_count),
            first_error: RefCell::default(),
            state_changed: Notifier::default(),
        }
    }

    pub(super) fn expect_requests(&self, request_count: usize, coverage: Coverage) {
        self.pending_reply_count.set(request_count);
        self.coverage.set(coverage);
    }

    /// Completes when every expected request has a flushed reply, or a connection has failed.
    pub(super) async fn wait_for_replies(self: Rc<Self>) {
        while self.pending_reply_count.get() > 0 && self.first_error.borrow().is_none() {
            self.state_changed.notified().await;
        }
    }

    pub(super) async fn wait_until_closed(self: Rc<Self>) {
        while self.open_connection_count.get() > 0 {
            self.state_changed.notified().await;
        }
    }

    pub(super) fn take_error(&self) -> Option<io::Error> {
        self.first_error.take()
    }

    /// Runs until `stream` fails, as it does when the client disconnects.
    pub(super) async fn serve_connection(self: Rc<Self>, stream: impl ByteStream) {
        let result = match self.protocol.handler {
            Handler::Echo => self.serve_echo(stream).await,
            Handler::Checksum { flushes_each_chunk } => {
                self.serve_checksum(stream, flushes_each_chunk).await
            }
            Handler::BlockingChecksum => self.serve_blocking_checksum(stream).await,
        };
        if let Err(error) = result {
            self.first_error.borrow_mut().get_or_insert(error);
        }
        self.open_connection_count.update(|count| count - 1);
        self.state_changed.notify();
    }

    async fn serve_echo(&self, mut stream: impl ByteStream) -> io::Result<()> {
        let mut buffer = vec![0; self.protocol.request.len];
        loop {
            stream.read_exact(&mut buffer).await?;
            stream.write_all(&mut buffer).await?;
            stream.flush().await?;
            self.record_reply();
        }
    }

    async fn serve_checksum(
        &self,
        mut stream: impl ByteStream,
        flushes_each_chunk: bool,
    ) -> io::Result<()> {
        let mut request = vec![0; self.protocol.request.len];
        let mut reply = self.reply_payload.clone();
        let reply_chunk_count = self.protocol.reply.count;
        loop {
            let mut checksum = 0;
            for _ in 0..self.protocol.request.count {
                stream.read_exact(&mut request).await?;
                checksum = update_checksum(checksum, &request, self.coverage.get());
            }

            for chunk_index in 0..reply_chunk_count {
                write_header(&mut reply, compute_reply_header(checksum, chunk_index));
                stream.write_all(&mut reply).await?;
                if flushes_each_chunk || chunk_index + 1 == reply_chunk_count {
                    stream.flush().await?;
                }
            }
            self.record_reply();
        }
    }

    async fn serve_blocking_checksum<S: ByteStream>(&self, mut stream: S) -> io::Result<()> {
        let mut reply = self.reply_payload.clone();
        loop {
            let mut request = vec![0; self.protocol.request.len];
            stream.read_exact(&mut request).await?;
            let coverage = self.coverage.get();
            let checksum =
                S::spawn_blocking(move || update_checksum(0, &request, coverage)).await?;
            write_header(&mut reply, compute_reply_header(checksum, 0));
            stream.write_all(&mut reply).await?;
            stream.flush().await?;
            self.record_reply();
        }
    }

    fn record_reply(&self) {
        self.pending_reply_count.update(|count| count - 1);
        if self.pending_reply_count.get() == 0 {
            self.state_changed.notify();
        }
    }
}
