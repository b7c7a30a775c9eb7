//! The workloads on bursts of small UDP datagrams over loopback.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Result, ensure};

use super::scale::Scale;
use super::servers::generate_payload;
use crate::sample::{Sample, create_skip_error, measure_time};

const DATAGRAM_LEN: usize = 64;

/// A longer burst would overflow a socket's default receive buffer.
const MAX_BURST_SIZE: usize = 128;

/// Collects the payloads of one burst.
#[derive(Default)]
pub(crate) struct BurstBuffer {
    bytes: Vec<u8>,
    expected_len: usize,
}

impl BurstBuffer {
    /// Returns `true` if `payload` completes the burst.
    #[inline]
    pub(crate) fn append_payload(&mut self, payload: &[u8]) -> bool {
        self.bytes.extend_from_slice(payload);
        self.bytes.len() >= self.expected_len
    }
}

/// An event loop with one UDP socket.
pub(crate) trait DatagramLoop: Sized {
    /// Returns the loop and its socket's local address.
    fn bind() -> Result<(Self, SocketAddr)>;

    /// Runs until `burst_buffer` holds a complete burst.
    fn receive_burst(&mut self, burst_buffer: &mut BurstBuffer) -> Result<()>;

    /// Returns after all `datagrams` have been passed to the kernel.
    fn send_burst(&mut self, datagrams: &[(&[u8], SocketAddr)]) -> Result<()>;
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum DatagramScenario {
    Receive,
    /// On loopback the sender's time includes delivery, which is cheaper if the receiver enables
    /// generic receive offload (GRO).
    Send {
        receiver_count: usize,
        uses_gro: bool,
    },
}

#[derive(Debug)]
pub(crate) struct DatagramJob {
    pub(super) scenario: DatagramScenario,
    pub(super) scale: Scale,
}

/// A blocking socket that exchanges datagrams with the subject.
struct Peer {
    socket: UdpSocket,
    address: SocketAddr,
}

impl Peer {
    /// `_uses_gro` has an effect only on Linux.
    fn bind(_uses_gro: bool) -> Result<Self> {
        let socket = UdpSocket::bind("127.0.0.1:0")?;
        socket.set_read_timeout(Some(Duration::from_secs(20)))?;
        #[cfg(target_os = "linux")]
        nix::sys::socket::setsockopt(
            &socket,
            nix::sys::socket::sockopt::UdpGroSegment,
            &_uses_gro,
        )?;

        let address = socket.local_addr()?;
        Ok(Self { socket, address })
    }
}

impl DatagramJob {
    pub(crate) fn sample<L: DatagramLoop>(&self) -> Result<Sample> {
        if self.scale.size > MAX_BURST_SIZE {
            let reason = format!("size must be at most {MAX_BURST_SIZE} datagrams per burst");
            return Err(create_skip_error(reason));
        }

        let (mut el, loop_address) = L::bind()?;
        let burst = generate_payload(DATAGRAM_LEN * self.scale.size);
        let peers = match self.scenario {
            DatagramScenario::Receive => vec![Peer::bind(false)?],
            DatagramScenario::Send { receiver_count, uses_gro } => {
                (0..receiver_count).map(|_| Peer::bind(uses_gro)).collect::<Result<_>>()?
            }
        };

        let mut burst_buffer = BurstBuffer { bytes: Vec::new(), expected_len: burst.len() };
        let mut read_buffer = vec![0; burst.len()];
        let max_read_len = if peers.len() > 1 { DATAGRAM_LEN } else { burst.len() };
        let destinations = peers.iter().map(|peer| peer.address).cycle();
        let datagrams: Vec<_> = burst.chunks(DATAGRAM_LEN).zip(destinations).collect();

        let mut run_pass = || -> Result<Duration> {
            burst_buffer.bytes.clear();
            let elapsed = match self.scenario {
                DatagramScenario::Receive => {
                    for payload in burst.chunks(DATAGRAM_LEN) {
                        peers[0].socket.send_to(payload, loop_address)?;
                    }
                    measure_time(|| el.receive_burst(&mut burst_buffer))?
                }
                DatagramScenario::Send { .. } => {
                    let elapsed = measure_time(|| el.send_burst(&datagrams))?;
                    for peer in peers.iter().cycle() {
                        let len = peer.socket.recv(&mut read_buffer[..max_read_len])?;
                        if burst_buffer.append_payload(&read_buffer[..len]) {
                            break;
                        }
                    }
                    elapsed
                }
            };
            ensure!(burst_buffer.bytes == burst, "the received bytes differ from the sent bytes");
            Ok(elapsed)
        };

        // The first pass is a warm-up.
        run_pass()?;
        let pass_count = self.scale.count_passes(3000);
        let mut elapsed = Duration::ZERO;
        for _ in 0..pass_count {
            elapsed += run_pass()?;
        }
        Ok(Sample::from_elapsed(pass_count * self.scale.size, elapsed))
    }
}
