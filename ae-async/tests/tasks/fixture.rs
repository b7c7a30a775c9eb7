//! Peers, TLS configs and adapters for the tests of the stream contract.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, ready};
use std::{panic, thread};

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig};
use rustls::{ServerConnection, StreamOwned};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::support::*;

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;

/// A test on the real clock that takes this long is reported as hung.
const HANG_TIMEOUT: Duration = Duration::from_secs(120);

/// Runs `test` on another thread, and fails if it has not returned after `HANG_TIMEOUT`.
pub(crate) fn run_with_watchdog(test: impl FnOnce() + Send + 'static) {
    let (exit_sender, exit_receiver) = mpsc::channel::<()>();
    let test_thread = thread::spawn(move || {
        let _disconnects_on_exit = exit_sender;
        test();
    });
    let result = exit_receiver.recv_timeout(HANG_TIMEOUT);
    assert_eq!(result, Err(mpsc::RecvTimeoutError::Disconnected), "the test hangs");
    if let Err(payload) = test_thread.join() {
        panic::resume_unwind(payload);
    }
}

/// Runs a task with real sockets and the real clock.
pub(crate) fn run_on_kernel<F: Future<Output = io::Result<()>> + 'static>(
    create_task: impl FnOnce(Task) -> F + Send + 'static,
) {
    run_with_watchdog(|| {
        let mut el = EventLoop::unbounded().unwrap();
        el.block_on(&mut (), create_task).unwrap().unwrap();
    });
}

pub(crate) fn bind_loopback() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// Duplicates the socket of `stream`. Shutting the duplicate down simulates the exit of the
/// process: whatever the loop has not written by then never reaches the peer.
pub(crate) fn duplicate_socket(task: Task, stream: &Stream) -> TcpStream {
    task.with(|el, ()| el.socket(stream.conn()).unwrap().try_clone_to_owned().unwrap().into())
}

/// Adds the host `server`, which listens on port 80.
pub(crate) fn start_server(sim: &mut Sim, service: Service) -> ae_sim::Host<()> {
    sim.host("server", move |el| el.listen(":80", &service).map(drop))
}

/// The bytes that a reader received, and the error that followed them unless the stream ended cleanly.
pub(crate) struct Received {
    pub(crate) bytes: Vec<u8>,
    pub(crate) error: Option<ErrorKind>,
}

impl Received {
    pub(crate) fn read_from(mut reader: impl Read) -> Self {
        let mut bytes = Vec::new();
        let error = reader.read_to_end(&mut bytes).err().map(|error| error.kind());
        Self { bytes, error }
    }

    pub(crate) async fn read_from_stream(stream: &mut Stream) -> Self {
        let mut bytes = Vec::new();
        let error = futures_lite::io::copy(stream, &mut bytes).await.err();
        Self { bytes, error: error.map(|error| error.kind()) }
    }

    #[track_caller]
    pub(crate) fn assert_is(&self, expected: &[u8], expected_error: Option<ErrorKind>) {
        assert_eq!((self.bytes.len(), self.error), (expected.len(), expected_error));
        assert!(self.bytes == expected, "the lengths are equal, but the bytes differ");
    }
}

/// A server with a self-signed certificate, and a client that trusts it.
pub(crate) struct TlsConfigs {
    pub(crate) server: Arc<ServerConfig>,
    pub(crate) client: Arc<ClientConfig>,
}

impl TlsConfigs {
    pub(crate) fn new() -> Self {
        let names = ["server".to_owned(), "127.0.0.1".to_owned()];
        let certified = rcgen::generate_simple_self_signed(names).unwrap();
        let key = PrivateKeyDer::Pkcs8(certified.signing_key.serialize_der().into());
        let mut server = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certified.cert.der().clone()], key)
            .unwrap();
        // A client that closes with a ticket unread would make its kernel send a reset.
        server.send_tls13_tickets = 0;

        let mut roots = RootCertStore::empty();
        roots.add(certified.cert.der().clone()).unwrap();
        let client = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        Self { server: Arc::new(server), client: Arc::new(client) }
    }

    pub(crate) fn wrap_client<T: Read + Write>(&self, socket: T) -> impl Read + Write + use<T> {
        let session = ClientConnection::new(self.client.clone(), "server".try_into().unwrap());
        StreamOwned::new(session.unwrap(), socket)
    }

    /// Starts a thread that accepts one TLS connection and reads it until EOF.
    pub(crate) fn spawn_reader(&self) -> (SocketAddr, thread::JoinHandle<Received>) {
        let (listener, address) = bind_loopback();
        let session = ServerConnection::new(self.server.clone()).unwrap();
        let reader = thread::spawn(move || {
            Received::read_from(StreamOwned::new(session, listener.accept().unwrap().0))
        });
        (address, reader)
    }
}

/// As hyper-util's `TokioIo`: hyper accesses the stream through tokio's traits.
pub(crate) struct TokioIo(pub(crate) Stream);

impl hyper::rt::Read for TokioIo {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut cursor: hyper::rt::ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let mut storage = vec![0; cursor.remaining()];
        let mut buffer = ReadBuf::new(&mut storage);
        ready!(AsyncRead::poll_read(Pin::new(&mut self.0), cx, &mut buffer))?;
        cursor.put_slice(buffer.filled());
        Poll::Ready(Ok(()))
    }
}

impl hyper::rt::Write for TokioIo {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        AsyncWrite::poll_write(Pin::new(&mut self.0), cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        AsyncWrite::poll_flush(Pin::new(&mut self.0), cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        AsyncWrite::poll_shutdown(Pin::new(&mut self.0), cx)
    }
}

/// Creates an HTTP/1 server without the `Date` header, which would make a simulation non-deterministic.
pub(crate) fn create_http1_builder() -> hyper::server::conn::http1::Builder {
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder.auto_date_header(false);
    builder
}
