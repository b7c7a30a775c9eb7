//! Exclusive binding of Unix socket paths, abstract names, and peer addresses.

use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, thread};

use crate::support::*;

on_every_backend!(
    stale_path_is_bound_by_exactly_one_server,
    input_is_read_from_client_that_closed_before_accept,
    connect_at_fd_limit_preserves_errno,
    close_listener_does_not_unlink_path_rebound_by_another_socket,
    symlink_at_lock_path_is_not_followed,
    path_of_bound_socket_that_is_not_listening_is_not_replaced,
    path_of_listener_with_full_backlog_is_not_replaced,
    connect_to_closed_port_never_self_connects,
);

#[cfg(target_os = "linux")]
on_every_backend!(abstract_name_round_trips, abstract_name_is_formatted_with_at_sign);

/// A socket path in a temporary directory, which is removed on drop.
struct TempSocketPath(PathBuf);

impl TempSocketPath {
    fn new() -> Self {
        let directory = std::env::temp_dir().join(format!("ae-net-{}", std::process::id()));
        fs::create_dir_all(&directory).unwrap();
        Self(directory.join("sock"))
    }
}

impl Drop for TempSocketPath {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(self.0.parent().unwrap());
    }
}

fn stale_path_is_bound_by_exactly_one_server() {
    const SERVER_COUNT: usize = 4;
    const ROUND_COUNT: usize = 300;
    let path = TempSocketPath::new();
    let barrier = Barrier::new(SERVER_COUNT);
    let ready_count = AtomicUsize::new(0);

    // This asserts nothing, since a panic would leave the other threads blocked at the barrier.
    let run_server = |creates_stale_path: bool| {
        let mut fixture = Fixture::new();
        let service = create_echo_service();
        let mut results = Vec::new();
        for round in 0..ROUND_COUNT {
            if creates_stale_path {
                _ = UnixListener::bind(&path.0);
            }
            // A `Barrier` wakes its threads too far apart for them to race, so spin instead.
            ready_count.fetch_add(1, Ordering::SeqCst);
            while ready_count.load(Ordering::SeqCst) < (round + 1) * SERVER_COUNT {
                thread::yield_now();
            }
            let listen_result = fixture.el.listen(&path.0, &service);
            barrier.wait();

            match listen_result {
                Ok(listener) => {
                    let is_reachable = UnixStream::connect(&path.0).is_ok();
                    fixture.el.close_listener(&listener);
                    fixture.run_iteration();
                    results.push(Ok(is_reachable));
                }
                Err(error) => results.push(Err(error.kind())),
            }
            barrier.wait();
        }
        results
    };
    let results_by_server: [_; SERVER_COUNT] = thread::scope(|scope| {
        std::array::from_fn(|index| scope.spawn(move || run_server(index == 0)))
            .map(|server| server.join().unwrap())
    });

    for round in 0..ROUND_COUNT {
        let mut results = results_by_server.each_ref().map(|results| results[round]);
        results.sort();
        assert!(
            results[0] == Ok(true) && results[1..] == [Err(ErrorKind::AddrInUse); 3],
            "{results:?}"
        );
    }
}

fn input_is_read_from_client_that_closed_before_accept() {
    let mut fixture = Fixture::new();
    let path = TempSocketPath::new();
    fixture.el.listen(&path.0, &create_line_echo_service()).unwrap();
    UnixStream::connect(&path.0).unwrap().write_all(b"first\nlast\n").unwrap();
    fixture.run_until(|fixture| !fixture.state.close_reasons.is_empty());
    assert_eq!(fixture.state.event_log, ["first", "last"]);
}

fn connect_at_fd_limit_preserves_errno() {
    let mut fixture = Fixture::new();
    let address = fixture.listen(&create_echo_service());
    let original_limit = set_fd_limit(3);
    let error = fixture.el.connect(address, SECOND, &create_echo_service()).unwrap_err();
    set_fd_limit(original_limit);
    assert_eq!(ae_core::raw_os_error(&error), Some(libc::EMFILE), "{error}");
}

