//! An upstream server that injects the fault that a request's path names.

use std::io;

use ae_async::{Stream, Task, sleep};
use ae_core::EventLoop;
use ae_net::Net;

use crate::fixture::{SECOND, parse_content_length};
use crate::payload::get_payload;

/// What an upstream has received.
#[derive(Default)]
pub(crate) struct UpstreamLog {
    pub(crate) connection_count: usize,
    pub(crate) request_heads: Vec<String>,
}

pub(crate) fn start_upstream(el: &mut EventLoop<UpstreamLog>) -> io::Result<UpstreamLog> {
    el.listen(":80", &ae_async::service(serve_connection))?;
    Ok(UpstreamLog::default())
}

/// Responds to `/api/MODE/LENGTH`. It does not use hyper, so that it can violate HTTP.
async fn serve_connection(task: Task<UpstreamLog>, mut stream: Stream) -> io::Result<()> {
    task.with(|_, log| log.connection_count += 1);
    for request_index in 0.. {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if stream.read_line(&mut head).await? == 0 {
                return Ok(());
            }
        }
        task.with(|_, log| log.request_heads.push(head.clone()));
        let mut request_body = vec![0; parse_content_length(&head).unwrap_or(0)];
        stream.read_exact(&mut request_body).await?;

        let words: Vec<&str> = head.split([' ', '/']).collect();
        let method = words[0];
        let mode = words[3];
        let len = words[4].parse().unwrap();
        let body = if mode == "echo" { &request_body } else { get_payload(len) };
        let (first_half, second_half) = body.split_at(len / 2);

        let sized_framing = format!("content-length: {len}\r\n\r\n").into_bytes();
        let chunked_framing = format!("transfer-encoding: chunked\r\n\r\n{len:x}\r\n").into_bytes();
        let hop_headers = b"connection: x-hop\r\nx-hop: 1\r\nkeep-alive: timeout=5\r\nx-end: 1\r\n";
        let slices: &[&[u8]] = match mode {
            "no-response" => return stream.read(&mut [0]).await.map(drop),
            "once" if request_index > 0 => break,
            _ if method == "HEAD" => &[&sized_framing],
            "chunked" => &[&chunked_framing, body, b"\r\n0\r\n\r\n"],
            "truncated" | "stalled" | "slow" => &[&sized_framing, first_half],
            "truncated-chunked" => &[&chunked_framing, first_half],
            "unframed" => &[b"\r\n", first_half],
            "hop-by-hop" => &[hop_headers, &sized_framing, body],
            _ => &[&sized_framing, body],
        };
        let response = [b"HTTP/1.1 200 OK\r\n", &slices.concat()[..]].concat();
        stream.write_all(&response).await?;

        match mode {
            "truncated" | "truncated-chunked" | "unframed" => {
                sleep(SECOND).await;
                break;
            }
            "slow" => {
                sleep(3 * SECOND).await;
                stream.write_all(second_half).await?;
            }
            _ => {}
        }
    }
    Ok(())
}
