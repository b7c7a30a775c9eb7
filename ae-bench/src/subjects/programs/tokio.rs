//! The servers on tokio.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use socket2::SockRef;
use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Builder;
use tokio_rustls::TlsAcceptor;

use super::file_reply::{FileReply, find_request_len};
use super::http;
use crate::workloads::programs::{Environment, ServerKind};

/// With tokio's default of 8 KiB, a relay uses several times as much CPU time.
const RELAY_BUFFER_LEN: usize = 128 << 10;

pub(super) fn run_server(server_kind: ServerKind, environment: &Environment) -> Result<()> {
    let mut builder = match server_kind {
        ServerKind::EchoOnWorkers => Builder::new_multi_thread(),
        _ => Builder::new_current_thread(),
    };
    let tls_acceptor = TlsAcceptor::from(environment.create_tls_server_config()?);
    let upstream = environment.upstream;
    let reply = Arc::new(FileReply::open(environment)?);

    let runtime = builder.worker_threads(2).enable_all().build()?;
    runtime.block_on(async {
        let listener = TcpListener::bind(environment.address).await?;
        // Accepted sockets inherit this option.
        SockRef::from(&listener).set_tcp_nodelay(true)?;
        loop {
            let (mut stream, _) = listener.accept().await?;
            match server_kind {
                ServerKind::TlsEcho => {
                    let handshake = tls_acceptor.accept(stream);
                    tokio::spawn(async { serve_echo(handshake.await?).await })
                }
                ServerKind::Relay => tokio::spawn(async move {
                    let mut server = TcpStream::connect(upstream).await?;
                    server.set_nodelay(true)?;
                    io::copy_bidirectional_with_sizes(
                        &mut stream,
                        &mut server,
                        RELAY_BUFFER_LEN,
                        RELAY_BUFFER_LEN,
                    )
                    .await?;
                    Ok(())
                }),
                ServerKind::File => tokio::spawn(serve_file(stream, Arc::clone(&reply))),
                ServerKind::Http => tokio::spawn(serve_http(stream)),
                _ => tokio::spawn(serve_echo(stream)),
            };
        }
    })
}

async fn serve_echo(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
    let mut buffer = Vec::with_capacity(16 << 10);
    while stream.read_buf(&mut buffer).await? > 0 {
        stream.write_all(&buffer).await?;
        stream.flush().await?;
        buffer.clear();
    }
    Ok(())
}

/// tokio has no sendfile. This reads on the runtime's thread, which is much cheaper than `tokio::fs::File`.
async fn serve_file(mut stream: TcpStream, reply: Arc<FileReply>) -> Result<()> {
    let FileReply { head, file, file_len } = &*reply;
    let mut input = Vec::with_capacity(4096);
    let mut output = [head.as_bytes(), &vec![0; *file_len]].concat();

    while stream.read_buf(&mut input).await? > 0 {
        while let Some(request_len) = find_request_len(&input) {
            input.drain(..request_len);
            file.read_exact_at(&mut output[head.len()..], 0)?;
            stream.write_all(&output).await?;
        }
    }
    Ok(())
}

async fn serve_http(stream: TcpStream) -> Result<()> {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new());
    let connection = builder.serve_connection(TokioIo::new(stream), service_fn(http::respond));
    connection.await.map_err(|error| anyhow!(error))
}