fn path_of_bound_socket_that_is_not_listening_is_not_replaced() {
    let mut fixture = Fixture::new();
    let path = TempSocketPath::new();
    let bound_socket = Socket::new(socket2::Domain::UNIX, socket2::Type::STREAM, None).unwrap();

    bound_socket.bind(&socket2::SockAddr::unix(&path.0).unwrap()).unwrap();
    let error = fixture.el.listen(&path.0, &create_echo_service()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AddrInUse);

    bound_socket.listen(1).unwrap();
    UnixStream::connect(&path.0).unwrap();
}

fn path_of_listener_with_full_backlog_is_not_replaced() {
    let mut fixture = Fixture::new();
    let path = TempSocketPath::new();
    let full_listener = UnixListener::bind(&path.0).unwrap();

    SockRef::from(&full_listener).listen(0).unwrap();
    let _pending_client = UnixStream::connect(&path.0).unwrap();
    let error = fixture.el.listen(&path.0, &create_echo_service()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AddrInUse);

    full_listener.accept().unwrap();
    UnixStream::connect(&path.0).unwrap();
}

/// Linux eventually assigns a client the ephemeral port that it is connecting to.
fn connect_to_closed_port_never_self_connects() {
    // Uses a client's former port, since Linux assigns listeners ports of the other parity.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = connect_tcp_stream(listener.local_addr().unwrap());
    let address = client.local_addr().unwrap();

    Peer::from_socket(client).reset();
    let mut fixture = Fixture::new();
    let service = create_echo_service();
    let start = std::time::Instant::now();
    // A slow machine makes fewer attempts instead of failing.
    for round in 0..2000 {
        if round > 0 && start.elapsed() >= 2 * SECOND {
            break;
        }
        for _ in 0..20 {
            fixture.el.connect(address, HOUR, &service).unwrap();
        }

        fixture.run_until(|fixture| {
            fixture.state.opened_conns.len() + fixture.state.close_reasons.len() == 20
        });
        assert!(fixture.state.opened_conns.is_empty(), "a socket connected to itself at {address}");

        for _ in 0..20 {
            assert_eq!(fixture.wait_for_close_reason(), "ConnectionRefused");
        }
    }
}

#[cfg(target_os = "linux")]
fn abstract_name_round_trips() {
    let mut fixture = Fixture::new();
    let name = PathBuf::from(format!("\0ae-net-{}", std::process::id()));
    let listener = fixture.el.listen(&name, &create_echo_service()).unwrap();
    assert_eq!(listener.address(), &Address::Unix(name));
    let conn = fixture.el.connect(listener.address(), SECOND, &create_echo_service()).unwrap();
    fixture.run_until(|fixture| fixture.state.opened_conns.len() == 2);
    assert_eq!(fixture.el.peer_address(conn).as_ref(), Some(listener.address()));
}

#[cfg(target_os = "linux")]
fn abstract_name_is_formatted_with_at_sign() {
    use std::os::linux::net::SocketAddrExt;

    // An abstract name that contains a slash is still not a path.
    for prefix in ["ae-net-", "ae-net/"] {
        let name = format!("{prefix}{}", std::process::id());
        let mut fixture = Fixture::new();
        let listener = fixture.el.listen(format!("@{name}"), &create_echo_service()).unwrap();
        assert_eq!(listener.address().to_string(), format!("@{name}"));
        let address = std::os::unix::net::SocketAddr::from_abstract_name(name).unwrap();
        let peer = UnixStream::connect_addr(&address).unwrap();
        peer.set_nonblocking(true).unwrap();
        fixture.assert_echoes(&peer);
    }
}

fn close_listener_does_not_unlink_path_rebound_by_another_socket() {
    let mut fixture = Fixture::new();
    let path = TempSocketPath::new();
    let listener = fixture.el.listen(&path.0, &create_echo_service()).unwrap();
    fs::rename(&path.0, path.0.with_extension("old")).unwrap();
    let _new_listener = UnixListener::bind(&path.0).unwrap();
    fixture.el.close_listener(&listener);
    assert!(path.0.exists());
}

fn symlink_at_lock_path_is_not_followed() {
    let path = TempSocketPath::new();
    let target = path.0.with_extension("target");
    std::os::unix::fs::symlink(&target, path.0.with_extension("ae-lock")).unwrap();
    let result = Fixture::new().el.listen(&path.0, &create_echo_service());
    assert!(result.is_err() && !target.exists());
}
