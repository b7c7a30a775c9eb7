//! The edge cases of `ApiBackend` in which kernels differ most, on every backend.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use ae_testkit::{TestBackend, get_backend_name, on_every_backend};
use nix::sys::pthread::{pthread_kill, pthread_self};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use super::*;

on_every_backend!(
    both_directions_are_merged_into_one_event,
    stale_readiness_is_not_reported,
    poll_with_timeout_loses_no_event,
    mask_change_applies_to_next_poll,
    pipe_without_reader_is_ready,
    regular_file_and_dev_null_are_always_ready,
    fd_that_is_not_open_is_rejected,
    overlapping_add_registers_new_file_after_dup2,
    pending_deletion_does_not_affect_new_file_after_dup2,
    backend_works_with_small_set_size,
    local_half_close_is_not_reported_as_hangup,
    peer_close_reports_hangup_to_writer,
    peer_half_close_does_not_cause_busy_loop,
    last_deletion_and_backend_drop_release_file,
    signal_interrupts_poll_without_losing_pending_changes,
    backend_fd_reflects_readiness_after_flush,
);

fn both_directions_are_merged_into_one_event() {
    let mut backend = create_backend::<TestBackend>();
    let pairs: Vec<_> = (0..100).map(|_| create_socket_pair()).collect();
    let mut expected = Vec::new();
    for (socket, _) in &pairs {
        fill_buffer(socket);
        let fd = register_fd(&mut backend, socket, Mask::BOTH);
        expected.push((fd, Mask::BOTH));
    }
    assert_eq!(poll_events(&mut backend, Wait::No), []);

    for (_, peer) in &pairs {
        drain_input(peer);
        send_byte(peer);
    }
    assert_eq!(poll_events(&mut backend, Wait::Forever), expected);
    assert_eq!(poll_events(&mut backend, Wait::No), expected);
}

fn stale_readiness_is_not_reported() {
    let mut backend = create_backend::<TestBackend>();
    let (socket, peer) = create_socket_pair();

    send_byte(&peer);
    register_fd(&mut backend, &socket, READ);
    drain_input(&socket);
    assert_eq!(poll_events(&mut backend, Wait::No), []);

    send_byte(&peer);
    drain_input(&socket);
    assert_eq!(poll_events(&mut backend, create_timeout(5)), []);
}

fn poll_with_timeout_loses_no_event() {
    let mut backend = create_backend::<TestBackend>();
    let (socket, peer) = create_socket_pair();
    let fd = register_fd(&mut backend, &socket, READ);

    let deadline = Time::now() + Duration::from_millis(20);
    assert_eq!(poll_events(&mut backend, Wait::Until(deadline)), []);
    assert!(Time::now() >= deadline);

    send_byte(&peer);
    for _ in 0..3 {
        assert_eq!(poll_events(&mut backend, create_timeout(2000)), [(fd, READ)]);
    }
}

fn mask_change_applies_to_next_poll() {
    let mut backend = create_backend::<TestBackend>();
    let (socket, peer) = create_socket_pair();
    let fd = register_fd(&mut backend, &socket, READ);
    assert_eq!(poll_events(&mut backend, Wait::No), []);

    backend.api_change_event(fd, READ, Mask::BOTH).unwrap();
    assert_eq!(poll_events(&mut backend, Wait::No), [(fd, WRITE)]);

    backend.api_del_event(fd, Mask::BOTH, WRITE).unwrap();
    assert_eq!(poll_events(&mut backend, Wait::No), []);

    send_byte(&peer);
    assert_eq!(poll_events(&mut backend, Wait::No), [(fd, READ)]);
}

fn pipe_without_reader_is_ready() {
    let mut backend = create_backend::<TestBackend>();
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let (socket, _peer) = create_socket_pair();
    let pipe_fd = register_fd(&mut backend, &writer, WRITE);
    let socket_fd = register_fd(&mut backend, &socket, WRITE);

    for _ in 0..3 {
        let events = poll_events(&mut backend, Wait::Forever);
        let ready_fds: Vec<_> = events.iter().map(|&(fd, _)| fd).collect();
        assert!(
            ready_fds.len() == 2 && ready_fds.contains(&pipe_fd) && ready_fds.contains(&socket_fd),
            "expected fds {pipe_fd} and {socket_fd}, got {ready_fds:?}"
        );
    }

    backend.api_del_event(pipe_fd, WRITE, WRITE).unwrap();
    assert_eq!(poll_events(&mut backend, Wait::No), [(socket_fd, WRITE)]);
}

