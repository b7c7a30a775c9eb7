//! Using and dropping a loop in a forked child.

use std::fs::File;
use std::io::Read;

use nix::unistd::{ForkResult, fork};

use crate::support::*;

fn read_and_log(_: &mut Loop, log: &mut Log, mut event: FileEvent<'_, UnixStream>) {
    if event.io.read(&mut [0; 16]).is_ok() {
        log.push("read".into());
    }
}

/// Asserts that a file event, a timer and a post from another thread each wake the loop.
fn assert_all_event_sources_work(el: &mut Loop, peer: &UnixStream) {
    send_byte(peer);
    assert_eq!(wait_for_events(el), ["read"]);

    assert_sleeps(el);

    let handle = el.handle();
    let post_thread = std::thread::spawn(move || {
        std::thread::sleep(ms(5));
        handle.post(log_call("posted")).unwrap();
    });
    assert_eq!(wait_for_events(el), ["posted"]);
    post_thread.join().unwrap();
}

fn closing_files_and_dropping_loop_in_child_does_not_affect_parent() {
    for should_close_file in [false, true] {
        let (socket, peer) = create_socket_pair();
        let mut el = create_loop();
        let file_id = el.create_file_event(socket, R, read_and_log).unwrap();
        let timer_id = el.create_time_event(HOUR, log_timer("never"));
        el.set_time_finalizer(timer_id, move |el| {
            el.close_file(file_id);
        });
        run_iteration(&mut el);

        let mut el = Some(el);
        assert_succeeds_in_child(|| {
            let mut el = el.take().unwrap();
            if should_close_file {
                assert!(el.close_file(file_id));
            }
        });
        assert_all_event_sources_work(&mut el.unwrap(), &peer);
    }
}

fn child_gets_independent_working_loop() {
    for should_call_after_fork in [true, false] {
        let (socket, peer) = create_socket_pair();
        let mut el = create_loop();
        let socket_id = el.create_file_event(socket, R, read_and_log).unwrap();
        let dev_null = File::open("/dev/null").unwrap();
        let dev_null_id = el.create_file_event(dev_null, R, log_event("null")).unwrap();
        el.after_fork().unwrap();
        run_iteration(&mut el);

        assert_succeeds_in_child(|| {
            if should_call_after_fork {
                el.after_fork().unwrap();
            }
            assert_eq!(run_iteration(&mut el), ["null:R"]);

            el.close_file(dev_null_id);
            send_byte(&peer);
            assert_eq!(wait_for_events(&mut el), ["read"]);
            assert_sleeps(&mut el);

            // A handle wakes the child's loop through an fd that the parent does not share.
            let handle = el.handle();
            assert_eq!(el.prepare_sleep(&mut Log::new()).unwrap(), None);
            handle.post(log_call("posted")).unwrap();
            if let Some(fd) = el.poll_fd() {
                assert_eq!(ae_core::wait(fd, R, None).unwrap(), R);
            }
            el.close_file(socket_id);
        });

        el.close_file(dev_null_id);
        assert_sleeps(&mut el);
        assert_all_event_sources_work(&mut el, &peer);
    }
}

fn registration_in_child_does_not_affect_parent() {
    let (socket, _peer) = create_ready_pair();
    let mut el = create_loop();
    run_iteration(&mut el);

    assert_succeeds_in_child(|| {
        el.create_file_event(socket.try_clone().unwrap(), R, log_event("a")).unwrap();
    });
    assert_sleeps(&mut el);
}

fn child_that_finishes_iteration_does_not_consume_parent_wakeup() {
    let mut el = create_loop();
    let handle = el.handle();
    let parent_pid = std::process::id();
    el.prepare_sleep(&mut Log::new()).unwrap();
    handle.wake();

    // When this hook runs, the wake-up fd is in the batch. The child finishes the iteration first.
    el.set_after_sleep(|el, _| {
        // SAFETY: each test runs in a separate process, in which no other thread is active.
        if let ForkResult::Parent { child } = unsafe { fork() }.unwrap() {
            nix::sys::wait::waitpid(child, None).unwrap();
            el.prepare_sleep(&mut Log::new()).unwrap();
            if let Some(fd) = el.poll_fd() {
                assert_eq!(ae_core::wait(fd, R, None).unwrap(), R);
            }
        }
    });
    run_iteration(&mut el);

    if std::process::id() != parent_pid {
        // SAFETY: the child exits here, without running the parent's exit handlers.
        unsafe { libc::_exit(0) };
    }
}

on_every_backend!(
    closing_files_and_dropping_loop_in_child_does_not_affect_parent,
    child_gets_independent_working_loop,
    registration_in_child_does_not_affect_parent,
    child_that_finishes_iteration_does_not_consume_parent_wakeup,
);
