//! What single reads, writes and calls of the application do to a connection.

use std::error::Error;
use std::io::ErrorKind;

use ae_core::Mask;

use super::fixture::{Fixture, MILLISECOND, SECOND, START, open_null_file};
use crate::connection::{Limits, Reason};

#[test]
fn interrupted_or_empty_call_changes_no_state() {
    let mut fixture = Fixture::new();
    fixture.connection.poll_deadline(START);
    for kind in [ErrorKind::Interrupted, ErrorKind::WouldBlock] {
        fixture.complete_read(Err(kind));
        assert!(!fixture.connection.has_work());
        assert_eq!(fixture.connection.poll_deadline(START + MILLISECOND), Some(START + SECOND));
    }
    fixture.connection.send(b"x", None, &mut fixture.buffers);
    fixture.connection.handle_written(1, Err(ErrorKind::Interrupted.into()), &mut fixture.buffers);
    assert!(fixture.connection.wants_to_write());
}

#[test]
fn socket_is_read_only_when_readable_and_only_until_eof() {
    let mut fixture = Fixture::new();
    fixture.connection.handle_ready(Mask::WRITABLE, false);
    assert!(!fixture.connection.has_work());
    fixture.complete_read(Ok(b""));
    fixture.connection.handle_ready(Mask::READABLE, false);
    assert!(fixture.connection.poll_read(&mut fixture.buffers).is_none());
    assert_eq!(fixture.dispatch_event(), "Eof(None)");
}

#[test]
fn paused_connection_reads_nothing_and_drops_its_read_interest() {
    let mut fixture = Fixture::new();
    fixture.connection.pause();
    fixture.connection.handle_ready(Mask::READABLE, false);
    assert!(fixture.connection.poll_read(&mut fixture.buffers).is_none());
    assert!(!fixture.has_read_interest());
    fixture.connection.resume();
    assert!(fixture.connection.has_work());
}

#[test]
fn fully_accepted_write_does_not_block_the_remaining_output() {
    for write_len in [100, 1 << 16] {
        let mut fixture = Fixture::new();
        fixture.connection.send(&vec![0; 2 * write_len], None, &mut fixture.buffers);
        for has_remainder in [true, false] {
            fixture.connection.handle_written(write_len, Ok(write_len), &mut fixture.buffers);
            assert_eq!(fixture.connection.wants_to_write(), has_remainder);
            assert_eq!(fixture.connection.get_interest(), Mask::READABLE);
        }
    }
}

#[test]
fn abort_after_a_graceful_close_does_not_reset() {
    let mut fixture = Fixture::new();
    fixture.close_and_send_fin();
    fixture.complete_read(Ok(b""));
    assert_eq!(fixture.dispatch_event(), "Closed(Closed)");
    fixture.connection.abort(Reason::Aborted, &mut fixture.buffers);
    assert!(fixture.connection.is_reported());
    assert!(!fixture.connection.resets_on_close());
}

#[test]
fn empty_file_queues_nothing_and_a_file_after_close_is_rejected() {
    let mut fixture = Fixture::new();
    assert!(fixture.connection.send_file(open_null_file(), 7..7, &mut fixture.buffers));
    assert!(!fixture.connection.wants_to_write());
    fixture.close_and_send_fin();
    assert!(!fixture.connection.send_file(open_null_file(), 0..1, &mut fixture.buffers));
    fixture.complete_read(Ok(b""));
    assert_eq!(fixture.dispatch_event(), "Closed(SendRefused)");
}

#[test]
fn more_than_sixteen_files_cause_back_pressure_if_one_is_a_reply() {
    for (reply_count, non_reply_count, delivers_input) in
        [(16, 0, true), (17, 0, false), (2, 16, false), (0, 18, true)]
    {
        let Fixture { connection, buffers } = &mut Fixture::new();
        for _ in 0..non_reply_count {
            assert!(connection.send_file(open_null_file(), 0..1, buffers));
        }
        connection.defer_reply();
        for _ in 0..reply_count {
            assert!(connection.send_file(open_null_file(), 0..1, buffers));
        }
        assert_eq!(connection.delivers_input(), delivers_input);
        assert!(connection.has_plain_file());
    }
}

#[test]
fn incomplete_message_moves_to_a_compact_buffer() {
    let mut fixture = Fixture::new();
    fixture.complete_read(Ok(b"half"));
    assert_eq!(fixture.dispatch_event(), "Input");
    assert_eq!(fixture.buffers.used_bytes(), 4);
    let input = fixture.connection.read.take_input(&mut fixture.buffers).unwrap();
    assert_eq!(input.capacity(), 4);
}

/// Returns a relayed connection that is in a bulk transfer, and may splice in both directions.
fn create_splicing_fixture() -> Fixture {
    let mut fixture = Fixture::with_limits(Limits::default());
    fixture.connection.begin_relay(&mut fixture.buffers);
    fixture.connection.handle_spliced_from(1 << 20, false);
    fixture.connection.handle_ready(Mask::READABLE, false);
    assert!(fixture.connection.may_splice_from());
    assert!(fixture.connection.may_splice_to());
    fixture
}

#[test]
fn splice_does_not_reorder_bytes_or_ignore_a_pause() {
    let mut paused = create_splicing_fixture();
    paused.connection.pause();
    assert!(!paused.connection.may_splice_from());

    let mut with_input = create_splicing_fixture();
    with_input.complete_read(Ok(b"half"));
    with_input.dispatch_event();
    with_input.connection.handle_ready(Mask::READABLE, false);
    assert!(!with_input.connection.may_splice_from());

    let mut with_output = create_splicing_fixture();
    with_output.block_output();
    assert!(!with_output.connection.may_splice_to());
}

#[test]
fn reason_has_a_name_and_an_error_has_a_source() {
    assert_eq!(Reason::IdleTimeout.name(), "idle_timeout");
    let reason = Reason::Error(ErrorKind::BrokenPipe.into());
    assert_eq!(reason.name(), "error");
    assert_eq!(reason.source().unwrap().to_string(), "broken pipe");
}
