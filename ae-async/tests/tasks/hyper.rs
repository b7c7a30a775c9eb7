//! hyper's client and server in the simulator.

use ae_async::Hyper;
use ae_net::Bytes;
use futures_lite::stream::{self, StreamExt as _};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::server::conn::auto::Builder;

use crate::support::*;

type BoxError = Box<dyn std::error::Error>;

#[derive(Default)]
struct ClientCounters {
    response_count: u32,
    failure_count: u32,
}

/// The version is explicit, since hyper-util's detection rejects an HTTP/2 preface that arrives split.
fn create_builder(is_http2: bool) -> Builder<Hyper> {
    let mut builder = Builder::new(Hyper);
    // The `Date` header uses the wall clock, which is simulated only on Linux.
    builder.http1().timer(Hyper).auto_date_header(false);
    builder.http2().timer(Hyper).auto_date_header(false);
    if is_http2 { builder.http2_only() } else { builder.http1_only() }
}

fn get_server_address(is_http2: bool) -> &'static str {
    if is_http2 { "server:82" } else { "server:80" }
}

fn start_server(el: &mut EventLoop<()>) -> io::Result<()> {
    let echo =
        |request: Request<Incoming>| async { io::Result::Ok(Response::new(request.into_body())) };
    for is_http2 in [false, true] {
        let service = ae_async::service(move |_, stream| async move {
            create_builder(is_http2).serve_connection(stream, service_fn(echo)).await
        });
        el.listen(get_server_address(is_http2), &service)?;
    }
    Ok(())
}

/// Sends requests on one connection until an operation fails.
async fn send_requests(task: Task<ClientCounters>, is_http2: bool) -> Result<(), BoxError> {
    type ResponseFuture =
        std::pin::Pin<Box<dyn Future<Output = hyper::Result<Response<Incoming>>>>>;
    type Sender = Box<dyn FnMut(Request<Full<Bytes>>) -> ResponseFuture>;
    let stream = timeout(SECOND, ae_async::connect(get_server_address(is_http2))).await??;
    let (mut send, connection_task): (Sender, _) = if is_http2 {
        let (mut sender, connection) = http2::handshake(Hyper, stream).await?;
        (Box::new(move |request| Box::pin(sender.send_request(request))), spawn(connection))
    } else {
        let (mut sender, connection) = http1::handshake(stream).await?;
        (Box::new(move |request| Box::pin(sender.send_request(request))), spawn(connection))
    };
    let _cancel_guard = OnDrop(|| connection_task.cancel());
    for len in [10, 100_000].into_iter().cycle() {
        sleep(SECOND / 2).await;
        let request = Request::post("http://server/").body(generate_payload(len).into())?;
        let exchange = async { send(request).await?.collect().await };
        assert!(timeout(2 * SECOND, exchange).await??.to_bytes() == generate_payload(len));
        task.with(|_, counters| counters.response_count += 1);
    }
    unreachable!()
}

fn run_partition_scenario(sim: &mut Sim) {
    sim.host("server", start_server);
    let clients = [("http1-client", false), ("http2-client", true)].map(|(name, is_http2)| {
        sim.host(name, move |el| {
            el.spawn(|task| async move {
                while send_requests(task, is_http2).await.is_err() {
                    task.with(|_, counters| counters.failure_count += 1);
                }
            });
            Ok(ClientCounters::default())
        })
    });
    let take_counters = |sim: &mut Sim| {
        clients.map(|client| sim.with(client, |_, counters| std::mem::take(counters)))
    };
    sim.run_for(5 * SECOND);
    for counters in take_counters(sim) {
        assert!(counters.response_count > 4 && counters.failure_count == 0);
    }

    for name in ["http1-client", "http2-client"] {
        sim.partition(name, "server");
    }
    sim.run_for(10 * SECOND);
    for counters in take_counters(sim) {
        assert!(counters.response_count == 0 && counters.failure_count > 4);
    }

    for name in ["http1-client", "http2-client"] {
        sim.repair(name, "server");
    }
    sim.run_for(5 * SECOND);
    for counters in take_counters(sim) {
        assert!(counters.response_count > 2);
    }
}

#[test]
fn http1_and_http2_recover_from_partition_deterministically() {
    ae_sim::check(SEED_COUNT, run_partition_scenario);
    let get_fingerprint = |seed| {
        let mut sim = Sim::new(seed);
        run_partition_scenario(&mut sim);
        sim.fingerprint()
    };
    assert_eq!(get_fingerprint(57), get_fingerprint(57));
    assert_ne!(get_fingerprint(57), get_fingerprint(58));
}

