//! The set size, and the loop's internal fds.

use crate::support::*;

fn fd_equal_to_set_size_is_rejected_and_returned() {
    let (socket, _peer) = create_ready_pair();
    let socket = duplicate_fd(socket, 100);
    let mut el = Loop::with_backend(100).unwrap();
    let register_error = el.create_file_event(socket, R, log_event("a")).unwrap_err();
    assert_eq!(register_error.to_string(), "fd 100 does not fit set size 100");
    assert_eq!(el.metrics().files, 0);

    el.resize_set_size(101).unwrap();
    assert_eq!(el.set_size(), 101);
    el.create_file_event(register_error.io, R, log_event("a")).unwrap();
    assert_eq!(run_iteration(&mut el), ["a:R"]);
}

fn shrinking_below_registered_fd_fails() {
    let (socket, _peer) = create_ready_pair();
    let mut el = Loop::with_backend(1000).unwrap();
    let id = el.create_file_event(duplicate_fd(&socket, 150), Mask::NONE, log_event("a")).unwrap();

    let error = std::io::Error::from(el.resize_set_size(150).unwrap_err());
    assert_eq!(error.to_string(), "cannot shrink the set size to 150 while fd 150 is registered");
    assert_eq!(error.kind(), std::io::ErrorKind::InvalidInput);
    assert!(matches!(el.resize_set_size(20), Err(Error::ShrinkBelowFd { fd: 150, set_size: 20 })));
    assert_eq!(el.set_size(), 1000);

    el.resize_set_size(1000).unwrap();
    el.resize_set_size(151).unwrap();
    el.set_file_events(id, R).unwrap();
    assert_eq!(run_iteration(&mut el), ["a:R"]);

    el.close_file(id);
    el.resize_set_size(0).unwrap();
}

fn timers_and_posts_work_with_set_size_zero() {
    let mut el = Loop::with_backend(0).unwrap();
    let register_error =
        el.create_file_event(create_socket_pair().0, R, log_event("a")).unwrap_err();
    assert!(matches!(register_error.error, Error::FdOutOfRange { set_size: 0, .. }));
    assert_sleeps(&mut el);

    el.handle().post(log_call("posted")).unwrap();
    assert_eq!(wait_for_events(&mut el), ["posted"]);
}

fn very_large_set_sizes_are_not_preallocated() {
    for set_size in [i32::MAX as usize, usize::MAX / 2, usize::MAX] {
        let (socket, _peer) = create_ready_pair();
        let mut el = Loop::with_backend(set_size).unwrap();
        el.create_file_event(socket, R, log_event("a")).unwrap();

        el.resize_set_size(set_size - 1).unwrap();
        assert_eq!(run_iteration(&mut el), ["a:R"]);
    }
}

fn callback_can_grow_or_shrink_set_size() {
    let mut el = Loop::with_backend(1000).unwrap();
    let mut peers = Vec::new();
    for set_size in [1_000_000, 100, 5000, 120] {
        let (socket, peer) = create_ready_pair();
        peers.push(peer);
        el.create_file_event(socket, R, move |el, log: &mut Log, _| {
            el.resize_set_size(set_size).unwrap();
            log.push(set_size.to_string());
        })
        .unwrap();
    }

    for _ in 0..2 {
        assert_eq!(sort_log(run_iteration(&mut el)), ["100", "1000000", "120", "5000"]);
    }
}

fn internal_fds_are_above_small_set_size_and_close_on_exec() {
    let initial_fds = list_open_fds();
    let el = Loop::<()>::with_backend(34).unwrap();

    let internal_fds: Vec<_> =
        list_open_fds().into_iter().filter(|fd| !initial_fds.contains(fd)).collect();
    assert!(!internal_fds.is_empty());
    for fd in internal_fds {
        assert!(fd >= 34, "internal fd {fd} is below the set size of 34");
        // SAFETY: the call takes no pointer.
        assert_eq!(unsafe { libc::fcntl(fd, libc::F_GETFD) }, libc::FD_CLOEXEC);
    }

    drop(el);
    assert_eq!(list_open_fds(), initial_fds);
}

fn high_fd_works_or_is_rejected_with_backend_limit() {
    let (socket, _peer) = create_ready_pair();
    let mut el = create_loop();
    let high_fd = 5000.min(ae_testkit::get_fd_limit() - 1);
    let backend_limit = ae_testkit::get_backend_fd_limit(get_backend_name());
    let exceeds_backend_limit = backend_limit.is_some_and(|limit| high_fd >= limit);

    match el.create_file_event(duplicate_fd(&socket, high_fd as i32), RW, log_event("high")) {
        Ok(_) => {
            assert_eq!(run_iteration(&mut el), ["high:RW"]);
            assert!(!exceeds_backend_limit);
        }
        Err(error) => {
            assert!(exceeds_backend_limit);
            assert!(error.to_string().contains("select supports only fds below"));
        }
    }
}

on_every_backend!(
    fd_equal_to_set_size_is_rejected_and_returned,
    shrinking_below_registered_fd_fails,
    timers_and_posts_work_with_set_size_zero,
    very_large_set_sizes_are_not_preallocated,
    callback_can_grow_or_shrink_set_size,
    internal_fds_are_above_small_set_size_and_close_on_exec,
    high_fd_works_or_is_rejected_with_backend_limit,
);
