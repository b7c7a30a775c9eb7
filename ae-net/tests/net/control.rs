//! Connection limits, paused listeners and socket options, on a single loop and on workers.

use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};

use ae_net::WorkersBuilder;

use crate::support::*;

on_every_network!(
    connections_over_limit_wait_in_backlog,
    paused_listener_leaves_connections_in_backlog,
    idle_timeout_can_be_set_per_connection,
    bytes_and_close_reasons_are_counted,
);

on_every_backend!(
    options_are_set_before_bind_and_connect,
    shutdown_waits_for_jobs_within_grace_period,
    workers_serve_several_listeners_and_stop_from_callback,
    workers_share_connection_limit,
);

fn connections_over_limit_wait_in_backlog() {
    let mut fixture = Fixture::new();
    let address = fixture.listen(&create_echo_service().max_connections(2));
    let peers: Vec<Peer> = (0..6).map(|_| connect_peer(address)).collect();

    fixture.run_until(|fixture| fixture.state.opened_conns.len() == 2);
    fixture.assert_idle();
    for peer in peers {
        fixture.assert_echoes(&peer);
        assert!(fixture.el.counters().open <= 2);
    }

    fixture.run_until(|fixture| fixture.state.close_reasons.len() == 6);
    assert_eq!(fixture.el.counters().closed_unclean, 0);
}

fn paused_listener_leaves_connections_in_backlog() {
    let mut fixture = Fixture::new();
    let listener = fixture.el.listen("127.0.0.1:0", &create_echo_service()).unwrap();
    assert!(fixture.el.pause_listener(&listener));

    let peer = connect_peer(to_socket_addr(listener.address()));
    fixture.assert_idle();
    assert_eq!(fixture.state.opened_conns, []);
    assert!(fixture.el.resume_listener(&listener));
    fixture.assert_echoes(peer);
}

fn options_are_set_before_bind_and_connect() {
    let mut fixture = Fixture::new();
    if cfg!(not(any(target_os = "illumos", target_os = "solaris"))) {
        let shared_address = fixture.listen(&create_echo_service().reuse_port(true).backlog(5));
        let error = fixture.el.listen(shared_address, &create_echo_service()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::AddrInUse);
        fixture.el.listen(shared_address, &create_echo_service().reuse_port(true)).unwrap();
    }

    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let source_ip = [127, 0, 0, if cfg!(target_os = "linux") { 7 } else { 1 }];
    let service = create_echo_service().source_address((source_ip, 0));
    fixture.el.connect(server.local_addr().unwrap(), HOUR, &service).unwrap();
    fixture.run_iteration();
    assert_eq!(server.accept().unwrap().1.ip(), std::net::IpAddr::from(source_ip));

    let path = std::env::temp_dir().join(format!("ae-mode-{}", fastrand::u64(..)));
    fixture.el.listen(path.as_path(), &create_echo_service().path_mode(0o640)).unwrap();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o640);
}

fn idle_timeout_can_be_set_per_connection() {
    let mut fixture = Fixture::new();
    let service = create_echo_service().idle_timeout(10 * SECOND);
    let (short_timeout_conn, _short_timeout_peer) = fixture.open_pair(&service);
    let (_, _default_timeout_peer) = fixture.open_pair(&service);
    let (no_timeout_conn, _no_timeout_peer) = fixture.open_pair(&service);

    fixture.el.set_idle_timeout(short_timeout_conn, SECOND);
    fixture.el.set_idle_timeout(no_timeout_conn, None);
    for (duration, expected_close_count) in [(2 * SECOND, 1), (10 * SECOND, 2), (HOUR, 2)] {
        fixture.advance_time(duration);
        assert_eq!(fixture.state.close_reasons.len(), expected_close_count);
    }
    assert!(fixture.el.send(no_timeout_conn, "still here"));
}

fn bytes_and_close_reasons_are_counted() {
    let mut fixture = Fixture::new();
    let (conn, peer) = fixture.open_pair(&create_echo_service());
    fixture.el.send(conn, "hi");
    fixture.write_all(&peer, b"ping\n");
    fixture.read_up_to(&peer, 7);
    fixture.el.abort(conn);
    fixture.wait_for_close_reason();
    let counters = fixture.el.counters();

    assert_eq!((counters.bytes_received, counters.bytes_sent), (5, 7));
    let close_counts: Vec<_> = counters.closes().filter(|&(_, count)| count > 0).collect();
    assert_eq!(close_counts, [("aborted", 1)]);
}

fn shutdown_waits_for_jobs_within_grace_period() {
    let mut fixture = Fixture::with_real_clock();
    let (sender, receiver) = mpsc::channel();
    fixture.el.spawn_blocking(
        move || receiver.recv().unwrap(),
        |_, state, result| state.counter = result.unwrap(),
    );
    fixture.el.shutdown(HOUR);
    fixture.el.call_after(MILLISECOND, move |_, _| sender.send(7).unwrap());
    fixture.el.run(&mut fixture.state).unwrap();
    assert_eq!(fixture.state.counter, 7);

    let mut fixture = Fixture::with_real_clock();
    let (_sender, receiver) = mpsc::channel::<()>();
    fixture.el.spawn_blocking(move || receiver.recv(), |_, _, _| {});
    fixture.el.shutdown(MILLISECOND);
    fixture.el.run(&mut fixture.state).unwrap();
    assert_eq!(fixture.el.running_jobs(), 1);
}

fn connect_and_send_request(address: &Address) -> TcpStream {
    let mut peer = TcpStream::connect(to_socket_addr(address)).unwrap();
    peer.write_all(b"?").unwrap();
    peer
}

fn workers_serve_several_listeners_and_stop_from_callback() {
    let inherited_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let builder = WorkersBuilder::new().listen("127.0.0.1:0").listen_on(inherited_listener);
    let stop_handle = builder.stopper();
    let setup = move |_: &mut EventLoop<(), TestBackend>, _| {
        let services = ["public", "admin"].map(|name| {
            let stop_handle = stop_handle.clone();
            Service::new(move |el, (), conn, input| {
                el.send(conn, name);
                el.close(conn);
                if name == "admin" {
                    stop_handle.stop(HOUR);
                }
                input.len()
            })
        });
        Ok(((), services))
    };
    let workers = builder.start(2, setup).unwrap();
    let replies = workers
        .addresses()
        .iter()
        .flat_map(|address| std::io::read_to_string(connect_and_send_request(address)));

    assert_eq!(replies.collect::<Vec<_>>(), ["public", "admin"]);
    workers.join().unwrap();
}

fn workers_share_connection_limit() {
    let open_count = Arc::new(AtomicU8::new(0));
    let setup = move |_: &mut EventLoop<_, TestBackend>, _| {
        let service = Service::<Arc<AtomicU8>, _>::new(|el, open_count, conn, input| {
            el.send(conn, [open_count.load(SeqCst)]);
            input.len()
        })
        .on_open(|_, open_count, _| _ = open_count.fetch_add(1, SeqCst))
        .on_end(|el, open_count, conn, _| {
            open_count.fetch_sub(1, SeqCst);
            el.close(conn);
        });
        Ok((open_count.clone(), [service]))
    };
    let workers =
        WorkersBuilder::new().listen("127.0.0.1:0").max_connections(2).start(3, setup).unwrap();
    let peers: Vec<TcpStream> =
        (0..20).map(|_| connect_and_send_request(workers.address())).collect();

    for mut peer in peers {
        let mut open_count = [0];
        peer.read_exact(&mut open_count).unwrap();
        assert!(open_count[0] <= 2, "{open_count:?}");
    }
    workers.stop(HOUR).unwrap();
}
