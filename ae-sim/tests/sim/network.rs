//! The network without faults.

use crate::support::*;

#[test]
fn small_message_is_split_at_every_offset_and_mostly_not_at_all() {
    let mut first_read_lens = Vec::new();
    for seed in 0..400 {
        let mut sim = Sim::new(seed);
        let (client, conn, server) = create_pair(&mut sim);
        send_from(&mut sim, client, conn, "PING\r\n");
        sim.run_for(SECOND);
        assert_eq!(get_received(&mut sim, client), b"PING\r\n");
        first_read_lens.push(sim.with(server, |_, log| log.reads[0].len()));
    }
    assert_eq!(BTreeSet::from_iter(first_read_lens.clone()), (1..=6).collect());
    assert!(first_read_lens.iter().filter(|&&len| len == 6).count() > 200);
}

#[test]
fn writes_of_different_iterations_are_sometimes_coalesced() {
    let reads = (0..50).map(|seed| {
        let mut sim = Sim::new(seed);
        let (client, conn, server) = create_pair(&mut sim);
        for message in ["a", "b"] {
            send_from(&mut sim, client, conn, message);
            sim.run_for(MILLISECOND);
        }
        sim.run_for(SECOND);
        sim.with(server, |_, log| log.reads.len())
    });
    assert_eq!(BTreeSet::from_iter(reads), [1, 2].into());
}

#[test]
fn delays_vary_within_their_range() {
    let round_trips = (0..50).map(|seed| {
        let mut sim = Sim::new(seed);
        sim.set_delay(10 * MILLISECOND..=20 * MILLISECOND);
        let (client, conn, _) = create_pair(&mut sim);
        send_from(&mut sim, client, conn, "?");
        sim.run_until(client, |log| !log.reads.is_empty());
        (sim.elapsed() - SECOND).as_millis()
    });
    let round_trips = BTreeSet::from_iter(round_trips);
    assert!(
        round_trips.len() > 8 && round_trips.iter().all(|trip| (20..=40).contains(trip)),
        "{round_trips:?}"
    );
}

#[test]
fn large_echo_survives_short_writes_and_a_half_close() {
    let sent = generate_payload(2 << 20);
    check(20, |sim| {
        let (client, conn, server) = create_pair(sim);
        send_from(sim, client, conn, &sent);
        sim.with(client, |el, _| el.close_write(conn));
        assert_eq!(
            [wait_for_close(sim, client).0, wait_for_close(sim, server).0],
            ["PeerClosed"; 2]
        );
        assert!(get_received(sim, client) == sent);
    });
}

#[test]
fn paused_reader_applies_back_pressure_indefinitely() {
    check(20, |sim| {
        let (client, conn, server) = create_pair(sim);
        sim.with(server, |el, log| el.pause_reading(log.opened_conns[0]));
        send_from(sim, client, conn, generate_payload(2 << 20));
        sim.run_for(10 * HOUR);
        let accepted_len = (2 << 20) - sim.with(client, |el, _| el.unsent(conn));
        assert!((32 << 10..=1028 << 10).contains(&accepted_len), "{accepted_len}");
        sim.with(server, |el, log| el.resume_reading(log.opened_conns[0]));
        sim.run_for(10 * SECOND);
        assert!(get_received(sim, client) == generate_payload(2 << 20));
    });
}

#[test]
fn idle_connection_stays_open_and_causes_no_iteration() {
    let mut sim = Sim::new(0);
    let (client, conn, _) = create_pair(&mut sim);
    let iteration_count = sim.with(client, |el, _| el.metrics().turns);
    sim.run_for(24 * HOUR);
    assert_eq!(
        sim.with(client, |el, _| el.metrics().turns),
        iteration_count + 1,
        "the iteration that follows `with`"
    );
    send_from(&mut sim, client, conn, "request");
    sim.run_for(SECOND);
    assert_eq!(get_received(&mut sim, client), b"request");
}

#[test]
fn connect_without_a_listener_reports_the_cause() {
    let mut sim = Sim::new(0);
    sim.host("loopback-only", |el| {
        el.listen("127.0.0.1:7", &create_echo_service()).map(|_| EventLog::default())
    });
    let client = add_idle_host(&mut sim, "client");
    for (address, reason) in [
        ("loopback-only:7", "ConnectionRefused"),
        ("loopback-only:8", "ConnectionRefused"),
        ("unknown:7", "NotFound"),
    ] {
        connect_from(&mut sim, client, address);
        assert_eq!(wait_for_close(&mut sim, client).0, reason, "{address}");
    }
    let error = sim
        .with(client, |el, _| el.connect("192.0.2.1:7", HOUR, &create_sink_service()))
        .unwrap_err();
    assert!(error.to_string().contains("no simulated host has the address 192.0.2.1"), "{error}");
    assert!(sim.connect("unknown:7").unwrap_err().to_string().contains("\"unknown\""));
}

