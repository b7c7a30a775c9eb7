//! The adapters for ae-async on the default backend.

use std::io;
use std::net::TcpStream;
use std::rc::Rc;
use std::time::Duration;

use ae_async::{Spawn, Stream, Task};
use ae_core::EventLoop;
use ae_net::Net;
use anyhow::Result;
use futures_lite::AsyncBufReadExt;

use super::ae::NO_WAIT;
use super::net::create_loop;
use crate::sample::create_skip_error;
use crate::subjects::subject::{Category, Subject};
use crate::workloads::servers::{Server, ServerJob};
use crate::workloads::streams::{ByteStream, StreamJob, StreamRuntime};
use crate::workloads::tasks::{CompletionCounter, Runtime, TASK_BUFFER_LEN, TaskJob, WriteMode};

pub(super) fn create_subject<const IS_BATCHED: bool>(name: &'static str) -> Subject {
    Subject {
        tasks: Ok(TaskJob::sample::<RuntimeAdapter<IS_BATCHED>>),
        streams: Ok(StreamJob::sample::<RuntimeAdapter<IS_BATCHED>>),
        idle_task_memory: Ok(ServerJob::sample::<ServerAdapter<IS_BATCHED>>),
        ..Subject::unsupported(name, Category::Ae, "ae-async only adds tasks to ae-net")
    }
}

struct RuntimeAdapter<const IS_BATCHED: bool>(EventLoop<()>);

/// A `Stream` already buffers its output, so it needs neither a buffered writer nor a flush.
async fn echo_stream(
    mut stream: Stream,
    write_mode: WriteMode,
    counter: Rc<CompletionCounter>,
) -> io::Result<()> {
    let mut buffer = vec![0; TASK_BUFFER_LEN];
    while let len @ 1.. = stream.read(&mut buffer).await? {
        for chunk in write_mode.split_chunks(&buffer[..len]) {
            stream.write_all(chunk).await?;
        }
        counter.record_completions(len);
    }
    Ok(())
}

impl<const IS_BATCHED: bool> Runtime for RuntimeAdapter<IS_BATCHED> {
    fn new() -> Result<Self> {
        create_loop(IS_BATCHED).map(Self)
    }

    fn run(&mut self, future: impl Future<Output = ()> + 'static) -> Result<()> {
        self.0.spawn(|task| async move {
            future.await;
            task.with(|el, ()| el.stop());
        });
        Ok(self.0.run(&mut ())?)
    }

    fn spawn(future: impl Future<Output = ()> + 'static) {
        ae_async::spawn(future);
    }

    async fn timeout(duration: Duration, future: impl Future<Output = ()>) -> bool {
        ae_async::timeout(duration, future).await.is_ok()
    }

    fn spawn_echo_task(
        &mut self,
        socket: TcpStream,
        write_mode: WriteMode,
        counter: Rc<CompletionCounter>,
    ) -> Result<()> {
        let service = ae_async::service(move |_, stream| {
            echo_stream(stream, write_mode, Rc::clone(&counter))
        });
        self.0.adopt(socket, &service)?;
        Ok(())
    }
}

impl<const IS_BATCHED: bool> StreamRuntime for RuntimeAdapter<IS_BATCHED> {
    type Stream = Stream;

    fn spawn_connections<F: Future<Output = ()> + 'static>(
        &mut self,
        sockets: Vec<TcpStream>,
        serve_connection: impl Fn(Stream) -> F + 'static,
    ) -> Result<()> {
        let service = ae_async::service(move |_, stream| serve_connection(stream));
        for socket in sockets {
            self.0.adopt(socket, &service)?;
        }
        Ok(())
    }
}

impl ByteStream for Stream {
    async fn read_exact(&mut self, buffer: &mut Vec<u8>) -> io::Result<()> {
        Stream::read_exact(self, buffer).await
    }

    async fn write_all(&mut self, buffer: &mut Vec<u8>) -> io::Result<()> {
        Stream::write_all(self, buffer).await
    }

    async fn flush(&mut self) -> io::Result<()> {
        Stream::flush(self).await
    }

    async fn spawn_blocking(job: impl FnOnce() -> u64 + Send + 'static) -> io::Result<u64> {
        ae_async::spawn_blocking(job).await
    }
}

/// One task per connection, without a per-task buffer. The loop's state is the number of bytes that
/// remain to be echoed.
struct ServerAdapter<const IS_BATCHED: bool>(EventLoop<usize>);

async fn echo_unbuffered(task: Task<usize>, stream: Stream) -> io::Result<()> {
    let (mut reader, mut writer) = stream.split();
    while let input @ [_, ..] = reader.fill_buf().await? {
        let len = input.len();
        writer.write_all(input).await?;
        reader.consume(len);
        task.with(|el, remaining_len| {
            *remaining_len -= len;
            if *remaining_len == 0 {
                el.stop();
            }
        });
    }
    Ok(())
}

impl<const IS_BATCHED: bool> Server for ServerAdapter<IS_BATCHED> {
    fn new(sockets: &mut Vec<TcpStream>) -> Result<Self> {
        let mut el = create_loop(IS_BATCHED)?;
        let service = ae_async::service(echo_unbuffered);
        for socket in sockets.drain(..) {
            el.adopt(socket, &service)?;
        }
        el.process_events(&mut 0, NO_WAIT)?;
        Ok(Self(el))
    }

    fn echo_bytes(&mut self, mut remaining_len: usize) -> Result<()> {
        Ok(self.0.run(&mut remaining_len)?)
    }

    fn broadcast_messages(&mut self, _: &[&[u8]]) -> Result<()> {
        Err(create_skip_error("each stream is owned by its task"))
    }

    fn run_idle(&mut self, duration: Duration) -> Result<()> {
        Ok(self.0.block_on(&mut 0, |_| ae_async::sleep(duration))?)
    }
}
