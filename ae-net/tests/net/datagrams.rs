//! Sending and receiving UDP datagrams.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use ae_net::Udp;

use crate::peers::UdpPeer;
use crate::support::*;

on_every_network!(
    datagrams_are_delivered_intact,
    datagrams_are_sent_after_before_sleep_hook,
    send_to_closed_port_does_not_close_socket,
    reply_source_is_request_destination,
    unsendable_datagrams_are_dropped_and_counted,
    close_udp_flushes_queued_datagrams,
    poll_send_to_is_pending_until_a_flush_frees_capacity,
);

on_every_backend!(
    batch_preserves_order_and_datagram_boundaries,
    callback_panic_affects_only_its_datagram,
    empty_datagram_counts_against_queue_capacity,
    rejected_source_address_falls_back_to_default,
    datagram_larger_than_mtu_is_sent,
);

fn bind_udp_echo(fixture: &mut Fixture, address: &str) -> (Udp, SocketAddr) {
    let send_reply = |el: &mut Loop, _: &mut TestState, udp, bytes: &[u8], source| {
        _ = el.send_to(udp, source, bytes)
    };
    let udp = fixture.el.bind_udp(address, send_reply).unwrap();
    (udp, fixture.el.udp_addresses(udp)[0])
}

fn receive_datagram(fixture: &mut Fixture, socket: &UdpPeer) -> (Vec<u8>, SocketAddr) {
    let mut datagram = None;
    fixture.run_until(|_| {
        datagram = ignore_would_block(socket.receive()).unwrap();
        datagram.is_some()
    });
    datagram.unwrap()
}

fn datagrams_are_delivered_intact() {
    let mut fixture = Fixture::new();
    let (_, server_address) = bind_udp_echo(&mut fixture, "127.0.0.1:0");
    let (peer, _) = UdpPeer::new();

    for len in [0, 1, 1500, 65_507] {
        peer.send_to(&generate_payload(len), server_address);
        assert!(
            receive_datagram(&mut fixture, &peer) == (generate_payload(len), server_address),
            "{len}"
        );
    }

    let counters = fixture.el.counters();
    assert_eq!((counters.datagrams_received, counters.datagrams_sent), (4, 4));
    fixture.assert_idle();
}

fn batch_preserves_order_and_datagram_boundaries() {
    let mut fixture = Fixture::new();
    let (udp, _) = bind_udp_echo(&mut fixture, "127.0.0.1:0");
    let peers = [UdpPeer::new(), UdpPeer::new()];
    let lengths = [[100; 70].as_slice(), &[40, 100, 0, 0, 100, 200, 200]].concat();
    let mut datagrams = Vec::new();

    for (index, len) in lengths.into_iter().enumerate() {
        let peer_index = usize::from(index == 3);
        datagrams.push((&peers[peer_index], vec![index as u8; len]));
    }

    for ((_, destination), bytes) in &datagrams {
        assert!(fixture.el.send_to(udp, *destination, bytes));
    }

    for ((socket, _), expected) in datagrams {
        assert_eq!(receive_datagram(&mut fixture, socket).0, expected);
    }
}

fn datagrams_are_sent_after_before_sleep_hook() {
    let mut fixture = Fixture::new();
    let (udp, _) = bind_udp_echo(&mut fixture, "127.0.0.1:0");
    let (peer, address) = UdpPeer::new();

    fixture.el.set_before_sleep(|el, state| {
        state.event_log.push(el.counters().datagrams_sent.to_string())
    });
    fixture.el.send_to(udp, address, "logged");
    assert_eq!(receive_datagram(&mut fixture, &peer).0, b"logged");
    assert_eq!(fixture.state.event_log[0], "0");
}

fn send_to_closed_port_does_not_close_socket() {
    let mut fixture = Fixture::new();
    let (udp, server_address) = bind_udp_echo(&mut fixture, "127.0.0.1:0");
    let (peer, _) = UdpPeer::new();
    // A connected UDP socket reserves its port, and rejects datagrams from any other address.
    let (rejecting_peer, address) = UdpPeer::new();

    match &rejecting_peer {
        UdpPeer::Real(socket) => socket.connect(address).unwrap(),
        UdpPeer::Simulated(_) => drop(rejecting_peer),
    }
    fixture.el.send_to(udp, address, "rejected");
    fixture.assert_idle();

    peer.send_to(b"ping", server_address);
    assert_eq!(receive_datagram(&mut fixture, &peer).0, b"ping");
}

fn reply_source_is_request_destination() {
    let mut fixture = Fixture::new();
    let (_, server_address) = bind_udp_echo(&mut fixture, "0.0.0.0:0");
    let (peer, _) = UdpPeer::new();
    let last_octet = if cfg!(target_os = "linux") { 9 } else { 1 };
    let request_address = SocketAddr::from(([127, 0, 0, last_octet], server_address.port()));
    peer.send_to(b"ping", request_address);
    assert_eq!(receive_datagram(&mut fixture, &peer).1, request_address);
}

