//! Failing backend calls and system calls.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, RawFd};

use crate::support::*;

fn log_error_or_event(_: &mut Loop, log: &mut Log, event: FileEvent<'_, UnixStream>) {
    let entry = match event.watch_error() {
        Some(error) if event.ready.contains(Mask::ERROR) => format!("{:?}", error.kind()),
        _ => format_event("a", event.ready),
    };
    log.push(entry);
}

fn failed_creation_or_resize_reports_its_cause() {
    fail_next_call(BackendCall::Create, libc::ENOMEM);
    let error = Loop::<()>::with_backend(10).unwrap_err();
    assert!(error.to_string().starts_with("cannot create the test backend: "), "{error}");

    let mut el = Loop::<()>::with_backend(10).unwrap();
    fail_next_call(BackendCall::Resize, libc::ENOMEM);
    el.resize_set_size(10).unwrap();
    assert_eq!(el.resize_set_size(20).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(el.set_size(), 10);
}

fn failed_first_registration_returns_error_and_changes_no_state() {
    let (socket, _peer) = create_ready_pair();
    let mut el = create_loop();
    fail_next_call(BackendCall::Add, libc::ENOSPC);
    let register_error = el.create_file_event(socket, R, log_event("a")).unwrap_err();
    assert_eq!(register_error.error.raw_os_error(), Some(libc::ENOSPC));
    let expected_prefix = format!("cannot watch fd {}: ", register_error.io.as_raw_fd());
    assert!(register_error.to_string().starts_with(&expected_prefix));

    let id = el.create_file_event(register_error.io, Mask::NONE, log_event("a")).unwrap();
    fail_next_call(BackendCall::Add, libc::ENOSPC);
    el.add_file_event(id, R, log_event("rejected")).unwrap_err();
    assert_eq!(el.get_file_events(id), Mask::NONE);
    el.set_file_events(id, R).unwrap();

    fail_next_call(BackendCall::Add, libc::ENOSPC);
    el.add_reentrant_file_event(id, RW, log_event("rejected")).unwrap_err();
    assert_eq!(run_iteration(&mut el), ["a:R"]);
}

fn failed_deferred_change_clears_mask_and_notifies_handler() {
    for (old_mask, new_mask, failing_call) in [
        (R, RW, BackendCall::Add),
        (RW, R, BackendCall::Delete),
        (R, W, BackendCall::Add),
        (R, W, BackendCall::Delete),
    ] {
        let (socket, _peer) = create_ready_pair();
        let mut el = create_loop();
        let id = el.create_file_event(socket, old_mask, log_error_or_event).unwrap();
        el.set_file_events(id, new_mask).unwrap();

        fail_next_call(failing_call, libc::ENOMEM);
        let mut log = Log::new();
        assert_eq!(el.process_events(&mut log, Flags::FULL_TURN).unwrap(), 1);
        assert_eq!(log, ["OutOfMemory"]);
        assert_eq!(el.get_file_events(id), Mask::NONE);
        assert_sleeps(&mut el);

        el.set_file_events(id, new_mask).unwrap();
        assert_eq!(run_iteration(&mut el), [format_event("a", new_mask)]);
    }
}

fn failure_is_dispatched_to_handler_of_direction_in_mask() {
    let (socket, _peer) = create_ready_pair();
    let mut el = create_loop();
    let id = el.create_file_event(socket, R, log_event("read")).unwrap();
    el.add_file_event(id, W, log_event("write")).unwrap();

    for (mask, expected) in [(W, "write:W"), (RW, "read:RW")] {
        el.set_file_events(id, mask).unwrap();
        fail_next_call(BackendCall::Add, libc::ENOMEM);
        assert_eq!(el.prepare_sleep(&mut Log::new()).unwrap(), Some(Duration::ZERO));
        assert_eq!(run_iteration_with(&mut el, Flags::FILE_EVENTS), [expected]);
    }
}

fn second_failure_does_not_reenter_running_handler() {
    let (socket, _peer) = create_socket_pair();
    let mut el = create_loop();
    let id = el
        .create_file_event(socket, R, |el, log, event| {
            assert_sleeps(el);
            log_error_or_event(el, log, event);
        })
        .unwrap();

    for _ in 0..2 {
        el.set_file_events(id, RW).unwrap();
        fail_next_call(BackendCall::Add, libc::ENOMEM);
        el.prepare_sleep(&mut Log::new()).unwrap();
    }
    assert_eq!(run_iteration(&mut el), ["OutOfMemory"; 2]);
}

fn poll_error_is_returned_after_after_sleep_hook() {
    let (socket, _peer) = create_ready_pair();
    let mut el = create_loop();
    el.create_file_event(socket, R, log_event("file")).unwrap();
    el.create_time_event(Duration::ZERO, log_timer("timer"));
    el.set_after_sleep(log_call("after"));

    fail_next_call(BackendCall::Poll, libc::ENOMEM);
    let mut log = Log::new();
    assert_eq!(el.run(&mut log).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(log, ["after"]);

    assert_eq!(run_iteration(&mut el), ["after", "file:R", "timer"]);
}

fn externally_closed_fd_does_not_cause_busy_loop() {
    struct UnownedFd(RawFd);

    impl AsFd for UnownedFd {
        fn as_fd(&self) -> BorrowedFd<'_> {
            // SAFETY: the loop calls `as_fd` only at registration, while the fd is open.
            unsafe { BorrowedFd::borrow_raw(self.0) }
        }
    }

    let (socket, _peer) = create_socket_pair();
    let mut el = create_loop();
    let id = el
        .create_file_event(UnownedFd(socket.as_raw_fd()), R, |_, _, event| {
            assert!(event.watch_error().is_some());
        })
        .unwrap();

    drop(socket);
    run_iteration(&mut el);
    assert_sleeps(&mut el);
    assert!(el.close_file(id));

    let register_error = el.create_file_event(UnownedFd(-7), R, log_event("negative")).unwrap_err();
    assert!(matches!(register_error.error, Error::FdOutOfRange { fd: -7, .. }));
}

fn timers_mask_changes_and_wakeups_work_when_fds_are_exhausted() {
    let (socket, _peer) = create_ready_pair();
    let mut el = create_loop();
    let id = el.create_file_event(socket, R, log_event("a")).unwrap();
    let _open_files = exhaust_fds();
    assert_eq!(Loop::<()>::with_backend(10).unwrap_err().raw_os_error(), Some(libc::EMFILE));

    el.set_file_events(id, Mask::NONE).unwrap();
    assert_sleeps(&mut el);

    let handle = el.handle();
    let stop_thread = std::thread::spawn(move || {
        std::thread::sleep(ms(5));
        handle.stop();
    });
    assert_eq!(run_until_stopped(&mut el), EMPTY_LOG);
    stop_thread.join().unwrap();

    el.set_file_events(id, R).unwrap();
    assert_eq!(wait_for_events(&mut el), ["a:R"]);
}

fn errno_is_accessible_after_conversion_to_io_error() {
    fail_next_call(BackendCall::Create, libc::EMFILE);
    let error = io::Error::from(Loop::<()>::with_backend(10).unwrap_err());

    let source = std::error::Error::source(&error).unwrap().downcast_ref::<io::Error>().unwrap();
    assert_eq!(source.raw_os_error(), Some(libc::EMFILE));
    assert_eq!(ae_core::raw_os_error(&error), Some(libc::EMFILE));
    assert!(error.to_string().starts_with("cannot create the test backend: "), "{error}");
}

on_every_backend!(
    failed_creation_or_resize_reports_its_cause,
    failed_first_registration_returns_error_and_changes_no_state,
    failed_deferred_change_clears_mask_and_notifies_handler,
    failure_is_dispatched_to_handler_of_direction_in_mask,
    second_failure_does_not_reenter_running_handler,
    poll_error_is_returned_after_after_sleep_hook,
    externally_closed_fd_does_not_cause_busy_loop,
    timers_mask_changes_and_wakeups_work_when_fds_are_exhausted,
    errno_is_accessible_after_conversion_to_io_error,
);
