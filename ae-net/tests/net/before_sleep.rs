//! Output is written only after the before-sleep hook has run following its `send`.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use crate::support::*;

on_every_network!(
    reply_to_buffered_input_waits_for_hook,
    deferred_send_waits_for_the_hook,
    send_deferred_by_the_hook_waits_for_its_next_run,
    sends_from_on_open_and_on_drained_wait_for_hook,
    embedded_loop_writes_only_before_its_sleep,
    embedded_loop_syncs_before_a_pipelined_reply,
    embedded_loop_delays_sends_from_callbacks_until_hook,
    iteration_without_hook_flag_writes_unless_embedded,
);

/// The flags with which a host loop runs an iteration of an embedded loop.
const EMBEDDED_FLAGS: Flags =
    Flags::ALL_EVENTS.union(Flags::DONT_WAIT).union(Flags::CALL_AFTER_SLEEP);

/// Models a write-ahead log: the peer must not receive a byte before the hook has synced it.
#[derive(Default)]
struct Journal {
    peer: OnceCell<Peer>,
    sent_len: Cell<usize>,
    synced_len: Cell<usize>,
    received_len: Cell<usize>,
}

impl Journal {
    fn start(build_service: impl FnOnce(Rc<Self>) -> TestService) -> (Fixture, Rc<Self>) {
        let mut fixture = Fixture::new();
        let journal = Rc::<Self>::default();
        let hook_journal = journal.clone();
        fixture.el.set_before_sleep(move |_, _| hook_journal.sync());
        let (conn, peer) = fixture.create_pair(&build_service(journal.clone()));
        // The buffers hold a 300 KiB reply, so only the hook delays the output that follows it.
        if let Some(conn) = conn
            && let Some(socket) = fixture.el.socket(conn)
        {
            set_fixed_buffer_sizes(&socket);
        }
        journal.peer.set(peer).unwrap();
        (fixture, journal)
    }

    fn start_with_echo() -> (Fixture, Conn, Rc<Self>) {
        let (fixture, journal) = Self::start(|_| create_echo_service());
        let conn = fixture.state.opened_conns[0];
        (fixture, conn, journal)
    }

    fn send(&self, el: &mut Loop, conn: Conn, len: usize) {
        self.sent_len.set(self.sent_len.get() + len);
        assert!(el.send(conn, vec![b'x'; len]));
    }

    fn sync(&self) {
        self.verify_received();
        self.synced_len.set(self.sent_len.get());
    }

    /// Reads the peer's input, asserts that all of it was synced, and returns the total length.
    fn verify_received(&self) -> usize {
        let received_len = self.received_len.get() + self.peer.get().map_or(0, discard_input);
        assert!(
            received_len <= self.synced_len.get(),
            "received {received_len} bytes, but only {} are synced",
            self.synced_len.get()
        );
        self.received_len.set(received_len);
        received_len
    }

    fn wait_for_bytes(&self, fixture: &mut Fixture, expected_len: usize) {
        fixture.run_until(|_| self.verify_received() == expected_len);
    }

    fn wait_for_bytes_embedded(&self, fixture: &mut Fixture, expected_len: usize) {
        while self.verify_received() < expected_len {
            fixture.el.prepare_sleep(&mut fixture.state).unwrap();
            let previous_len = self.verify_received();
            fixture.el.process_events(&mut fixture.state, EMBEDDED_FLAGS).unwrap();
            assert_eq!(
                self.verify_received(),
                previous_len,
                "process_events wrote output in an embedded loop"
            );
        }
    }
}

/// Sends two pipelined requests. The large reply to the first applies back-pressure, so the second
/// is dispatched from the input buffer.
fn start_pipelined_requests() -> (Fixture, Rc<Journal>) {
    let (fixture, journal) = Journal::start(|journal| {
        create_line_service(move |el, _, conn, line| {
            let reply_len = if line == b"get\n" { 300 << 10 } else { 1 };
            journal.send(el, conn, reply_len);
        })
    });

    journal.peer.get().unwrap().write_all(b"get\nset\n").unwrap();
    (fixture, journal)
}

/// Returns a service that sends 10,000 unsolicited bytes five times.
fn create_producer_service(journal: Rc<Journal>) -> TestService {
    let send_chunk = move |el: &mut Loop, _: &mut TestState, conn| {
        if journal.sent_len.get() < 50_000 {
            journal.send(el, conn, 10_000);
        }
    };
    create_echo_service().on_open(send_chunk.clone()).on_drained(send_chunk)
}

fn reply_to_buffered_input_waits_for_hook() {
    let (mut fixture, journal) = start_pipelined_requests();
    journal.wait_for_bytes(&mut fixture, (300 << 10) + 1);
}

fn deferred_send_waits_for_the_hook() {
    for defers_first in [true, false] {
        let (mut fixture, conn, journal) = Journal::start_with_echo();
        fixture.run_iterations(3);
        if !defers_first {
            journal.send(&mut fixture.el, conn, 1);
        }
        let deferred_journal = journal.clone();
        fixture.el.defer(move |el, _| deferred_journal.send(el, conn, 10));
        journal.send(&mut fixture.el, conn, 1);
        journal.wait_for_bytes(&mut fixture, if defers_first { 11 } else { 12 });
    }
}

fn send_deferred_by_the_hook_waits_for_its_next_run() {
    let (mut fixture, conn, journal) = Journal::start_with_echo();
    fixture.run_iterations(3);
    let hook_journal = journal.clone();

    fixture.el.set_before_sleep(move |el, _| {
        if hook_journal.sent_len.get() == 0 {
            let deferred_journal = hook_journal.clone();
            el.defer(move |el, _| deferred_journal.send(el, conn, 10));
            hook_journal.send(el, conn, 1);
        }
        hook_journal.sync();
    });
    journal.wait_for_bytes(&mut fixture, 11);
}

fn sends_from_on_open_and_on_drained_wait_for_hook() {
    let (mut fixture, journal) = Journal::start(create_producer_service);
    journal.wait_for_bytes(&mut fixture, 50_000);
}

fn embedded_loop_writes_only_before_its_sleep() {
    let (mut fixture, conn, journal) = Journal::start_with_echo();
    fixture.el.prepare_sleep(&mut fixture.state).unwrap();
    journal.send(&mut fixture.el, conn, MIB);
    fixture.el.process_events(&mut fixture.state, EMBEDDED_FLAGS).unwrap();
    journal.wait_for_bytes_embedded(&mut fixture, MIB);
}

fn embedded_loop_syncs_before_a_pipelined_reply() {
    let (mut fixture, journal) = start_pipelined_requests();
    journal.wait_for_bytes_embedded(&mut fixture, (300 << 10) + 1);
}

fn embedded_loop_delays_sends_from_callbacks_until_hook() {
    let (mut fixture, journal) = Journal::start(create_producer_service);
    journal.wait_for_bytes_embedded(&mut fixture, 50_000);
}

fn iteration_without_hook_flag_writes_unless_embedded() {
    let mut fixture = Fixture::new();
    let (conn, peer) = fixture.open_pair(&create_echo_service());
    fixture.el.set_before_sleep(|_, _| {});
    for expected_len in [1, 0] {
        fixture.el.send(conn, "x");
        fixture.el.process_events(&mut fixture.state, EMBEDDED_FLAGS).unwrap();
        assert_eq!(discard_input(&peer), expected_len);
        fixture.el.prepare_sleep(&mut fixture.state).unwrap();
    }
    assert_eq!(discard_input(&peer), 1);
}
