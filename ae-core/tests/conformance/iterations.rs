//! Iteration flags, hooks, deferred calls, `run` and `stop`.

use std::cell::Cell;
use std::rc::Rc;

use crate::support::*;

/// Creates a loop with a ready file, a timer that is always due, and both hooks. Returns the loop
/// and the file's peer.
fn create_loaded_loop() -> (Loop, UnixStream) {
    let (socket, peer) = create_ready_pair();
    let mut el = create_loop();
    el.create_file_event(socket, R, log_event("file")).unwrap();
    el.create_time_event(Duration::ZERO, log_and_rearm("timer", Rearm::After(Duration::ZERO)));
    el.set_before_sleep(log_call("before"));
    el.set_after_sleep(log_call("after"));
    (el, peer)
}

fn each_flag_combination_runs_only_selected_stages() {
    let stages = [
        (Flags::CALL_BEFORE_SLEEP, "before"),
        (Flags::CALL_AFTER_SLEEP, "after"),
        (Flags::FILE_EVENTS, "file:R"),
        (Flags::TIME_EVENTS, "timer"),
    ];
    let (mut el, _peer) = create_loaded_loop();

    for flags in (0..32).map(Flags::from_bits_retain) {
        let mut expected = Vec::new();
        for (stage_flag, log_entry) in stages {
            if flags.intersects(Flags::ALL_EVENTS) && flags.contains(stage_flag) {
                expected.push(log_entry);
            }
        }

        let mut log = Log::new();
        let event_count = el.process_events(&mut log, flags).unwrap();
        assert_eq!(log, expected, "flags = {flags:?}");
        assert_eq!(event_count, (flags & Flags::ALL_EVENTS).iter().count());
    }
}

fn file_only_iteration_returns_immediately_without_watched_fds() {
    let (socket, _peer) = create_ready_pair();
    let flags = Flags::FULL_TURN - Flags::TIME_EVENTS;
    let mut el = create_loop();
    el.set_before_sleep(log_call("before"));
    assert_eq!(run_iteration_with(&mut el, flags), EMPTY_LOG);

    let id = el.create_file_event(socket, R, log_event("a")).unwrap();
    assert_eq!(run_iteration_with(&mut el, flags), ["before", "a:R"]);

    el.set_file_events(id, Mask::BARRIER).unwrap();
    assert_eq!(run_iteration_with(&mut el, flags), EMPTY_LOG);

    el.set_file_events(id, W).unwrap();
    assert_eq!(run_iteration_with(&mut el, flags), ["before", "a:W"]);

    el.close_file(id);
    assert_eq!(run_iteration_with(&mut el, flags), EMPTY_LOG);
}

fn timer_only_iteration_waits_for_timer_despite_ready_fd() {
    let (socket, _peer) = create_ready_pair();
    let mut el = create_loop();
    el.create_file_event(socket, R, log_event("file")).unwrap();
    el.create_time_event(ms(20), log_timer("timer"));

    assert_eq!(run_iteration_with(&mut el, Flags::TIME_EVENTS), ["timer"]);
    assert_eq!(run_iteration_with(&mut el, Flags::TIME_EVENTS | Flags::DONT_WAIT), EMPTY_LOG);
    assert_eq!(take_call_counts().polls, 0);
}

fn dont_wait_prevents_sleep_in_every_iteration() {
    let mut el = create_loop();
    el.create_time_event(HOUR, log_timer("never"));
    assert_eq!(run_iteration(&mut el), EMPTY_LOG);

    el.set_dont_wait(true);
    assert_eq!(run_iteration_with(&mut el, Flags::FULL_TURN), EMPTY_LOG);
    assert_eq!(take_call_counts().sleeps, 0);

    el.set_dont_wait(false);
    assert_sleeps(&mut el);
}

fn changes_in_before_sleep_hook_apply_to_same_iteration() {
    let mut el = create_loop();
    el.set_before_sleep(|el, _| {
        el.create_time_event(ms(2), log_timer("added"));
    });
    assert_eq!(run_iteration_with(&mut el, Flags::FULL_TURN), ["added"]);

    el.set_before_sleep(|el, _| el.stop());
    el.set_after_sleep(log_call("after"));
    assert_eq!(run_until_stopped(&mut el), ["after"]);

    el.set_before_sleep(|el, _| el.set_dont_wait(true));
    assert_eq!(run_iteration_with(&mut el, Flags::FULL_TURN), ["after"]);
}

fn stop_completes_current_iteration_and_run_clears_stop_flag() {
    let (mut el, _peer) = create_loaded_loop();
    el.stop();
    el.set_after_sleep(|el, _| el.stop());

    for _ in 0..2 {
        assert_eq!(run_until_stopped(&mut el), ["before", "file:R", "timer"]);
    }
}

fn earlier_stop_does_not_prevent_sleep() {
    let mut el = create_loop();
    el.stop();
    assert_sleeps(&mut el);
}

fn hook_can_replace_or_clear_itself() {
    let mut el = create_loop();
    el.set_before_sleep(|el, log| {
        el.set_before_sleep(|el, log| {
            el.clear_before_sleep();
            log.push("second".into());
        });
        log.push("first".into());
    });
    el.set_after_sleep(|el, log| {
        el.clear_after_sleep();
        log.push("after".into());
    });

    assert_eq!(run_iteration(&mut el), ["first", "after"]);
    assert_eq!(run_iteration(&mut el), ["second"]);
    assert_eq!(run_iteration(&mut el), EMPTY_LOG);
}

