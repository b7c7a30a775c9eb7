//! `send_file` of regular files.

use std::fs::File;
use std::sync::Arc;

use nix::sys::signal::{SigHandler, Signal, signal};

use crate::support::*;

on_every_network!(
    file_is_sent_in_order_with_other_output,
    growing_file_is_sent_up_to_its_original_length,
    file_that_shrinks_is_an_error,
    range_past_eof_is_an_error,
    send_file_to_closed_peer_raises_no_sigpipe,
);

/// Returns an unlinked temporary file that contains `contents`.
pub(crate) fn create_temp_file(contents: &[u8]) -> Arc<File> {
    let name = format!("ae-net-{}-{}", std::process::id(), fastrand::u64(..));
    let path = std::env::temp_dir().join(name);
    let mut file = File::options().read(true).write(true).create_new(true).open(&path).unwrap();
    std::fs::remove_file(path).unwrap();
    file.write_all(contents).unwrap();
    Arc::new(file)
}

fn file_is_sent_in_order_with_other_output() {
    let contents = generate_payload(3 * MIB);
    let file = create_temp_file(&contents);
    let send_and_compare = |fixture: &mut Fixture, conn, peer: &mut dyn Read| {
        fixture.el.send(conn, "<");
        assert!(fixture.el.send_file(conn, file.clone(), ..));
        assert!(fixture.el.send_file(conn, file.clone(), 7..7));
        assert!(fixture.el.send_file(conn, file.clone(), 5..=9));
        fixture.el.send(conn, ">");
        fixture.el.close(conn);
        let expected = [b"<", &contents[..], &contents[5..=9], b">"].concat();
        assert!(fixture.read_to_end(peer) == expected);
    };

    for kind in ALL_KINDS {
        let mut fixture = Fixture::new();
        let (conn, mut peer) =
            fixture.open_connection(kind, &create_echo_service().output_limit(MIB));
        send_and_compare(&mut fixture, conn, &mut peer);
        assert_eq!(fixture.el.counters().bytes_sent, contents.len() as u64 + 7);
    }

    #[cfg(feature = "tls")]
    {
        let mut fixture = Fixture::new();
        let (conn, mut peer) = fixture.open_tls(create_echo_service().output_limit(MIB));
        send_and_compare(&mut fixture, conn, &mut peer);
    }
    assert_eq!(Arc::strong_count(&file), 1);
}

fn growing_file_is_sent_up_to_its_original_length() {
    let mut fixture = Fixture::new();
    let file = create_temp_file(b"then");
    let (conn, peer) = fixture.open_pair(&create_echo_service());
    fixture.el.send_file(conn, file.clone(), ..);
    (&*file).write_all(b" and now").unwrap();
    fixture.el.close(conn);
    assert_eq!(fixture.read_to_end(peer), b"then");
}

fn file_that_shrinks_is_an_error() {
    let assert_truncation_fails = |fixture: &mut Fixture, conn| {
        let file = create_temp_file(&generate_payload(1000));
        fixture.el.send_file(conn, file.clone(), ..);
        file.set_len(10).unwrap();
        fixture.run_until(|fixture| !fixture.state.close_reasons.is_empty());
        let reason = fixture.state.close_reasons.remove(0);
        assert!(!reason.is_clean() && reason.to_string().contains("file"), "{reason}");
    };
    let mut fixture = Fixture::new();
    let (conn, peer) = fixture.open_connection(ConnectionKind::Accepted, &create_echo_service());

    assert_truncation_fails(&mut fixture, conn);
    assert_eq!(read_to_end_blocking(&peer), Err(ErrorKind::ConnectionReset));
    #[cfg(feature = "tls")]
    {
        let (conn, _peer) = fixture.open_tls(create_echo_service());
        assert_truncation_fails(&mut fixture, conn);
    }
}

fn range_past_eof_is_an_error() {
    let mut fixture = Fixture::new();
    let (conn, _peer) = fixture.open_pair(&create_echo_service());
    assert!(!fixture.el.send_file(conn, create_temp_file(b"short"), 2..6));
    fixture.run_until(|fixture| !fixture.state.close_reasons.is_empty());
    let message = fixture.state.close_reasons[0].to_string();
    assert!(message.contains("2..6 is not within its 5 bytes"), "{message}");
}

fn send_file_to_closed_peer_raises_no_sigpipe() {
    // SAFETY: `SigDfl` installs no handler, so no code runs in signal context.
    unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) }.unwrap();
    let mut fixture = Fixture::new();
    let (conn, _) = fixture.open_pair(&create_echo_service());
    fixture.el.send_file(conn, create_temp_file(b"payload"), ..);
    assert_eq!(fixture.wait_for_close_reason(), "BrokenPipe");
}
