//! One event of a trace, and its description.

use std::ops::Range;
use std::{fmt, io};

use ae_core::Time;

/// The index of a host, in the order of creation.
pub(crate) type HostId = usize;

/// Counts the texts of a trace.
pub(super) type TextId = usize;

/// How many bytes of a payload the trace keeps.
const PREFIX_LEN: usize = 48;

#[derive(Clone, Debug)]
pub(super) struct Record {
    pub(super) time: Time,
    /// `None` for a network fault, or for an event that the test has added.
    pub(super) host: Option<HostId>,
    pub(super) event: Event,
    /// The run's fingerprint up to this event, to find where two runs diverge.
    pub(super) fingerprint: u64,
}

#[derive(Clone, Debug)]
pub(super) enum Event {
    /// The text is stored apart, so that evicting a record, which is no longer cached, need not read it.
    Text(TextId),
    Traffic(Traffic, PayloadPrefix),
}

#[derive(Clone, Debug)]
pub(crate) struct Traffic {
    pub(crate) kind: TrafficKind,
    pub(crate) peer: HostId,
    /// The number of the connection or the datagram.
    pub(crate) number: u64,
    /// The side of the connection that sent it.
    pub(crate) sender_side: u8,
    /// Its sequence numbers. A diagram joins a departure to each arrival whose range overlaps its own.
    pub(crate) sequence: Range<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum TrafficKind {
    /// With the destination port.
    Connect(u16),
    CancelConnect,
    Accept,
    Write,
    Read,
    SendFin,
    ReadEof,
    SendReset,
    /// With an errno.
    Fail(i32),
    /// With the destination port.
    SendDatagram(u16),
    ReadDatagram,
    DropDatagram,
}

impl TrafficKind {
    pub(super) fn is_departure(self) -> bool {
        use TrafficKind::{Connect, SendDatagram, SendFin, SendReset, Write};
        matches!(self, Connect(_) | Write | SendFin | SendReset | SendDatagram(_))
    }
}

/// The length and the first bytes of a payload.
#[derive(Clone, Copy, Debug)]
pub(super) struct PayloadPrefix {
    len: usize,
    bytes: [u8; PREFIX_LEN],
}

impl From<&[u8]> for PayloadPrefix {
    #[inline]
    fn from(payload: &[u8]) -> Self {
        let mut bytes = [0; PREFIX_LEN];
        match payload.first_chunk() {
            Some(prefix) => bytes = *prefix,
            None => bytes[..payload.len()].copy_from_slice(payload),
        }
        Self { len: payload.len(), bytes }
    }
}

impl fmt::Display for PayloadPrefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        let mut shown_len = 0;
        while shown_len < self.len.min(PREFIX_LEN) && text.len() < PREFIX_LEN {
            text.extend(self.bytes[shown_len].escape_ascii().map(char::from));
            shown_len += 1;
        }
        write!(f, "\"{text}\"")?;
        if shown_len < self.len {
            write!(f, "... ({} bytes)", self.len)?;
        }
        Ok(())
    }
}

impl Traffic {
    /// Describes on one line what the event's host does.
    pub(super) fn describe(&self, payload: &PayloadPrefix, host_names: &[String]) -> String {
        let Self { kind, peer, number, .. } = self;
        let peer = &host_names[*peer];
        match *kind {
            TrafficKind::Connect(0) => format!("connects to a Unix socket as #{number}"),
            TrafficKind::Connect(port) => format!("connects to {peer}:{port} as #{number}"),
            TrafficKind::CancelConnect => format!("cancels the connect to {peer} as #{number}"),
            TrafficKind::Accept => format!("accepts #{number} from {peer}"),
            TrafficKind::Write => format!("sends {payload} to {peer} on #{number}"),
            TrafficKind::Read => format!("reads {payload} from {peer} on #{number}"),
            TrafficKind::SendFin => format!("sends FIN to {peer} on #{number}"),
            TrafficKind::ReadEof => format!("reads EOF from {peer} on #{number}"),
            TrafficKind::SendReset => format!("resets #{number} with {peer}"),
            TrafficKind::Fail(errno) => {
                let error_kind = io::Error::from_raw_os_error(errno).kind();
                format!("loses #{number} with {peer}: {error_kind}")
            }
            TrafficKind::SendDatagram(port) => {
                format!("sends datagram #{number} {payload} to {peer}:{port}")
            }
            TrafficKind::ReadDatagram => format!("reads datagram #{number} {payload} from {peer}"),
            TrafficKind::DropDatagram => format!("does not receive datagram #{number} from {peer}"),
        }
    }
}

pub(super) fn escape_control_characters(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        if character.is_control() {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Displays a time as the seconds since the run began.
pub(crate) struct Seconds(pub(crate) Time);

impl fmt::Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let micros = self.0.as_nanos() / 1000;
        format!("{}.{:06}s", micros / 1_000_000, micros % 1_000_000).fmt(f)
    }
}
