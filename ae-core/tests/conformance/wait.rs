//! The `wait` function, which uses no loop and therefore no backend.

use ae_core::wait;

use crate::support::*;

#[test]
fn wait_returns_ready_subset_of_requested_directions() {
    let (socket, peer) = create_socket_pair();
    assert_eq!(wait(&socket, RW, Duration::ZERO).unwrap(), W);

    send_byte(&peer);
    assert_eq!(wait(&socket, R, Duration::MAX).unwrap(), R);
    assert_eq!(wait(&socket, RW, None).unwrap(), RW);
}

#[test]
fn signals_do_not_shorten_timeout() {
    let (socket, _peer) = create_socket_pair();
    let start = Instant::now();

    assert_eq!(run_with_interrupts(|| wait(&socket, R, ms(30))).unwrap(), Mask::NONE);
    assert!(start.elapsed() >= ms(30));
}

#[test]
fn hangup_is_reported_as_ready() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(writer);
    assert_eq!(wait(&reader, R, None).unwrap().directions(), R);
}
