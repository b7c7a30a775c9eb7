//! When and in which order output is written.

use ae_core::signal::SIGUSR1;
use nix::sys::signal::{SigHandler, Signal, raise, signal};

use crate::support::*;

on_every_network!(
    replies_are_written_after_before_sleep_hook,
    writable_event_does_not_bypass_hook,
    large_reply_is_written_immediately_only_without_hook,
    replies_are_written_without_hook_flags,
    timers_signals_and_posts_can_send,
    copied_and_shared_output_keeps_its_order,
    small_writes_to_many_connections_stay_separate,
    output_limit_is_exact,
    on_drained_paces_producer,
    when_sent_reports_whether_output_was_written,
    endpoints_that_both_send_large_payloads_do_not_deadlock,
    closed_peer_raises_no_sigpipe,
    copied_bytes_stay_in_order_between_shared_payloads,
);

on_every_backend!(failed_fd_registration_closes_connection);

fn replies_are_written_after_before_sleep_hook() {
    let mut fixture = Fixture::new();
    let (conn, peer) = fixture.open_pair(&create_line_echo_service());
    fixture.write_all(&peer, b"a\n");
    fixture.run_iteration();
    let peer_clone = peer.try_clone().unwrap();

    fixture.el.set_before_sleep(move |el, _| {
        assert!(has_no_input(&peer_clone));
        el.send(conn, "hook\n");
    });
    fixture.run_iteration();
    fixture.el.clear_before_sleep();
    assert_eq!(fixture.el.unsent(conn), 0);
    assert_eq!(fixture.read_up_to(&peer, 7), b"a\nhook\n");
}

fn writable_event_does_not_bypass_hook() {
    let mut fixture = Fixture::new();
    let (conn, peer) = fixture.open_pair(&create_echo_service());
    fixture.el.send(conn, generate_payload(MIB));
    fixture.el.set_after_sleep(move |el, state| state.counter = el.unsent(conn));
    fixture.run_iteration();
    fixture.el.set_before_sleep(move |el, state| assert_eq!(el.unsent(conn), state.counter));
    assert!(fixture.read_up_to(&peer, MIB) == generate_payload(MIB));
}

fn replies_are_written_without_hook_flags() {
    let mut fixture = Fixture::new();
    let (conn, mut peer) = fixture.open_pair(&create_echo_service());
    // With reading paused, the loop has no fd registered.
    fixture.el.pause_reading(conn);
    fixture.run_iteration();
    for flags in [Flags::FILE_EVENTS, Flags::TIME_EVENTS | Flags::DONT_WAIT] {
        fixture.el.send(conn, "x");
        fixture.el.process_events(&mut fixture.state, flags).unwrap();
        assert_eq!(peer.read(&mut [0; 2]).unwrap(), 1);
    }
}

fn timers_signals_and_posts_can_send() {
    let mut fixture = Fixture::new();
    let (conn, peer) = fixture.open_pair(&create_echo_service());
    fixture.el.create_time_event(Duration::ZERO, move |el, _, _| {
        el.send(conn, "timer");
        Rearm::NoMore
    });
    assert_eq!(fixture.read_up_to(&peer, 5), b"timer");

    fixture.el.watch_signal(SIGUSR1, move |el, _, _| _ = el.send(conn, "signal")).unwrap();
    raise(Signal::SIGUSR1).unwrap();
    assert_eq!(fixture.read_up_to(&peer, 6), b"signal");

    let handle = fixture.el.handle();
    std::thread::spawn(move || {
        handle.post(move |el, _| {
            el.send(conn, "post");
            el.close(conn);
        })
    });
    assert_eq!(fixture.read_to_end(&peer), b"post");
    assert!(!Fixture::new().el.send(conn, "on another loop"));
}

