//! The test fixture: an event loop on virtual time, whose iterations a test runs explicitly between
//! the operations of its peers.

pub(crate) use std::io::{ErrorKind, Read, Write};
pub(crate) use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
pub(crate) use std::os::unix::net::UnixStream;
pub(crate) use std::time::Duration;

pub(crate) use ae_core::{Advance, EventLoop, Flags, Rearm};
pub(crate) use ae_net::{Address, Bytes, Conn, Input, Net, Reason, Service};
pub(crate) use ae_testkit::{
    BackendCall, TestBackend, fail_next_call, on_every_backend, set_fd_limit, take_call_counts,
};
pub(crate) use socket2::{SockRef, Socket};

pub(crate) use crate::peers::{
    Peer, connect_peer, connect_tcp_stream, set_fixed_buffer_sizes, to_socket_addr,
};
use crate::simulated::{attach_loop, with_sim};
pub(crate) use crate::simulated::{is_simulated, on_every_network};

pub(crate) type Loop = EventLoop<TestState, TestBackend>;
pub(crate) type TestService = Service<TestState, TestBackend>;

pub(crate) const NO_WAIT: Flags = Flags::FULL_TURN.union(Flags::DONT_WAIT);
pub(crate) const SECOND: Duration = Duration::from_secs(1);
pub(crate) const MILLISECOND: Duration = Duration::from_millis(1);
/// Exceeds the time limit of a test, so a test that waits for it on the real clock hangs.
pub(crate) const HOUR: Duration = Duration::from_secs(3600);
pub(crate) const MIB: usize = 1 << 20;

/// Exceeds the kernel's send and receive buffers of a connection together.
pub(crate) const LARGE_PAYLOAD_LEN: usize = 16 * MIB;

/// Whether the kernel reports how much output a TCP peer has not yet received.
pub(crate) const REPORTS_UNDELIVERED_BYTES: bool = cfg!(any(
    target_os = "linux",
    target_os = "android",
    target_os = "freebsd",
    target_os = "netbsd",
    target_vendor = "apple"
));

/// How a test opens its connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ConnectionKind {
    /// TCP, accepted by the loop.
    Accepted,
    /// TCP, initiated by the loop.
    Outbound,
    /// A Unix socket pair.
    Unix,
}

pub(crate) const TCP_KINDS: [ConnectionKind; 2] =
    [ConnectionKind::Accepted, ConnectionKind::Outbound];
pub(crate) const ALL_KINDS: [ConnectionKind; 3] =
    [ConnectionKind::Accepted, ConnectionKind::Outbound, ConnectionKind::Unix];

/// The loop's state, in which callbacks record what a test asserts.
#[derive(Default)]
pub(crate) struct TestState {
    pub(crate) event_log: Vec<String>,
    pub(crate) opened_conns: Vec<Conn>,
    pub(crate) close_reasons: Vec<Reason>,
    /// Counts bytes or callback invocations, depending on the test's service.
    pub(crate) counter: usize,
}

