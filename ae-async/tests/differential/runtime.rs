//! The interface through which one program drives either runtime.

use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use socket2::SockRef;

use crate::checkpoint::Checkpoints;
use crate::outcome::Log;
use crate::scenario::{Api, Scenario, Setup};

pub(crate) type IoFuture<'a, T> = Pin<Box<dyn Future<Output = io::Result<T>> + 'a>>;

pub(crate) trait Runtime: 'static {
    const IS_AE: bool;
    type Task<T: 'static>;

    fn spawn<T: 'static>(future: impl Future<Output = T> + 'static) -> Self::Task<T>;
    async fn join<T: 'static>(task: Self::Task<T>) -> T;
    /// Returns once the task's future has been dropped.
    async fn cancel(task: Self::Task<()>);
    async fn sleep(duration: Duration);
    async fn timeout<T>(duration: Duration, future: impl Future<Output = T>) -> Option<T>;
    fn shutdown(grace_period: Duration);
}

/// The `output` of a method holds the bytes that it has consumed, even if it fails or is cancelled.
pub(crate) trait Reader {
    fn read<'a>(&'a mut self, api: Api, buffer: &'a mut [u8]) -> IoFuture<'a, usize>;
    fn read_line<'a>(&'a mut self, api: Api, output: &'a mut Vec<u8>) -> IoFuture<'a, ()>;

    fn read_exact<'a>(
        &'a mut self,
        api: Api,
        len: usize,
        output: &'a mut Vec<u8>,
    ) -> IoFuture<'a, ()> {
        Box::pin(read_exact_in_parts(self, api, len, output))
    }
}

pub(crate) trait Writer {
    fn write<'a>(&'a mut self, api: Api, bytes: &'a [u8]) -> IoFuture<'a, usize>;
    fn write_vectored<'a>(&'a mut self, api: Api, slices: &'a [IoSlice<'a>])
    -> IoFuture<'a, usize>;
    fn flush(&mut self, api: Api) -> IoFuture<'_, ()>;
    fn close_write(&mut self, api: Api) -> IoFuture<'_, ()>;

    /// Adds each length that the stream reports as written to `log`.
    fn write_all<'a>(&'a mut self, api: Api, bytes: &'a [u8], log: &'a Log) -> IoFuture<'a, ()> {
        Box::pin(write_all_in_parts(self, api, bytes, log))
    }
}

pub(crate) trait Stream: Reader + Writer {
    fn split(self: Box<Self>) -> (Box<dyn Reader>, Box<dyn Writer>);
}

/// The loop of the libraries' `read_exact`, which would not show its progress when cancelled.
pub(crate) async fn read_exact_in_parts(
    reader: &mut (impl Reader + ?Sized),
    api: Api,
    mut len: usize,
    output: &mut Vec<u8>,
) -> io::Result<()> {
    let mut buffer = vec![0; len];
    while len > 0 {
        let read_len = reader.read(api, &mut buffer[..len]).await?;
        if read_len == 0 {
            break;
        }
        output.extend_from_slice(&buffer[..read_len]);
        len -= read_len;
    }
    Ok(())
}

/// The loop of the libraries' `write_all`, which would not show its progress when cancelled.
pub(crate) async fn write_all_in_parts(
    writer: &mut (impl Writer + ?Sized),
    api: Api,
    mut bytes: &[u8],
    log: &Log,
) -> io::Result<()> {
    while !bytes.is_empty() {
        let len = writer.write(api, bytes).await?;
        record_write(log, len)?;
        bytes = &bytes[len..];
    }
    Ok(())
}

pub(crate) fn record_write(log: &Log, len: usize) -> io::Result<()> {
    if len == 0 {
        return Err(ErrorKind::WriteZero.into());
    }
    log.lock().written_len += len;
    Ok(())
}

/// The state of one side of a run.
#[derive(Clone)]
pub(crate) struct Context {
    pub(crate) scenario: Arc<Scenario>,
    pub(crate) checkpoints: Arc<Checkpoints>,
    pub(crate) log: Log,
}

/// How the program gets its connection.
pub(crate) enum Endpoint {
    Connect(SocketAddr),
    /// It listens, and sends its address to the peer.
    Listen(Sender<SocketAddr>),
}

pub(crate) const LISTEN_ADDRESS: &str = "127.0.0.1:0";

pub(crate) fn set_buffer_sizes(socket: &SockRef<'_>, setup: Setup) -> io::Result<()> {
    if let Some(size) = setup.send_buffer_size {
        socket.set_send_buffer_size(size)?;
        // Linux doubles this to its default. It stops growth, and shrinks no advertised window.
        socket.set_recv_buffer_size(64 << 10)?;
    }
    Ok(())
}
