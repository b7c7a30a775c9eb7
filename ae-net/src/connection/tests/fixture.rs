//! An accepted connection whose socket results and times each test supplies.

use std::io::ErrorKind;
use std::rc::Rc;
use std::time::Duration;

use ae_core::{Mask, Time};

use crate::connection::QueuedFile;
use crate::connection::{BufferManager, Connection, Event, Limits};
use crate::system::{File, Probe};

pub(super) const START: Time = Time::from_nanos(0);
pub(super) const MILLISECOND: Duration = Duration::from_millis(1);
pub(super) const SECOND: Duration = Duration::from_secs(1);

pub(super) struct Fixture {
    pub(super) connection: Connection,
    pub(super) buffers: BufferManager,
}

impl Fixture {
    /// The idle timeout is one second.
    pub(super) fn new() -> Self {
        Self::with_limits(Limits { idle_timeout: Some(SECOND), ..Limits::default() })
    }

    pub(super) fn with_limits(limits: Limits) -> Self {
        let connection = Connection::new_accepted(Rc::new(limits), None);
        let mut fixture = Self { connection, buffers: BufferManager::default() };
        assert_eq!(fixture.dispatch_event(), "Opened");
        fixture
    }

    /// Runs an empty callback for the next event. Returns a description of the event, or `"None"`.
    pub(super) fn dispatch_event(&mut self) -> String {
        let description = match self.connection.poll_event(&mut self.buffers) {
            None => return "None".into(),
            Some(Event::Closed) => return format!("Closed({:?})", self.connection.close_reason()),
            Some(Event::Input(mut input)) => {
                input.deliver(usize::MAX, |_| 0);
                self.connection.restore_input(input, false, &mut self.buffers);
                "Input".into()
            }
            Some(event) => format!("{event:?}"),
        };
        self.connection.handle_return(&mut self.buffers);
        description
    }

    /// Reports readability, and completes the read with `result`. Returns the read's maximum length.
    pub(super) fn complete_read(&mut self, result: Result<&[u8], ErrorKind>) -> usize {
        self.connection.handle_ready(Mask::READABLE, false);
        let (mut buffer, max_len) = self.connection.poll_read(&mut self.buffers).unwrap();
        buffer.extend(result.unwrap_or_default());
        let result = result.map(<[u8]>::len).map_err(Into::into);
        self.connection.handle_read(buffer, max_len, result, &mut self.buffers);
        max_len
    }

    /// Sends 6 bytes to a full socket.
    pub(super) fn block_output(&mut self) {
        assert!(self.connection.send(b"unsent", None, &mut self.buffers));
        self.connection.handle_written(6, Ok(0), &mut self.buffers);
    }

    pub(super) fn close_and_send_fin(&mut self) {
        self.connection.close(&mut self.buffers);
        assert!(self.connection.wants_to_send_fin());
        self.connection.handle_fin_sent(&mut self.buffers);
    }

    /// Starts the stopped timers at `START`, and handles a timeout `elapsed` later.
    pub(super) fn run_timers(&mut self, elapsed: Duration, probe: Probe) {
        self.connection.poll_deadline(START);
        self.connection.handle_timeout(START + elapsed, probe, &mut self.buffers);
    }

    pub(super) fn has_read_interest(&self) -> bool {
        self.connection.get_interest().contains(Mask::READABLE)
    }
}

pub(super) fn create_probe(undelivered_len: u32) -> Probe {
    Probe { undelivered_len, ..Probe::default() }
}

pub(super) fn open_null_file() -> QueuedFile {
    QueuedFile { file: File::open("/dev/null").unwrap().into(), allows_zero_copy: true }
}