#[test]
fn host_is_reached_by_name_address_and_localhost() {
    let mut sim = Sim::new(0);
    // Its DNS lookup runs after the other host has been created.
    let early = sim.host("early", |el| {
        el.connect("SERVER.:7", HOUR, &create_sink_service()).map(|_| EventLog::default())
    });
    let server = add_server(&mut sim, create_echo_service());
    let fixed_address_host = sim.host("192.168.1.5", |el| {
        el.listen("192.168.1.5:7", &create_echo_service()).map(|_| EventLog::default())
    });
    for (from, address) in
        [(early, "192.168.1.5:7"), (server, "localhost:7"), (fixed_address_host, "10.0.0.2:7")]
    {
        connect_from(&mut sim, from, address);
    }
    sim.run_for(SECOND);
    let counts = [early, server, fixed_address_host]
        .map(|host| sim.with(host, |_, log| log.opened_conns.len()));
    assert_eq!(counts, [2, 4, 2]);
    let client_stream = sim.with(early, |el, log| {
        log.opened_conns.iter().filter_map(|&conn| el.peer_address(conn)).next()
    });
    assert!(client_stream.is_some() && sim.address("server").to_string() == "10.0.0.2");
}

#[test]
fn connections_beyond_the_backlog_are_accepted_later() {
    check(20, |sim| {
        let server = add_server(sim, create_echo_service().backlog(2).max_connections(1));
        let client = add_idle_host(sim, "client");
        for _ in 0..8 {
            let conn = connect_from(sim, client, "server:7");
            send_from(sim, client, conn, "x");
            sim.with(client, |el, _| el.close_write(conn));
        }
        sim.run_until(server, |log| log.closes.len() == 8);
        sim.run_for(SECOND);
        assert_eq!(get_received(sim, client), b"xxxxxxxx");
    });
}

#[test]
fn port_has_one_listener_unless_all_set_reuse_port() {
    let mut sim = Sim::new(0);
    let server = add_server(&mut sim, create_echo_service());
    sim.with(server, |el, _| {
        assert_eq!(
            el.listen("127.0.0.1:7", &create_echo_service()).unwrap_err().kind(),
            ErrorKind::AddrInUse
        );
        assert_eq!(
            el.listen("192.0.2.1:8", &create_echo_service()).unwrap_err().kind(),
            ErrorKind::AddrNotAvailable
        );
        el.bind_udp(":7", |_, _, _, _, _| {}).unwrap();
        for is_echo in [false, true] {
            let service = if is_echo { create_echo_service() } else { create_sink_service() };
            el.listen(":8", &service.reuse_port(true)).unwrap();
        }
        for (port, reuses_port) in [(":7", true), (":8", false)] {
            el.listen(port, &create_echo_service().reuse_port(reuses_port)).unwrap_err();
        }
    });
    let replies = [(); 2].map(|()| {
        let mut client_stream = sim.connect("server:8").unwrap();
        client_stream.write_all(b"?").unwrap();
        client_stream.close_write().unwrap();
        io::read_to_string(client_stream).unwrap()
    });
    assert_eq!(replies.concat(), "?");
}

fn exchange_datagrams(sim: &mut Sim, count: u8) -> Vec<u8> {
    let receiver = sim.host("receiver", |el| {
        el.bind_udp(":53", |_, log: &mut EventLog, _, bytes, _| log.reads.push(bytes.into()))?;
        Ok(EventLog::default())
    });
    let sender = sim.bind_udp(":0").unwrap();
    if count > 100 {
        sim.set_packet_loss("test", "receiver", 0.3);
    }
    for number in 0..count {
        sender.send_to(&[number], "receiver:53").unwrap();
    }
    sim.run_for(SECOND);
    get_received(sim, receiver)
}

#[test]
fn datagrams_are_reordered_and_only_packet_loss_drops_or_duplicates_them() {
    let mut received = exchange_datagrams(&mut Sim::new(0), 100);
    assert!(!received.is_sorted());
    received.sort_unstable();
    assert_eq!(received, Vec::from_iter(0..100));

    let received = exchange_datagrams(&mut Sim::new(0), 200);
    let distinct = BTreeSet::from_iter(&received).len();
    assert!(
        (120..180).contains(&distinct) && received.len() > distinct,
        "{distinct} of {}",
        received.len()
    );
}

