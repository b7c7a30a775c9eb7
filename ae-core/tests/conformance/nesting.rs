//! Nested iterations, which are run from inside callbacks.

use std::cell::Cell;
use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;

use crate::support::*;

/// Runs an iteration with `flags`, and encloses its log entries in `(` and `)`.
fn run_nested_iteration(el: &mut Loop, log: &mut Log, flags: Flags) {
    log.push("(".into());
    el.process_events(log, flags).unwrap();
    log.push(")".into());
}

fn no_event_is_lost_or_delivered_twice() {
    let mut el = create_loop();
    let mut peers = Vec::new();
    for name in ["a", "b", "c", "d"] {
        let (socket, peer) = create_ready_pair();
        peers.push(peer);
        el.create_file_event(socket, R, move |el, log, mut event| {
            event.io.read_exact(&mut [0]).unwrap();
            log.push(name.into());
            if log.len() == 1 {
                assert_eq!(el.process_events(log, NO_WAIT).unwrap(), 4);
            }
        })
        .unwrap();
    }
    el.create_time_event(Duration::ZERO, log_timer("timer"));

    assert_eq!(sort_log(run_iteration(&mut el)), ["a", "b", "c", "d", "timer"]);
    assert_sleeps(&mut el);
}

fn fd_of_running_handler_is_excluded_from_nested_poll() {
    let (socket, _peer) = create_ready_pair();
    let dev_null = File::open("/dev/null").unwrap();
    for file in [OwnedFd::from(socket), OwnedFd::from(dev_null)] {
        let mut el = create_loop();
        let id = el
            .create_file_event(file, R, |el, log, _| {
                assert_sleeps(el);
                assert_sleeps(el);
                log.push("read".into());
            })
            .unwrap();
        el.add_file_event(id, W, log_event("write")).unwrap();

        for _ in 0..2 {
            assert_eq!(run_iteration(&mut el), ["read", "write:W"]);
        }
    }
}

fn reentrant_handler_is_reentered_and_event_is_not_dispatched_twice() {
    let (socket, _peer) = create_ready_pair();
    let mut el = create_loop();
    let id = el
        .create_reentrant_file_event(socket, R, |el, log, _| {
            log.push("read".into());
            if log.len() == 1 {
                run_nested_iteration(el, log, NO_WAIT);
            }
        })
        .unwrap();
    el.add_reentrant_file_event(id, W, log_event("write")).unwrap();

    assert_eq!(run_iteration(&mut el), ["read", "(", "read", "write:W", ")"]);
}

fn binding_can_skip_events_that_it_has_dispatched() {
    let mut el = create_loop();
    let mut peers = Vec::new();
    for _ in 0..4 {
        let (socket, peer) = create_ready_pair();
        peers.push(peer);
        el.create_reentrant_file_event(socket, R, |el, log, event| {
            assert!(el.file_events_ahead().all(|pending| pending.fd != event.id.fd()));
            log.push(el.file_events_ahead().count().to_string());
            el.skip_file_events(2);
        })
        .unwrap();
    }

    assert_eq!(run_iteration(&mut el), ["3", "0"]);
}

fn non_reentrant_handler_on_reentrant_file_is_not_reentered() {
    let (socket, _peer) = create_ready_pair();
    let mut el = create_loop();
    let id = el.create_reentrant_file_event(socket, Mask::NONE, log_event("never")).unwrap();
    el.add_file_event(id, R, |el, log, _| run_nested_iteration(el, log, NO_WAIT)).unwrap();

    assert_eq!(run_iteration(&mut el), ["(", ")"]);
}

fn nested_timer_iteration_preserves_outer_batch() {
    let mut el = create_loop();
    let mut peers = Vec::new();
    for _ in 0..2 {
        let (socket, peer) = create_ready_pair();
        peers.push(peer);
        el.create_file_event(socket, R, |el, log, _| {
            run_nested_iteration(el, log, Flags::TIME_EVENTS | Flags::DONT_WAIT);
        })
        .unwrap();
    }
    el.create_time_event(Duration::ZERO, log_timer("timer"));

    assert_eq!(run_iteration(&mut el), ["(", "timer", ")", "(", ")"]);
}

fn nested_iteration_runs_other_timers_and_does_not_reenter_running_timer() {
    let mut el = create_paused_loop();
    el.create_time_event(Duration::ZERO, |el, log, id| {
        el.reset_time_event(id, Duration::ZERO);
        run_nested_iteration(el, log, Flags::FULL_TURN);
        Rearm::NoMore
    });
    el.create_time_event(Duration::ZERO, log_timer("second"));

    assert_eq!(run_iteration(&mut el), ["(", "second", ")"]);
    assert_eq!(run_iteration(&mut el), ["(", ")"], "the reset must outlive the nested iteration");
}

