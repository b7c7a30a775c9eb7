//! The arguments and results of a system's datagram calls.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

/// The remote endpoint of a datagram. A `SocketAddr` converts to a `Peer`.
///
/// The `Peer` of a received datagram also has the local address that the datagram was sent to. A reply uses that as its
/// source address, even on a socket that is bound to a wildcard address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Peer {
    /// The remote address.
    pub address: SocketAddr,
    /// The local IP address, or `None` to let the system choose.
    pub local: Option<IpAddr>,
}

impl From<SocketAddr> for Peer {
    fn from(address: SocketAddr) -> Self {
        Self { address, local: None }
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}

/// Datagrams that have been received.
#[derive(Debug, Default)]
pub struct Datagrams {
    /// The payloads, in a layout that the system chooses. The next receive gets this buffer back unchanged.
    pub buffer: Vec<u8>,
    /// Each datagram's range in `buffer`, and its sender.
    pub list: Vec<(Range<usize>, Peer)>,
}

/// One or more datagrams for one peer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DatagramBatch<'a> {
    /// The destination.
    pub to: Peer,
    /// The concatenated payloads.
    pub bytes: &'a [u8],
    /// The number of datagrams, which all have the same length.
    pub count: usize,
}
