//! The adapters for monoio on io_uring.

use std::rc::Rc;
use std::time::Duration;
use std::{io, mem};

use anyhow::Result;
use monoio::buf::IoBuf;
use monoio::io::{AsyncReadRent, AsyncReadRentExt, AsyncWriteRent, AsyncWriteRentExt, BufWriter};
use monoio::net::TcpStream;
use monoio::time::TimeDriver;
use monoio::{IoUringDriver, RuntimeBuilder};

use crate::sample::create_skip_error;
use crate::workloads::streams::{ByteStream, StreamRuntime};
use crate::workloads::tasks::{
    CompletionCounter, MESSAGE_LEN, Runtime, TASK_BUFFER_LEN, WriteMode,
};

pub(super) struct Monoio(monoio::Runtime<TimeDriver<IoUringDriver>>);

async fn echo_stream(
    mut stream: impl AsyncReadRent + AsyncWriteRent,
    write_mode: WriteMode,
    counter: Rc<CompletionCounter>,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(TASK_BUFFER_LEN);
    loop {
        let read_result;
        (read_result, buffer) = stream.read(buffer).await;
        let len @ 1.. = read_result? else { return Ok(()) };

        let write_len = if write_mode == WriteMode::Single { len } else { MESSAGE_LEN };
        for start in (0..len).step_by(write_len) {
            let (write_result, slice) =
                stream.write_all(buffer.slice(start..len.min(start + write_len))).await;
            write_result?;
            buffer = slice.into_inner();
        }
        stream.flush().await?;
        counter.record_completions(len);
    }
}

impl Runtime for Monoio {
    fn new() -> Result<Self> {
        let builder = RuntimeBuilder::<IoUringDriver>::new().with_entries(4096).enable_timer();
        builder.build().map(Self).map_err(create_skip_error)
    }

    fn run(&mut self, future: impl Future<Output = ()> + 'static) -> Result<()> {
        self.0.block_on(async { monoio::spawn(future).await });
        Ok(())
    }

    fn spawn(future: impl Future<Output = ()> + 'static) {
        monoio::spawn(future);
    }

    async fn timeout(duration: Duration, future: impl Future<Output = ()>) -> bool {
        monoio::time::timeout(duration, future).await.is_ok()
    }

    fn spawn_echo_task(
        &mut self,
        socket: std::net::TcpStream,
        write_mode: WriteMode,
        counter: Rc<CompletionCounter>,
    ) -> Result<()> {
        self.0.block_on(async {
            let stream = TcpStream::from_std(socket)?;
            match write_mode {
                WriteMode::PerMessageBuffered => {
                    monoio::spawn(echo_stream(BufWriter::new(stream), write_mode, counter))
                }
                _ => monoio::spawn(echo_stream(stream, write_mode, counter)),
            };
            Ok(())
        })
    }
}

impl StreamRuntime for Monoio {
    type Stream = TcpStream;
    const HAS_THREAD_POOL: bool = false;

    fn spawn_connections<F: Future<Output = ()> + 'static>(
        &mut self,
        sockets: Vec<std::net::TcpStream>,
        serve_connection: impl Fn(TcpStream) -> F + 'static,
    ) -> Result<()> {
        self.0.block_on(async {
            for socket in sockets {
                monoio::spawn(serve_connection(TcpStream::from_std(socket)?));
            }
            Ok(())
        })
    }
}

impl ByteStream for TcpStream {
    async fn read_exact(&mut self, buffer: &mut Vec<u8>) -> io::Result<()> {
        let (result, returned_buffer) = AsyncReadRentExt::read_exact(self, mem::take(buffer)).await;
        *buffer = returned_buffer;
        result.map(drop)
    }

    async fn write_all(&mut self, buffer: &mut Vec<u8>) -> io::Result<()> {
        let (result, returned_buffer) = AsyncWriteRentExt::write_all(self, mem::take(buffer)).await;
        *buffer = returned_buffer;
        result.map(drop)
    }

    async fn flush(&mut self) -> io::Result<()> {
        AsyncWriteRent::flush(self).await
    }

    async fn spawn_blocking(_: impl FnOnce() -> u64 + Send + 'static) -> io::Result<u64> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
