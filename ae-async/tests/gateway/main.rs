//! Tests the example `gateway` in the simulator. Each response is correct, or its client can detect that it is not.

mod client;
#[path = "../../examples/gateway/main.rs"]
#[expect(dead_code, reason = "the tests do not call the example's `main`")]
mod example;
mod fixture;
mod payload;
mod upstream;

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use ae_async::{Settings, Spawn, Task, sleep, timeout};
use ae_core::signal::{SIGHUP, SIGINT, SIGTERM};
use ae_net::{Bytes, Net};
use ae_sim::{Faults, Rng};
use http_body_util::{BodyExt, Full};

use crate::client::Client;
use crate::fixture::{
    Fixture, IDENTITIES, MAX_CONNECTIONS, SECOND, check_seeds, parse_content_length, write_config,
};
use crate::payload::{LARGE_LEN, get_payload};
use crate::upstream::start_upstream;

/// Returns the status and the body of a successful response with a payload of `len` bytes.
fn create_ok_response(len: usize) -> (u16, Vec<u8>) {
    (200, get_payload(len).into())
}

fn sort_lines(head: &str) -> Vec<&str> {
    let mut lines: Vec<_> = head.trim().lines().collect();
    lines.sort();
    lines
}

#[test]
fn clients_share_pooled_connection() {
    check_seeds(|sim, fixture| {
        for len in [10, 100_000, 0, 7] {
            let response = Client::connect(sim).get(&format!("/api/sized/{len}"));
            assert_eq!(response, create_ok_response(len));
        }
        sim.with(fixture.upstream, |_, log| {
            assert_eq!((log.connection_count, log.request_heads.len()), (1, 4))
        });
    });
}

#[test]
fn stale_pooled_connection_loses_no_request_and_retries_no_post() {
    check_seeds(|sim, fixture| {
        let mut client = Client::connect(sim);
        assert_eq!(client.get("/api/once/1"), create_ok_response(1));
        assert_eq!(client.get("/api/once/2"), create_ok_response(2));
        sim.restart("app");
        assert_eq!(client.get("/api/once/3"), create_ok_response(3));
        let head = client.send_request("POST /api/once/0 HTTP/1.1\r\n\r\n");
        assert!(head.starts_with("HTTP/1.1 200"), "{head}");
        sim.with(fixture.upstream, |_, log| assert_eq!(log.request_heads.len(), 2));
    });
}