#[test]
fn send_file_delivers_the_complete_range() {
    let path = format!("{}/sent-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    std::fs::write(&path, generate_payload(700_000)).unwrap();
    check(5, |sim| {
        let (client, conn, _) = create_pair(sim);
        sim.with(client, |el, _| el.send_file(conn, std::fs::File::open(&path).unwrap(), 5..));
        sim.run_for(10 * SECOND);
        assert!(get_received(sim, client) == generate_payload(700_000)[5..]);
    });
    std::fs::remove_file(path).unwrap();
}

#[test]
fn test_can_act_as_the_server() {
    let mut sim = Sim::new(0);
    let listener = sim.listen(":80").unwrap();
    let client = add_idle_host(&mut sim, "client");
    connect_from(&mut sim, client, "test:80");
    let mut stream = listener.accept().unwrap();
    stream.write_all(b"final data").unwrap();
    stream.abort();
    assert_eq!(wait_for_close(&mut sim, client).0, "ConnectionReset");
    assert_eq!(get_received(&mut sim, client), b"final data");
}

#[test]
fn time_passes_on_links_with_no_delay() {
    let mut sim = create_sim_without_latency(0);
    sim.set_delay(Duration::ZERO..=Duration::ZERO);
    let host = add_server(&mut sim, create_echo_service());
    let client = add_idle_host(&mut sim, "client");
    let echo = create_echo_service().on_open(|el, _, conn| _ = el.send(conn, "?"));
    sim.with(client, |el, _| el.connect("10.0.0.1:7", HOUR, &echo).unwrap());
    sim.run_for(MILLISECOND);
    assert!((100..=500).contains(&get_received(&mut sim, host).len()));
}

#[test]
fn data_accepted_by_a_unix_socket_arrives_before_its_reset() {
    check(50, |sim| {
        let listener = sim.listen("/socket").unwrap();
        let mut client_stream = sim.connect("/socket").unwrap();
        let mut server_stream = listener.accept().unwrap();
        client_stream.write_all(b"unread").unwrap();
        sim.run_for(SECOND);
        server_stream.set_nonblocking(true);
        let accepted_len: usize = std::iter::from_fn(|| server_stream.write(&[0; 4096]).ok()).sum();
        drop(server_stream);
        let mut bytes = Vec::new();
        assert_eq!(
            client_stream.read_to_end(&mut bytes).unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
        assert_eq!(bytes.len(), accepted_len);
    });
}

#[test]
fn addresses_that_linux_rejects_are_rejected() {
    let mut sim = Sim::new(0);
    for (len, fits) in [(107, true), (108, false)] {
        assert_eq!(sim.listen(format!("/{}", "a".repeat(len - 1))).is_ok(), fits);
    }
    let (client, ..) = create_pair(&mut sim);
    let local = sim.bind_udp("127.0.0.1:0").unwrap();
    assert_eq!(local.send_to(b"?", "server:7").unwrap_err().kind(), ErrorKind::InvalidInput);

    let fixed_port_service =
        create_sink_service().source_address(([0, 0, 0, 0], 999)).reuse_port(true);
    let errors = ["10.0.0.1:7", "10.0.0.1:8", "10.0.0.1:7"].map(|to| {
        sim.with(client, |el, _| el.connect(to, HOUR, &fixed_port_service))
            .err()
            .map(|error| error.kind())
    });
    assert_eq!(errors, [None, None, Some(ErrorKind::AddrNotAvailable)]);
}

#[test]
fn accept_queue_holds_one_more_than_the_backlog() {
    let mut sim = Sim::new(0);
    add_server(&mut sim, create_echo_service().backlog(2));
    sim.stall("server", HOUR);
    let client = add_idle_host(&mut sim, "client");
    for _ in 0..6 {
        connect_from(&mut sim, client, "server:7");
        sim.run_for(SECOND);
    }
    assert_eq!(sim.with(client, |_, log| log.opened_conns.len()), 3);
}

#[test]
fn full_udp_socket_regains_the_capacity_that_is_read() {
    let mut sim = Sim::new(0);
    let socket = sim.bind_udp("127.0.0.1:53").unwrap();
    socket.set_nonblocking(true);
    let mut flood = || {
        for _ in 0..10 {
            socket.send_to(&[0; 60_000], "127.0.0.1:53").unwrap();
        }
        sim.run_for(SECOND);
    };
    flood();
    socket.receive().unwrap();
    flood();
    assert_eq!(std::iter::from_fn(|| socket.receive().ok()).count(), 4);
}

#[test]
fn closed_connections_and_processes_leak_no_memory() {
    let mut sim = Sim::new(0);
    sim.keep_events(1);
    let host = add_server(&mut sim, create_echo_service());
    let mut churn = |count: usize| {
        for _ in 0..count {
            sim.restart("server");
        }
        for _ in 0..count {
            drop(sim.connect("server:7").unwrap());
            sim.run_for(HOUR);
            sim.with(host, |_, log| *log = EventLog::default());
        }
    };
    churn(300);
    let allocations = allocation_counter::measure(|| churn(300));
    assert!(allocations.bytes_current < 5000, "{allocations:?}");
}

#[test]
fn client_may_write_and_close_before_it_is_accepted() {
    let mut sim = Sim::new(0);
    let host = add_server(&mut sim, create_sink_service());
    sim.connect("server:7").unwrap().write_all(b"bye").unwrap();
    sim.run_for(SECOND);
    assert_eq!(get_received(&mut sim, host), b"bye");
}
