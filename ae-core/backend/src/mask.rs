//! Interest and readiness flags.

bitflags::bitflags! {
    /// The directions to watch on an fd (its interest), or the events on it (its readiness).
    #[doc(alias = "Interest", alias = "Ready")]
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Mask: u8 {
        /// A read would not block.
        const READABLE = 1;
        /// A write would not block.
        const WRITABLE = 2;
        /// Calls the write handler before the read handler, so that a reply produced in this iteration
        /// is sent only after the next before-sleep hook. Never reported as readiness.
        const BARRIER = 4;
        /// The fd has a pending error. Only reported, never requested.
        const ERROR = 8;
        /// The peer has closed. Unread data stays readable. Only reported, never requested.
        const HANGUP = 16;
    }
}

impl Mask {
    /// The empty mask.
    pub const NONE: Self = Self::empty();
    /// [`READABLE`](Self::READABLE) and [`WRITABLE`](Self::WRITABLE).
    pub const BOTH: Self = Self::READABLE.union(Self::WRITABLE);

    /// Returns only the read and write bits.
    #[inline]
    #[must_use]
    pub const fn directions(self) -> Self {
        self.intersection(Self::BOTH)
    }

    /// Converts the read and write bits to the `events` field of poll(2).
    #[inline]
    #[must_use]
    pub fn to_poll_events(self) -> libc::c_short {
        POLL_BITS[..2]
            .iter()
            .filter(|(flag, _)| self.contains(*flag))
            .fold(0, |events, (_, poll_bits)| events | poll_bits)
    }

    /// Converts the `revents` field of poll(2) to a mask.
    #[inline]
    #[must_use]
    pub fn from_poll_events(revents: libc::c_short) -> Self {
        POLL_BITS
            .iter()
            .filter(|(_, poll_bits)| revents & poll_bits != 0)
            .fold(Self::NONE, |mask, (flag, _)| mask | *flag)
    }
}

const POLL_BITS: [(Mask, libc::c_short); 4] = [
    (Mask::READABLE, libc::POLLIN),
    (Mask::WRITABLE, libc::POLLOUT),
    (Mask::HANGUP, libc::POLLHUP),
    (Mask::ERROR, libc::POLLERR | libc::POLLNVAL),
];
