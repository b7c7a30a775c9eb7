//! Listening, connecting and adopting.

use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::PathBuf;

use crate::support::*;

on_every_network!(
    each_address_family_listens_and_connects,
    refused_connect_closes_without_opening,
    data_is_retained_until_close_callback_returns,
);

on_every_backend!(
    listen_error_includes_invalid_address,
    unix_path_is_replaced_only_when_stale,
    closing_listener_keeps_its_connections_open,
    accepted_fd_above_set_size_is_reset,
);

// Other systems complete or refuse these connects immediately.
#[cfg(any(target_os = "linux", target_os = "android"))]
on_every_backend!(connect_times_out, connect_waits_while_unix_backlog_is_full);

fn get_socket_path() -> PathBuf {
    std::env::temp_dir().join(format!("ae-net-{}.sock", std::process::id()))
}

fn each_address_family_listens_and_connects() {
    let mut addresses = vec!["127.0.0.1:0".to_owned(), get_socket_path().display().to_string()];
    if TcpListener::bind("[::1]:0").is_ok() {
        addresses.push("[::1]:0".to_owned());
    }

    for address in addresses {
        let mut fixture = Fixture::new();
        let listener = fixture.el.listen(&address, &create_echo_service()).unwrap();
        let client_service = create_line_service(|el, _, conn, _| el.close(conn));
        let conn = fixture.el.connect(listener.address(), SECOND, &client_service).unwrap();

        assert!(fixture.el.send(conn, "sent before it is open\n"));
        fixture.run_until(|fixture| fixture.state.opened_conns.len() == 2);
        assert_eq!(fixture.el.peer_address(conn).as_ref(), Some(listener.address()));
        let reasons = [fixture.wait_for_close_reason(), fixture.wait_for_close_reason()];
        assert_eq!(reasons, ["PeerClosed", "Closed"]);
        assert_eq!(fixture.state.event_log, ["sent before it is open"]);
    }
    assert!(!get_socket_path().exists());
}

