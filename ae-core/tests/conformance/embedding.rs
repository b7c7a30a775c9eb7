//! Embedding the loop in a host event loop.

use std::io::Read;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::support::*;

/// The flags that a host loop passes to `process_events`.
const HOST_FLAGS: Flags = NO_WAIT.difference(Flags::CALL_BEFORE_SLEEP);

fn prepare_sleep(el: &mut Loop) -> Option<Duration> {
    el.prepare_sleep(&mut Log::new()).unwrap()
}

/// Returns whether the loop's fd becomes readable within `timeout`, or `None` if it has no fd.
fn is_poll_fd_readable(el: &Loop, timeout: Duration) -> Option<bool> {
    let fd = el.poll_fd()?;
    Some(ae_core::wait(fd, R, timeout).unwrap() == R)
}

fn prepare_sleep_runs_hooks_and_returns_timeout() {
    let mut el = create_paused_loop();
    assert_eq!(el.poll_fd().is_none(), get_backend_name() == "select");
    assert_eq!(prepare_sleep(&mut el), None);

    el.set_before_sleep(log_call("before"));
    el.defer(|el, _| {
        el.create_time_event(HOUR, log_timer("never"));
    });
    let mut log = Log::new();
    assert_eq!(el.prepare_sleep(&mut log).unwrap(), Some(HOUR));
    assert_eq!(log, ["before"]);

    el.defer(|el, _| el.defer(log_call("chained")));
    assert_eq!(prepare_sleep(&mut el), Some(Duration::ZERO));

    el.handle().wake();
    assert_eq!(prepare_sleep(&mut el), Some(Duration::ZERO));
}

fn poll_fd_reflects_pending_changes_and_wakeups() {
    let (socket, _peer) = create_socket_pair();
    let mut el = create_loop();
    let id = el.create_file_event(socket, R, log_event("a")).unwrap();
    let handle = el.handle();
    prepare_sleep(&mut el);
    assert_ne!(is_poll_fd_readable(&el, Duration::ZERO), Some(true));

    el.set_file_events(id, RW).unwrap();
    for _ in 0..2 {
        assert_eq!(prepare_sleep(&mut el), None);
        assert_ne!(is_poll_fd_readable(&el, HOUR), Some(false));
        assert_eq!(run_iteration_with(&mut el, HOST_FLAGS), ["a:W"]);
    }

    el.set_file_events(id, R).unwrap();
    assert_eq!(prepare_sleep(&mut el), None);
    handle.post(log_call("posted")).unwrap();
    assert_ne!(is_poll_fd_readable(&el, HOUR), Some(false));
    assert_eq!(run_iteration_with(&mut el, HOST_FLAGS), ["posted"]);

    // A kqueue fd stays readable until a poll detects that no filter is ready, which costs the host
    // loop one extra iteration.
    if matches!(get_backend_name(), "kqueue" | "kqueue_model_freebsd" | "kqueue_model_netbsd") {
        assert_eq!(run_iteration_with(&mut el, HOST_FLAGS), EMPTY_LOG);
    }
    prepare_sleep(&mut el);
    assert_ne!(is_poll_fd_readable(&el, Duration::ZERO), Some(true));
}

fn loop_runs_inside_tokio() {
    let (socket, peer) = create_socket_pair();
    let mut el = create_loop();
    el.create_file_event(socket, R, |_, log, mut event| {
        if event.io.read(&mut [0]).is_ok() {
            log.push("byte".into());
        }
    })
    .unwrap();
    el.create_time_event(ms(3), log_timer("timer"));
    let handle = el.handle();

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let _task = runtime.spawn(async move {
        tokio::time::sleep(ms(6)).await;
        for _ in 0..3 {
            send_byte(&peer);
        }
        tokio::time::sleep(ms(3)).await;
        handle.post(log_call("posted")).unwrap();
        std::future::pending::<()>().await;
    });

    let mut log = Log::new();
    runtime.block_on(async {
        let async_fd = el.poll_fd().map(|fd| {
            // SAFETY: the loop keeps `fd` open, and outlives this async block.
            unsafe { AsyncFd::register_with_interest(fd.as_raw_fd(), Interest::READABLE) }.unwrap()
        });

        while log.len() < 5 {
            let timeout = el.prepare_sleep(&mut log).unwrap().unwrap_or(HOUR);
            let readiness = match &async_fd {
                Some(async_fd) => tokio::time::timeout(timeout, async_fd.readable()).await.ok(),
                None => {
                    tokio::time::sleep(timeout.min(ms(1))).await;
                    None
                }
            };

            let event_count = el.process_events(&mut log, HOST_FLAGS).unwrap();
            if event_count == 0
                && let Some(readiness) = readiness
            {
                readiness.unwrap().clear_ready();
            }
        }
    });
    assert_eq!(sort_log(log), ["byte", "byte", "byte", "posted", "timer"]);
}

on_every_backend!(
    prepare_sleep_runs_hooks_and_returns_timeout,
    poll_fd_reflects_pending_changes_and_wakeups,
    loop_runs_inside_tokio,
);