#[test]
fn hyper_header_timeout_uses_simulated_clock() {
    let mut sim = Sim::new(0);
    sim.host("server", start_server);
    sim.run_for(HOUR);
    let mut slow_client = sim.connect("server:80").unwrap();
    slow_client.write_all(b"GET / HTTP/1.1\r\n").unwrap();
    io::read_to_string(slow_client).unwrap();
    assert_eq!((sim.elapsed() - HOUR).as_secs(), 30);
}

/// The results that `ReplyWatch` has reported: "sent", or an error message.
type ResultLog = std::sync::Arc<std::sync::Mutex<Vec<String>>>;

/// Creates a body of `bytes` that behaves according to `mode`:
///
/// - `ends` and `fails` yield the bytes after a second, and end or fail a second later.
/// - `length` has the bytes immediately, and reports its exact size.
/// - `end` has the bytes immediately, and reports only `is_end_stream`.
fn create_body(bytes: Bytes, mode: &str) -> UnsyncBoxBody<Bytes, &'static str> {
    let full = Full::new(bytes.clone()).map_err(|never| match never {});
    let steps = [Some(Ok(Frame::data(bytes))), (mode == "fails").then_some(Err("body error"))];
    let delayed_steps = stream::iter(steps).then(|step| async {
        sleep(SECOND).await;
        step
    });
    match mode {
        "length" => full.boxed_unsync(),
        "end" => full.map_frame(|frame| frame).boxed_unsync(),
        _ => StreamBody::new(delayed_steps.filter_map(|step| step)).boxed_unsync(),
    }
}

/// Starts a server that responds to `/STATUS/CONTENT_LENGTH/BODY_LENGTH/MODE`, where `-` omits `Content-Length`.
fn start_watched_server(sim: &mut Sim, is_http2: bool) -> ResultLog {
    let results = ResultLog::default();
    let shared_results = results.clone();
    let respond = move |conn, request: Request<Incoming>| {
        let words: Vec<&str> = request.uri().path()[1..].split('/').collect();
        let bytes = Bytes::from(generate_payload(words[2].parse().unwrap()));
        let mut response = Response::new(create_body(bytes, words[3]));
        *response.status_mut() = words[0].parse().unwrap();
        if let Ok(length) = words[1].parse::<u64>() {
            response.headers_mut().insert("content-length", length.into());
        }
        let results = shared_results.clone();
        ae_async::ReplyWatch::new(conn, &request).follow(response, move |result| {
            let text = match result {
                Ok(()) => "sent".to_owned(),
                Err(error) => error.to_string(),
            };
            results.lock().unwrap().push(text);
        })
    };
    sim.host("server", move |el| {
        let respond = respond.clone();
        let service = ae_async::service(move |_, stream| {
            let conn = stream.conn();
            let respond = respond.clone();
            let handler = service_fn(move |request| {
                std::future::ready(io::Result::Ok(respond(conn, request)))
            });
            async move { create_builder(is_http2).serve_connection(stream, handler).await }
        });
        el.listen(get_server_address(is_http2), &service).map(drop)
    });
    results
}

#[test]
fn watched_response_is_complete_or_reset() {
    ae_sim::check(SEED_COUNT, |sim| {
        let results = start_watched_server(sim, false);
        let payload = generate_payload(9);
        let truncated = "the response was truncated";
        for (request, expected_result, expected_suffix) in [
            ("GET /200/-/9/ends", "sent", &payload[..]),
            ("GET /200/-/9/end", "sent", &payload),
            ("GET /200/-/9/length", "sent", &payload),
            ("GET /200/9/9/fails", "sent", &payload),
            ("GET /200/-/0/end", "sent", b"content-length: 0\r\n\r\n"),
            ("HEAD /200/-/9/length", "sent", b"content-length: 9\r\n\r\n"),
            ("HEAD /200/9/9/fails", "sent", b"\r\n\r\n"),
            ("GET /304/9/9/fails", "sent", b"\r\n\r\n"),
            ("GET /200/-/9/fails", "body error", &payload),
            ("GET /200/10/9/ends", truncated, &payload),
            ("GET /200/5/9/ends", truncated, b""),
        ] {
            let mut client = sim.connect("server:80").unwrap();
            let mut response = Vec::new();
            write!(client, "{request} HTTP/1.0\r\n\r\n").unwrap();
            let result = io::copy(&mut client, &mut response).map_err(|error| error.kind());
            let expected_error =
                (expected_result != "sent").then_some(io::ErrorKind::ConnectionReset);
            assert_eq!(result.err(), expected_error, "{request}");
            assert!(response.ends_with(expected_suffix), "{request}: {}", response.escape_ascii());
            let reported_results = std::mem::take(&mut *results.lock().unwrap());
            assert_eq!(reported_results, [expected_result], "{request}");
        }
    });
}