/// Returns a service that records each open and close in the `TestState`.
pub(crate) fn create_service(
    on_data: impl Fn(&mut Loop, &mut TestState, Conn, &Input<'_>) -> usize + 'static,
) -> TestService {
    Service::new(on_data)
        .on_open(|_, state, conn| state.opened_conns.push(conn))
        .on_close(|_, state, _, reason| state.close_reasons.push(reason))
}

pub(crate) fn create_echo_service() -> TestService {
    create_service(|el, _, conn, input| {
        el.send(conn, input);
        input.len()
    })
}

/// Returns a service that appends each line to `event_log`, and then calls `on_line`.
pub(crate) fn create_line_service(
    on_line: impl Fn(&mut Loop, &mut TestState, Conn, &[u8]) + 'static,
) -> TestService {
    create_service(move |el, state, conn, input| {
        let Some(line) = input.line() else { return 0 };
        state.event_log.push(String::from_utf8_lossy(line.trim_ascii()).into());
        on_line(el, state, conn, line);
        line.len()
    })
}

pub(crate) fn create_line_echo_service() -> TestService {
    create_line_service(|el, _, conn, line| _ = el.send(conn, line))
}

/// Returns a service that adds the length of its input to `counter`, and never replies.
pub(crate) fn create_sink_service() -> TestService {
    create_service(|_, state, _, input| {
        state.counter += input.len();
        input.len()
    })
}

pub(crate) struct Fixture {
    pub(crate) el: Loop,
    pub(crate) state: TestState,
}

impl Fixture {
    pub(crate) fn new() -> Self {
        let mut fixture = Self::with_real_clock();
        fixture.el.use_virtual_time(Advance::Manually);
        fixture
    }

    /// Returns a fixture for a test that depends on both the loop's timers and the kernel's.
    pub(crate) fn with_real_clock() -> Self {
        let mut el = Loop::with_backend(usize::MAX).unwrap();
        // With the feature `uring`, even a single read or write then goes through the ring.
        el.use_system(ae_net::system::Kernel::default().smallest_batch(1)).unwrap();
        // Opens the ring's fd before a test counts or limits fds.
        el.batches_calls();
        attach_loop(&mut el);
        Self { el, state: TestState::default() }
    }

    /// Runs one non-blocking iteration, and returns the number of events that it processed.
    pub(crate) fn run_iteration(&mut self) -> usize {
        self.el.process_events(&mut self.state, NO_WAIT).unwrap()
    }

    pub(crate) fn run_iterations(&mut self, iteration_count: usize) {
        for _ in 0..iteration_count {
            self.run_iteration();
        }
    }

    pub(crate) fn run_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        while !is_done(self) {
            if self.run_iteration() == 0 {
                std::thread::yield_now();
            }
        }
    }

    /// Advances virtual time by `duration`, with one iteration before and three after.
    pub(crate) fn advance_time(&mut self, duration: Duration) {
        self.run_iteration();
        self.el.advance_time(duration);
        self.run_iterations(3);
    }

    /// Opens a connection over a socket pair, which delivers data synchronously.
    pub(crate) fn open_pair(&mut self, service: &TestService) -> (Conn, Peer) {
        let (conn, peer) = self.create_pair(service);
        let conn = conn.unwrap_or_else(|| *self.state.opened_conns.last().unwrap());
        (conn, peer)
    }

    /// Like `open_pair`, but does not depend on the open callback, which a TLS handshake delays.
    ///
    /// The `Conn` is `None` on the simulated network. It has no socket pairs, so the connection is
    /// accepted from a listener and only the open callback receives its id.
    pub(crate) fn create_pair(&mut self, service: &TestService) -> (Option<Conn>, Peer) {
        if is_simulated() {
            let listener = self.el.listen("@pair", service).unwrap();
            let stream = with_sim(|sim| sim.connect("@pair").unwrap()).unwrap();
            let peer = Peer::from_simulated(stream);
            self.run_iterations(2);
            self.el.close_listener(&listener);
            return (None, peer);
        }

        let (socket, peer) = UnixStream::pair().unwrap();
        let conn = self.el.adopt(socket, service).unwrap();
        self.run_iteration();
        (Some(conn), Peer::from_socket(peer))
    }

    pub(crate) fn listen(&mut self, service: &TestService) -> SocketAddr {
        let listener = self.el.listen("127.0.0.1:0", service).unwrap();
        to_socket_addr(listener.address())
    }

    /// Connects a peer to `address`, and runs the loop until it has accepted the connection.
    pub(crate) fn accept_client(&mut self, address: SocketAddr) -> (Conn, Peer) {
        let peer = connect_peer(address);
        let conn_index = self.state.opened_conns.len();
        self.run_until(|fixture| fixture.state.opened_conns.len() > conn_index);
        (self.state.opened_conns[conn_index], peer)
    }

    /// Opens an accepted TCP connection with the kernel's default buffer sizes.
    pub(crate) fn open_tcp(&mut self, service: &TestService) -> (Conn, Peer) {
        let address = self.listen(service);
        self.accept_client(address)
    }

    /// Opens a connection of `kind`, with [fixed buffer sizes](set_fixed_buffer_sizes).
    pub(crate) fn open_connection(
        &mut self,
        kind: ConnectionKind,
        service: &TestService,
    ) -> (Conn, Peer) {
        let conn_index = self.state.opened_conns.len();
        let peer = match kind {
            ConnectionKind::Unix => self.open_pair(service).1,
            _ if is_simulated() => self.create_simulated_peer(kind, service),
            _ => self.create_real_peer(kind, service),
        };
        self.run_until(|fixture| fixture.state.opened_conns.len() > conn_index);

        let conn = self.state.opened_conns[conn_index];
        if let Some(socket) = self.el.socket(conn) {
            set_fixed_buffer_sizes(&socket);
            set_fixed_buffer_sizes(&peer);
        }
        (conn, peer)
    }

    fn create_real_peer(&mut self, kind: ConnectionKind, service: &TestService) -> Peer {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        set_fixed_buffer_sizes(&listener);
        let address = listener.local_addr().unwrap();
        if kind == ConnectionKind::Accepted {
            self.el.listen_on(listener, service).unwrap();
            return connect_peer(address);
        }

        self.el.connect(address, HOUR, service).unwrap();
        self.run_iteration();
        Peer::from_socket(listener.accept().unwrap().0)
    }

    fn create_simulated_peer(&mut self, kind: ConnectionKind, service: &TestService) -> Peer {
        if kind == ConnectionKind::Accepted {
            return connect_peer(self.listen(service));
        }

        let listener = with_sim(|sim| sim.listen("127.0.0.1:0").unwrap()).unwrap();
        self.el.connect(listener.address(), HOUR, service).unwrap();
        Peer::from_simulated(listener.accept().unwrap())
    }

    /// Writes `bytes` to `peer`, and waits until all are in the kernel's receive buffer of `conn`.
    /// Runs no iteration.
    pub(crate) fn deliver_to_kernel(&self, conn: Conn, mut peer: &Peer, bytes: &[u8]) {
        let Some(socket) = self.el.socket(conn) else {
            peer.write_all(bytes).unwrap();
            return;
        };

        let socket = SockRef::from(&socket);
        let mut unsent = bytes;
        let mut peek_buffer = Box::new_uninit_slice(bytes.len());
        while ignore_would_block(socket.peek(&mut peek_buffer)).unwrap() != Some(bytes.len()) {
            let written_len = write_nonblocking(peer, unsent);
            unsent = &unsent[written_len..];
            std::thread::yield_now();
        }
    }

    /// Writes `bytes` to `peer`, and runs the loop whenever the write is incomplete.
    pub(crate) fn write_all(&mut self, mut peer: impl Write, mut bytes: &[u8]) {
        self.run_until(|_| {
            let written_len = write_nonblocking(&mut peer, bytes);
            bytes = &bytes[written_len..];
            bytes.is_empty()
        });
    }

    /// Runs the loop until `peer` has read `max_len` bytes or EOF.
    pub(crate) fn read_up_to(&mut self, peer: impl Read, max_len: usize) -> Vec<u8> {
        let mut peer = peer.take(max_len as u64);
        let mut bytes = Vec::new();
        self.run_until(|_| ignore_would_block(peer.read_to_end(&mut bytes)).unwrap().is_some());
        bytes
    }

    pub(crate) fn read_to_end(&mut self, peer: impl Read) -> Vec<u8> {
        self.read_up_to(peer, usize::MAX)
    }

    pub(crate) fn assert_echoes(&mut self, mut peer: impl Read + Write) {
        self.write_all(&mut peer, b"ping\n");
        assert_eq!(self.read_up_to(peer, 5), b"ping\n");
    }

    /// Waits for a close, removes the oldest entry of `close_reasons`, and returns it in `Debug`
    /// format. For `Reason::Error`, returns the `ErrorKind`.
    pub(crate) fn wait_for_close_reason(&mut self) -> String {
        self.run_until(|fixture| !fixture.state.close_reasons.is_empty());
        match self.state.close_reasons.remove(0) {
            Reason::Error(error) => format!("{:?}", error.kind()),
            reason => format!("{reason:?}"),
        }
    }

    /// Asserts that the loop does not busy-loop, by running it for one second of virtual time.
    /// That time advances only while the loop would sleep.
    pub(crate) fn assert_idle(&mut self) {
        const MAX_ITERATIONS: usize = 200;
        self.el.use_virtual_time(Advance::WhenIdle);
        let deadline = self.el.now() + SECOND;
        self.el.create_time_event_at(deadline, |_, _, _| Rearm::NoMore);

        for _ in 0..MAX_ITERATIONS {
            self.el.process_events(&mut self.state, Flags::FULL_TURN).unwrap();
            if self.el.now() >= deadline {
                break;
            }
        }
        assert!(
            self.el.now() >= deadline,
            "the loop is still busy after {MAX_ITERATIONS} iterations"
        );
        self.el.use_virtual_time(Advance::Manually);
    }
}

