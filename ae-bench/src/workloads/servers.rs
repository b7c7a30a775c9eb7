//! The workloads on TCP connections over loopback.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;
use std::{io, iter, thread};

use ae_core::Mask;
use anyhow::{Result, anyhow, ensure};
use socket2::SockRef;

use super::files::{FileLoop, FileLoopFamily, ReadHandler, borrow_fd};
use super::scale::Scale;
use crate::machine::{Core, pin_thread, read_heap_usage, read_thread_cpu_time};
use crate::sample::{Sample, create_skip_error, measure_time};

pub(crate) const READ_BUFFER_LEN: usize = 64 << 10;

const BURST_MESSAGE_COUNT: usize = 16;
const BURST_MESSAGE_LEN: usize = 32;

/// A server for connections that are already established.
pub(crate) trait Server: Sized {
    /// Drains `sockets`, which are non-blocking.
    fn new(sockets: &mut Vec<TcpStream>) -> Result<Self>;

    /// Runs until `byte_count` bytes have been read and echoed.
    fn echo_bytes(&mut self, byte_count: usize) -> Result<()>;

    /// Sends each of `messages` to every connection.
    fn broadcast_messages(&mut self, messages: &[&[u8]]) -> Result<()>;

    /// Enables busy polling, if the loop supports it.
    fn enable_busy_poll(&mut self) {}

    /// Runs without traffic for `duration`, if the server frees pooled buffers when it is idle.
    fn run_idle(&mut self, _duration: Duration) -> Result<()> {
        Ok(())
    }
}

/// Echoes all available input. It reads until a short read, so it also works with edge-triggered polling.
pub(crate) struct EchoHandler {
    buffer: Vec<u8>,
}

impl ReadHandler for EchoHandler {
    #[inline]
    fn on_readable(&mut self, fd: RawFd) -> usize {
        let fd = borrow_fd(fd);
        let mut total_len = 0;
        loop {
            // `SockRef` calls recv and send, whose kernel paths are shorter than those of read and write.
            let socket = SockRef::from(&fd);
            let read_len = (&*socket).read(&mut self.buffer).unwrap_or(0);
            send_all(&socket, &self.buffer[..read_len]).expect("the client is connected");

            total_len += read_len;
            if read_len < self.buffer.len() {
                return total_len;
            }
        }
    }
}

