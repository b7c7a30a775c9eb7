//! `flush` and `close_write` complete only when the kernel has the output, through every adapter.

use std::net::{Shutdown, TcpStream};
use std::pin::Pin;

use hyper::body::Incoming;
use hyper::rt::Write as HyperWrite;
use hyper::service::service_fn;
use hyper::{Request, Response};

use crate::fixture::*;
use crate::support::*;

#[derive(Clone, Copy, Debug)]
enum Adapter {
    Inherent,
    FuturesIo,
    Tokio,
    Hyper,
}

const ADAPTERS: [Adapter; 4] =
    [Adapter::Inherent, Adapter::FuturesIo, Adapter::Tokio, Adapter::Hyper];

impl Adapter {
    async fn flush(self, stream: &mut Stream) -> io::Result<()> {
        match self {
            Self::Inherent => stream.flush().await,
            Self::FuturesIo => futures_lite::AsyncWriteExt::flush(stream).await,
            Self::Tokio => tokio::io::AsyncWriteExt::flush(stream).await,
            Self::Hyper => poll_fn(|cx| Pin::new(&mut *stream).poll_flush(cx)).await,
        }
    }

    async fn close_write(self, stream: &mut Stream) -> io::Result<()> {
        match self {
            Self::Inherent => stream.close_write().await,
            Self::FuturesIo => futures_lite::AsyncWriteExt::close(stream).await,
            Self::Tokio => tokio::io::AsyncWriteExt::shutdown(stream).await,
            Self::Hyper => poll_fn(|cx| Pin::new(&mut *stream).poll_shutdown(cx)).await,
        }
    }
}

#[test]
fn flush_waits_until_output_is_written_to_socket() {
    for adapter in ADAPTERS {
        run_on_kernel(move |task| async move {
            let (listener, address) = bind_loopback();
            let mut stream = ae_async::connect(address).await?;
            stream.write_all(b"message").await?;
            adapter.flush(&mut stream).await?;
            duplicate_socket(task, &stream).shutdown(Shutdown::Write)?;
            assert_eq!(io::read_to_string(listener.accept()?.0)?, "message", "{adapter:?}");
            Ok(())
        });
    }
}

#[test]
fn close_write_waits_until_fin_is_sent() {
    for adapter in ADAPTERS {
        run_on_kernel(move |task| async move {
            let (_listener, address) = bind_loopback();
            let mut stream = ae_async::connect(address).await?;
            let mut socket = duplicate_socket(task, &stream);
            stream.write_all(b"message").await?;
            stream.flush().await?;
            adapter.close_write(&mut stream).await?;
            let result = socket.write(b"after the FIN").map_err(|error| error.kind());
            assert_eq!(result, Err(ErrorKind::BrokenPipe), "{adapter:?}");
            Ok(())
        });
    }
}

#[test]
fn close_write_waits_until_close_notify_is_written_to_socket() {
    for adapter in ADAPTERS {
        run_on_kernel(move |task| async move {
            let tls = TlsConfigs::new();
            let (address, reader) = tls.spawn_reader();
            let settings = Settings::default().tls(tls.client);
            let mut stream = ae_async::connect_with(address, HOUR, settings).await?;
            let socket = duplicate_socket(task, &stream);
            stream.write_all(b"message").await?;
            stream.flush().await?;
            adapter.close_write(&mut stream).await?;
            // This fails if the connection has already closed in both directions.
            _ = socket.shutdown(Shutdown::Write);
            reader.join().unwrap().assert_is(b"message", None);
            Ok(())
        });
    }
}

#[test]
fn flush_of_upgraded_connection_waits_until_output_is_written_to_socket() {
    run_on_kernel(|task| async move {
        let listener = ae_async::listen("127.0.0.1:0")?;
        let mut client = TcpStream::connect(listener.address().to_string())?;
        client.write_all(b"GET / HTTP/1.1\r\nconnection: upgrade\r\nupgrade: test\r\n\r\n")?;
        let stream = listener.accept().await?;
        let socket = duplicate_socket(task, &stream);

        let (upgrade_sender, upgrade_receiver) = async_channel::unbounded();
        let handler = service_fn(move |request: Request<Incoming>| {
            upgrade_sender.try_send(hyper::upgrade::on(request)).unwrap();
            std::future::ready(Response::builder().status(101).body(String::new()))
        });
        create_http1_builder().serve_connection(stream, handler).with_upgrades().await.unwrap();
        let mut upgraded = upgrade_receiver.recv().await.unwrap().await.unwrap();
        assert_eq!(poll_fn(|cx| Pin::new(&mut upgraded).poll_write(cx, b"message")).await?, 7);
        poll_fn(|cx| Pin::new(&mut upgraded).poll_flush(cx)).await?;
        socket.shutdown(Shutdown::Write)?;

        let response = io::read_to_string(client)?;
        assert!(response.ends_with("\r\n\r\nmessage"), "the client got {response:?}");
        Ok(())
    });
}
