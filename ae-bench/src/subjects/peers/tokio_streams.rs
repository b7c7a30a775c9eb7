//! The adapter for tokio's `TcpStream` in the stream workloads.

use std::io;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::tokio::RuntimeAdapter;
use crate::workloads::streams::{ByteStream, StreamRuntime};

impl StreamRuntime for RuntimeAdapter {
    type Stream = TcpStream;

    fn spawn_connections<F: Future<Output = ()> + 'static>(
        &mut self,
        sockets: Vec<std::net::TcpStream>,
        serve_connection: impl Fn(TcpStream) -> F + 'static,
    ) -> Result<()> {
        let _runtime_guard = self.0.enter();
        for socket in sockets {
            self.0.spawn_local(serve_connection(TcpStream::from_std(socket)?));
        }
        Ok(())
    }
}

impl ByteStream for TcpStream {
    async fn read_exact(&mut self, buffer: &mut Vec<u8>) -> io::Result<()> {
        AsyncReadExt::read_exact(self, buffer).await.map(drop)
    }

    async fn write_all(&mut self, buffer: &mut Vec<u8>) -> io::Result<()> {
        AsyncWriteExt::write_all(self, buffer).await
    }

    async fn flush(&mut self) -> io::Result<()> {
        AsyncWriteExt::flush(self).await
    }

    async fn spawn_blocking(job: impl FnOnce() -> u64 + Send + 'static) -> io::Result<u64> {
        Ok(tokio::task::spawn_blocking(job).await?)
    }
}