fn unsendable_datagrams_are_dropped_and_counted() {
    let mut fixture = Fixture::new();
    let (udp, _) = bind_udp_echo(&mut fixture, "127.0.0.1:0");
    let (_peer, address) = UdpPeer::new();

    fixture.el.send_to(udp, address, generate_payload(70_000));
    let queued_count =
        (0..1000).filter(|_| fixture.el.send_to(udp, address, [0; 8000])).count() as u64;
    assert!((500..530).contains(&queued_count), "{queued_count}");

    fixture.run_until(|fixture| {
        fixture.el.counters().datagrams_sent + fixture.el.counters().datagrams_dropped == 1001
    });
    assert!(fixture.el.counters().datagrams_dropped > 1000 - queued_count);
    fixture.assert_idle();
}

fn close_udp_flushes_queued_datagrams() {
    let mut fixture = Fixture::new();
    let (udp, _) = bind_udp_echo(&mut fixture, "127.0.0.1:0");
    let (peer, address) = UdpPeer::new();

    fixture.el.send_to(udp, address, "last");
    assert!(fixture.el.close_udp(udp));
    assert!(!fixture.el.send_to(udp, address, "late"));
    assert_eq!(receive_datagram(&mut fixture, &peer).0, b"last");

    fixture.run_iteration();
    assert!(!fixture.el.close_udp(udp));
}

fn callback_panic_affects_only_its_datagram() {
    let mut fixture = Fixture::new();
    let log_datagram = |_: &mut Loop, state: &mut TestState, _, bytes: &[u8], _| {
        state.event_log.push(bytes.escape_ascii().to_string());
        assert!(state.event_log.len() != 2, "injected panic at the second datagram");
    };
    let udp = fixture.el.bind_udp("127.0.0.1:0", log_datagram).unwrap();
    let (peer, _) = UdpPeer::new();
    let server_address = fixture.el.udp_addresses(udp)[0];

    for payload in [b"a", b"b", b"c"] {
        peer.send_to(payload, server_address);
    }

    let run_loop = std::panic::AssertUnwindSafe(|| {
        fixture.run_until(|fixture| fixture.state.event_log.len() == 4)
    });
    assert!(std::panic::catch_unwind(run_loop).is_err());

    peer.send_to(b"d", server_address);
    fixture.run_until(|fixture| fixture.state.event_log.len() == 4);
    assert_eq!(fixture.state.event_log, ["a", "b", "c", "d"]);
}

fn empty_datagram_counts_against_queue_capacity() {
    let mut fixture = Fixture::new();
    let (udp, local_address) = bind_udp_echo(&mut fixture, "127.0.0.1:0");
    let queued_count =
        (0..200_000).take_while(|_| fixture.el.send_to(udp, local_address, "")).count();
    assert!((50_000..100_000).contains(&queued_count), "{queued_count}");
}

fn rejected_source_address_falls_back_to_default() {
    let mut fixture = Fixture::new();
    let (udp, _) = bind_udp_echo(&mut fixture, "0.0.0.0:0");
    let (peer, address) = UdpPeer::new();
    let destination = ae_net::Peer { address, local: Some([192, 0, 2, 1].into()) };
    assert_eq!(destination.to_string(), address.to_string());
    fixture.el.send_to(udp, destination, "hello!");
    assert_eq!(receive_datagram(&mut fixture, &peer).0, b"hello!");
}

fn datagram_larger_than_mtu_is_sent() {
    // The largest datagram exceeds the MTU of Linux's loopback interface only with an IPv6 header.
    let peer = std::net::UdpSocket::bind("[::1]:0").ok().filter(|_| cfg!(target_os = "linux"));
    let Some(peer) = peer else { return };
    let mut fixture = Fixture::new();
    let (udp, _) = bind_udp_echo(&mut fixture, "[::1]:0");

    fixture.el.send_to(udp, peer.local_addr().unwrap(), generate_payload(65_527));
    fixture.run_iteration();
    assert_eq!(fixture.el.counters().datagrams_sent, 1);
}

#[derive(Default)]
struct WakeCounter(AtomicUsize);

impl Wake for WakeCounter {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

fn poll_send_to_is_pending_until_a_flush_frees_capacity() {
    let mut fixture = Fixture::new();
    let (udp, _) = bind_udp_echo(&mut fixture, "127.0.0.1:0");
    let (_peer, address) = UdpPeer::new();
    let wake_counter = Arc::new(WakeCounter::default());
    let waker = Waker::from(Arc::clone(&wake_counter));
    let mut cx = Context::from_waker(&waker);
    let payload = generate_payload(60_000);

    while fixture.el.driver().poll_send_to(udp, &mut cx, address.into(), &payload)
        == Poll::Ready(true)
    {}
    assert_eq!(
        fixture.el.driver().poll_send_to(udp, &mut cx, address.into(), &payload),
        Poll::Pending
    );
    assert_eq!(fixture.el.counters().datagrams_dropped, 0);

    fixture.run_until(|fixture| {
        fixture.el.counters().datagrams_sent + fixture.el.counters().datagrams_dropped == 69
    });
    assert_eq!(wake_counter.0.load(Ordering::Relaxed), 1);

    let oversized = vec![0; 5 * MIB];
    assert_eq!(
        fixture.el.driver().poll_send_to(udp, &mut cx, address.into(), &oversized),
        Poll::Ready(false)
    );
    assert_eq!(
        fixture.el.driver().poll_send_to(udp, &mut cx, address.into(), &payload),
        Poll::Ready(true)
    );

    fixture.el.close_udp(udp);
    assert_eq!(
        fixture.el.driver().poll_send_to(udp, &mut cx, address.into(), &payload),
        Poll::Ready(false)
    );
}
