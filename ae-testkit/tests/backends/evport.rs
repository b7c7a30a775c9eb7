//! The event port backend's system call count, quota usage, and handling of closed fds.

use ae_testkit::TestBackend;
use ae_testkit::model::{set_port_quota, take_system_call_count};

use super::*;

on_listed_backends!(
    [evport_model]:
    event_costs_one_association,
    deletion_releases_quota,
    failed_association_is_reported_once
);

fn event_costs_one_association() {
    let mut backend = create_backend::<TestBackend>();
    let (socket, peer) = create_socket_pair();
    let fd = register_fd(&mut backend, &socket, WRITE);
    assert_eq!(poll_events(&mut backend, Wait::No), [(fd, WRITE)]);

    take_system_call_count();
    backend.api_change_event(fd, WRITE, Mask::BOTH).unwrap();
    backend.api_del_event(fd, Mask::BOTH, WRITE).unwrap();
    assert_eq!(poll_events(&mut backend, Wait::No), []);
    assert_eq!(take_system_call_count(), 2);

    backend.api_change_event(fd, READ, Mask::BOTH).unwrap();
    backend.api_del_event(fd, Mask::BOTH, WRITE).unwrap();
    send_byte(&peer);
    assert_eq!(poll_events(&mut backend, Wait::No), [(fd, READ)]);
    assert_eq!(take_system_call_count(), 1);
}

fn deletion_releases_quota() {
    set_port_quota(1);
    let mut backend = create_backend::<TestBackend>();
    let (socket, peer) = create_socket_pair();
    let fd = register_fd(&mut backend, &socket, WRITE);
    assert_eq!(poll_events(&mut backend, Wait::No), [(fd, WRITE)]);

    let error = backend.api_add_event(peer.as_raw_fd(), Mask::NONE, WRITE).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EAGAIN));

    backend.api_del_event(fd, WRITE, WRITE).unwrap();
    let peer_fd = register_fd(&mut backend, &peer, WRITE);
    assert_eq!(poll_events(&mut backend, Wait::No), [(peer_fd, WRITE)]);
}

fn failed_association_is_reported_once() {
    let mut backend = create_backend::<TestBackend>();
    let (socket, _peer) = create_socket_pair();
    let fd = register_fd(&mut backend, &socket, WRITE);
    assert_eq!(poll_events(&mut backend, Wait::No), [(fd, WRITE)]);

    drop(socket);
    let expected = ae_backend::Failure { fd, errno: libc::EBADF };
    assert_eq!(poll_once(&mut backend, Wait::Forever).failures, [expected]);
    assert_eq!(poll_events(&mut backend, Wait::No), []);
}