fn copied_and_shared_output_keeps_its_order() {
    let mut fixture = Fixture::new();
    let (conn, mut peer) = fixture.open_pair(&create_echo_service());
    let payload = Bytes::from(generate_payload(8 * MIB));
    let mut rng = fastrand::Rng::with_seed(3);
    let mut unsent = payload.clone();
    let mut received = Vec::new();
    let mut buffer = vec![0; 30_000];

    while !unsent.is_empty() {
        let chunk = unsent.split_to(rng.usize(..4000).min(unsent.len()));
        let is_queued = if rng.bool() {
            fixture.el.send_shared(conn, &chunk)
        } else {
            fixture.el.send(conn, chunk)
        };
        assert!(is_queued);
        if rng.u8(..20) == 0 {
            fixture.run_iteration();
            let max_len = rng.usize(1..30_000);
            let len = ignore_would_block(peer.read(&mut buffer[..max_len])).unwrap();
            received.extend_from_slice(&buffer[..len.unwrap_or(0)]);
        }
    }

    fixture.el.close(conn);
    received.extend(fixture.read_to_end(&peer));
    assert!(received == payload);
}

fn large_reply_is_written_immediately_only_without_hook() {
    let create_copying_service = || {
        create_service(|el, _, conn, input| {
            el.send(conn, Bytes::copy_from_slice(input));
            input.len()
        })
    };

    for (service, has_hook) in [
        (create_echo_service(), true),
        (create_echo_service(), false),
        (create_copying_service(), true),
        (create_copying_service(), false),
    ] {
        let mut fixture = Fixture::new();
        let (conn, peer) = fixture.open_pair(&service.on_drained(|_, state, _| state.counter += 1));
        if has_hook {
            fixture.el.set_before_sleep(|_, _| {});
        }
        (&peer).write_all(&generate_payload(4096)).unwrap();
        fixture.run_iteration();
        assert_eq!(fixture.el.unsent(conn), if has_hook { 4096 } else { 0 });
        fixture.el.send(conn, "after");
        let expected = [&generate_payload(4096)[..], b"after"].concat();
        assert!(fixture.read_up_to(&peer, 4101) == expected);
        assert_eq!(fixture.state.counter, 1);
    }
}

/// Uses few distinct messages, so that the connections' batches of output share data, diverge and
/// exceed the buffer capacity.
fn small_writes_to_many_connections_stay_separate() {
    let mut fixture = Fixture::new();
    let mut rng = fastrand::Rng::with_seed(5);
    let messages =
        [&b"a"[..], b"aa", b"ab", b"b", b"", &generate_payload(700), &generate_payload(3000)]
            .map(Bytes::copy_from_slice);
    let mut connections = [(); 5].map(|()| (fixture.open_pair(&create_echo_service()), Vec::new()));

    for _ in 0..6000 {
        let message = &messages[rng.usize(..messages.len())];
        let skipped_index = rng.usize(..20);
        for (index, ((conn, _), expected)) in connections.iter_mut().enumerate() {
            if index == skipped_index {
                continue;
            }
            let previous_len = fixture.el.unsent(*conn);
            assert!(fixture.el.send_shared(*conn, message));
            assert_eq!(fixture.el.unsent(*conn), previous_len + message.len());
            expected.extend_from_slice(message);
        }

        if rng.u8(..4) == 0 {
            fixture.run_iteration();
        }
        if rng.u8(..30) == 0 {
            let ((_, peer), expected) = &mut connections[rng.usize(..5)];
            assert!(fixture.read_up_to(&*peer, expected.len()) == std::mem::take(expected));
        }
    }

    for ((conn, peer), mut expected) in connections {
        assert!(fixture.read_up_to(&peer, expected.len()) == std::mem::take(&mut expected));
        fixture.el.send(conn, "last");
        fixture.el.close_write(conn);
        assert!(!fixture.el.send(conn, "late"));
        assert_eq!(fixture.read_to_end(&peer), b"last");
    }
}

fn output_limit_is_exact() {
    let mut fixture = Fixture::new();
    let (conn, _peer) = fixture.open_pair(&create_echo_service().output_limit(10));
    let queued_count = (0..20).filter(|_| fixture.el.send(conn, "x")).count();

    assert_eq!(queued_count, 10);
    assert_eq!(fixture.el.unsent(conn), 0);
    assert_eq!(fixture.wait_for_close_reason(), "OutputLimit(10)");

    let (_, peer) = fixture.open_pair(&create_echo_service().output_limit(4095));
    (&peer).write_all(&generate_payload(4096)).unwrap();
    assert_eq!(fixture.wait_for_close_reason(), "OutputLimit(4095)");
}