#[test]
fn upstream_timeout_returns_504_and_refused_connection_502() {
    check_seeds(|sim, fixture| {
        let mut client = Client::connect(sim);
        // The first request uses a new connection, and the second a pooled one.
        for _ in 0..2 {
            let start = sim.elapsed();
            assert_eq!(client.get("/api/no-response/1").0, 504);
            assert!(sim.elapsed() - start >= 10 * SECOND);
            assert_eq!(client.get("/api/sized/1"), create_ok_response(1));
        }
        assert_eq!(client.get("/api/unframed/10").0, 502);
        sim.signal("app", SIGTERM);
        assert_eq!(client.get("/api/sized/1").0, 502);
        let log = fixture.take_log(sim);
        assert_eq!(log[0], r#"GET "/api/no-response/1" 504 sent"#);
        assert!(log[5].contains(" 502 ") && log[5].contains("refused"), "{log:?}");
    });
}

#[test]
fn truncated_or_stalled_upstream_body_causes_reset() {
    check_seeds(|sim, fixture| {
        for mode in ["truncated", "truncated-chunked", "stalled"] {
            for version in ["1.0", "1.1"] {
                let mut client = Client::connect(sim);
                client.send_request(&format!("GET /api/{mode}/1000 HTTP/{version}\r\n\r\n"));
                assert_eq!(client.read_to_end(), Err(ErrorKind::ConnectionReset));
                let expected_prefix = format!(r#"GET "/api/{mode}/1000" 200 ""#);
                fixture.assert_truncation_is_logged(sim, &expected_prefix);
            }
        }
    });
}

#[test]
fn stalled_upload_times_out() {
    check_seeds(|sim, fixture| {
        let mut client = Client::connect(sim);
        let head =
            client.send_request("POST /api/echo/9 HTTP/1.1\r\ncontent-length: 9\r\n\r\nhalf");
        assert!(head.starts_with("HTTP/1.1 504"), "{head}");
        sim.run_for(120 * SECOND);
        sim.with(fixture.gateway, |el, _| assert_eq!(el.counters().open, 0));
    });
}

#[test]
fn back_pressure_from_client_does_not_time_out_upstream() {
    check_seeds(|sim, _| {
        let mut client = Client::connect(sim);
        let head = client.send_get(&format!("/api/sized/{LARGE_LEN}"));
        sim.run_for(25 * SECOND);
        assert!(client.read_body(&head).unwrap() == get_payload(LARGE_LEN));
    });
}

#[test]
fn hop_by_hop_headers_are_not_forwarded() {
    check_seeds(|sim, fixture| {
        let head = Client::connect(sim).send_request(
            "GET https://gateway/api/hop-by-hop/0 HTTP/1.1\r\nhost: gateway\r\nconnection: a, X-Hop\r\n\
             x-hop: 1\r\nte: trailers\r\nupgrade: h2c\r\nproxy-authorization: secret\r\n\
             x-forwarded-for: forged\r\n\r\n",
        );
        assert_eq!(sort_lines(&head), ["HTTP/1.1 200 OK", "content-length: 0", "x-end: 1"]);

        let forwarded_for = format!("x-forwarded-for: {}", sim.address("test"));
        let request_head = sim.with(fixture.upstream, |_, log| log.request_heads.concat());
        let expected = ["GET /api/hop-by-hop/0 HTTP/1.1", "host: gateway", &forwarded_for];
        assert_eq!(sort_lines(&request_head), expected);
    });
}

#[test]
fn clients_over_max_connections_wait_in_backlog() {
    check_seeds(|sim, fixture| {
        let mut clients: Vec<_> = (0..MAX_CONNECTIONS).map(|_| Client::connect(sim)).collect();
        for client in &mut clients {
            assert_eq!(client.get("/absent").0, 404);
        }

        let mut queued_client = Client::connect(sim);
        sim.run_for(5 * SECOND);
        sim.with(fixture.gateway, |el, _| assert_eq!(el.counters().opened, MAX_CONNECTIONS as u64));
        clients.pop();
        assert_eq!(queued_client.get("/api/sized/5"), create_ok_response(5));
    });
}

#[test]
fn files_are_served_only_from_root_directory() {
    check_seeds(|sim, fixture| {
        let mut client = Client::connect(sim);
        for len in [0, 1, 65_536, 65_537] {
            fixture.write_public_file("a b.html", get_payload(len));
            assert_eq!(client.get("/a%20b.html?query"), create_ok_response(len));
        }
        let head = client.send_request("HEAD /a%20b.html HTTP/1.1\r\n\r\n");
        assert_eq!(parse_content_length(&head), Some(65_537), "{head}");
        assert!(head.contains("text/html"), "{head}");
        let head = client.send_request("DELETE /a%20b.html HTTP/1.1\r\n\r\n");
        assert!(head.starts_with("HTTP/1.1 501"), "{head}");

        let key_path = fixture.directory.path().join("key");
        std::os::unix::fs::symlink(&key_path, fixture.directory.path().join("public/link"))
            .unwrap();
        fixture.write_public_file("../public-not", b"secret");
        let absolute_path = format!("/{}", key_path.display());
        let paths =
            ["/../key", "/%2e%2e%2fkey", "/../public-not", "/link", &absolute_path, "/%00", "/"];
        for path in paths {
            assert_eq!(client.get(path), (404, vec![]), "{path}");
        }
        assert!(fixture.take_log(sim).iter().all(|line| line.ends_with(" sent")));
    });
}

#[test]
fn file_that_shrinks_or_is_rewritten_causes_reset() {
    check_seeds(|sim, fixture| {
        let changes: [fn(&File) -> io::Result<()>; 2] =
            [|file| file.set_len(10), |file| file.set_modified(std::time::UNIX_EPOCH)];
        for change in changes {
            let path = fixture.write_public_file("large", get_payload(LARGE_LEN));
            let mut client = Client::connect(sim);
            client.send_get("/large");
            // Without back-pressure, the gateway would read the entire file in this time.
            sim.run_for(SECOND);
            change(&File::options().write(true).open(path).unwrap()).unwrap();
            assert_eq!(client.read_to_end().err(), Some(ErrorKind::ConnectionReset));
            fixture.assert_truncation_is_logged(sim, r#"GET "/large" 200 ""#);
        }
    });
}

#[test]
fn reload_is_atomic() {
    check_seeds(|sim, fixture| {
        let new_upstream = sim.host("other", start_upstream);
        let mut old_client = Client::connect(sim);
        for (key_index, upstream, expected_error) in
            [(0, "other:80", "KeyMismatch"), (1, "other", "/api/ other: ")]
        {
            write_config(fixture.directory.path(), 1, key_index, upstream);
            sim.signal("gateway", SIGHUP);
            let line = fixture.take_log(sim).pop().unwrap();
            assert!(line.starts_with("keeping the old") && line.contains(expected_error), "{line}");
            assert_eq!(Client::connect(sim).get("/api/sized/1"), create_ok_response(1));
            assert_eq!(old_client.get("/api/sized/2"), create_ok_response(2));
        }
        write_config(fixture.directory.path(), 1, 1, "other:80");
        sim.signal("gateway", SIGHUP);
        assert_eq!(fixture.take_log(sim).pop().unwrap(), "reloaded");
        assert_eq!(Client::connect_with_trust(sim, 1).get("/api/sized/3"), create_ok_response(3));
        assert_eq!(old_client.get("/api/sized/4"), create_ok_response(4));
        sim.with(new_upstream, |_, log| assert_eq!(log.request_heads.len(), 2));
    });
}

#[test]
fn shutdown_completes_responses_in_progress() {
    check_seeds(|sim, fixture| {
        let mut busy_client = Client::connect(sim);
        let mut idle_client = Client::connect(sim);
        let head = busy_client.send_get("/api/slow/1000");
        assert_eq!(idle_client.get("/api/sized/1"), create_ok_response(1));
        sim.signal("gateway", [SIGINT, SIGTERM][sim.seed() as usize % 2]);
        assert_eq!(idle_client.read_to_end(), Ok(vec![]));
        assert!(sim.connect("gateway:443").is_err());
        assert_eq!(busy_client.read_body(&head).unwrap(), get_payload(1000));
        assert_eq!(busy_client.read_to_end(), Ok(vec![]));
        drop((busy_client, idle_client));
        assert_eq!(fixture.take_log(sim).pop().unwrap(), r#"GET "/api/slow/1000" 200 sent"#);
        assert!(!sim.is_running("gateway"));
    });
}

#[test]
fn response_that_exceeds_grace_period_is_reset_and_logged() {
    check_seeds(|sim, fixture| {
        let mut client = Client::connect(sim);
        client.send_request(&format!("GET /api/chunked/{LARGE_LEN} HTTP/1.0\r\n\r\n"));
        sim.signal("gateway", SIGTERM);
        sim.run_for(20 * SECOND);
        assert!(!sim.is_running("gateway"));
        assert_eq!(client.read_to_end().err(), Some(ErrorKind::ConnectionReset));
        fixture.assert_truncation_is_logged(sim, "GET");
    });
}

#[test]
fn log_escapes_control_characters() {
    check_seeds(|sim, fixture| {
        let mut client = Client::connect(sim);
        assert_eq!(client.get("/\"%0a\u{2028}\u{9b}\\").0, 404);
        assert!(client.send_request("GET /\x1b[2J HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 400"));
        let expected = [r#"GET "/\"%0a\u{2028}\u{9b}\\" 404 sent"#, "bad request: invalid URI"];
        assert_eq!(fixture.take_log(sim), expected);
    });
}

#[test]
fn reset_from_client_is_logged() {
    check_seeds(|sim, fixture| {
        sim.set_buffers(4096..=4096);
        // The reset comes before the head, or with a body that fits in the stream's queue, in hyper's, or in neither.
        for path in ["no-response/1", "sized/40000", "sized/300000", "sized/2000000"] {
            let mut client = Client::connect(sim);
            client.write_request(&format!("GET /api/{path} HTTP/1.1\r\n\r\n"));
            sim.run_for(5 * SECOND);
            client.abort();
            fixture.assert_truncation_is_logged(sim, &format!(r#"GET "/api/{path}""#));
        }
    });
}

#[test]
fn response_with_unsent_data_in_hyper_buffer_is_logged_as_truncated() {
    check_seeds(|sim, fixture| {
        sim.set_buffers(4096..=4096);
        fixture.write_public_file("file", get_payload(400_000));
        for read_len in [100_000, 200_000, 300_000] {
            let mut client = Client::connect(sim);
            client.send_get("/file");
            sim.run_for(SECOND);
            client.stream.read_exact(&mut vec![0; read_len]).unwrap();
            client.abort();
            fixture.assert_truncation_is_logged(sim, r#"GET "/file" 200"#);
        }
    });
}

/// Sends requests on one connection until it fails, and counts the correct responses in the loop's state.
async fn send_random_requests(
    task: Task<usize>,
    rng: &mut Rng,
) -> Result<(), Box<dyn std::error::Error>> {
    let settings = Settings::default().tls(IDENTITIES[0].client_config.clone());
    let stream = ae_async::connect_with("gateway:443", 5 * SECOND, settings).await?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    ae_async::spawn(connection);
    loop {
        let modes =
            ["sized", "chunked", "echo", "once", "slow", "truncated", "truncated-chunked", "file"];
        let mode = rng.choice(modes).unwrap();
        let len = 1 + (rng.usize(..100_000) >> rng.u32(..12));
        let (method, path, len) = match mode {
            "file" => ("GET", "/file".into(), 70_000),
            "echo" => ("POST", format!("/api/echo/{len}"), len),
            _ => ("GET", format!("/api/{mode}/{len}"), len),
        };
        let payload = if mode == "echo" { get_payload(len) } else { &[] };
        let request = hyper::Request::builder()
            .method(method)
            .uri(path)
            .body(Full::new(Bytes::from(payload)))?;
        sender.ready().await?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        match head.status.as_u16() {
            200 => {
                assert!(
                    body == get_payload(len),
                    "{mode}/{len} is corrupt, or truncated without an error"
                );
                task.with(|_, success_count| *success_count += 1);
            }
            status => assert!(matches!(status, 502 | 504) && body.is_empty(), "{status}"),
        }
        sleep(Duration::from_millis(rng.u64(..500))).await;
    }
}

#[test]
fn responses_stay_correct_under_random_faults() {
    ae_sim::check(30, |sim| {
        let fixture = Fixture::new(sim);
        fixture.write_public_file("file", get_payload(70_000));
        let client_names = ["client1", "client2", "client3"];
        let clients = client_names.map(|name| {
            let mut rng = sim.rng();
            sim.host(name, move |el| {
                let mut rng = rng.fork();
                el.spawn(|task| async move {
                    loop {
                        let session_timeout = Duration::from_millis(rng.u64(..20_000));
                        _ = timeout(session_timeout, send_random_requests(task, &mut rng)).await;
                        sleep(SECOND / 4).await;
                    }
                });
                Ok(0)
            })
        });
        for _ in 0..2 {
            sim.run_with_faults(8 * SECOND, &Faults::all().every(SECOND / 2));
            sim.signal("gateway", SIGHUP);
        }
        for client in clients {
            let initial_count = sim.with(client, |_, success_count| *success_count);
            sim.run_until(client, |success_count| *success_count > initial_count);
        }

        for name in client_names {
            sim.crash(name);
        }
        sim.run_for(3600 * SECOND);
        sim.with(fixture.gateway, |el, _| {
            assert_eq!((el.counters().open, el.metrics().timers), (0, 0));
        });
    });
}
