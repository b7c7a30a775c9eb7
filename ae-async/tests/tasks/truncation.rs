//! The peer can distinguish a truncated stream from a complete one.

use ae_net::Bytes;
use futures_lite::stream::{self, StreamExt as _};
use http_body_util::{BodyExt, StreamBody, combinators::UnsyncBoxBody};
use hyper::Response;
use hyper::body::Frame;
use hyper::service::service_fn;

use crate::fixture::*;
use crate::support::*;

/// Returns what a TLS client receives from `service` after it has sent `request`.
fn receive_over_tls(sim: &mut Sim, service: Service, request: &[u8]) -> Received {
    let tls = TlsConfigs::new();
    start_server(sim, service.tls(tls.server.clone()));
    let mut client = tls.wrap_client(sim.connect("server:80").unwrap());
    client.write_all(request).unwrap();
    Received::read_from(client)
}

#[test]
fn task_that_is_cancelled_between_two_writes_sends_no_close_notify() {
    ae_sim::check(SEED_COUNT, |sim| {
        let service = ae_async::service(|_, mut stream| async move {
            let writer = spawn(async move {
                stream.write_all(b"first half").await?;
                sleep(HOUR).await;
                stream.write_all(b"second half").await
            });
            sleep(SECOND).await;
            writer.cancel();
        });
        let received = receive_over_tls(sim, service, b"");
        received.assert_is(b"first half", Some(ErrorKind::UnexpectedEof));
    });
}

#[test]
fn dropped_stream_sends_no_close_notify() {
    ae_sim::check(SEED_COUNT, |sim| {
        let service =
            ae_async::service(|_, mut stream| async move { stream.write_all(b"message").await });
        receive_over_tls(sim, service, b"").assert_is(b"message", Some(ErrorKind::UnexpectedEof));
    });
}

#[test]
fn close_write_sends_close_notify() {
    ae_sim::check(SEED_COUNT, |sim| {
        let service = ae_async::service(|_, mut stream| async move {
            stream.write_all(b"message").await?;
            stream.close_write().await
        });
        receive_over_tls(sim, service, b"").assert_is(b"message", None);
    });
}

type Chunk = Result<&'static str, &'static str>;

/// A response without a length, whose body is "first half" and, five seconds later, `last_chunk`.
async fn create_stalling_response(
    last_chunk: Chunk,
) -> io::Result<Response<UnsyncBoxBody<Bytes, &'static str>>> {
    let delayed = stream::once_future(async move {
        sleep(5 * SECOND).await;
        last_chunk
    });
    let chunks = stream::once(Ok("first half")).chain(delayed);
    let frames = chunks.map(|chunk| chunk.map(|text| Frame::data(Bytes::from(text))));
    Ok(Response::new(StreamBody::new(frames).boxed_unsync()))
}

#[test]
fn body_that_fails_under_tokio_io_sends_no_close_notify() {
    ae_sim::check(SEED_COUNT, |sim| {
        let service = ae_async::service(|_, stream| {
            let handler = service_fn(|_| create_stalling_response(Err("the body failed")));
            create_http1_builder().serve_connection(TokioIo(stream), handler)
        });
        let received = receive_over_tls(sim, service, b"GET / HTTP/1.0\r\n\r\n");
        assert!(received.bytes.ends_with(b"first half"), "{}", received.bytes.escape_ascii());
        assert!(received.error.is_some(), "the truncated body ended with close_notify");
    });
}

/// Whether or not the timeout ends the stall, the client gets the whole body or a reset.
#[test]
fn http_1_0_body_that_stalls_past_idle_timeout_is_complete_or_reset() {
    for last_chunk in [Ok(", second half"), Err("the body failed")] {
        ae_sim::check(SEED_COUNT, |sim| {
            let service = ae_async::service(move |_, stream| {
                let handler = service_fn(move |_| create_stalling_response(last_chunk));
                create_http1_builder().serve_connection(stream, handler)
            });
            start_server(sim, service.idle_timeout(SECOND));
            let mut client = sim.connect("server:80").unwrap();
            client.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();

            let Received { bytes, error } = Received::read_from(client);
            let is_complete = bytes.ends_with(b"first half, second half");
            let expected_error = (!is_complete).then_some(ErrorKind::ConnectionReset);
            assert_eq!(error, expected_error, "after {}", bytes.escape_ascii());
        });
    }
}
