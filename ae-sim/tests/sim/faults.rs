//! Each fault, as both endpoints observe it.

use ae_core::signal::{SIGHUP, SIGKILL, SIGTERM, SIGWINCH};

use crate::support::*;

#[test]
fn repaired_partition_loses_no_data() {
    check(20, |sim| {
        let (client, conn, server) = create_pair(sim);
        send_from(sim, client, conn, generate_payload(1 << 20));
        sim.run_for(5 * MILLISECOND);
        sim.partition("client", "server");
        // The server has yet to wake for what has arrived.
        sim.run_for(MILLISECOND);
        let before = get_received(sim, server).len();
        sim.run_for(50 * SECOND);
        assert_eq!(get_received(sim, server).len(), before);
        sim.repair("server", "client");
        sim.run_for(60 * SECOND);
        assert!(get_received(sim, client) == generate_payload(1 << 20));
    });
}

#[test]
fn long_partition_ends_with_the_timeouts_of_linux() {
    let mut sim = Sim::new(0);
    let (client, conn, server) = create_pair(&mut sim);
    sim.partition("client", "server");
    send_from(&mut sim, client, conn, "request");
    let address = format!("{}:7", sim.address("server"));
    sim.run_for(SECOND);
    connect_from(&mut sim, client, &address);
    let closes = [server, client, client].map(|host| wait_for_close(&mut sim, host));
    // Keep-alive on an idle connection, keep-alive with unacknowledged output, and the connect.
    assert_eq!(closes, [120, 121, 129].map(|time| ("TimedOut".into(), time)));
}

#[test]
fn without_keep_alive_retransmissions_end_at_the_limit_of_linux() {
    let mut sim = Sim::new(0);
    let (client, ..) = create_pair(&mut sim);
    let service = create_sink_service().keep_alive(None);
    let conn = sim.with(client, |el, _| el.connect("server:7", SECOND, &service)).unwrap();
    sim.run_for(SECOND);
    sim.partition("client", "server");
    send_from(&mut sim, client, conn, "request");
    // The first connection is idle, and has keep-alive.
    let closes = [client, client].map(|host| wait_for_close(&mut sim, host));
    assert_eq!(closes, [120, 926].map(|time| ("TimedOut".into(), time)));
}

#[test]
fn one_way_partition_delivers_requests_and_no_replies() {
    let mut sim = Sim::new(0);
    let (client, conn, server) = create_pair(&mut sim);
    sim.partition_one_way("server", "client");
    send_from(&mut sim, client, conn, "once");
    let second = connect_from(&mut sim, client, "server:7");
    sim.run_for(20 * SECOND);
    assert_eq!(
        (get_received(&mut sim, server), get_received(&mut sim, client)),
        (b"once".into(), vec![])
    );
    assert_eq!(sim.with(server, |_, log| log.opened_conns.len()), 1);
    sim.repair("server", "client");
    sim.run_for(30 * SECOND);
    assert_eq!(get_received(&mut sim, client), b"once");
    assert_eq!(sim.with(client, |_, log| log.opened_conns.clone()), [conn, second]);
}

#[test]
fn link_delay_and_packet_loss_only_slow_a_transfer() {
    let measure_transfer = |fault: fn(&mut Sim)| {
        let mut sim = Sim::new(3);
        let (client, conn, _) = create_pair(&mut sim);
        fault(&mut sim);
        send_from(&mut sim, client, conn, generate_payload(1 << 20));
        sim.with(client, |el, _| el.close_write(conn));
        assert_eq!(wait_for_close(&mut sim, client).0, "PeerClosed");
        assert!(get_received(&mut sim, client) == generate_payload(1 << 20));
        sim.elapsed() - SECOND
    };
    let baseline_time = measure_transfer(|_| {});
    assert!(
        measure_transfer(|sim| sim.slow("client", "server", SECOND..=SECOND))
            > 2 * SECOND + baseline_time
    );
    assert!(
        measure_transfer(|sim| sim.set_packet_loss("client", "server", 0.2)) > 2 * baseline_time
    );
}

#[test]
fn reset_reaches_both_endpoints_and_no_other_connection() {
    let mut sim = Sim::new(0);
    let (client, _, server) = create_pair(&mut sim);
    let mut unaffected_client = sim.connect("server:7").unwrap();
    sim.reset("server", "client");
    assert_eq!(
        [client, server].map(|host| wait_for_close(&mut sim, host).0),
        ["ConnectionReset"; 2]
    );
    unaffected_client.write_all(b"?").unwrap();
    assert_eq!(unaffected_client.read(&mut [0]).unwrap(), 1);
}

#[test]
fn crash_is_undetected_until_keep_alive_times_out() {
    let mut sim = Sim::new(0);
    let (client, ..) = create_pair(&mut sim);
    sim.crash("server");
    assert!(!sim.is_running("server"));
    assert_eq!(wait_for_close(&mut sim, client), ("TimedOut".into(), 120));
}

