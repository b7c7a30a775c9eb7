//! Runs a program on tokio and tokio-rustls.

use std::io::{self, Cursor, IoSlice};
use std::sync::Arc;
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader,
};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, LocalSet};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::interpreter::run_program;
use crate::runtime::{
    Context, Endpoint, IoFuture, LISTEN_ADDRESS, Reader, Runtime, Stream, Writer, set_buffer_sizes,
};
use crate::scenario::{Api, Setup};
use crate::tls;

pub(crate) fn run_on_tokio(context: Context, endpoint: Endpoint) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let tasks = LocalSet::new();
    let connection = tasks.block_on(&runtime, async {
        let stream = open_stream(context.scenario.setup, endpoint).await?;
        io::Result::Ok(run_program::<Tokio>(context, stream).await)
    })?;
    drop(tasks);
    drop(runtime);
    drop(connection);
    Ok(())
}

async fn open_stream(setup: Setup, endpoint: Endpoint) -> io::Result<Box<dyn Stream>> {
    let socket = match endpoint {
        Endpoint::Connect(address) => TcpStream::connect(address).await?,
        Endpoint::Listen(sender) => {
            let listener = TcpListener::bind(LISTEN_ADDRESS).await?;
            sender.send(listener.local_addr()?).unwrap();
            listener.accept().await?.0
        }
    };
    socket.set_nodelay(true)?;
    set_buffer_sizes(&SockRef::from(&socket), setup)?;
    let Some(configs) = setup.tls.map(tls::get_configs) else {
        return Ok(Box::new(TokioIo(BufReader::new(socket))));
    };
    let stream: TlsStream<TcpStream> = if setup.is_server {
        TlsAcceptor::from(Arc::clone(&configs.server)).accept(socket).await?.into()
    } else {
        let connector = TlsConnector::from(Arc::clone(&configs.client));
        connector.connect(tls::get_server_name(), socket).await?.into()
    };
    Ok(Box::new(TokioIo(stream)))
}

struct Tokio;

impl Runtime for Tokio {
    const IS_AE: bool = false;
    type Task<T: 'static> = JoinHandle<T>;

    fn spawn<T: 'static>(future: impl Future<Output = T> + 'static) -> JoinHandle<T> {
        tokio::task::spawn_local(future)
    }

    async fn join<T: 'static>(task: JoinHandle<T>) -> T {
        task.await.unwrap()
    }

    async fn cancel(task: JoinHandle<()>) {
        task.abort();
        assert!(task.await.unwrap_err().is_cancelled());
    }

    async fn sleep(duration: Duration) {
        tokio::time::sleep(duration).await;
    }

    async fn timeout<T>(duration: Duration, future: impl Future<Output = T>) -> Option<T> {
        tokio::time::timeout(duration, future).await.ok()
    }

    /// tokio has no graceful shutdown, so its streams continue unaffected.
    fn shutdown(_grace_period: Duration) {}
}

struct TokioIo<T>(T);

impl<T: AsyncBufRead + Unpin> Reader for TokioIo<T> {
    fn read<'a>(&'a mut self, _: Api, buffer: &'a mut [u8]) -> IoFuture<'a, usize> {
        Box::pin(self.0.read(buffer))
    }

    fn read_line<'a>(&'a mut self, _: Api, output: &'a mut Vec<u8>) -> IoFuture<'a, ()> {
        Box::pin(async { self.0.read_until(b'\n', output).await.map(drop) })
    }
}

impl<T: AsyncWrite + Unpin> Writer for TokioIo<T> {
    fn write<'a>(&'a mut self, _: Api, bytes: &'a [u8]) -> IoFuture<'a, usize> {
        Box::pin(self.0.write(bytes))
    }

    fn write_vectored<'a>(&'a mut self, _: Api, slices: &'a [IoSlice<'a>]) -> IoFuture<'a, usize> {
        Box::pin(self.0.write_vectored(slices))
    }

    fn flush(&mut self, _: Api) -> IoFuture<'_, ()> {
        Box::pin(self.0.flush())
    }

    fn close_write(&mut self, _: Api) -> IoFuture<'_, ()> {
        Box::pin(self.0.shutdown())
    }
}

impl Stream for TokioIo<BufReader<TcpStream>> {
    fn split(self: Box<Self>) -> (Box<dyn Reader>, Box<dyn Writer>) {
        let buffered = Cursor::new(self.0.buffer().to_vec());
        // As ae's, this write half sends a FIN when it is dropped.
        let (reader, writer) = self.0.into_inner().into_split();
        (Box::new(TokioIo(buffered.chain(BufReader::new(reader)))), Box::new(TokioIo(writer)))
    }
}

impl Stream for TokioIo<TlsStream<TcpStream>> {
    fn split(self: Box<Self>) -> (Box<dyn Reader>, Box<dyn Writer>) {
        let (reader, writer) = tokio::io::split(self.0);
        (Box::new(TokioIo(BufReader::new(reader))), Box::new(TokioIo(writer)))
    }
}
