//! The idle timeout counts only the peer's inactivity. Also tests TCP keep-alive.

use crate::support::*;

on_every_network!(
    slow_handler_does_not_make_its_peer_idle,
    slow_open_callback_does_not_make_its_peer_idle,
    peer_with_unread_input_is_not_idle,
    pause_reading_does_not_make_peer_idle,
);

on_every_backend!(
    clients_that_send_during_stall_are_not_idle,
    tcp_keep_alive_is_on_by_default,
    keep_alive_can_be_changed_or_disabled,
    listener_and_workers_apply_service_options_to_accepted_sockets,
);

const TIMEOUT: Duration = Duration::from_millis(250);
const STALL_DURATION: Duration = Duration::from_millis(300);

#[track_caller]
fn assert_full_timeout_remains(fixture: &mut Fixture) {
    fixture.advance_time(TIMEOUT - 10 * MILLISECOND);
    assert!(fixture.state.close_reasons.is_empty(), "{:?}", fixture.state.close_reasons);
    for _ in 0..3 {
        fixture.advance_time(TIMEOUT);
    }
    assert!(
        matches!(fixture.state.close_reasons[..], [Reason::IdleTimeout]),
        "{:?}",
        fixture.state.close_reasons
    );
}

fn slow_handler_does_not_make_its_peer_idle() {
    for kind in ALL_KINDS {
        let mut fixture = Fixture::new();
        let slow_service = create_line_service(|el, _, _, _| el.advance_time(STALL_DURATION))
            .idle_timeout(TIMEOUT);
        let (_, peer) = fixture.open_connection(kind, &slow_service);
        fixture.write_all(&peer, b"work\n");
        fixture.run_until(|fixture| !fixture.state.event_log.is_empty());
        assert_full_timeout_remains(&mut fixture);
    }
}

fn slow_open_callback_does_not_make_its_peer_idle() {
    for kind in ALL_KINDS {
        let mut fixture = Fixture::new();
        let slow_service =
            create_echo_service().idle_timeout(TIMEOUT).on_open(|el, state, conn| {
                state.opened_conns.push(conn);
                el.advance_time(STALL_DURATION);
            });
        let _peer = fixture.open_connection(kind, &slow_service);
        assert_full_timeout_remains(&mut fixture);
    }
}

/// Returns the bound on the fd numbers that this process can open and its backend can watch.
fn get_usable_fd_limit() -> usize {
    let select_supports_any_fd = cfg!(any(target_os = "linux", target_os = "android"));
    if ae_testkit::get_backend_name() == "select" && !select_supports_any_fd {
        ae_testkit::get_fd_limit().min(libc::FD_SETSIZE)
    } else {
        ae_testkit::get_fd_limit()
    }
}

fn clients_that_send_during_stall_are_not_idle() {
    // More clients than a single poll reports, if the fd limit allows.
    let client_count = ((get_usable_fd_limit() - 64) / 2).min(1500);
    let mut fixture = Fixture::new();
    let service = create_line_echo_service().idle_timeout(TIMEOUT);
    let (sockets, peers): (Vec<_>, Vec<_>) =
        (0..client_count).map(|_| UnixStream::pair().unwrap()).unzip();

    for socket in sockets {
        fixture.el.adopt(socket, &service).unwrap();
    }

    fixture.run_until(|fixture| fixture.state.opened_conns.len() == client_count);
    let (_, stalling_peer) = fixture.open_pair(&create_line_service(move |el, _, _, _| {
        for mut peer in &peers {
            peer.write_all(b"get\n").unwrap();
        }
        el.advance_time(STALL_DURATION);
    }));
    fixture.write_all(&stalling_peer, b"stall\n");
    fixture.run_until(|fixture| {
        fixture.state.event_log.len() > client_count || !fixture.state.close_reasons.is_empty()
    });
    fixture.run_iterations(3);
    assert_eq!(
        (fixture.state.event_log.len() - 1, fixture.state.close_reasons.len()),
        (client_count, 0)
    );
}

