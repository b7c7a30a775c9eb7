//! The body type that all routes share, and responses without a body.

use ae_net::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::header::CONTENT_LENGTH;
use hyper::{Response, StatusCode};

use super::BoxError;

pub(super) type Body = UnsyncBoxBody<Bytes, BoxError>;

pub(super) fn create_empty_response(status: StatusCode) -> Response<Body> {
    let mut response = Response::new(Body::default());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_LENGTH, 0.into());
    response
}
