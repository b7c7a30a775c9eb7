//! `idle_timeout` counts only time in which the peer must take the next step.

use ae_async::Hyper;
use http_body_util::BodyExt;
use hyper::client::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Request, Response, Version};
use hyper_util::server::conn::auto::Builder;
use tokio::sync::oneshot;

use crate::support::*;

const IDLE_TIMEOUT: Duration = SECOND;
const HANDLER_DURATION: Duration = Duration::from_secs(5);

/// How the handler waits for `HANDLER_DURATION`.
#[derive(Clone, Copy)]
enum Wait {
    Sleep,
    /// On a channel from a task that is unrelated to the connection.
    Channel,
}

fn start_http_server(sim: &mut Sim, version: Version, wait: Wait) {
    sim.host("server", move |el| {
        let (job_sender, job_receiver) = async_channel::unbounded::<oneshot::Sender<()>>();
        el.spawn(|_| async move {
            while let Ok(result_sender) = job_receiver.recv().await {
                sleep(HANDLER_DURATION).await;
                _ = result_sender.send(());
            }
        });
        let handler = service_fn(move |_| {
            let job_sender = job_sender.clone();
            async move {
                match wait {
                    Wait::Sleep => sleep(HANDLER_DURATION).await,
                    Wait::Channel => {
                        let (result_sender, result_receiver) = oneshot::channel();
                        job_sender.try_send(result_sender).unwrap();
                        result_receiver.await.unwrap();
                    }
                }
                io::Result::Ok(Response::new("response body".to_owned()))
            }
        });
        // hyper gets no timer, so that only `idle_timeout` can close the connection.
        let mut builder = Builder::new(Hyper);
        builder.http1().auto_date_header(false);
        builder.http2().auto_date_header(false);
        let builder = match version {
            Version::HTTP_2 => builder.http2_only(),
            _ => builder.http1_only(),
        };
        let service = ae_async::service(move |_, stream| {
            builder.serve_connection(stream, handler.clone()).into_owned()
        });
        el.listen(":80", &service.idle_timeout(IDLE_TIMEOUT)).map(drop)
    });
}

/// Sends one request and checks its response. Returns how long the connection then stays open.
async fn request_and_wait_for_close(version: Version) -> io::Result<Duration> {
    let stream = ae_async::connect("server:80").await?;
    let request = Request::get("http://server/").body(String::new()).unwrap();
    // The client closes the connection when its sender is dropped.
    let (response, connection, _sender): (_, _, Box<dyn std::any::Any>) = match version {
        Version::HTTP_2 => {
            let (mut sender, connection) = http2::handshake(Hyper, stream).await.unwrap();
            let connection = spawn(connection);
            (sender.send_request(request).await, connection, Box::new(sender))
        }
        _ => {
            let (mut sender, connection) = http1::handshake(stream).await.unwrap();
            let connection = spawn(connection);
            (sender.send_request(request).await, connection, Box::new(sender))
        }
    };
    let body = response.expect("a response").collect().await.unwrap();
    assert_eq!(body.to_bytes(), "response body");

    let idle_start = ae_async::now();
    _ = timeout(HOUR, connection).await.expect("the idle connection to close");
    Ok(ae_async::now() - idle_start)
}

fn assert_only_idle_time_counts(version: Version, wait: Wait) {
    ae_sim::check(SEED_COUNT, |sim| {
        start_http_server(sim, version, wait);
        run_on_host(sim, "client", move |_| async move {
            let idle_duration = request_and_wait_for_close(version).await?;
            let expected = IDLE_TIMEOUT * 9 / 10..IDLE_TIMEOUT * 5 / 2;
            assert!(expected.contains(&idle_duration), "closed after {idle_duration:?}");
            Ok(())
        });
    });
}

#[test]
fn http1_handler_may_sleep_and_connection_then_times_out() {
    assert_only_idle_time_counts(Version::HTTP_11, Wait::Sleep);
}

#[test]
fn http1_handler_may_await_channel_and_connection_then_times_out() {
    assert_only_idle_time_counts(Version::HTTP_11, Wait::Channel);
}

#[test]
fn http2_handler_may_sleep_and_connection_then_times_out() {
    assert_only_idle_time_counts(Version::HTTP_2, Wait::Sleep);
}

#[test]
fn http2_handler_may_await_channel_and_connection_then_times_out() {
    assert_only_idle_time_counts(Version::HTTP_2, Wait::Channel);
}

#[test]
fn http2_connection_without_requests_times_out() {
    ae_sim::check(SEED_COUNT, |sim| {
        start_http_server(sim, Version::HTTP_2, Wait::Sleep);
        run_on_host(sim, "client", |_| async {
            let stream = ae_async::connect("server:80").await?;
            let (_sender, connection) =
                http2::handshake::<_, _, String>(Hyper, stream).await.unwrap();
            _ = timeout(3 * IDLE_TIMEOUT, connection).await?;
            Ok(())
        });
    });
}

#[test]
fn timeout_delivers_complete_response_to_stalled_client() {
    ae_sim::check(SEED_COUNT, |sim| {
        sim.host("server", |el| {
            let handler =
                service_fn(|_| async { io::Result::Ok(Response::new("x".repeat(20_000))) });
            let service = ae_async::service(move |_, stream| {
                hyper::server::conn::http1::Builder::new()
                    .auto_date_header(false)
                    .serve_connection(stream, handler)
            });
            el.listen(":80", &service.idle_timeout(IDLE_TIMEOUT)).map(drop)
        });
        run_on_host(sim, "client", |_| async {
            let mut stream = ae_async::connect("server:80").await?;
            stream.write_all(b"GET / HTTP/1.1\r\n\r\n").await?;
            sleep(5 * IDLE_TIMEOUT).await;
            stream.read_exact(&mut [0; 20_000]).await
        });
    });
}

#[test]
fn sleep_after_cancelled_read_is_not_idle_time() {
    run_in_simulation(|_| async {
        let settings = Settings::default().idle_timeout(IDLE_TIMEOUT);
        let (mut client, mut server) = create_stream_pair_with(settings).await?;
        assert!(timeout(IDLE_TIMEOUT / 2, server.read(&mut [0])).await.is_err());
        sleep(HANDLER_DURATION).await;
        server.write_all(b"response\n").await?;
        assert_eq!(read_line(&mut client).await?, "response\n");

        // The next read has the whole timeout.
        let read_start = ae_async::now();
        let error = timeout(HOUR, server.read(&mut [0])).await?.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert!(ae_async::now() - read_start >= IDLE_TIMEOUT * 9 / 10);
        Ok(())
    });
}