#[inline]
fn send_all(socket: &socket2::Socket, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match socket.send(bytes) {
            Ok(sent_len) => bytes = &bytes[sent_len..],
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                ae_core::wait(socket, Mask::WRITABLE, None)?;
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// A server that uses only a subject's file events, and has no per-connection buffers.
pub(crate) struct UnbufferedServer<F: FileLoopFamily> {
    el: F::Loop<EchoHandler>,
    sockets: Vec<TcpStream>,
}

impl<F: FileLoopFamily> Server for UnbufferedServer<F> {
    fn new(sockets: &mut Vec<TcpStream>) -> Result<Self> {
        let fds: Vec<_> = sockets.iter().map(AsRawFd::as_raw_fd).collect();
        let handler = EchoHandler { buffer: vec![0; READ_BUFFER_LEN] };
        let el = F::Loop::with_fds(handler, &fds)?;
        Ok(Self { el, sockets: std::mem::take(sockets) })
    }

    fn echo_bytes(&mut self, byte_count: usize) -> Result<()> {
        self.el.run_until_count(byte_count)?;
        Ok(())
    }

    fn broadcast_messages(&mut self, messages: &[&[u8]]) -> Result<()> {
        let burst = messages.concat();
        for socket in &self.sockets {
            send_all(&SockRef::from(socket), &burst)?;
        }
        Ok(())
    }

    fn enable_busy_poll(&mut self) {
        self.el.enable_busy_poll();
    }
}

/// The endpoints that busy-poll instead of blocking. A server without busy polling always blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BusyPolling {
    Disabled,
    Server,
    ServerAndClient,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum ServerScenario {
    /// The clients and the server alternate on one thread, so the elapsed time is the server's CPU time.
    Echo {
        message_len: usize,
        pipeline_depth: usize,
    },
    /// A client on another core waits for each reply.
    RoundTrip {
        message_len: usize,
        busy_polling: BusyPolling,
    },
    FanOut,
    IdleMemory,
}

#[derive(Debug)]
pub(crate) struct ServerJob {
    pub(crate) scenario: ServerScenario,
    pub(super) scale: Scale,
    /// Each sample's server receives duplicates of these fds.
    server_sockets: Vec<TcpStream>,
    clients: Vec<TcpStream>,
}

/// Opens `count` connections, and returns the server sockets and the client sockets.
pub(super) fn create_connections(count: usize) -> io::Result<(Vec<TcpStream>, Vec<TcpStream>)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    // Reserves low, consecutive fds for the server sockets, which a separate process would have.
    let mut placeholders: Vec<_> =
        iter::repeat_with(|| listener.try_clone()).take(count).collect::<io::Result<_>>()?;
    placeholders.reverse();

    let create_connection = || {
        let client = TcpStream::connect(listener.local_addr()?)?;
        placeholders.pop();
        let (server_socket, _) = listener.accept()?;
        server_socket.set_nonblocking(true)?;

        // With these timeouts, a server that loses bytes fails the run instead of hanging it.
        client.set_read_timeout(Some(Duration::from_secs(20)))?;
        client.set_write_timeout(Some(Duration::from_secs(20)))?;
        for socket in [&server_socket, &client] {
            socket.set_nodelay(true)?;
            // A close then sends RST, so that no port stays in TIME_WAIT during the next sample.
            SockRef::from(socket).set_linger(Some(Duration::ZERO))?;
        }
        Ok((server_socket, client))
    };
    iter::repeat_with(create_connection).take(count).collect()
}

/// Returns `len` random bytes.
pub(super) fn generate_payload(len: usize) -> Vec<u8> {
    let mut payload = vec![0; len];
    fastrand::fill(&mut payload);
    payload
}

/// Fills `buffer` from `client`, and verifies that it equals `expected`.
fn verify_reply(mut client: &TcpStream, expected: &[u8], buffer: &mut [u8]) -> Result<()> {
    client.read_exact(buffer)?;
    ensure!(buffer == expected, "the reply differs from the expected {} bytes", expected.len());
    Ok(())
}

fn verify_broadcast(clients: &[TcpStream], expected: &[u8]) -> Result<()> {
    let mut buffer = vec![0; expected.len()];
    for client in clients {
        verify_reply(client, expected, &mut buffer)?;
    }
    Ok(())
}

/// Sends `request_len` bytes from each of `clients`, and returns the time that `echo_bytes` takes.
fn run_echo_pass(
    echo_bytes: impl FnOnce(usize) -> Result<()>,
    clients: &[TcpStream],
    request_len: usize,
) -> Result<Duration> {
    // Each client sends a different window of the payload, so that a server cannot deduplicate them.
    let payload = generate_payload(request_len + clients.len());
    let iter_requests = || clients.iter().zip(payload.windows(request_len));
    for (mut client, request) in iter_requests() {
        client.write_all(request)?;
    }

    let elapsed = measure_time(|| echo_bytes(request_len * clients.len()))?;

    let mut buffer = vec![0; request_len];
    for (client, request) in iter_requests() {
        verify_reply(client, request, &mut buffer)?;
    }
    Ok(elapsed)
}

fn spin_until_readable(client: &TcpStream) -> Result<()> {
    while ae_core::wait(client, Mask::READABLE, Duration::ZERO)?.is_empty() {}
    Ok(())
}

impl ServerJob {
    pub(super) fn new(scenario: ServerScenario, scale: Scale) -> Result<Self> {
        let (server_sockets, clients) = match scenario {
            // Duplicating this many sockets would exceed the fd limit, so each sample opens its own.
            ServerScenario::IdleMemory => create_connections(0)?,
            ServerScenario::RoundTrip { .. } if scale.size > 1 => {
                return Err(create_skip_error(
                    "the workload has one connection, so size must be 1",
                ));
            }
            _ => create_connections(scale.size)?,
        };
        Ok(Self { scenario, scale, server_sockets, clients })
    }

    pub(super) fn clone_server_sockets(&self) -> io::Result<Vec<TcpStream>> {
        self.server_sockets.iter().map(TcpStream::try_clone).collect()
    }

    pub(crate) fn sample<S: Server>(&self) -> Result<Sample> {
        let create_server = || S::new(&mut self.clone_server_sockets()?);
        match self.scenario {
            ServerScenario::Echo { message_len, pipeline_depth } => {
                let mut server = create_server()?;
                self.measure_echo(message_len, pipeline_depth, |byte_count| {
                    server.echo_bytes(byte_count)
                })
            }
            ServerScenario::FanOut => self.measure_fan_out(&mut create_server()?),
            ServerScenario::RoundTrip { message_len, busy_polling } => {
                self.measure_round_trips(&mut create_server()?, message_len, busy_polling)
            }
            ServerScenario::IdleMemory => self.measure_idle_memory::<S>(),
        }
    }

    /// `echo_bytes` has the contract of [`Server::echo_bytes`].
    pub(super) fn measure_echo(
        &self,
        message_len: usize,
        pipeline_depth: usize,
        mut echo_bytes: impl FnMut(usize) -> Result<()>,
    ) -> Result<Sample> {
        self.measure_passes(pipeline_depth, || {
            run_echo_pass(&mut echo_bytes, &self.clients, message_len * pipeline_depth)
        })
    }

    fn measure_fan_out(&self, server: &mut impl Server) -> Result<Sample> {
        self.measure_passes(BURST_MESSAGE_COUNT, || {
            let burst = generate_payload(BURST_MESSAGE_COUNT * BURST_MESSAGE_LEN);
            let messages: Vec<_> = burst.chunks(BURST_MESSAGE_LEN).collect();
            let elapsed = measure_time(|| server.broadcast_messages(&messages))?;
            verify_broadcast(&self.clients, &burst)?;
            Ok(elapsed)
        })
    }

    fn measure_idle_memory<S: Server>(&self) -> Result<Sample> {
        let (mut server_sockets, clients) = create_connections(self.scale.size)?;
        let initial_usage = read_heap_usage()?;

        let mut server = S::new(&mut server_sockets)?;
        run_echo_pass(|byte_count| server.echo_bytes(byte_count), &clients, 64)?;
        server.run_idle(Duration::from_millis(350))?;

        let server_usage = read_heap_usage()?.saturating_sub(initial_usage);
        Ok(Sample::new(server_usage as f64 / clients.len() as f64))
    }

    /// Sums the server times that `run_pass` returns, after one warm-up pass.
    fn measure_passes(
        &self,
        operations_per_client: usize,
        mut run_pass: impl FnMut() -> Result<Duration>,
    ) -> Result<Sample> {
        let pass_count = self.scale.count_passes(1000).max(2);
        run_pass()?;

        let mut elapsed = Duration::ZERO;
        for _ in 0..pass_count {
            elapsed += run_pass()?;
        }
        Ok(Sample::from_elapsed(pass_count * self.scale.size * operations_per_client, elapsed))
    }

    fn measure_round_trips(
        &self,
        server: &mut impl Server,
        message_len: usize,
        busy_polling: BusyPolling,
    ) -> Result<Sample> {
        let request_count = self.scale.count_passes(300).min((8 << 20) / message_len);
        let warm_up_count = request_count.div_ceil(10);
        if busy_polling != BusyPolling::Disabled {
            server.enable_busy_poll();
        }

        thread::scope(|scope| {
            let client_thread = scope.spawn(|| {
                pin_thread(Core::LoadGenerator);
                let mut client = &self.clients[0];
                let request = generate_payload(message_len);
                let mut buffer = vec![0; message_len];
                let mut run_round_trip = |_| {
                    client.write_all(&request)?;
                    if busy_polling == BusyPolling::ServerAndClient {
                        spin_until_readable(client)?;
                    }
                    verify_reply(client, &request, &mut buffer)
                };

                (0..warm_up_count).try_for_each(&mut run_round_trip)?;
                measure_time(|| (0..request_count).try_for_each(run_round_trip))
            });

            let byte_count = (warm_up_count + request_count) * message_len;
            let start_cpu_time = read_thread_cpu_time()?;
            let server_elapsed = measure_time(|| server.echo_bytes(byte_count))?;
            let server_cpu_time = read_thread_cpu_time()? - start_cpu_time;

            let client_elapsed =
                client_thread.join().map_err(|_| anyhow!("the client thread panicked"))??;
            Ok(Sample {
                cpu_utilization: Some(server_cpu_time.div_duration_f64(server_elapsed)),
                ..Sample::from_elapsed(request_count, client_elapsed)
            })
        })
    }
}
