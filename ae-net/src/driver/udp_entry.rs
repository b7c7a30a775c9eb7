//! A UDP socket, and its queue of datagrams to send.

use std::any::Any;
use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::rc::Rc;

use super::counters::Counters;
use super::table::Key;
use super::wakers::WakerSet;
use crate::system::{DatagramBatch, Peer, Socket, System};

/// The limit on a send queue, in which each datagram counts as its length plus `DATAGRAM_OVERHEAD`.
const MAX_QUEUED_LEN: usize = 4 << 20;
const DATAGRAM_OVERHEAD: usize = size_of::<(usize, Peer)>();

/// The capacity that an empty queue retains.
const RETAINED_CAPACITY: usize = 256 << 10;

/// No system sends more datagrams in one call.
const MAX_BATCH_COUNT: usize = 64;

/// Identifies a UDP socket. It has no effect once the socket has closed, or on another loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Udp(pub(super) Key);

pub(super) struct UdpEntry {
    /// One socket for each address that the host name resolves to.
    pub(super) sockets: Vec<BoundSocket>,
    /// The senders that wait for queue capacity.
    pub(super) send_wakers: WakerSet,
    /// The `OnDatagram<S, B>` for the loop's types.
    pub(super) callback: Rc<dyn Any>,
    pub(super) is_changed: bool,
    pub(super) is_closing: bool,
}

impl UdpEntry {
    pub(super) fn has_unsent(&self) -> bool {
        self.sockets.iter().any(BoundSocket::has_unsent)
    }
}

pub(super) struct BoundSocket {
    pub(super) socket: Socket,
    pub(super) address: SocketAddr,
    /// The queued datagrams, concatenated.
    bytes: Vec<u8>,
    /// The length and the destination of each.
    queue: VecDeque<(usize, Peer)>,
}

impl BoundSocket {
    pub(super) fn new(socket: Socket, address: SocketAddr) -> Self {
        Self { socket, address, bytes: Vec::new(), queue: VecDeque::new() }
    }

    pub(super) fn has_unsent(&self) -> bool {
        !self.queue.is_empty()
    }

    #[inline]
    pub(super) fn has_capacity(&self, len: usize) -> bool {
        self.bytes.len() + (self.queue.len() + 1) * DATAGRAM_OVERHEAD + len <= MAX_QUEUED_LEN
    }

    #[inline]
    pub(super) fn push(&mut self, peer: Peer, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.queue.push_back((bytes.len(), peer));
    }

    /// Sends until the queue is empty or the socket is full. Returns `true` if any datagram has left the queue.
    pub(super) fn send_queued(&mut self, system: &mut dyn System, counters: &mut Counters) -> bool {
        let old_count = self.queue.len();
        let mut offset = 0;
        while let Some(&first @ (len, peer)) = self.queue.front() {
            let count =
                self.queue.iter().take(MAX_BATCH_COUNT).take_while(|&&next| next == first).count();
            let batch =
                DatagramBatch { to: peer, bytes: &self.bytes[offset..][..count * len], count };
            let removed_count = match system.send_to(self.socket, batch) {
                Ok(sent_count @ 1..) => {
                    counters.datagrams_sent += sent_count as u64;
                    sent_count
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Ok(0) | Err(_) => {
                    counters.datagrams_dropped += 1;
                    1
                }
            };
            self.queue.drain(..removed_count);
            offset += removed_count * len;
        }
        self.bytes.drain(..offset);
        self.bytes.shrink_to(RETAINED_CAPACITY.max(2 * self.bytes.len()));
        self.queue.shrink_to((RETAINED_CAPACITY / DATAGRAM_OVERHEAD).max(2 * self.queue.len()));
        self.queue.len() < old_count
    }
}

/// Among the sockets of the peer's family, prefers one in its scope, and then the one that the peer has sent to.
#[inline]
pub(super) fn select_socket(sockets: &mut [BoundSocket], peer: Peer) -> Option<&mut BoundSocket> {
    let same_family =
        sockets.iter_mut().filter(|bound| bound.address.is_ipv4() == peer.address.is_ipv4());
    same_family.min_by_key(|bound| {
        let scope_ids = [bound.address, peer.address].map(get_scope_id);
        let is_other_scope = !scope_ids.contains(&0) && scope_ids[0] != scope_ids[1];
        (is_other_scope, Some(bound.address.ip()) != peer.local)
    })
}

fn get_scope_id(address: SocketAddr) -> u32 {
    match address {
        SocketAddr::V4(_) => 0,
        SocketAddr::V6(address) => address.scope_id(),
    }
}

#[test]
fn reply_uses_the_socket_in_the_scope_of_its_peer() {
    let mut sockets = ["[fe80::1%1]:53", "[fe80::1%2]:53"]
        .map(|address| BoundSocket::new(Socket(0), address.parse().unwrap()));
    let peer = Peer { address: "[fe80::2%2]:9".parse().unwrap(), local: "fe80::1".parse().ok() };
    assert_eq!(select_socket(&mut sockets, peer).unwrap().address.to_string(), "[fe80::1%2]:53");
}
