//! Async UDP sockets.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ae_net::{Peer, ToAddress, Udp};
use async_channel::Receiver;

use crate::context::current::{self, LoopAccessError};
use crate::context::interface::LoopHandle;

/// The limit on the receive queue in bytes, where each datagram counts as its length plus `DATAGRAM_OVERHEAD`.
const MAX_QUEUED_LEN: usize = 4 << 20;
const DATAGRAM_OVERHEAD: usize = 128;

/// Opens a UDP socket, as [`Net::bind_udp`](ae_net::Net::bind_udp) does.
///
/// ```
/// ae_async::run(async {
///     let socket = ae_async::bind_udp("127.0.0.1:0")?;
///     socket.send_to(socket.address(), b"ping").await?;
///     let (bytes, _sender) = socket.receive().await?;
///     assert_eq!(bytes, b"ping");
///     std::io::Result::Ok(())
/// })?;
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// # Errors
/// `address` is malformed, in use or not allowed, or this is called outside a task.
pub fn bind_udp(address: impl ToAddress) -> io::Result<UdpSocket> {
    let address = address.to_address()?;
    let (sender, receiver) = async_channel::unbounded();
    let counters = Arc::new(ReceiveCounters::default());

    let shared_counters = Arc::clone(&counters);
    let on_datagram = Box::new(move |bytes: &[u8], from: Peer| {
        let has_capacity = shared_counters.queued_len.load(Relaxed) < MAX_QUEUED_LEN;
        if has_capacity && sender.try_send((bytes.into(), from)).is_ok() {
            shared_counters.queued_len.fetch_add(bytes.len() + DATAGRAM_OVERHEAD, Relaxed);
        } else {
            shared_counters.dropped_count.fetch_add(1, Relaxed);
        }
    });

    let (loop_handle, (udp, addresses)) =
        current::open_resource(|el| el.bind_udp(address, on_datagram))?;
    Ok(UdpSocket { loop_handle, udp, addresses, receiver, counters })
}

/// A UDP socket, created by [`bind_udp`]. Dropping it closes the socket once the queued datagrams have been sent.
#[derive(Debug)]
pub struct UdpSocket {
    loop_handle: Arc<LoopHandle>,
    udp: Udp,
    addresses: Vec<SocketAddr>,
    receiver: Receiver<(Vec<u8>, Peer)>,
    counters: Arc<ReceiveCounters>,
}

#[derive(Debug, Default)]
struct ReceiveCounters {
    queued_len: AtomicUsize,
    dropped_count: AtomicUsize,
}

impl UdpSocket {
    /// Returns the local address, with the port that the system has assigned if port 0 was requested.
    #[must_use]
    #[doc(alias = "local_addr")]
    pub fn address(&self) -> SocketAddr {
        self.addresses[0]
    }

    /// Waits for a datagram, and returns its complete payload and its sender.
    ///
    /// # Cancel safety
    /// It is cancel safe: a cancelled call has removed no datagram from the receive queue.
    ///
    /// # Errors
    /// It is awaited outside the tasks of the socket's loop.
    #[doc(alias = "recv_from")]
    pub async fn receive(&self) -> io::Result<(Vec<u8>, Peer)> {
        let (bytes, from) =
            self.loop_handle.wait_for(self.receiver.recv()).await?.map_err(|_| LoopAccessError)?;
        self.counters.queued_len.fetch_sub(bytes.len() + DATAGRAM_OVERHEAD, Relaxed);
        Ok((bytes, from))
    }

    /// Returns the number of datagrams that were dropped because the receive queue held 4 MiB.
    #[must_use]
    #[doc(alias = "dropped_count")]
    pub fn missed(&self) -> usize {
        self.counters.dropped_count.load(Relaxed)
    }

    /// Queues a datagram, which is sent with the other datagrams of this iteration. It waits while 4 MiB are queued.
    ///
    /// # Cancel safety
    /// It is cancel safe: a cancelled call has not queued the datagram.
    ///
    /// # Errors
    /// `bytes` is too long for UDP, the socket has no address in the family of `to`, or this is awaited outside the
    /// tasks of the socket's loop.
    pub async fn send_to(&self, to: impl Into<Peer>, bytes: &[u8]) -> io::Result<()> {
        let to: Peer = to.into();
        let is_ipv4 = to.address.is_ipv4();
        let len = bytes.len();
        let max_len = if is_ipv4 { 65_507 } else { 65_527 };
        if len > max_len {
            let message = format!("a datagram of {len} bytes exceeds the UDP limit of {max_len}");
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        if !self.addresses.iter().any(|address| address.is_ipv4() == is_ipv4) {
            let message = format!(
                "the UDP socket at {} has no address in the family of {}",
                self.address(),
                to.address
            );
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }

        let is_queued = poll_fn(|cx| {
            self.loop_handle
                .poll_driver(cx, |driver, cx| driver.poll_send_to(self.udp, cx, to, bytes).map(Ok))
        })
        .await?;
        if !is_queued {
            let message = format!("the UDP socket at {} is closed", self.address());
            return Err(io::Error::new(ErrorKind::NotConnected, message));
        }
        Ok(())
    }
}

impl Drop for UdpSocket {
    fn drop(&mut self) {
        let udp = self.udp;
        self.loop_handle.run_or_post(move |el| _ = el.driver().close_udp(udp));
    }
}