fn peer_with_unread_input_is_not_idle() {
    for kind in ALL_KINDS {
        let mut fixture = Fixture::new();
        let (conn, peer) =
            fixture.open_connection(kind, &create_line_echo_service().idle_timeout(TIMEOUT));

        fixture.deliver_to_kernel(conn, &peer, b"get\n");
        fixture.el.advance_time(STALL_DURATION);
        fixture
            .el
            .process_events(&mut fixture.state, Flags::TIME_EVENTS | Flags::DONT_WAIT)
            .unwrap();
        fixture.run_iterations(3);
        assert!(
            fixture.state.close_reasons.is_empty(),
            "{kind:?}: {:?}",
            fixture.state.close_reasons
        );
        assert_eq!(fixture.read_up_to(&peer, 4), b"get\n");
    }
}

fn pause_reading_does_not_make_peer_idle() {
    for kind in ALL_KINDS {
        for request in ["", "get\n"] {
            let mut fixture = Fixture::new();
            let service = create_line_service(|_, _, _, _| {}).idle_timeout(TIMEOUT);
            let (conn, peer) = fixture.open_connection(kind, &service);

            fixture.el.pause_reading(conn);
            fixture.write_all(&peer, request.as_bytes());
            for _ in 0..10 {
                fixture.advance_time(TIMEOUT);
            }

            // A timer that kept running during the pause would then expire too soon after it.
            fixture.advance_time(TIMEOUT / 2);
            assert!(
                fixture.state.close_reasons.is_empty(),
                "{kind:?}: {:?}",
                fixture.state.close_reasons
            );

            fixture.el.resume_reading(conn);
            fixture.run_until(|fixture| fixture.state.event_log.len() == request.lines().count());
            assert_full_timeout_remains(&mut fixture);
        }
    }
}

fn tcp_keep_alive_is_on_by_default() {
    let mut fixture = Fixture::new();
    let connections = TCP_KINDS.map(|kind| fixture.open_connection(kind, &create_echo_service()));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let stream = connect_tcp_stream(listener.local_addr().unwrap());
    let adopted_conn = fixture.el.adopt(stream, &create_echo_service()).unwrap();

    fixture.run_iteration();
    for conn in [connections[0].0, connections[1].0, adopted_conn] {
        let socket = fixture.el.socket(conn).unwrap();
        assert!(SockRef::from(&socket).keepalive().unwrap());
        #[cfg(not(target_os = "openbsd"))]
        assert_eq!(SockRef::from(&socket).tcp_keepalive_time().unwrap(), 60 * SECOND);
    }
}

fn keep_alive_can_be_changed_or_disabled() {
    for kind in TCP_KINDS {
        for idle_time in [None, Some(7 * SECOND)] {
            let mut fixture = Fixture::new();
            let (conn, _peer) =
                fixture.open_connection(kind, &create_echo_service().keep_alive(idle_time));
            let socket = fixture.el.socket(conn).unwrap();
            assert_eq!(SockRef::from(&socket).keepalive().unwrap(), idle_time.is_some());
            #[cfg(not(target_os = "openbsd"))]
            if let Some(idle_time) = idle_time {
                assert_eq!(SockRef::from(&socket).tcp_keepalive_time().unwrap(), idle_time);
            }
        }
    }

    let mut fixture = Fixture::new();
    let (_, peer) = fixture.open_pair(&create_echo_service().keep_alive(SECOND));
    fixture.assert_echoes(&peer);
}

fn listener_and_workers_apply_service_options_to_accepted_sockets() {
    for idle_time in [None, Some(7 * SECOND), Some(60 * SECOND)] {
        let create_reporting_service = move || {
            create_echo_service().keep_alive(idle_time).on_open(move |el, _, conn| {
                let socket = el.socket(conn).unwrap();
                let socket = SockRef::from(&socket);
                let is_enabled = socket.keepalive().unwrap();
                #[cfg(not(target_os = "openbsd"))]
                assert!(!is_enabled || Some(socket.tcp_keepalive_time().unwrap()) == idle_time);
                let flags = [u8::from(is_enabled), socket.tcp_nodelay().unwrap().into()];
                el.send(conn, flags);
            })
        };
        let setup = move |_: &mut Loop, _| Ok((TestState::default(), create_reporting_service()));
        let mut fixture = Fixture::new();
        let workers = ae_net::Workers::start("127.0.0.1:0", 1, setup).unwrap();

        let listener_address = fixture.listen(&create_reporting_service());
        for address in [listener_address, to_socket_addr(workers.address())] {
            let flags = fixture.read_up_to(connect_peer(address), 2);
            assert_eq!(flags, [u8::from(idle_time.is_some()), 1]);
        }
    }
}
