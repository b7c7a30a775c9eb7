//! Random data through the proxy example in both directions, while peers stall, half-close and
//! reset.

#[path = "../../examples/proxy.rs"]
#[expect(dead_code, reason = "these tests call `proxy`, and run `main` as a process")]
mod example;

use ae_net::Workers;
use fastrand::Rng;

use crate::support::*;

on_every_backend!(proxy_relays_random_traffic, stalled_receiver_applies_back_pressure_to_sender);

const MAX_PAYLOAD_LEN: usize = 8 * MIB;

/// A client or a server. It sends its payload, half-closes, and verifies its input.
struct Endpoint<'a> {
    socket: Option<TcpStream>,
    unsent: Option<&'a [u8]>,
    expected: Option<&'a [u8]>,
    /// The first round in which it reads.
    first_read_round: usize,
    /// Whether it sends only after the other endpoint has half-closed.
    waits_for_eof: bool,
    /// It resets the connection once at most this many bytes are unsent.
    reset_threshold: Option<usize>,
    /// Whether this endpoint or its peer will reset the connection.
    expects_reset: bool,
}

impl Endpoint<'_> {
    fn run_round(&mut self, round: usize, rng: &mut Rng, buffer: &mut [u8]) {
        let Some(mut socket) = self.socket.take() else { return };
        if let Some(threshold) = self.reset_threshold
            && let Some(unsent) = self.unsent
            && unsent.len() <= threshold
        {
            Peer::from_socket(socket).reset();
            return;
        }

        let mut result = self.write(&mut socket, rng);
        if result.is_ok() && round >= self.first_read_round {
            result = self.read(&mut socket, buffer);
        }
        match ignore_would_block(result) {
            Ok(_) if self.unsent.is_none() && self.expected.is_none() => {}
            Ok(_) => self.socket = Some(socket),
            Err(error) => assert!(self.expects_reset, "{error}"),
        }
    }

    fn write(&mut self, socket: &mut TcpStream, rng: &mut Rng) -> std::io::Result<()> {
        match self.unsent {
            Some(_) if self.waits_for_eof && self.expected.is_some() => {}
            Some([]) => {
                self.unsent = None;
                socket.shutdown(Shutdown::Write)?;
            }
            Some(unsent) => {
                let max_chunk_len = unsent.len().max(4096) / 2;
                let chunk_len = (rng.usize(..max_chunk_len) + 1).min(unsent.len());
                let written_len =
                    ignore_would_block(socket.write(&unsent[..chunk_len]))?.unwrap_or(0);
                self.unsent = Some(&unsent[written_len..]);
            }
            None => {}
        }
        Ok(())
    }

    fn read(&mut self, socket: &mut TcpStream, buffer: &mut [u8]) -> std::io::Result<()> {
        let Some(expected) = self.expected else { return Ok(()) };
        let len = socket.read(buffer)?;
        assert!(
            expected.starts_with(&buffer[..len]),
            "the {len} received bytes differ from the payload"
        );
        // A reset's error is returned by only one system call. A later read returns EOF.
        assert!(
            len > 0 || expected.is_empty() || self.expects_reset,
            "EOF with {} bytes missing",
            expected.len()
        );
        self.expected = (len > 0).then(|| &expected[len..]);
        Ok(())
    }
}

