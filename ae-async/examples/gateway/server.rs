//! Serves client connections, and dispatches each request to its route.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ae_async::{Hyper, ReplyWatch, Settings, Stream, Task, TimedOut, WatchedBody, timeout};
use ae_net::{Address, Conn, Service};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};

use super::access_log::AccessLogEntry;
use super::config::Route;
use super::files::serve_file;
use super::proxy::{ConnectionPool, forward_request};
use super::response::{Body, create_empty_response};
use super::state::Gateway;

/// A response must begin within this time of its request.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);
const CLIENT_IDLE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
struct Client {
    task: Task<ConnectionPool>,
    conn: Conn,
    peer: SocketAddr,
}

pub(crate) fn create_service(gateway: Arc<Gateway>) -> Service<ConnectionPool> {
    let settings = Settings::default().tls(gateway.tls.clone()).idle_timeout(CLIENT_IDLE_TIMEOUT);
    ae_async::service(move |task, stream| serve_connection(Arc::clone(&gateway), task, stream))
        .settings(settings)
}

async fn serve_connection(gateway: Arc<Gateway>, task: Task<ConnectionPool>, stream: Stream) {
    let Some(Address::Tcp(peer)) = stream.peer_address() else { return };
    let client = Client { task, conn: stream.conn(), peer };
    let handler = service_fn(|request| handle_request(&gateway, client, request));

    let mut builder = http1::Builder::new();
    builder.timer(Hyper);
    // The tests run in the simulator, where the wall clock would make a run non-deterministic.
    builder.auto_date_header(!cfg!(test));

    let connection = builder.serve_connection(stream, handler);
    let result =
        ae_async::with_shutdown_hook(connection, |connection| connection.graceful_shutdown()).await;
    if let Err(error) = result
        && error.is_parse()
    {
        (gateway.logger)(format!("{peer} bad request: {error}"));
    }
}

async fn handle_request(
    gateway: &Gateway,
    client: Client,
    request: Request<Incoming>,
) -> Result<Response<WatchedBody<Body>>, Infallible> {
    let mut log_entry = AccessLogEntry::new(Arc::clone(&gateway.logger), client.peer, &request);
    let watch = ReplyWatch::new(client.conn, &request);

    let uri = request.uri().clone();
    let route = gateway.find_route(uri.path());
    let error_status = match route {
        Some((Route::Proxy(_), _)) => StatusCode::BAD_GATEWAY,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    let is_get_or_head = matches!(*request.method(), Method::GET | Method::HEAD);

    let result = match route {
        Some((Route::Proxy(upstream), _)) => {
            let response = forward_request(client.task, client.peer, upstream, request);
            timeout(RESPONSE_TIMEOUT, response).await
        }
        Some((Route::Files(root), relative_path)) if is_get_or_head => {
            timeout(RESPONSE_TIMEOUT, serve_file(root, relative_path)).await
        }
        Some((Route::Files(_), _)) => Ok(Ok(create_empty_response(StatusCode::NOT_IMPLEMENTED))),
        None => Ok(Ok(create_empty_response(StatusCode::NOT_FOUND))),
    };
    let (response, error) = match result {
        Ok(Ok(response)) => (response, None),
        Ok(Err(error)) => (create_empty_response(error_status), Some(error)),
        Err(TimedOut) => (create_empty_response(StatusCode::GATEWAY_TIMEOUT), None),
    };

    log_entry.record_status(response.status());
    if let Some(error) = error {
        log_entry.record_error(error);
    }
    Ok(watch.follow(response, move |result| log_entry.finish(result)))
}