fn on_drained_paces_producer() {
    let mut fixture = Fixture::new();
    let (conn, peer) = fixture.open_pair(&create_echo_service().on_drained(|el, state, conn| {
        assert_eq!(el.unsent(conn), 0);
        state.counter += 1;
        if state.counter < 50 {
            el.send(conn, [0; 100_000]);
        } else {
            el.close(conn);
        }
    }));

    fixture.el.send(conn, [0; 100_000]);
    fixture.assert_idle();
    assert!(fixture.state.counter < 25);
    assert_eq!(fixture.read_to_end(&peer).len(), 5_000_000);
}

fn when_sent_reports_whether_output_was_written() {
    for is_read in [true, false] {
        let mut fixture = Fixture::new();
        let (conn, peer) =
            fixture.open_connection(ConnectionKind::Accepted, &create_echo_service());
        let register_callback = |fixture: &mut Fixture| {
            fixture
                .el
                .when_sent(conn, |_, state, is_sent| state.event_log.push(is_sent.to_string()))
        };

        fixture.el.send(conn, generate_payload(4 * MIB));
        assert!(register_callback(&mut fixture) && register_callback(&mut fixture));
        fixture.assert_idle();
        assert!(fixture.state.event_log.is_empty());

        fixture.read_up_to(&peer, if is_read { 4 * MIB } else { 1 });
        drop(peer);
        fixture.wait_for_close_reason();
        assert_eq!(fixture.state.event_log, [is_read.to_string(), is_read.to_string()]);
        assert!(!register_callback(&mut fixture));
    }
}

fn endpoints_that_both_send_large_payloads_do_not_deadlock() {
    let mut fixture = Fixture::new();
    let address = fixture.listen(&create_echo_service());
    let counting_service = create_service(|_, state, _, input| {
        state.counter += input.len();
        input.len()
    });
    let conn = fixture.el.connect(address, SECOND, &counting_service).unwrap();

    fixture.el.send_shared(conn, &generate_payload(2 * LARGE_PAYLOAD_LEN).into());
    fixture.el.close_write(conn);
    let reasons = [fixture.wait_for_close_reason(), fixture.wait_for_close_reason()];
    assert_eq!(reasons, ["PeerClosed"; 2]);
    assert_eq!(fixture.state.counter, 2 * LARGE_PAYLOAD_LEN);
}

fn closed_peer_raises_no_sigpipe() {
    // SAFETY: `SigDfl` installs no handler, so no code runs in signal context.
    unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) }.unwrap();
    // io_uring never raises SIGPIPE, so plain system calls are tested too.
    for (len, uses_plain_syscalls) in [(1, false), (5000, false), (1, true), (5000, true)] {
        let mut fixture = Fixture::new();
        if uses_plain_syscalls && !is_simulated() {
            fixture.el.use_system(ae_net::system::Kernel::default().smallest_batch(None)).unwrap();
        }
        let (conn, _) = fixture.open_pair(&create_echo_service());
        fixture.el.send_shared(conn, &generate_payload(len).into());
        fixture.run_until(|fixture| !fixture.state.close_reasons.is_empty());
        let Some(Reason::Error(error)) = fixture.state.close_reasons.pop() else {
            panic!("expected Reason::Error")
        };
        assert!(is_simulated() || error.kind() == ErrorKind::BrokenPipe, "{error}");
    }
}

fn failed_fd_registration_closes_connection() {
    let mut fixture = Fixture::new();
    let (conn, _peer) = fixture.open_pair(&create_echo_service().pause_above(None));
    fixture.el.send(conn, generate_payload(LARGE_PAYLOAD_LEN));
    fail_next_call(BackendCall::Add, libc::ENOMEM);
    assert_eq!(fixture.wait_for_close_reason(), "OutOfMemory");
}

fn copied_bytes_stay_in_order_between_shared_payloads() {
    let mut fixture = Fixture::new();
    let shared_payload = Bytes::from(generate_payload(2000));
    let (conn, peer) = fixture.open_pair(&create_echo_service());

    for text in ["a", "bb", "ccc"] {
        fixture.el.send(conn, text);
        fixture.el.send_shared(conn, &shared_payload);
    }

    let expected =
        [&b"a"[..], &shared_payload, b"bb", &shared_payload, b"ccc", &shared_payload].concat();
    assert!(fixture.read_up_to(peer, expected.len()) == expected);
}