/// Opens `connection_count` connections through `proxy` first, so that they are concurrent, and
/// then runs them to completion. One in every `large_interval` has large payloads.
fn run_random_traffic(
    proxy: SocketAddr,
    upstream: &TcpListener,
    connection_count: usize,
    large_interval: usize,
) {
    let payload = generate_payload(MAX_PAYLOAD_LEN + MIB);
    let mut rng = Rng::with_seed(4);
    let mut endpoints = Vec::new();
    for index in 0..connection_count {
        let sockets = [connect_tcp_stream(proxy), upstream.accept().unwrap().0];
        let max_len = if index % large_interval == 0 { MAX_PAYLOAD_LEN } else { 48 << 10 };
        let streams = [(); 2].map(|()| {
            let offset = rng.usize(..MIB);
            let len = rng.usize(..max_len);
            &payload[offset..offset + len]
        });
        // Each is the index of a side, or selects neither side if it is 2 or more.
        let waiting_side = rng.usize(..6);
        let resetting_side = rng.usize(..10);
        for (side, socket) in sockets.into_iter().enumerate() {
            socket.set_nonblocking(true).unwrap();
            endpoints.push(Endpoint {
                socket: Some(socket),
                unsent: Some(streams[side]),
                expected: Some(streams[1 - side]),
                first_read_round: if rng.bool() { rng.usize(..60) } else { 0 },
                waits_for_eof: waiting_side == side,
                reset_threshold: (resetting_side == side)
                    .then(|| rng.usize(..=streams[side].len())),
                expects_reset: resetting_side < 2,
            });
        }
    }
    let mut buffer = vec![0; 256 << 10];
    for round in 0.. {
        for endpoint in &mut endpoints {
            endpoint.run_round(round, &mut rng, &mut buffer);
        }
        endpoints.retain(|endpoint| endpoint.socket.is_some());
        if endpoints.is_empty() {
            break;
        }
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn start_proxy_thread() -> (Workers<(), TestBackend>, TcpListener) {
    let upstream = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = Address::Tcp(upstream.local_addr().unwrap());
    let setup = move |_: &mut _, _| Ok(((), example::proxy(address.clone())));
    (Workers::start("127.0.0.1:0", 1, setup).unwrap(), upstream)
}

fn proxy_relays_random_traffic() {
    let (proxy, upstream) = start_proxy_thread();
    run_random_traffic(to_socket_addr(proxy.address()), &upstream, 50, 17);
    // This returns once the proxy has closed every connection. Otherwise the test hangs.
    proxy.stop(600 * SECOND).unwrap();
}

fn stalled_receiver_applies_back_pressure_to_sender() {
    let upstream = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut el = EventLoop::<(), TestBackend>::with_backend(usize::MAX).unwrap();
    let service = example::proxy(Address::Tcp(upstream.local_addr().unwrap()));
    let address = to_socket_addr(el.listen("127.0.0.1:0", &service).unwrap().address());
    let mut client = connect_tcp_stream(address);
    let payload = generate_payload(64 << 10);
    let mut sent_len = 0;
    let allocations = allocation_counter::measure(|| {
        for _ in 0..1000 {
            sent_len += write_nonblocking(&mut client, &payload);
            el.process_events(&mut (), NO_WAIT).unwrap();
        }
    });

    assert!(
        sent_len < 2 * LARGE_PAYLOAD_LEN && allocations.bytes_max < MIB as u64,
        "{sent_len} {allocations:?}"
    );
}

fn run_traffic_through_process(connection_count: usize) {
    let upstream = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy =
        ServerProcess::start_example("proxy", &[upstream.local_addr().unwrap().to_string()]);

    run_random_traffic(proxy.address, &upstream, connection_count, 100);
    #[cfg(target_os = "linux")]
    {
        let count_open_fds =
            || std::fs::read_dir(format!("/proc/{}/fd", proxy.process.id())).unwrap().count();
        let mut are_fds_closed = false;
        for _ in 0..6000 {
            std::thread::sleep(Duration::from_millis(10));
            are_fds_closed = count_open_fds() < 20;
            if are_fds_closed {
                break;
            }
        }
        assert!(are_fds_closed, "the proxy still has {} fds", count_open_fds());
    }
}

#[test]
fn proxy_process_relays_random_traffic() {
    run_traffic_through_process(30);
}

#[test]
#[ignore = "needs 16,000 fds; ci/net-check runs it"]
fn proxy_process_relays_8000_connections() {
    set_fd_limit(16_100);
    run_traffic_through_process(8000);
}
