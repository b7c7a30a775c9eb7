//! Runs the echo example in a child process, on the default backend.
#![cfg(feature = "signals")]

#[path = "../examples/echo.rs"]
#[expect(dead_code, reason = "the test calls `run_server`, not `main`")]
mod echo;

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::process::{Child, ChildStdout, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{env, thread};

use ae_core::{ApiBackend, DefaultBackend};
use ae_testkit::{get_backend_fd_limit, get_cpu_time, get_fd_limit, set_fd_limit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const FD_LIMIT_VARIABLE: &str = "AE_TEST_ECHO_FD_LIMIT";

static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

struct CountingAllocator;

// SAFETY: every call is forwarded unchanged to the system allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size(), Ordering::Relaxed);
        // SAFETY: the preconditions are the same as this function's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Ordering::Relaxed);
        // SAFETY: the preconditions are the same as this function's.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// The server process's resource usage.
struct Usage {
    cpu_time: Duration,
    heap_bytes: usize,
}

/// Answers each line on stdin with this process's CPU time in nanoseconds and its heap size in bytes.
fn serve_usage_requests() {
    for _request in io::stdin().lines().map_while(Result::ok) {
        println!("{} {}", get_cpu_time().as_nanos(), HEAP_BYTES.load(Ordering::Relaxed));
    }
}

#[test]
#[ignore = "the other tests spawn this one as their server process"]
fn run_server_process() {
    if let Ok(limit) = env::var(FD_LIMIT_VARIABLE) {
        set_fd_limit(limit.parse().unwrap());
        thread::spawn(serve_usage_requests);
        echo::run_server("127.0.0.1:0").unwrap();
    }
}

struct Server {
    process: Child,
    output: BufReader<ChildStdout>,
    address: String,
}

impl Server {
    fn start(fd_limit: usize) -> Self {
        let mut process = ae_testkit::create_test_binary_command()
            .args(["--exact", "run_server_process", "--ignored", "--nocapture"])
            .env(FD_LIMIT_VARIABLE, fd_limit.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();

        let mut output = BufReader::new(process.stdout.take().unwrap());
        let startup_line = output
            .by_ref()
            .lines()
            .map(Result::unwrap)
            .find(|line| line.contains("echoing"))
            .unwrap();
        let address = startup_line.rsplit(' ').next().unwrap().into();
        Self { process, output, address }
    }

    fn connect(&self) -> TcpStream {
        TcpStream::connect(&self.address).unwrap()
    }

    fn query_usage(&mut self) -> Usage {
        writeln!(self.process.stdin.as_mut().unwrap()).unwrap();
        let mut response = String::new();
        self.output.read_line(&mut response).unwrap();

        let (cpu_nanos, heap_bytes) = response.trim_end().split_once(' ').unwrap();
        Usage {
            cpu_time: Duration::from_nanos(cpu_nanos.parse().unwrap()),
            heap_bytes: heap_bytes.parse().unwrap(),
        }
    }

    fn assert_does_not_spin(&mut self) {
        let initial_cpu_time = self.query_usage().cpu_time;
        thread::sleep(Duration::from_millis(400));
        let cpu_time = self.query_usage().cpu_time - initial_cpu_time;
        assert!(cpu_time < Duration::from_millis(100), "used {cpu_time:?} of CPU time in 400 ms");
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

fn generate_payload(seed: usize, length: usize) -> Vec<u8> {
    (0..length).map(|index| ((seed * 31 + index) % 251) as u8).collect()
}

fn assert_receives(mut client: &TcpStream, expected: &[u8]) {
    let mut received = vec![0; expected.len()];
    client.read_exact(&mut received).unwrap();
    assert!(received == expected);
}

fn assert_echoes(mut client: &TcpStream) {
    client.write_all(b"ping").unwrap();
    assert_receives(client, b"ping");
}

#[test]
fn server_echoes_all_bytes_on_up_to_2000_connections() {
    /// Reserved for the other tests, which run in the same process.
    const RESERVED_FD_COUNT: usize = 200;

    set_fd_limit(4096);
    let backend_limit = get_backend_fd_limit(DefaultBackend::NAME).unwrap_or(usize::MAX);
    let client_count = 2000.min(get_fd_limit().min(backend_limit) - RESERVED_FD_COUNT);

    let server = Server::start(4096);
    let mut clients = Vec::new();
    for _ in 0..client_count {
        let client = server.connect();
        assert_echoes(&client);
        clients.push(client);
    }

    for (seed, mut client) in clients.iter().enumerate() {
        client.write_all(&generate_payload(seed, 4000)).unwrap();
    }
    for (seed, client) in clients.iter().enumerate() {
        assert_receives(client, &generate_payload(seed, 4000));
    }
}

#[test]
fn non_reading_client_causes_no_heap_growth_or_busy_loop() {
    let mut server = Server::start(64);
    let mut non_reading_client = server.connect();
    assert_echoes(&non_reading_client);
    let initial_heap_bytes = server.query_usage().heap_bytes;

    non_reading_client.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
    let chunk = generate_payload(0, 251 * 1024);
    let mut sent_len = 0;
    while let Ok(written_len) = non_reading_client.write(&chunk[sent_len % chunk.len()..]) {
        sent_len += written_len;
        assert!(sent_len < 1 << 28, "the server applied no back-pressure after {sent_len} bytes");
    }

    server.assert_does_not_spin();
    assert!(server.query_usage().heap_bytes < initial_heap_bytes + 4 * 1024 * 1024);
    assert_echoes(&server.connect());

    non_reading_client.shutdown(Shutdown::Write).unwrap();
    assert_receives(&non_reading_client, &generate_payload(0, sent_len));
    assert_eq!(non_reading_client.read(&mut [0]).unwrap(), 0);
}

#[test]
#[cfg_attr(target_vendor = "apple", ignore = "accept closes the pending connection on EMFILE")]
fn listener_backs_off_at_fd_limit_and_recovers() {
    let mut server = Server::start(32);
    let mut clients: Vec<_> = (0..50).map(|_| server.connect()).collect();
    assert_echoes(&clients[0]);
    server.assert_does_not_spin();

    clients.drain(..40);
    for client in &clients {
        assert_echoes(client);
    }
}

#[test]
fn server_exits_with_status_zero_on_sigint_and_sigterm() {
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let mut server = Server::start(64);
        kill(Pid::from_raw(server.process.id() as i32), signal).unwrap();
        assert_eq!(server.process.wait().unwrap().code(), Some(0));
    }
}