fn deferred_calls_and_added_hooks_run_after_main_hook() {
    let mut el = create_loop();
    let first_hook_id = el.add_before_sleep(log_call("library 1"));
    el.add_before_sleep(log_call("library 2"));
    el.defer(log_call("deferred 1"));
    el.set_before_sleep(|el, log| {
        el.defer(log_call("deferred 2"));
        log.push("program".into());
    });
    let expected = ["program", "deferred 1", "deferred 2", "library 1", "library 2"];
    assert_eq!(run_iteration(&mut el), expected);

    assert!(el.remove_before_sleep(first_hook_id));
    assert!(!el.remove_before_sleep(first_hook_id));
    assert_eq!(run_iteration(&mut el), ["program", "deferred 2", "library 2"]);

    el.defer(log_call("without hooks"));
    let log = run_iteration_with(&mut el, Flags::ALL_EVENTS | Flags::DONT_WAIT);
    assert_eq!(log, ["without hooks"]);
}

fn added_hook_can_add_and_remove_hooks() {
    let mut el = create_loop();
    let ids_to_remove = Rc::new(Cell::new(Vec::new()));
    let shared_ids = Rc::clone(&ids_to_remove);
    let remover_id = el.add_before_sleep(move |el, log| {
        for id in shared_ids.take() {
            assert!(el.remove_before_sleep(id));
        }
        el.add_before_sleep(log_call("added"));
        log.push("remover".into());
    });
    let removed_id = el.add_before_sleep(log_call("removed"));
    ids_to_remove.set(vec![remover_id, removed_id]);
    el.add_before_sleep(log_call("retained"));

    assert_eq!(run_iteration(&mut el), ["remover", "retained"]);
    assert_eq!(run_iteration(&mut el), ["retained", "added"]);
}

fn chain_of_deferred_calls_neither_sleeps_nor_starves_files() {
    fn log_and_defer_again(el: &mut Loop, log: &mut Log) {
        log.push("step".into());
        el.defer(log_and_defer_again);
    }

    let (socket, peer) = create_socket_pair();
    let mut el = create_loop();
    el.create_file_event(socket, R, log_event("file")).unwrap();
    el.defer(log_and_defer_again);
    assert_eq!(run_iteration_with(&mut el, Flags::FULL_TURN), ["step"]);

    send_byte(&peer);
    assert_eq!(run_iteration_with(&mut el, Flags::FULL_TURN), ["step", "file:R"]);
}

fn state_can_contain_non_static_references() {
    let mut call_count = 0;
    let mut el = create_loop_with_state::<&mut u32>();
    el.defer(|el, call_count| {
        **call_count += 1;
        el.stop();
    });

    el.run(&mut &mut call_count).unwrap();
    drop(el);
    assert_eq!(call_count, 1);
}

fn file_only_iteration_runs_deferred_calls_and_does_not_block_without_fds() {
    let mut el = create_loop();
    for flags in [Flags::FILE_EVENTS, Flags::FILE_EVENTS | Flags::DONT_WAIT] {
        el.defer(log_call("deferred"));
        assert_eq!(run_iteration_with(&mut el, Flags::DONT_WAIT), EMPTY_LOG);
        assert_eq!(run_iteration_with(&mut el, flags), ["deferred"]);
    }
}

fn stages_run_in_fixed_order() {
    let (socket, _peer) = create_ready_pair();
    let mut el = create_loop();
    el.create_file_event(socket, R, log_event("file")).unwrap();
    el.call_after(ms(0), log_call("timer"));
    el.handle().post(log_call("posted")).unwrap();
    el.defer_to(Stage::AfterEvents, log_call("after events"));
    el.defer(log_call("deferred"));
    el.defer_to(Stage::Output, log_call("output"));
    el.set_before_sleep(log_call("hook"));

    let expected = ["hook", "output", "deferred", "file:R", "posted", "after events", "timer"];
    assert_eq!(run_iteration(&mut el), expected);
}

fn output_stage_follows_hook_when_run_returns_and_in_host_loop() {
    let mut el = create_loop();
    el.set_before_sleep(log_call("hook"));
    el.defer(|el, _| {
        el.defer_to(Stage::Output, log_call("output"));
        el.stop();
    });
    assert_eq!(run_until_stopped(&mut el), ["hook", "hook", "output"]);

    el.defer_to(Stage::Output, log_call("output"));
    assert_eq!(
        run_iteration_with(&mut el, Flags::ALL_EVENTS),
        ["output"],
        "the iteration must run the pending output call without sleeping"
    );

    el.prepare_sleep(&mut Log::new()).unwrap();
    el.defer_to(Stage::Output, log_call("output"));
    let mut log = run_iteration_with(&mut el, Flags::ALL_EVENTS | Flags::DONT_WAIT);
    el.prepare_sleep(&mut log).unwrap();
    assert_eq!(log, ["hook", "output"]);
}

on_every_backend!(
    each_flag_combination_runs_only_selected_stages,
    file_only_iteration_returns_immediately_without_watched_fds,
    timer_only_iteration_waits_for_timer_despite_ready_fd,
    dont_wait_prevents_sleep_in_every_iteration,
    changes_in_before_sleep_hook_apply_to_same_iteration,
    stop_completes_current_iteration_and_run_clears_stop_flag,
    earlier_stop_does_not_prevent_sleep,
    hook_can_replace_or_clear_itself,
    deferred_calls_and_added_hooks_run_after_main_hook,
    added_hook_can_add_and_remove_hooks,
    chain_of_deferred_calls_neither_sleeps_nor_starves_files,
    state_can_contain_non_static_references,
    file_only_iteration_runs_deferred_calls_and_does_not_block_without_fds,
    stages_run_in_fixed_order,
    output_stage_follows_hook_when_run_returns_and_in_host_loop,
);
