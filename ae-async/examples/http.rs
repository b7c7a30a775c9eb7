//! hyper on ae: HTTP/1.1 and HTTP/2, with TLS, on several threads. SIGINT or SIGTERM shuts it down gracefully.
//!
//! ```sh
//! cargo run --release -p ae-async --example http -- 127.0.0.1:8080 2 [cert.pem key.pem]
//! curl 127.0.0.1:8080/            # also /slow, and POST /echo
//! ```

use std::convert::Infallible;
use std::error::Error;
use std::time::Duration;

use ae_async::{Hyper, Stream};
use ae_core::EventLoop;
use ae_core::signal::{SIGINT, SIGTERM};
use ae_net::{Bytes, TlsConfig, Workers};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::server::conn::auto::Builder;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

type Body = Either<Full<Bytes>, Incoming>;
type BoxError = Box<dyn Error + Send + Sync>;

const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const GRACE_PERIOD: Duration = Duration::from_secs(10);

pub(crate) async fn respond(request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
    let response = match request.uri().path() {
        "/" => create_text_response("hello\n"),
        "/slow" => {
            ae_async::sleep(Duration::from_secs(1)).await;
            create_text_response("worth the wait\n")
        }
        "/echo" => Response::new(Either::Right(request.into_body())),
        _ => {
            let mut response = create_text_response("not found\n");
            *response.status_mut() = StatusCode::NOT_FOUND;
            response
        }
    };
    Ok(response)
}

fn create_text_response(text: &'static str) -> Response<Body> {
    Response::new(Either::Left(text.into()))
}

async fn serve_connection(stream: Stream) -> Result<(), BoxError> {
    let mut builder = Builder::new(Hyper);
    builder.http1().timer(Hyper).http2().timer(Hyper);
    let connection = builder.serve_connection(stream, service_fn(respond));
    // On shutdown, hyper completes the requests in progress and notifies the client that it accepts no more.
    ae_async::with_shutdown_hook(connection, |connection| connection.graceful_shutdown()).await
}

fn load_tls_config(chain_path: &str, key_path: &str) -> Result<TlsConfig, BoxError> {
    let chain = CertificateDer::pem_file_iter(chain_path)
        .and_then(Iterator::collect)
        .map_err(|error| format!("{chain_path}: {error}"))?;
    let key =
        PrivateKeyDer::from_pem_file(key_path).map_err(|error| format!("{key_path}: {error}"))?;

    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let mut config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(config.into())
}

fn main() -> Result<(), BoxError> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (address, thread_count, tls_config) = match &arguments[..] {
        [address, thread_count] => (address, thread_count, None),
        [address, thread_count, chain_path, key_path] => {
            (address, thread_count, Some(load_tls_config(chain_path, key_path)?))
        }
        _ => return Err("usage: http ADDRESS THREADS [CERTIFICATES.pem KEY.pem]".into()),
    };
    let thread_count = thread_count
        .parse()
        .map_err(|_| format!("expected a number for THREADS, got {thread_count}"))?;

    let mut signal_loop = EventLoop::<()>::unbounded()?;
    for signal in [SIGINT, SIGTERM] {
        signal_loop.watch_signal(signal, |el, _, _| el.stop())?;
    }

    let workers = Workers::start(address, thread_count, move |_: &mut EventLoop<()>, _| {
        let mut service =
            ae_async::service(|_, stream| serve_connection(stream)).idle_timeout(IDLE_TIMEOUT);
        if let Some(tls_config) = &tls_config {
            service = service.tls(tls_config.clone());
        }
        Ok(((), service))
    })?;
    println!("listening on {}", workers.address());

    signal_loop.run(&mut ())?;
    Ok(workers.stop(GRACE_PERIOD)?)
}
