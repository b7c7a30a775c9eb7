//! The accept error callback and the connection counters.

use crate::support::*;

on_every_network!(counters_track_opens_and_closes);

on_every_backend!(
    accept_error_is_reported_and_counted,
    accepted_fd_above_set_size_is_reported_and_counted,
);

fn create_accept_error_logger() -> TestService {
    create_echo_service().on_accept_error(|_, state, error| {
        state.event_log.push(format!("{:?}", ae_core::raw_os_error(error)));
    })
}

fn accept_error_is_reported_and_counted() {
    let mut fixture = Fixture::new();
    let peer = connect_tcp_stream(fixture.listen(&create_accept_error_logger()));
    let next_fd = std::os::fd::AsRawFd::as_raw_fd(&peer.try_clone().unwrap());
    let original_limit = set_fd_limit(next_fd as usize);

    fixture.run_until(|fixture| !fixture.state.event_log.is_empty());
    set_fd_limit(original_limit);
    assert_eq!(fixture.state.event_log, [format!("{:?}", Some(libc::EMFILE))]);
    assert_eq!(fixture.el.counters().accept_errors, 1);

    fixture.advance_time(SECOND);
    // Uses a new peer, since some systems drop the connection whose accept failed.
    fixture.assert_echoes(connect_peer(peer.peer_addr().unwrap()));
}

fn accepted_fd_above_set_size_is_reported_and_counted() {
    let mut fixture = Fixture::new();
    let address = fixture.listen(&create_accept_error_logger());
    minimize_set_size(&mut fixture.el);
    let _peer = connect_peer(address);
    fixture.run_until(|fixture| !fixture.state.event_log.is_empty());
    let counters = fixture.el.counters();
    assert_eq!((counters.accept_errors, counters.open, counters.opened), (1, 0, 0));
}

fn counters_track_opens_and_closes() {
    let get_counts = |fixture: &mut Fixture| {
        let counters = fixture.el.counters();
        (counters.open, counters.opened, counters.closed, counters.closed_unclean)
    };
    let mut fixture = Fixture::new();

    assert_eq!(get_counts(&mut fixture), (0, 0, 0, 0));
    let [(_, closing_peer), (aborted_conn, _peer), _open_pair] =
        ALL_KINDS.map(|kind| fixture.open_connection(kind, &create_echo_service()));
    assert_eq!(get_counts(&mut fixture), (3, 3, 0, 0));

    drop(closing_peer);
    assert_eq!(fixture.wait_for_close_reason(), "PeerClosed");
    assert_eq!(get_counts(&mut fixture), (2, 3, 1, 0));

    fixture.el.abort(aborted_conn);
    assert_eq!(fixture.wait_for_close_reason(), "Aborted");
    assert_eq!(get_counts(&mut fixture), (1, 3, 2, 1));
    assert_eq!(fixture.el.counters().accept_errors, 0);
}