fn nested_iteration_in_hook_calls_hooks_according_to_its_flags() {
    let mut el = create_loop();
    let call_count = Cell::new(0);
    el.set_before_sleep(move |el, log| {
        log.push("before".into());
        call_count.update(|count| count + 1);
        if call_count.get() == 1 {
            run_nested_iteration(el, log, NO_WAIT);
            run_nested_iteration(el, log, NO_WAIT - Flags::CALL_BEFORE_SLEEP);
            run_nested_iteration(el, log, NO_WAIT - Flags::CALL_AFTER_SLEEP);
        }
    });
    el.set_after_sleep(log_call("after"));

    let expected = "before ( before after ) ( after ) ( before ) after";
    assert_eq!(run_iteration(&mut el).join(" "), expected);
}

fn stop_in_nested_run_also_stops_outer_run() {
    let mut el = create_loop();
    el.defer(|el, log| {
        el.defer(log_call("inner"));
        el.handle().stop();
        el.run(log).unwrap();
        el.create_time_event(Duration::ZERO, log_timer("last outer iteration"));
    });

    assert_eq!(run_until_stopped(&mut el), ["inner", "last outer iteration"]);
}

fn nested_file_iteration_returns_when_only_running_handler_fd_is_registered() {
    let (socket, _peer) = create_ready_pair();
    let mut el = create_loop();
    el.create_file_event(socket, R, |el, log, _| run_nested_iteration(el, log, Flags::FILE_EVENTS))
        .unwrap();

    for _ in 0..2 {
        assert_eq!(run_iteration_with(&mut el, Flags::FILE_EVENTS), ["(", ")"]);
    }
}

fn nested_file_iteration_does_not_run_due_timers() {
    let mut el = create_paused_loop();
    el.create_file_event(create_ready_pair().0, R, log_event("file")).unwrap();
    el.create_time_event(Duration::ZERO, |el, log, _| {
        run_nested_iteration(el, log, Flags::FILE_EVENTS);
        Rearm::NoMore
    });
    el.create_time_event(Duration::ZERO, log_timer("second"));

    assert_eq!(run_iteration(&mut el), ["file:R", "(", "file:R", ")", "second"]);
}

fn reset_timer_that_expires_during_nested_iteration_retains_its_deadline() {
    let mut el = create_paused_loop();
    let start = el.now();
    el.create_time_event(Duration::ZERO, move |el, _, id| {
        el.reset_time_event(id, ms(2));
        el.advance_time(ms(3));
        run_iteration(el);
        Rearm::NoMore
    });

    run_iteration(&mut el);
    assert_eq!(el.next_deadline(), Some(start + ms(2)));
}

fn nesting_beyond_limit_fails_and_loses_no_event() {
    #[derive(Default)]
    struct Counts {
        callback_count: usize,
        /// The number of callbacks whose nested iteration failed.
        error_count: usize,
    }

    fn try_nested_iteration(el: &mut Loop<Counts>, counts: &mut Counts) {
        counts.callback_count += 1;
        if let Err(error) = el.process_events(counts, NO_WAIT) {
            assert_eq!(error.to_string(), "iterations are nested more than 64 deep");
            assert!(el.run(counts).is_err());
            assert!(el.prepare_sleep(counts).is_err());
            counts.error_count += 1;
        }
    }

    let mut el = create_loop_with_state();
    for _ in 0..30_000 {
        el.create_time_event(Duration::ZERO, |el, counts, _| {
            try_nested_iteration(el, counts);
            Rearm::NoMore
        });
    }
    let mut counts = Counts::default();
    el.process_events(&mut counts, Flags::FULL_TURN).unwrap();
    assert_eq!((counts.callback_count, counts.error_count), (30_000, 30_000 - 63));

    let (socket, _peer) = create_ready_pair();
    for _ in 0..100 {
        el.create_file_event(socket.try_clone().unwrap(), R, |el, counts, event| {
            el.close_file(event.id);
            try_nested_iteration(el, counts);
        })
        .unwrap();
    }
    let mut counts = Counts::default();
    el.process_events(&mut counts, NO_WAIT).unwrap();
    assert_eq!((counts.callback_count, counts.error_count), (100, 100 - 63));
}

on_every_backend!(
    no_event_is_lost_or_delivered_twice,
    fd_of_running_handler_is_excluded_from_nested_poll,
    reentrant_handler_is_reentered_and_event_is_not_dispatched_twice,
    binding_can_skip_events_that_it_has_dispatched,
    non_reentrant_handler_on_reentrant_file_is_not_reentered,
    nested_timer_iteration_preserves_outer_batch,
    nested_iteration_runs_other_timers_and_does_not_reenter_running_timer,
    nested_iteration_in_hook_calls_hooks_according_to_its_flags,
    stop_in_nested_run_also_stops_outer_run,
    nested_file_iteration_returns_when_only_running_handler_fd_is_registered,
    nested_file_iteration_does_not_run_due_timers,
    reset_timer_that_expires_during_nested_iteration_retains_its_deadline,
    nesting_beyond_limit_fails_and_loses_no_event,
);