#[test]
fn watched_response_that_fails_leaves_its_http2_connection_open() {
    ae_sim::check(SEED_COUNT, |sim| {
        let results = start_watched_server(sim, true);
        let client = sim.host("client", |el| {
            el.spawn(|task| async move {
                let stream = ae_async::connect(get_server_address(true)).await.unwrap();
                let (mut sender, connection) = http2::handshake(Hyper, stream).await.unwrap();
                spawn(connection);
                for mode in ["fails", "ends"] {
                    let request = Request::get(format!("http://server/200/-/9/{mode}"));
                    let response = sender.send_request(request.body(String::new()).unwrap());
                    let is_complete = response.await.unwrap().collect().await.is_ok();
                    task.with(|_, completions: &mut Vec<bool>| completions.push(is_complete));
                }
            });
            Ok(Vec::new())
        });
        sim.run_until(client, |completions| completions == &[false, true]);
        assert_eq!(*results.lock().unwrap(), ["body error", "sent"]);
    });
}

/// Returns what a client receives for `request` if it starts to read after 40 seconds. The server has no `ReplyWatch`.
fn read_response_after_delay(sim: &mut Sim, request: &str) -> (Vec<u8>, io::Result<u64>) {
    let respond = |request: Request<Incoming>| async move {
        let body = create_body(generate_payload(100_000).into(), &request.uri().path()[1..]);
        io::Result::Ok(Response::new(body))
    };
    sim.host("server", move |el| {
        let service = ae_async::service(move |_, stream| async move {
            let mut builder = create_builder(false);
            builder.http1().title_case_headers(true);
            builder.serve_connection(stream, service_fn(respond)).await
        });
        el.listen(":80", &service).map(drop)
    });
    let mut client = sim.connect("server:80").unwrap();
    let mut response = Vec::new();
    write!(client, "{request}\r\n\r\n").unwrap();
    sim.run_for(40 * SECOND);
    let result = io::copy(&mut client, &mut response);
    (response, result)
}

#[test]
fn only_failed_body_causes_reset() {
    let body = generate_payload(100_000);
    for (request, expected_suffix) in [
        ("GET /fails HTTP/1.0", None),
        ("GET /ends HTTP/1.0", Some(&body[..])),
        // The last chunk is missing.
        ("GET /fails HTTP/1.1", Some(&[&body[..], b"\r\n"].concat())),
        // hyper drops these streams when its wait for the next request times out.
        ("GET /length HTTP/1.0\r\nconnection: keep-alive", Some(&body)),
        ("GET /ends HTTP/1.1", Some(b"\r\n0\r\n\r\n")),
    ] {
        ae_sim::check(SEED_COUNT, |sim| {
            let (response, result) = read_response_after_delay(sim, request);
            let expected_error = request.contains("/fails").then_some(ErrorKind::ConnectionReset);
            assert_eq!(result.err().map(|error| error.kind()), expected_error, "{request}");
            assert!(response.ends_with(expected_suffix.unwrap_or_default()), "{request}");
        });
    }
}

#[test]
fn dropped_http_1_0_tunnel_delivers_its_output() {
    let tunnel = |request: Request<Incoming>| async {
        spawn(async {
            let mut upgraded = hyper::upgrade::on(request).await.unwrap();
            poll_fn(|cx| {
                hyper::rt::Write::poll_write(std::pin::Pin::new(&mut upgraded), cx, b"last")
            })
            .await
        });
        io::Result::Ok(Response::new(String::new()))
    };
    ae_sim::check(40, |sim| {
        sim.host("server", move |el| {
            let service = ae_async::service(move |_, stream| {
                let mut builder = hyper::server::conn::http1::Builder::new();
                builder.auto_date_header(false);
                builder.serve_connection(stream, service_fn(tunnel)).with_upgrades()
            });
            el.listen(":80", &service).map(drop)
        });
        let mut client = sim.connect("server:80").unwrap();
        client.write_all(b"CONNECT db:7 HTTP/1.0\r\n\r\n").unwrap();
        assert_eq!(io::read_to_string(client).unwrap(), "HTTP/1.0 200 OK\r\n\r\nlast");
    });
}
