//! Forwards requests to upstreams, over pooled connections where that is safe.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use ae_async::{Settings, Task};
use ae_net::Address;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{CONNECTION, CONTENT_LENGTH, HOST, HeaderMap, TRANSFER_ENCODING};
use hyper::http::request::Parts;
use hyper::{Request, Response, Version};

use super::BoxError;
use super::response::Body;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
const UPSTREAM_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_IDLE_CONNECTIONS_PER_UPSTREAM: usize = 64;

/// `Transfer-Encoding` is not among them, since hyper decodes the chunks and encodes them again.
const HOP_BY_HOP_HEADERS: [&str; 7] = [
    "connection",
    "keep-alive",
    "te",
    "upgrade",
    "proxy-connection",
    "proxy-authenticate",
    "proxy-authorization",
];

/// The state of each worker: its idle connections, by upstream address.
#[derive(Default)]
pub(crate) struct ConnectionPool {
    idle_senders: BTreeMap<String, Vec<SendRequest<Body>>>,
}

impl ConnectionPool {
    fn take(&mut self, upstream_name: &str) -> Option<SendRequest<Body>> {
        self.idle_senders.get_mut(upstream_name)?.pop()
    }

    fn insert(&mut self, upstream_name: String, sender: SendRequest<Body>) {
        let senders = self.idle_senders.entry(upstream_name).or_default();
        senders.retain(|sender| !sender.is_closed());
        if senders.len() < MAX_IDLE_CONNECTIONS_PER_UPSTREAM {
            senders.push(sender);
        }
    }
}

pub(super) async fn forward_request(
    task: Task<ConnectionPool>,
    peer: SocketAddr,
    upstream: Address,
    request: Request<Incoming>,
) -> Result<Response<Body>, BoxError> {
    let upstream_name = upstream.to_string();
    let (mut head, body) = request.into_parts();
    rewrite_request_head(&mut head, &upstream_name, peer)?;

    // A pooled connection may be stale, so it is used only for a request that is safe to retry.
    let is_retryable = head.method.is_idempotent() && body.is_end_stream();
    let (mut sender, mut response) = if is_retryable
        && let Some(mut sender) = task.with(|_, pool| pool.take(&upstream_name))
        && let request = Request::from_parts(head.clone(), Body::default())
        && let Ok(response) = sender.send_request(request).await
    {
        (sender, response)
    } else {
        let mut sender = connect_to_upstream(upstream).await?;
        let response = sender.send_request(Request::from_parts(head, box_body(body))).await?;
        (sender, response)
    };

    ae_async::spawn(async move {
        // The connection is ready for another request once the response body has been read.
        if sender.ready().await.is_ok() {
            task.with(|_, pool| pool.insert(upstream_name, sender));
        }
    });

    normalize_framing(&mut response)?;
    remove_hop_by_hop_headers(response.headers_mut());
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(box_body))
}

async fn connect_to_upstream(upstream: Address) -> Result<SendRequest<Body>, BoxError> {
    let settings = Settings::default().idle_timeout(UPSTREAM_IDLE_TIMEOUT);
    let stream = ae_async::connect_with(upstream, CONNECT_TIMEOUT, settings).await?;
    let (sender, connection) = http1::handshake(stream).await?;
    ae_async::spawn(connection);
    Ok(sender)
}

fn rewrite_request_head(
    head: &mut Parts,
    upstream_name: &str,
    peer: SocketAddr,
) -> Result<(), BoxError> {
    remove_hop_by_hop_headers(&mut head.headers);
    head.headers.entry(HOST).or_insert(upstream_name.parse()?);
    head.headers.insert("x-forwarded-for", peer.ip().to_string().parse()?);

    let path_and_query = head.uri.path_and_query().ok_or("no path")?;
    head.uri = path_and_query.clone().into();
    head.version = Version::HTTP_11;
    Ok(())
}

/// Requires a length or plain chunked encoding. Otherwise a crash of the upstream would look like the end of the body.
fn normalize_framing(response: &mut Response<Incoming>) -> Result<(), BoxError> {
    let has_length = response.body().size_hint().exact().is_some();
    if has_length && !response.status().is_informational() {
        return Ok(());
    }

    let encodings: Vec<_> = response.headers().get_all(TRANSFER_ENCODING).iter().collect();
    if !has_length && encodings == ["chunked"] {
        // Chunked encoding overrides a declared length.
        response.headers_mut().remove(CONTENT_LENGTH);
        return Ok(());
    }
    Err("the reply has neither a length nor plain chunks".into())
}

/// Removes the standard hop-by-hop headers, and those that the `Connection` header lists.
fn remove_hop_by_hop_headers(headers: &mut HeaderMap) {
    let mut listed_names = Vec::new();
    for value in headers.get_all(CONNECTION) {
        for name in String::from_utf8_lossy(value.as_bytes()).split(',') {
            listed_names.push(name.trim().to_owned());
        }
    }

    for name in HOP_BY_HOP_HEADERS {
        headers.remove(name);
    }
    for name in listed_names {
        headers.remove(name);
    }
}

fn box_body(body: Incoming) -> Body {
    body.map_err(BoxError::from).boxed_unsync()
}