fn listen_error_includes_invalid_address() {
    let mut fixture = Fixture::new();
    let address_in_use = fixture.listen(&create_echo_service()).to_string();
    let too_long_path = format!("/{}", "x".repeat(300));

    for address in
        ["", "7000", "local host:7000", "127.0.0.1:70000", &too_long_path, &address_in_use]
    {
        let error = fixture.el.listen(address, &create_echo_service()).unwrap_err();
        assert!(error.to_string().contains(address), "{error}");
        let expected_kind =
            if address == address_in_use { ErrorKind::AddrInUse } else { ErrorKind::InvalidInput };
        assert_eq!(error.kind(), expected_kind, "{error}");
    }

    let (datagram_socket, _peer) = UnixDatagram::pair().unwrap();
    let error = fixture.el.adopt(datagram_socket, &create_echo_service()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);

    let (connected_socket, _peer) = UnixStream::pair().unwrap();
    let error = fixture.el.listen_on(connected_socket, &create_echo_service()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

fn unix_path_is_replaced_only_when_stale() {
    let mut fixture = Fixture::new();
    let path = get_socket_path();
    std::fs::write(&path, "contents").unwrap();
    fixture.el.listen(&path, &create_echo_service()).unwrap_err();
    assert_eq!(std::fs::read(&path).unwrap(), b"contents");
    std::fs::remove_file(&path).unwrap();

    let existing_listener = UnixListener::bind(&path).unwrap();
    let error = fixture.el.listen(&path, &create_echo_service()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AddrInUse);

    drop(existing_listener);
    let listener = fixture.el.listen(&path, &create_echo_service()).unwrap();
    assert!(fixture.el.close_listener(&listener) && !path.exists());
}

fn refused_connect_closes_without_opening() {
    let mut fixture = Fixture::new();
    // A connected socket reserves its port, and nothing listens on it.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client_socket = connect_tcp_stream(listener.local_addr().unwrap());

    fixture
        .el
        .connect(client_socket.local_addr().unwrap(), SECOND, &create_echo_service())
        .unwrap();
    assert_eq!(fixture.wait_for_close_reason(), "ConnectionRefused");

    fixture.el.connect(get_socket_path(), SECOND, &create_echo_service()).unwrap();
    assert_eq!(fixture.wait_for_close_reason(), "NotFound");
    assert!(fixture.state.opened_conns.is_empty());
}

#[cfg(any(target_os = "linux", target_os = "android"))]
fn connect_times_out() {
    let mut fixture = Fixture::new();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    socket2::SockRef::from(&listener).listen(0).unwrap();
    let _pending_client = connect_peer(listener.local_addr().unwrap());

    ae_core::wait(&listener, ae_core::Mask::READABLE, None).unwrap();
    fixture
        .el
        .connect(listener.local_addr().unwrap(), 10 * SECOND, &create_echo_service())
        .unwrap();
    fixture.assert_idle();
    assert!(fixture.state.close_reasons.is_empty());

    fixture.advance_time(9 * SECOND);
    assert_eq!(fixture.wait_for_close_reason(), "ConnectTimeout");
    assert!(fixture.state.opened_conns.is_empty());
}

#[cfg(any(target_os = "linux", target_os = "android"))]
fn connect_waits_while_unix_backlog_is_full() {
    let mut fixture = Fixture::new();
    let path = get_socket_path();
    let listener = UnixListener::bind(&path).unwrap();

    socket2::SockRef::from(&listener).listen(0).unwrap();
    let _pending_client = UnixStream::connect(&path).unwrap();
    let conn = fixture.el.connect(&path, 10 * SECOND, &create_echo_service()).unwrap();
    fixture.advance_time(SECOND);
    assert!(fixture.state.opened_conns.is_empty() && fixture.state.close_reasons.is_empty());

    listener.accept().unwrap();
    fixture.advance_time(SECOND);
    assert_eq!(fixture.state.opened_conns, [conn]);

    fixture.advance_time(100 * SECOND);
    assert!(
        fixture.state.close_reasons.is_empty(),
        "the connect timeout expired after the connection opened"
    );
    std::fs::remove_file(path).unwrap();
}

fn closing_listener_keeps_its_connections_open() {
    let mut fixture = Fixture::new();
    let listener = fixture
        .el
        .listen_on(TcpListener::bind("127.0.0.1:0").unwrap(), &create_echo_service())
        .unwrap();
    let (_, peer) = fixture.accept_client(to_socket_addr(listener.address()));

    assert!(fixture.el.close_listener(&listener) && !fixture.el.close_listener(&listener));
    fixture.assert_echoes(&peer);
    fixture.el.listen(listener.address(), &create_echo_service()).unwrap();
}

fn accepted_fd_above_set_size_is_reset() {
    let mut fixture = Fixture::new();
    let address = fixture.listen(&create_echo_service());
    minimize_set_size(&mut fixture.el);
    let mut rejected_peer = connect_peer(address);
    let mut read_result = Ok(None);

    fixture.run_until(|_| {
        read_result = ignore_would_block(rejected_peer.read(&mut [0]));
        !matches!(read_result, Ok(None))
    });
    assert_eq!(read_result.unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert!(fixture.state.opened_conns.is_empty());

    fixture.el.resize_set_size(1024).unwrap();
    fixture.advance_time(SECOND);
    let (_, peer) = fixture.accept_client(address);
    fixture.assert_echoes(&peer);
}

fn data_is_retained_until_close_callback_returns() {
    let mut fixture = Fixture::new();
    let service = create_echo_service().on_close(|el, state, conn, _| {
        state.event_log.push(el.data::<&str>(conn).unwrap().to_string())
    });
    let (stale_conn, peer) = fixture.open_pair(&service);

    fixture.el.set_data(stale_conn, 7_u8);
    assert_eq!(
        (fixture.el.take_data::<u32>(stale_conn), fixture.el.take_data::<u8>(stale_conn)),
        (None, Some(7))
    );

    fixture.el.set_data(stale_conn, "Ada");
    drop(peer);
    fixture.run_until(|fixture| fixture.state.event_log == ["Ada"]);

    // The new connection reuses the fd with a different id.
    let (new_conn, peer) = fixture.open_pair(&create_echo_service());
    assert_eq!(fixture.el.data::<&str>(new_conn), None);

    fixture.el.set_data(new_conn, "Grace");
    fixture.el.set_data(stale_conn, "Ada");
    assert!(!fixture.el.send(stale_conn, "stale") && fixture.el.data::<&str>(stale_conn).is_none());

    fixture.el.abort(stale_conn);
    assert_eq!(fixture.el.data::<&str>(new_conn), Some(&mut "Grace"));
    fixture.assert_echoes(&peer);
}

#[cfg(any(target_os = "linux", target_os = "android", target_os = "freebsd"))]
on_every_backend!(listen_on_and_adopt_reject_wrong_socket_state);

#[cfg(any(target_os = "linux", target_os = "android", target_os = "freebsd"))]
fn listen_on_and_adopt_reject_wrong_socket_state() {
    let mut fixture = Fixture::new();
    let error =
        fixture.el.listen_on(UnixStream::pair().unwrap().0, &create_echo_service()).unwrap_err();

    assert_eq!(error.to_string(), "the socket is not listening");
    let error = fixture
        .el
        .adopt(TcpListener::bind("127.0.0.1:0").unwrap(), &create_echo_service())
        .unwrap_err();
    assert_eq!(error.to_string(), "the socket is a listener; use listen_on");
}
