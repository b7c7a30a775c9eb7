//! The kqueue tests that need a model: call counts, timeouts, dialects, and the model itself.

use std::os::fd::{AsFd, FromRawFd};
use std::os::unix::net::UnixListener;

use ae_kqueue::{Event, Kernel};
use ae_testkit::TestBackend;
use ae_testkit::model::{
    Dialect, FreeBsd, Kqueue, KqueueModel, Libkqueue, MacOs, take_expired_timeout_sum,
    take_system_call_count,
};
use nix::errno::Errno;

use super::*;

on_listed_backends!(
    [kqueue_model_macos, kqueue_model_freebsd, kqueue_model_netbsd]:
    changes_are_batched_into_poll_call,
    poll_expires_within_one_millisecond_of_deadline
);

on_listed_backends!([kqueue_model_netbsd]: socket_registered_before_listen_must_be_reregistered);
// This test creates a libkqueue model itself, and uses the macro only for process isolation.
on_listed_backends!([kqueue_model_macos]: event_returned_with_failed_change_is_not_an_error);

fn changes_are_batched_into_poll_call() {
    let mut backend = create_backend::<TestBackend>();
    let pairs: Vec<_> = (0..50).map(|_| create_socket_pair()).collect();
    let fds: Vec<_> =
        pairs.iter().map(|(socket, _)| register_fd(&mut backend, socket, READ)).collect();
    assert_eq!(take_system_call_count(), 50);

    for &fd in &fds {
        backend.api_change_event(fd, READ, Mask::BOTH).unwrap();
    }
    backend.api_del_event(fds[0], Mask::BOTH, WRITE).unwrap();
    assert_eq!(poll_events(&mut backend, Wait::Forever).len(), 49);
    assert_eq!(take_system_call_count(), 1);

    backend.api_del_event(fds[1], Mask::BOTH, Mask::BOTH).unwrap();
    assert_eq!(take_system_call_count(), 1);
}

fn event_returned_with_failed_change_is_not_an_error() {
    let mut backend = create_backend::<Kqueue<Libkqueue>>();
    let (closed_socket, _closed_peer) = create_socket_pair();
    let (open_socket, mut open_peer) = create_socket_pair();
    let closed_fd = register_fd(&mut backend, &closed_socket, READ);
    let open_fd = register_fd(&mut backend, &open_socket, READ);

    open_peer.write_all(b"12345").unwrap();
    drop(closed_socket);
    backend.api_change_event(closed_fd, READ, Mask::BOTH).unwrap();

    let fired = poll_once(&mut backend, Wait::Forever);
    assert_eq!(fired.failures, [ae_backend::Failure { fd: closed_fd, errno: libc::EBADF }]);
    assert_eq!(fired.ready, [ae_backend::Fired { fd: open_fd, mask: READ }]);
}

fn socket_registered_before_listen_must_be_reregistered() {
    let mut backend = create_backend::<TestBackend>();
    // An address that contains only the family requests an unused abstract name (autobind).
    // SAFETY: the new socket has no other owner, and the length passed is the size of `family`.
    let socket = unsafe {
        let fd = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM, 0);
        let family = libc::AF_UNIX as libc::sa_family_t;
        assert_eq!(libc::bind(fd, (&raw const family).cast(), size_of_val(&family) as _), 0);
        UnixListener::from_raw_fd(fd)
    };
    let fd = register_fd(&mut backend, &socket, READ);

    // SAFETY: the call takes no pointer.
    assert_eq!(unsafe { libc::listen(fd, 1) }, 0);
    let _client = UnixStream::connect_addr(&socket.local_addr().unwrap()).unwrap();
    assert_eq!(poll_events(&mut backend, Wait::No), []);

    backend.api_del_event(fd, READ, READ).unwrap();
    register_fd(&mut backend, &socket, READ);
    assert_eq!(poll_events(&mut backend, Wait::No), [(fd, READ)]);
}

fn poll_expires_within_one_millisecond_of_deadline() {
    let mut backend = create_backend::<TestBackend>();
    for delay in [5, 12, 40, 200, 500].map(Duration::from_millis) {
        let deadline = Time::now() + delay;
        assert_eq!(poll_events(&mut backend, Wait::Until(deadline)), []);
        assert!(Time::now() >= deadline);

        // Scheduling delays only shorten the later timeouts, so load cannot increase the sum.
        let timeout_sum = take_expired_timeout_sum();
        assert!(
            timeout_sum <= delay + Duration::from_millis(1),
            "slept for {timeout_sum:?} with a delay of {delay:?}"
        );

        let call_count = take_system_call_count();
        assert!(call_count <= 3, "{call_count} kevent calls for a delay of {delay:?}");
    }
}

/// Adds the write filter to three fds, with capacity for one result. If `has_invalid_fds` is set,
/// the first two fds are invalid. Returns the result of the call and the number of filters added.
fn add_filters_with_one_result_slot<D: Dialect>(
    flags: u32,
    has_invalid_fds: bool,
) -> (nix::Result<()>, usize) {
    const INVALID_FD: usize = 1 << 30;

    let mut model = KqueueModel::<D>::default();
    let queue = model.kqueue().unwrap();
    let pairs = [create_socket_pair(), create_socket_pair(), create_socket_pair()];
    let mut changes = pairs.each_ref().map(|(socket, _)| Event {
        ident: socket.as_raw_fd() as usize,
        filter: D::FILTERS[1],
        flags,
        ..Event::default()
    });
    if has_invalid_fds {
        changes[0].ident = INVALID_FD;
        changes[1].ident = INVALID_FD;
    }
    let result = model.kevent(queue.as_fd(), &changes, &mut Vec::new(), 1, None);

    let mut events = Vec::new();
    model.kevent(queue.as_fd(), &[], &mut events, 8, Some(Duration::ZERO)).unwrap();
    (result, events.len())
}

#[test]
fn model_skips_changes_when_result_list_is_full() {
    let receipt_flags = Event::ADD | Event::RECEIPT;
    assert_eq!(add_filters_with_one_result_slot::<FreeBsd>(receipt_flags, false), (Ok(()), 2));
    assert_eq!(add_filters_with_one_result_slot::<MacOs>(receipt_flags, false), (Ok(()), 3));
    assert_eq!(add_filters_with_one_result_slot::<MacOs>(Event::ADD, true), (Err(Errno::EBADF), 0));
}

#[test]
fn freebsd_model_overruns_timeout_proportionally() {
    let mut model = KqueueModel::<FreeBsd>::default();
    let queue = model.kqueue().unwrap();
    let timeout = Duration::from_millis(25);
    let expected = Duration::from_millis(27);

    let start = Time::now();
    model.kevent(queue.as_fd(), &[], &mut Vec::new(), 1, Some(timeout)).unwrap();
    assert!(Time::now() - start >= expected);
    assert_eq!(take_expired_timeout_sum(), expected);
}
