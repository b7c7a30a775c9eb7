//! What a seed generates: a program, its peer's script, and which results they determine.
//!
//! Input and output are named from the program's side. Each `until` is an offset in a payload, so
//! a step after a cancelled one ends at the same byte regardless of that one's progress.

use std::fmt;
use std::time::Duration;

use crate::checkpoint::Checkpoint;
use crate::difference::Difference;
use crate::outcome::StreamEnd;
use crate::tls::TlsVersion;

pub(crate) struct Scenario {
    pub(crate) setup: Setup,
    pub(crate) program: Vec<Step>,
    pub(crate) peer: Vec<PeerStep>,
    pub(crate) expected: Expected,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Setup {
    pub(crate) is_server: bool,
    pub(crate) tls: Option<TlsVersion>,
    pub(crate) entry_point: EntryPoint,
    /// The program's `SO_SNDBUF`. With `None`, the kernel sizes both of the socket's buffers.
    pub(crate) send_buffer_size: Option<usize>,
    pub(crate) close_timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum EntryPoint {
    /// `ae_async::run`, which gives no access to the loop or to the socket.
    Run,
    /// `block_on`, after which the loop is dropped.
    BlockOn { has_before_sleep_hook: bool },
}

/// The interface through which a step uses ae's stream. tokio's streams have only one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Api {
    /// ae's inherent methods. They include no single `write`, for which this means `Tokio`.
    Inherent,
    Tokio,
    FuturesIo,
}

#[derive(Clone, Debug)]
pub(crate) enum Step {
    Read {
        api: Api,
        until: usize,
        buffer_len: usize,
    },
    ReadExact {
        api: Api,
        until: usize,
    },
    ReadLine {
        api: Api,
        until: usize,
    },
    ReadToEnd {
        api: Api,
        buffer_len: usize,
    },
    /// A read after `Shutdown` for which the peer sends nothing.
    ReadIdle {
        api: Api,
    },
    Write {
        api: Api,
        until: usize,
        chunk_len: usize,
    },
    WriteVectored {
        api: Api,
        until: usize,
        slice_len: usize,
    },
    WriteAll {
        api: Api,
        until: usize,
    },
    /// One call, which may write only a part.
    WriteOnce {
        api: Api,
        len: usize,
    },
    Flush {
        api: Api,
    },
    /// Does nothing on ae. Without a flush, tokio-rustls may hold written bytes indefinitely.
    FlushOnTokio,
    CloseWrite {
        api: Api,
    },
    Split,
    DropWriteHalf,
    Drop,
    Shutdown {
        grace_period: Duration,
    },
    Timeout {
        step: Box<Step>,
        must_expire: bool,
    },
    /// Runs `reads` in a second task while this one runs `writes`.
    Duplex {
        reads: Vec<Step>,
        writes: Vec<Step>,
    },
    /// Moves the stream into a task, which keeps it after these steps until it is cancelled.
    Spawn(Vec<Step>),
    CancelTask,
    /// Signals `checkpoint` if `steps` do not complete promptly, to resume a stalled peer.
    SignalIfBlocked {
        checkpoint: Checkpoint,
        steps: Vec<Step>,
    },
    Signal(Checkpoint),
    Wait(Checkpoint),
    /// Blocks the thread, so the runtime can do no I/O until the checkpoint.
    Block(Checkpoint),
    Sleep,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum PeerStep {
    Read {
        until: usize,
        is_slow: bool,
    },
    ReadToEnd {
        is_slow: bool,
    },
    Write {
        until: usize,
        is_slow: bool,
    },
    /// Writes until the socket stays full.
    WriteUntilBlocked,
    SendCloseNotify,
    SendFin,
    Close,
    Reset,
    Signal(Checkpoint),
    Wait(Checkpoint),
}

#[derive(Debug)]
pub(crate) struct Expected {
    /// Names the last phase in reports.
    pub(crate) ending: &'static str,
    /// The differences that this scenario provokes. ae must show them.
    pub(crate) differences: Vec<Difference>,
    pub(crate) tokio_delivery: Delivery,
    pub(crate) ae_delivery: Delivery,
    /// Set if tokio closes with unread input. Its reset then races with this graceful end.
    pub(crate) end_unless_reset: Option<StreamEnd>,
    /// The program writes after it has cancelled ae's inherent `write_all`.
    pub(crate) writes_after_cancellation: bool,
    /// The program flushes after the write that fails, so ae too must report the failure.
    pub(crate) flushes_after_failure: bool,
    /// A task is in a write at exit, which a timeout may fail before the task is dropped.
    pub(crate) is_writing_at_exit: bool,
}

/// How much of the output the peer must receive.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Delivery {
    Exactly(usize),
    /// Buffer sizes decide how much is written, and all for which a write returned `Ok` arrives.
    AllWritten,
    /// A reset races with the remaining bytes.
    AtLeast(usize),
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:?}\n{:?}\nprogram:", self.setup, self.expected)?;
        for step in &self.program {
            writeln!(f, "    {step:?}")?;
        }
        writeln!(f, "peer:")?;
        for step in &self.peer {
            writeln!(f, "    {step:?}")?;
        }
        Ok(())
    }
}
