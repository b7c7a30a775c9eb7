//! The kqueue backend after a failed change and after a fork, on the native kernel or on its models.

use ae_testkit::TestBackend;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use super::*;

#[cfg(target_os = "linux")]
on_listed_backends!(
    [kqueue_model_macos, kqueue_model_freebsd, kqueue_model_netbsd]:
    failed_change_does_not_affect_other_changes,
    forked_child_does_not_close_reused_kqueue_fd
);

#[cfg(not(target_os = "linux"))]
on_listed_backends!(
    [kqueue]:
    failed_change_does_not_affect_other_changes,
    forked_child_does_not_close_reused_kqueue_fd
);

fn failed_change_does_not_affect_other_changes() {
    for should_flush in [false, true] {
        let mut backend = create_backend::<TestBackend>();
        let (add_socket, _add_peer) = create_socket_pair();
        let (delete_socket, _delete_peer) = create_socket_pair();
        let (open_socket, _open_peer) = create_socket_pair();
        let add_fd = register_fd(&mut backend, &add_socket, READ);
        let delete_fd = register_fd(&mut backend, &delete_socket, Mask::BOTH);
        let open_fd = register_fd(&mut backend, &open_socket, READ);

        drop(add_socket);
        drop(delete_socket);
        backend.api_change_event(add_fd, READ, Mask::BOTH).unwrap();
        backend.api_del_event(delete_fd, Mask::BOTH, WRITE).unwrap();
        backend.api_change_event(open_fd, READ, Mask::BOTH).unwrap();

        let mut fired = FiredQueue::default();
        if should_flush {
            backend.api_flush(&mut fired).unwrap();
        } else {
            fired = poll_once(&mut backend, Wait::Forever);
        }

        let failures: Vec<_> =
            fired.failures.iter().map(|failure| (failure.fd, failure.errno)).collect();
        assert_eq!(failures, [(add_fd, libc::EBADF), (delete_fd, libc::EBADF)]);
        assert_eq!(fired.ready.len(), usize::from(!should_flush));
        assert_eq!(poll_events(&mut backend, Wait::No), [(open_fd, WRITE)]);
    }
}

fn forked_child_does_not_close_reused_kqueue_fd() {
    let mut backend = create_backend::<TestBackend>();
    let (socket, _peer) = create_socket_pair();
    let fd = register_fd(&mut backend, &socket, WRITE);
    let kqueue_fd = backend.api_fd().unwrap().as_raw_fd();

    // SAFETY: the process's only other thread is the test harness, which waits and holds no lock.
    match unsafe { fork() }.unwrap() {
        ForkResult::Child => {
            // A child does not inherit the kqueue, so the duplicate reuses its fd number.
            let duplicate = socket.try_clone().unwrap();
            backend.api_disown();
            drop(backend);

            let is_still_open =
                duplicate.as_raw_fd() == kqueue_fd && duplicate.local_addr().is_ok();
            // SAFETY: the call takes no pointer.
            unsafe { libc::_exit(i32::from(!is_still_open)) }
        }
        ForkResult::Parent { child } => {
            assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));
        }
    }
    assert_eq!(poll_events(&mut backend, Wait::No), [(fd, WRITE)]);
}