fn regular_file_and_dev_null_are_always_ready() {
    let mut file_at_eof = File::open(std::env::current_exe().unwrap()).unwrap();
    file_at_eof.seek(SeekFrom::End(0)).unwrap();

    for file in [file_at_eof, File::open("/dev/null").unwrap()] {
        let mut backend = create_backend::<TestBackend>();
        let fd = file.as_raw_fd();
        let expected = match backend.api_add_event(fd, Mask::NONE, READ).unwrap() {
            Added::Watched => vec![(fd, READ)],
            Added::AlwaysReady => vec![],
        };
        assert_eq!(poll_events(&mut backend, Wait::No), expected);
        assert_eq!(poll_events(&mut backend, Wait::No), expected);
    }
}

fn fd_that_is_not_open_is_rejected() {
    let mut backend = create_backend::<TestBackend>();

    let error = backend.api_add_event(200, Mask::NONE, Mask::BOTH).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EBADF));
    backend.api_add_event(RawFd::MAX, Mask::NONE, READ).unwrap_err();
    assert_eq!(poll_events(&mut backend, Wait::No), []);
}

fn overlapping_add_registers_new_file_after_dup2() {
    let mut backend = create_backend::<TestBackend>();
    let (old_socket, old_peer) = create_socket_pair();
    let (new_socket, new_peer) = create_socket_pair();
    let mut reused_fd = OwnedFd::from(old_socket);
    let fd = register_fd(&mut backend, &reused_fd, READ);
    assert_eq!(poll_events(&mut backend, Wait::No), []);

    nix::unistd::dup2(&new_socket, &mut reused_fd).unwrap();
    backend.api_add_event(fd, READ, READ).unwrap();
    assert_eq!(poll_events(&mut backend, Wait::No), []);
    assert_eq!((&old_peer).read(&mut [0]).unwrap(), 0);

    send_byte(&new_peer);
    assert_eq!(poll_events(&mut backend, Wait::No), [(fd, READ)]);
}

fn pending_deletion_does_not_affect_new_file_after_dup2() {
    for (retained_mask, deleted_mask) in [(READ, WRITE), (WRITE, READ)] {
        for final_mask in [retained_mask, Mask::BOTH] {
            let mut backend = create_backend::<TestBackend>();
            let (old_socket, _old_peer) = create_socket_pair();
            let (new_socket, new_peer) = create_socket_pair();
            let mut reused_fd = OwnedFd::from(old_socket);
            let fd = register_fd(&mut backend, &reused_fd, Mask::BOTH);
            backend.api_del_event(fd, Mask::BOTH, deleted_mask).unwrap();

            nix::unistd::dup2(&new_socket, &mut reused_fd).unwrap();
            backend.api_add_event(fd, retained_mask, retained_mask).unwrap();
            if final_mask != retained_mask {
                backend.api_change_event(fd, retained_mask, final_mask).unwrap();
            }

            send_byte(&new_peer);
            assert_eq!(poll_events(&mut backend, Wait::No), [(fd, final_mask)]);
        }
    }
}

fn backend_works_with_small_set_size() {
    let mut backend = TestBackend::api_create(64).unwrap();
    assert!(backend.api_fd().is_none_or(|fd| fd.as_raw_fd() >= 64));

    let (socket, _peer) = create_socket_pair();
    let fd = register_fd(&mut backend, &socket, WRITE);
    assert_eq!(poll_events(&mut backend, Wait::No), [(fd, WRITE)]);
}

fn local_half_close_is_not_reported_as_hangup() {
    let (unix_socket, unix_peer) = create_socket_pair();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let tcp_socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let _tcp_peer = listener.accept().unwrap();
    unix_socket.shutdown(Shutdown::Write).unwrap();
    tcp_socket.shutdown(Shutdown::Write).unwrap();
    // Without read interest, pending input must not appear in the event.
    send_byte(&unix_peer);

    for socket in [OwnedFd::from(unix_socket), tcp_socket.into()] {
        let mut backend = create_backend::<TestBackend>();
        let fd = register_fd(&mut backend, &socket, WRITE);
        for _ in 0..3 {
            let events = poll_events(&mut backend, Wait::No);
            // On other kernels, poll(2) may not report a half-closed socket as writable.
            let may_omit_event = !cfg!(target_os = "linux") && get_backend_name() != "kqueue";
            assert!(events == [(fd, WRITE)] || (may_omit_event && events.is_empty()), "{events:?}");
        }
    }
}

