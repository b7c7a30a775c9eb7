//! Callbacks that panic, with the panic caught outside the loop.

use crate::support::*;

/// Runs one iteration, asserts that it panics, and returns what it logged before the panic.
fn run_panicking_iteration(el: &mut Loop) -> Log {
    let mut log = Log::new();
    let has_panicked = catch_injected_panic(|| {
        _ = el.process_events(&mut log, NO_WAIT);
    });
    assert!(has_panicked);
    log
}

fn handlers_that_always_panic_do_not_starve_each_other() {
    let mut el = create_loop();
    let mut peers = Vec::new();
    for name in ["a", "b", "c", "d"] {
        let (socket, peer) = create_ready_pair();
        peers.push(peer);
        el.create_file_event(socket, R, move |_, log, _| {
            log.push(name.into());
            inject_panic();
        })
        .unwrap();
    }

    let mut log = Log::new();
    for _ in 0..4 {
        log.extend(run_panicking_iteration(&mut el));
    }
    assert_eq!(sort_log(log), ["a", "b", "c", "d"]);
}

fn data_is_dropped_once_when_handler_closes_its_file_and_panics() {
    let (socket, _peer) = create_ready_pair();
    let drop_count = Counter::default();
    let mut el = create_loop();
    el.create_file_event_with(socket, drop_count.create_drop_tracker(), R, |el, _, event| {
        el.close_file(event.id);
        inject_panic();
    })
    .unwrap();
    el.create_time_event(Duration::ZERO, log_timer("timer"));

    run_panicking_iteration(&mut el);
    assert_eq!(drop_count.get(), 1);
    assert_eq!(run_iteration_with(&mut el, Flags::FULL_TURN), ["timer"]);

    drop(el);
    assert_eq!(drop_count.get(), 1);
}

fn panicking_timer_is_deleted_and_remaining_timers_run() {
    let drop_count = Counter::default();
    let finalizer_count = Counter::default();
    let mut el = create_paused_loop();
    let drop_tracker = drop_count.create_drop_tracker();
    let id = el.create_time_event(Duration::ZERO, move |el, _, id| {
        let _captured = &drop_tracker;
        el.reset_time_event(id, ms(1));
        inject_panic()
    });
    el.set_time_finalizer(id, finalizer_count.create_finalizer());
    el.create_time_event(Duration::ZERO, log_timer("next"));

    run_panicking_iteration(&mut el);
    assert_eq!(run_iteration_with(&mut el, Flags::FULL_TURN), ["next"]);
    assert_eq!((drop_count.get(), finalizer_count.get(), el.next_deadline()), (1, 1, None));
    assert!(!el.delete_time_event(id));
}

fn outer_file_is_polled_again_after_panic_in_nested_iteration() {
    let (socket, _peer) = create_ready_pair();
    let mut el = create_loop();
    let mut is_first_call = true;
    el.create_file_event(socket, R, move |el, log, _| {
        log.push("outer".into());
        if is_first_call {
            is_first_call = false;
            el.create_time_event(Duration::ZERO, |_, _, _| inject_panic());
            run_iteration(el);
        }
    })
    .unwrap();

    assert_eq!(run_panicking_iteration(&mut el), ["outer"]);
    assert_eq!(run_iteration(&mut el), ["outer"]);
}

fn calls_and_messages_queued_after_panicking_one_are_not_lost() {
    let mut el = create_loop();
    el.defer(|_, _| inject_panic());
    el.defer(log_call("deferred"));

    let handle = el.handle();
    handle.post(|_, _| inject_panic()).unwrap();
    handle.post(log_call("posted")).unwrap();

    let sender = el.channel(|_, log, message: Option<&str>| match message {
        Some(text) => log.push(text.into()),
        None => inject_panic(),
    });
    sender.send(None).unwrap();
    sender.send(Some("sent")).unwrap();

    assert_eq!(run_panicking_iteration(&mut el), EMPTY_LOG);
    assert_eq!(run_panicking_iteration(&mut el), ["deferred"]);
    assert_eq!(run_panicking_iteration(&mut el), ["posted"]);
    assert_eq!(run_iteration_with(&mut el, Flags::FULL_TURN), ["sent"]);
}

fn panicking_hook_stays_installed() {
    let (socket, _peer) = create_ready_pair();
    let mut el = create_loop();
    el.create_file_event(socket, R, log_event("file")).unwrap();
    let call_count = Counter::default();
    el.set_after_sleep(move |_, log| {
        call_count.increment();
        if call_count.get() == 1 {
            inject_panic();
        }
        log.push("after".into());
    });

    run_panicking_iteration(&mut el);
    assert_eq!(run_iteration(&mut el), ["after", "file:R"]);
}

on_every_backend!(
    handlers_that_always_panic_do_not_starve_each_other,
    data_is_dropped_once_when_handler_closes_its_file_and_panics,
    panicking_timer_is_deleted_and_remaining_timers_run,
    outer_file_is_polled_again_after_panic_in_nested_iteration,
    calls_and_messages_queued_after_panicking_one_are_not_lost,
    panicking_hook_stays_installed,
);