/// Makes `peer` blocking and reads until EOF, without running a loop.
pub(crate) fn read_to_end_blocking(mut peer: &Peer) -> Result<Vec<u8>, ErrorKind> {
    let mut bytes = Vec::new();
    peer.set_blocking();
    peer.read_to_end(&mut bytes).map_err(|error| error.kind())?;
    Ok(bytes)
}

/// Discards the input that `peer` can read without blocking, and returns its length.
pub(crate) fn discard_input(mut peer: impl Read) -> usize {
    let mut buffer = [0; 16 << 10];
    let mut total_len = 0;
    loop {
        match ignore_would_block(peer.read(&mut buffer)).unwrap() {
            None | Some(0) => return total_len,
            Some(len) => total_len += len,
        }
    }
}

/// Calls `write` once, and returns the number of bytes written, which is 0 on `WouldBlock`.
#[track_caller]
pub(crate) fn write_nonblocking(mut peer: impl Write, bytes: &[u8]) -> usize {
    ignore_would_block(peer.write(bytes)).unwrap().unwrap_or(0)
}

/// Maps a `WouldBlock` error to `Ok(None)`.
pub(crate) fn ignore_would_block<T>(result: std::io::Result<T>) -> std::io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        Err(error) => Err(error),
    }
}

/// Returns `true` if a read from `peer` fails with `WouldBlock`.
pub(crate) fn has_no_input(mut peer: impl Read) -> bool {
    matches!(ignore_would_block(peer.read(&mut [0])), Ok(None))
}