#[test]
fn restarted_host_has_new_state_and_resets_old_connections() {
    for is_sending in [true, false] {
        let mut sim = Sim::new(0);
        let (client, conn, server) = create_pair(&mut sim);
        sim.restart("server");
        sim.run_for(9 * SECOND);
        if is_sending {
            send_from(&mut sim, client, conn, "request");
        }
        assert_eq!(
            wait_for_close(&mut sim, client),
            ("ConnectionReset".into(), if is_sending { 10 } else { 60 })
        );
        assert!(sim.with(server, |_, log| log.opened_conns.is_empty()));
        sim.connect("server:7").unwrap();
    }
}

#[test]
fn data_sent_before_a_crash_still_arrives() {
    let mut sim = Sim::new(0);
    let (client, conn, server) = create_pair(&mut sim);
    send_from(&mut sim, client, conn, "final data");
    sim.run_for(Duration::ZERO);
    sim.crash("client");
    sim.run_for(SECOND);
    assert_eq!(get_received(&mut sim, server), b"final data");
}

#[test]
fn signal_is_handled_or_kills_the_process() {
    let mut sim = Sim::new(0);
    let (client, _, server) = create_pair(&mut sim);
    sim.with(server, |el, _| {
        el.watch_signal(SIGHUP, |_, log, _| log.reads.push(b"reload".into())).unwrap();
        el.watch_signal(SIGKILL, |_, _, _| {}).unwrap_err();
    });
    sim.signal("server", SIGHUP);
    sim.signal("server", SIGWINCH);
    sim.run_for(SECOND);
    assert_eq!(
        (get_received(&mut sim, server), sim.is_running("server")),
        (b"reload".into(), true)
    );
    sim.signal("server", SIGTERM);
    assert_eq!(wait_for_close(&mut sim, client), ("PeerClosed".into(), 2));
    assert_eq!(sim.connect("server:7").unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn stalled_host_runs_no_callback_but_its_kernel_responds() {
    let mut sim = Sim::new(0);
    let (client, conn, server) = create_pair(&mut sim);
    sim.with(server, |el, _| el.call_after(SECOND, |_, log| log.reads.push(b"!".into())));
    sim.stall("server", HOUR);
    send_from(&mut sim, client, conn, "?");
    let _queued = sim.connect("server:7").unwrap();
    sim.run_for(HOUR - SECOND);
    assert_eq!(get_received(&mut sim, server), b"");
    sim.run_for(2 * SECOND);
    assert_eq!(
        (get_received(&mut sim, server), get_received(&mut sim, client)),
        (b"?!".into(), b"?".into())
    );
}

#[test]
fn dns_lookups_fail_until_repaired() {
    let mut sim = Sim::new(0);
    let (client, ..) = create_pair(&mut sim);
    sim.fail_look_ups("server");
    connect_from(&mut sim, client, "server:7");
    assert_eq!(wait_for_close(&mut sim, client).0, "Other");
    sim.repair_look_ups("server");
    connect_from(&mut sim, client, "server:7");
    sim.run_until(client, |log| log.opened_conns.len() == 2);
}

#[test]
fn connection_survives_a_long_wait_in_the_backlog() {
    check(20, |sim| {
        let host = add_server(sim, create_echo_service());
        sim.stall("server", HOUR);
        let mut stream = sim.connect("server:7").unwrap();
        sim.run_for(2 * HOUR);
        stream.write_all(b"?").unwrap();
        stream.read_exact(&mut [0]).unwrap();
        assert!(sim.with(host, |_, log| log.closes.is_empty()));
    });
}

#[test]
fn client_whose_reset_was_lost_reaches_a_later_listener() {
    let mut sim = Sim::new(0);
    let client = add_idle_host(&mut sim, "client");
    let host = add_idle_host(&mut sim, "server");
    sim.partition_one_way("server", "client");
    connect_from(&mut sim, client, "server:7");
    sim.run_for(SECOND / 2);
    sim.repair("server", "client");
    sim.with(host, |el, _| el.listen(":7", &create_echo_service()).unwrap());
    sim.run_until(client, |log| !log.opened_conns.is_empty());
}

#[test]
fn group_partition_separates_the_group_and_nothing_else() {
    let mut sim = Sim::new(0);
    let (client, conn, _) = create_pair(&mut sim);
    let outsider = add_idle_host(&mut sim, "outsider");
    sim.partition_group(&["client", "server"]);
    send_from(&mut sim, client, conn, "inside");
    connect_from(&mut sim, outsider, "server:7");
    sim.run_for(SECOND / 2);
    assert_eq!(get_received(&mut sim, client), b"inside");
    assert!(sim.with(outsider, |_, log| log.opened_conns.is_empty()));
    sim.repair_group(&["server", "client"]);
    sim.run_until(outsider, |log| !log.opened_conns.is_empty());
}

#[test]
fn kill_closes_sockets_and_leaves_the_host_up() {
    let mut sim = Sim::new(0);
    let (client, _, server) = create_pair(&mut sim);
    sim.kill("server");
    assert_eq!(wait_for_close(&mut sim, client), ("PeerClosed".into(), 1));
    assert_eq!(sim.connect("server:7").unwrap_err().kind(), ErrorKind::ConnectionRefused);
    assert!(sim.with(server, |_, log| log.closes.is_empty()));
}
