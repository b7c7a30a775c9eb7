//! `keep_alive` also detects a dead peer while output is unacknowledged, when TCP sends no
//! keep-alive probes. The kernel's timers take part, so these tests run on the real clock.

use std::time::Instant;

use socket2::SockFilter;

use crate::support::*;

const KEEP_ALIVE: Duration = SECOND;

#[derive(Default)]
struct State {
    reason: Option<Reason>,
}

/// Returns a loop that stops when its only connection closes, that connection, and its peer.
fn open_connection() -> (EventLoop<State>, Conn, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    set_fixed_buffer_sizes(&listener);
    let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();

    set_fixed_buffer_sizes(&socket);
    let (peer, _) = listener.accept().unwrap();

    let service = Service::<State>::new(|_, _, _, input| input.len())
        .keep_alive(KEEP_ALIVE)
        .on_close(|el, state, _, reason| {
            state.reason = Some(reason);
            el.stop();
        });
    let mut el = EventLoop::unbounded().unwrap();
    let conn = el.adopt(socket, &service).unwrap();
    (el, conn, peer)
}

/// Makes the kernel discard every packet for `peer`, so that it sends neither an ACK nor a reset.
fn drop_incoming_packets(peer: &TcpStream) {
    let accept_zero_bytes = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0);
    SockRef::from(peer).attach_filter(&[accept_zero_bytes]).unwrap();
}

/// Runs the loop until the connection closes or `max_duration` elapses.
fn run_until_closed(el: &mut EventLoop<State>, max_duration: Duration) -> Option<Reason> {
    let mut state = State::default();
    el.create_time_event(max_duration, |el, _, _| {
        el.stop();
        Rearm::NoMore
    });
    el.run(&mut state).unwrap();
    state.reason
}

#[test]
fn dead_peer_with_unacknowledged_output_times_out() {
    let (mut el, conn, peer) = open_connection();
    drop_incoming_packets(&peer);
    let start = Instant::now();
    el.send(conn, "unacknowledged");

    let reason = run_until_closed(&mut el, 20 * KEEP_ALIVE);
    assert!(
        matches!(&reason, Some(Reason::Error(error)) if error.kind() == ErrorKind::TimedOut),
        "expected a TimedOut error, got {reason:?}"
    );
    assert!(start.elapsed() >= KEEP_ALIVE * 3 / 2, "closed after {:?}", start.elapsed());
}

#[test]
fn live_peer_with_a_zero_window_stays_connected() {
    let (mut el, conn, peer) = open_connection();
    let payload = generate_payload(2 * MIB);
    el.send(conn, &payload);

    // Window probes back off exponentially. By then they are over twice `KEEP_ALIVE` apart.
    let reason = run_until_closed(&mut el, 6 * KEEP_ALIVE);
    assert!(reason.is_none(), "closed with {reason:?}");

    el.close(conn);
    let reader = std::thread::spawn(move || read_to_end_blocking(&Peer::from_socket(peer)));
    let reason = run_until_closed(&mut el, 120 * SECOND);
    assert!(matches!(reason, Some(Reason::Closed)), "closed with {reason:?}");
    assert!(reader.join().unwrap() == Ok(payload));
}