fn peer_close_reports_hangup_to_writer() {
    for should_half_close in [false, true] {
        let mut backend = create_backend::<TestBackend>();
        let (socket, peer) = create_socket_pair();
        let fd = register_fd(&mut backend, &socket, WRITE);
        if should_half_close {
            socket.shutdown(Shutdown::Write).unwrap();
        }
        poll_events(&mut backend, Wait::No);

        drop(peer);
        for _ in 0..3 {
            assert_reports_hangup(&mut backend, fd);
        }

        backend.api_del_event(fd, WRITE, WRITE).unwrap();
        assert_eq!(poll_events(&mut backend, Wait::No), []);
    }
}

fn peer_half_close_does_not_cause_busy_loop() {
    let mut backend = create_backend::<TestBackend>();
    let (socket, peer) = create_socket_pair();
    fill_buffer(&socket);
    peer.shutdown(Shutdown::Write).unwrap();
    let fd = register_fd(&mut backend, &socket, WRITE);
    assert_sleeps(&mut backend);

    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(20));
            drain_input(&peer);
        });
        assert_eq!(poll_events(&mut backend, Wait::Forever), [(fd, WRITE)]);
    });
    assert_eq!(poll_events(&mut backend, Wait::No), [(fd, WRITE)]);
    assert_eq!(poll_events(&mut backend, Wait::No), [(fd, WRITE)]);
}

fn last_deletion_and_backend_drop_release_file() {
    let mut backend = create_backend::<TestBackend>();
    let (first_socket, first_peer) = create_socket_pair();
    let (second_socket, second_peer) = create_socket_pair();
    let first_fd = register_fd(&mut backend, &first_socket, READ);
    register_fd(&mut backend, &second_socket, READ);
    assert_eq!(poll_events(&mut backend, Wait::No), []);

    backend.api_del_event(first_fd, READ, READ).unwrap();
    drop(first_socket);
    assert_eq!((&first_peer).read(&mut [0]).unwrap(), 0);

    drop(backend);
    drop(second_socket);
    assert_eq!((&second_peer).read(&mut [0]).unwrap(), 0);
}

fn signal_interrupts_poll_without_losing_pending_changes() {
    extern "C" fn ignore_signal(_: libc::c_int) {}
    let handler = SigHandler::Handler(ignore_signal);
    let action = SigAction::new(handler, SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler does nothing.
    unsafe { sigaction(Signal::SIGUSR1, &action) }.unwrap();

    let mut backend = create_backend::<TestBackend>();
    let (socket, peer) = create_socket_pair();
    fill_buffer(&socket);
    let fd = register_fd(&mut backend, &socket, WRITE);
    backend.api_change_event(fd, WRITE, Mask::BOTH).unwrap();

    let polling_thread = pthread_self() as usize;
    let has_poll_returned = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !has_poll_returned.load(Ordering::SeqCst) {
                thread::sleep(Duration::from_millis(10));
                pthread_kill(polling_thread as _, Signal::SIGUSR1).unwrap();
            }
        });
        let fired = poll_once(&mut backend, Wait::Forever);
        has_poll_returned.store(true, Ordering::SeqCst);
        assert!(fired.is_empty());
    });

    send_byte(&peer);
    assert_eq!(poll_events(&mut backend, Wait::No), [(fd, READ)]);
}

fn backend_fd_reflects_readiness_after_flush() {
    let mut backend = create_backend::<TestBackend>();
    let (socket, peer) = create_socket_pair();
    if backend.api_fd().is_none() {
        assert_eq!(get_backend_name(), "select");
        return;
    }
    let is_readable_after_flush = |backend: &mut TestBackend| {
        let mut fired = FiredQueue::default();
        backend.api_flush(&mut fired).unwrap();
        assert!(fired.is_empty());
        is_backend_fd_readable(backend)
    };

    fill_buffer(&socket);
    let fd = register_fd(&mut backend, &socket, WRITE);
    assert!(!is_readable_after_flush(&mut backend));
    backend.api_change_event(fd, WRITE, Mask::BOTH).unwrap();
    assert!(!is_readable_after_flush(&mut backend));

    send_byte(&peer);
    assert!(is_backend_fd_readable(&backend));
    assert_eq!(poll_events(&mut backend, Wait::No), [(fd, READ)]);
    assert!(is_readable_after_flush(&mut backend));

    backend.api_del_event(fd, Mask::BOTH, READ).unwrap();
    assert!(!is_readable_after_flush(&mut backend));
}