/// Returns `len` deterministic pseudorandom bytes. Their period is prime, so that a comparison
/// detects a lost or duplicated buffer.
pub(crate) fn generate_payload(len: usize) -> Vec<u8> {
    let mut block = vec![0; 65_521];
    fastrand::Rng::with_seed(1).fill(&mut block);
    let mut bytes = block.repeat(len / block.len() + 1);
    bytes.truncate(len);
    bytes
}

/// Shrinks the set size of `el` to the minimum, so that a higher fd cannot be registered.
pub(crate) fn minimize_set_size(el: &mut Loop) {
    let mut set_size = 0;
    while el.resize_set_size(set_size).is_err() {
        set_size += 1;
    }
}

/// A server in a child process, which is killed on drop.
pub(crate) struct ServerProcess {
    pub(crate) process: std::process::Child,
    pub(crate) address: SocketAddr,
}

impl ServerProcess {
    /// Starts the example `name`, which cargo has built, and parses its address from its output.
    pub(crate) fn start_example(name: &str, extra_arguments: &[String]) -> Self {
        let mut process = ae_testkit::create_example_command(name)
            .arg("127.0.0.1:0")
            .args(extra_arguments)
            .stdout(std::process::Stdio::piped())
            .spawn()
            .unwrap();

        let mut line = String::new();
        let mut output = std::io::BufReader::new(process.stdout.take().unwrap());
        std::io::BufRead::read_line(&mut output, &mut line).unwrap();
        let address = line.trim().rsplit(' ').next().unwrap().parse().unwrap();
        Self { process, address }
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
