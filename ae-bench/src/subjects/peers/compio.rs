//! The adapters for compio on io_uring.

use std::rc::Rc;
use std::time::Duration;
use std::{io, mem};

use anyhow::Result;
use compio::buf::{BufResult, IntoInner, IoBuf};
use compio::driver::ProactorBuilder;
use compio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufWriter};
use compio::net::TcpStream;

use crate::sample::create_skip_error;
use crate::workloads::streams::{ByteStream, StreamRuntime};
use crate::workloads::tasks::{
    CompletionCounter, MESSAGE_LEN, Runtime, TASK_BUFFER_LEN, WriteMode,
};

pub(super) struct Compio(compio::runtime::Runtime);

async fn echo_stream(
    mut reader: impl AsyncRead,
    mut writer: impl AsyncWrite,
    write_mode: WriteMode,
    counter: Rc<CompletionCounter>,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(TASK_BUFFER_LEN);
    loop {
        let read_result;
        BufResult(read_result, buffer) = reader.read(buffer).await;
        let len @ 1.. = read_result? else { return Ok(()) };

        let write_len = if write_mode == WriteMode::Single { len } else { MESSAGE_LEN };
        for start in (0..len).step_by(write_len) {
            let BufResult(write_result, slice) =
                writer.write_all(buffer.slice(start..len.min(start + write_len))).await;
            write_result?;
            buffer = slice.into_inner();
        }
        writer.flush().await?;
        counter.record_completions(len);
    }
}

impl Runtime for Compio {
    fn new() -> Result<Self> {
        let mut proactor = ProactorBuilder::new();
        proactor.capacity(4096);
        let runtime = compio::runtime::Runtime::builder().with_proactor(proactor).build();
        runtime.map(Self).map_err(create_skip_error)
    }

    fn run(&mut self, future: impl Future<Output = ()> + 'static) -> Result<()> {
        let result = self.0.block_on(async { compio::runtime::spawn(future).await });
        result.map_err(|error| anyhow::anyhow!("the task failed: {error}"))
    }

    fn spawn(future: impl Future<Output = ()> + 'static) {
        compio::runtime::spawn(future).detach();
    }

    async fn timeout(duration: Duration, future: impl Future<Output = ()>) -> bool {
        compio::time::timeout(duration, future).await.is_ok()
    }

    fn spawn_echo_task(
        &mut self,
        socket: std::net::TcpStream,
        write_mode: WriteMode,
        counter: Rc<CompletionCounter>,
    ) -> Result<()> {
        self.0.block_on(async {
            let stream = TcpStream::from_std(socket)?;
            Self::spawn(async move {
                _ = match write_mode {
                    WriteMode::PerMessageBuffered => {
                        echo_stream(&stream, BufWriter::new(&stream), write_mode, counter).await
                    }
                    _ => echo_stream(&stream, &stream, write_mode, counter).await,
                };
            });
            Ok(())
        })
    }
}

impl StreamRuntime for Compio {
    type Stream = TcpStream;

    fn spawn_connections<F: Future<Output = ()> + 'static>(
        &mut self,
        sockets: Vec<std::net::TcpStream>,
        serve_connection: impl Fn(TcpStream) -> F + 'static,
    ) -> Result<()> {
        self.0.block_on(async {
            for socket in sockets {
                Self::spawn(serve_connection(TcpStream::from_std(socket)?));
            }
            Ok(())
        })
    }
}

impl ByteStream for TcpStream {
    async fn read_exact(&mut self, buffer: &mut Vec<u8>) -> io::Result<()> {
        let BufResult(result, returned_buffer) =
            AsyncReadExt::read_exact(self, mem::take(buffer)).await;
        *buffer = returned_buffer;
        result
    }

    async fn write_all(&mut self, buffer: &mut Vec<u8>) -> io::Result<()> {
        let BufResult(result, returned_buffer) =
            AsyncWriteExt::write_all(self, mem::take(buffer)).await;
        *buffer = returned_buffer;
        result
    }

    async fn flush(&mut self) -> io::Result<()> {
        AsyncWrite::flush(self).await
    }

    async fn spawn_blocking(job: impl FnOnce() -> u64 + Send + 'static) -> io::Result<u64> {
        let result = compio::runtime::spawn_blocking(job).await;
        result.map_err(|error| io::Error::other(error.to_string()))
    }
}
