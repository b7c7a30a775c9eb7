//! The load generators. Each one verifies the server's replies.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Output};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use super::environment::{Environment, SMALL_FILE};
use crate::workloads::scale::Scale;
use crate::workloads::servers::generate_payload;

/// Makes wrk print a JSON array of the request, byte and error counts, and the p99 latency in µs.
const WRK_SUMMARY_SCRIPT: &str = "function done(summary, latency)
    local errors = summary.errors
    local error_count = errors.connect + errors.read + errors.write + errors.status + errors.timeout
    local p99 = latency:percentile(99)
    print(string.format('[%d,%d,%d,%d]', summary.requests, summary.bytes, error_count, p99))
end";

pub(super) struct LoadResult {
    pub(super) request_count: usize,
    /// `None` if the load generator does not measure latency.
    pub(super) latency_p99: Option<Duration>,
}

trait Duplex: Read + Write {}
impl<T: Read + Write> Duplex for T {}

fn connect_to_server(environment: &Environment) -> Result<TcpStream> {
    let socket = TcpStream::connect(environment.address)?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(Duration::from_secs(20)))?;
    Ok(socket)
}

/// Echo clients that all send a request before any of them reads its reply.
pub(super) struct ClientGroup {
    clients: Vec<Box<dyn Duplex>>,
}

impl ClientGroup {
    pub(super) fn connect(
        environment: &Environment,
        client_count: usize,
        tls_config: Option<&Arc<ClientConfig>>,
    ) -> Result<Self> {
        let connect_client = |_| -> Result<Box<dyn Duplex>> {
            let mut socket = connect_to_server(environment)?;
            let Some(config) = tls_config else { return Ok(Box::new(socket)) };

            let mut session = ClientConnection::new(Arc::clone(config), "localhost".try_into()?)?;
            session.write_tls(&mut socket)?;
            Ok(Box::new(StreamOwned::new(session, socket)))
        };
        let clients = (0..client_count).map(connect_client).collect::<Result<_>>()?;
        Ok(Self { clients })
    }

    /// Sends `message_len` bytes from each client, and verifies each reply.
    pub(super) fn run_echo_pass(&mut self, message_len: usize) -> Result<()> {
        let payload = generate_payload(message_len + self.clients.len());
        let mut reply = vec![0; message_len];

        for (client, request) in self.clients.iter_mut().zip(payload.windows(message_len)) {
            client.write_all(request)?;
            client.flush()?;
        }
        for (client, request) in self.clients.iter_mut().zip(payload.windows(message_len)) {
            client.read_exact(&mut reply)?;
            ensure!(reply == request, "the reply differs from the request of {message_len} bytes");
        }
        Ok(())
    }
}

/// Runs `command`, verifies that it succeeds, and returns its stdout.
fn capture_stdout(command: &mut Command) -> Result<String> {
    let Output { status, stdout, stderr } =
        command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&stderr));
    Ok(String::from_utf8(stdout)?)
}

pub(super) fn run_wrk(
    environment: &Environment,
    scale: Scale,
    file_name: &str,
) -> Result<LoadResult> {
    let url_path = if file_name == SMALL_FILE { "" } else { file_name };
    let expected_body = fs::read(environment.directory.join(file_name))?;

    // wrk does not compare response bodies, so one response is verified first.
    let mut connection = BufReader::new(connect_to_server(environment)?);
    let mut body = vec![0; expected_body.len()];
    let request = format!("GET /{url_path} HTTP/1.1\r\nHost: localhost\r\n\r\n");
    connection.get_mut().write_all(request.as_bytes())?;
    while connection.skip_until(b'\n')? > "\r\n".len() {}
    connection.read_exact(&mut body)?;
    ensure!(body == expected_body, "the response body differs from the file {file_name}");

    let script_path = environment.directory.join("summary.lua");
    fs::write(&script_path, WRK_SUMMARY_SCRIPT)?;
    let mut command = Command::new("wrk");
    command.args(["-t1", "-d1s", "--timeout=20s", &format!("-c{}", scale.size)]);
    command.arg("-s").arg(script_path);
    command.arg(format!("http://{}/{url_path}", environment.address));
    let report = capture_stdout(&mut command)?;

    let summary_line = report.lines().last().context("wrk printed no output")?;
    let [request_count, byte_count, error_count, p99_micros]: [usize; 4] =
        serde_json::from_str(summary_line)?;
    ensure!(
        request_count > 0 && error_count == 0 && byte_count > request_count * expected_body.len(),
        "wrk reported errors, no requests or too few bytes:\n{report}"
    );
    Ok(LoadResult { request_count, latency_p99: Some(Duration::from_micros(p99_micros as u64)) })
}

pub(super) fn run_redis_benchmark(
    environment: &Environment,
    scale: Scale,
    uses_tls: bool,
) -> Result<LoadResult> {
    const REDIS_COMMANDS: [&str; 3] = ["set", "get", "incr"];
    let requests_per_command = scale.count_passes(40_000) * scale.size;
    let create_client_command = |program: &str| {
        let mut command = Command::new(program);
        command.args(["-h", "127.0.0.1", "-p", &environment.address.port().to_string()]);
        if uses_tls {
            command.args(["--tls", "--cacert", "cert.pem"]);
        }
        command.current_dir(&environment.directory);
        command
    };

    let mut benchmark = create_client_command("redis-benchmark");
    benchmark.args(["--csv", "-t", &REDIS_COMMANDS.join(",")]);
    benchmark.args(["-c", &scale.size.to_string(), "-n", &requests_per_command.to_string()]);
    let report = capture_stdout(&mut benchmark)?;

    let cli_output =
        capture_stdout(create_client_command("redis-cli").args(["get", "counter:__rand_int__"]))?;
    let counter = cli_output.trim();
    ensure!(
        counter == requests_per_command.to_string(),
        "the counter is {counter} after {requests_per_command} INCR commands"
    );

    // The second-to-last CSV column is the p99 latency in milliseconds.
    let parse_p99 = |line: &str| line.rsplit(',').nth(1)?.trim_matches('"').parse::<f64>().ok();
    let max_p99_millis = report
        .lines()
        .filter_map(parse_p99)
        .reduce(f64::max)
        .context("redis-benchmark printed no p99 latency")?;
    Ok(LoadResult {
        request_count: requests_per_command * REDIS_COMMANDS.len(),
        latency_p99: Some(Duration::from_secs_f64(max_p99_millis / 1000.0)),
    })
}
