//! Timers and their finalizers.

use std::cell::OnceCell;
use std::rc::Rc;
use std::thread;

use crate::support::*;

fn timer_fires_after_one_sleep_and_never_early() {
    let mut el = create_loop();
    for micros in [0, 1, 250, 999, 1000, 1500, 20_300, 260_000] {
        let start = Instant::now();
        let delay = Duration::from_micros(micros);
        el.create_time_event(delay, log_timer("due"));
        assert_eq!(run_iteration_with(&mut el, Flags::FULL_TURN), ["due"]);
        assert!(start.elapsed() >= delay);
    }
}

fn cancelled_or_postponed_timer_does_not_wake_loop() {
    let (socket, peer) = create_socket_pair();
    let mut el = create_loop();
    let file_id = el.create_file_event(socket, R, log_event("a")).unwrap();
    let cancelled_id = el.create_time_event(ms(20), log_timer("cancelled"));
    let postponed_id = el.create_time_event(ms(21), log_timer("postponed"));

    // Input interrupts a poll whose kernel timeout was set for these two timers.
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(ms(2));
            send_byte(&peer);
        });
        run_iteration_with(&mut el, Flags::FULL_TURN);
    });

    el.close_file(file_id);
    el.delete_time_event(cancelled_id);
    el.reset_time_event(postponed_id, HOUR);
    el.create_time_event(ms(40), log_timer("later"));
    assert_eq!(run_iteration_with(&mut el, Flags::FULL_TURN), ["later"]);
}

fn delay_is_measured_from_arming_even_in_slow_callback() {
    let mut el = create_loop_with_state::<Option<Instant>>();
    let mut call_count = 0;
    el.create_time_event(Duration::ZERO, move |el, last_arm_time, _| {
        assert!(last_arm_time.is_none_or(|arm_time| arm_time.elapsed() >= ms(10)));

        // Caches the loop's time, which is stale after the sleep.
        _ = el.now();
        thread::sleep(ms(15));
        let arm_time = Instant::now();
        *last_arm_time = Some(arm_time);

        call_count += 1;
        if call_count == 1 {
            return Rearm::After(ms(10));
        }
        el.create_time_event(ms(10), move |el, _, _| {
            assert!(arm_time.elapsed() >= ms(10));
            el.stop();
            Rearm::NoMore
        });
        Rearm::NoMore
    });

    el.run(&mut None).unwrap();
    assert_eq!(el.metrics().timers_fired, 3);
}

fn very_long_delays_saturate_and_do_not_affect_other_timers() {
    for long_delay in [
        Duration::MAX,
        Duration::from_secs(u64::MAX / 1_000_000_000),
        Duration::from_secs(1 << 33),
        HOUR * 24 * 400,
    ] {
        let mut el = create_loop();
        let id = el.create_time_event(long_delay, log_timer("long"));
        el.create_time_event(Duration::ZERO, log_and_rearm("after", Rearm::After(long_delay)));
        el.create_time_event(Duration::ZERO, log_and_rearm("every", Rearm::Every(long_delay)));
        assert_eq!(run_iteration(&mut el), ["after", "every"]);
        assert_sleeps(&mut el);
        assert!(el.reset_time_event(id, long_delay));

        // The kernel must accept the resulting poll timeout.
        let handle = el.handle();
        let stop_thread = thread::spawn(move || {
            thread::sleep(ms(5));
            handle.stop();
        });
        assert_eq!(run_until_stopped(&mut el), EMPTY_LOG);
        stop_thread.join().unwrap();
        assert_eq!(el.metrics().timers, 3);
    }
}

fn signals_do_not_change_deadline() {
    for flags in [Flags::FULL_TURN, Flags::TIME_EVENTS] {
        let mut el = create_loop();
        let start = Instant::now();
        el.create_time_event(ms(40), log_timer("due"));
        let deadline = el.next_deadline();

        run_with_interrupts(|| {
            while run_iteration_with(&mut el, flags).is_empty() {
                assert_eq!(el.next_deadline(), deadline);
            }
        });
        assert!(start.elapsed() >= ms(40));
    }
}

fn timer_rearmed_with_zero_delay_runs_once_per_iteration() {
    for rearm in [Rearm::After(Duration::ZERO), Rearm::Every(Duration::ZERO)] {
        let (socket, _peer) = create_ready_pair();
        let mut el = create_paused_loop();
        el.create_file_event(socket, R, log_event("file")).unwrap();
        el.create_time_event(Duration::ZERO, log_and_rearm("timer", rearm));

        for _ in 0..3 {
            assert_eq!(run_iteration_with(&mut el, Flags::FULL_TURN), ["file:R", "timer"]);
        }
    }
}

fn timer_created_during_iteration_runs_in_next_iteration() {
    let (socket, _peer) = create_ready_pair();
    let mut el = create_paused_loop();
    el.create_file_event(socket, R, |el, _, event| {
        el.create_time_event_at(Time::from_nanos(0), log_timer("from a file"));
        el.close_file(event.id);
    })
    .unwrap();
    el.create_time_event(Duration::ZERO, |el, _, _| {
        el.create_time_event(Duration::ZERO, log_timer("from a timer"));
        Rearm::NoMore
    });

    assert_eq!(run_iteration(&mut el), EMPTY_LOG);
    assert_eq!(run_iteration(&mut el), ["from a file", "from a timer"]);
}

fn due_timers_are_ordered_by_deadline_then_by_creation() {
    let mut el = create_paused_loop();
    let deleted_id = el.create_time_event(ms(1), log_timer("deleted"));
    el.create_time_event(ms(3), log_timer("c"));
    el.create_time_event(ms(2), log_timer("a"));
    // The deletion frees the first slot, which the last timer reuses.
    el.delete_time_event(deleted_id);
    el.create_time_event(ms(2), log_timer("b"));

    el.advance_time(ms(3));
    assert_eq!(run_iteration(&mut el), ["a", "b", "c"]);
}

fn due_timer_can_be_cancelled_or_postponed_by_earlier_timer() {
    let mut el = create_paused_loop();
    let cancelled_id = el.create_time_event(ms(2), log_timer("cancelled"));
    let postponed_id = el.create_time_event(ms(2), log_timer("postponed"));
    let disarmed_id = el.create_time_event(ms(2), log_timer("never"));
    el.create_time_event(ms(1), move |el, _, _| {
        assert!(el.delete_time_event(cancelled_id));
        assert!(el.reset_time_event(postponed_id, ms(1)));
        assert!(el.reset_time_event(disarmed_id, Duration::MAX));
        assert_eq!(el.next_deadline(), Some(el.now() + ms(1)));
        Rearm::NoMore
    });

    el.advance_time(ms(2));
    assert_eq!(run_iteration(&mut el), EMPTY_LOG);

    el.advance_time(ms(1));
    assert_eq!(run_iteration(&mut el), ["postponed"]);
}

fn periodic_timer_preserves_phase_and_skips_missed_ticks() {
    let mut el = create_paused_loop();
    let start = el.now();
    el.create_time_event(ms(10), log_and_rearm("tick", Rearm::Every(ms(10))));

    for (advance_millis, next_deadline_millis) in [(13, 20), (7, 30), (45, 70), (15, 90)] {
        el.advance_time(ms(advance_millis));
        assert_eq!(run_iteration(&mut el), ["tick"]);
        assert_eq!(el.next_deadline(), Some(start + ms(next_deadline_millis)));
    }
}

fn reset_in_handler_overrides_returned_rearm() {
    for rearm in [Rearm::NoMore, Rearm::After(HOUR)] {
        let mut el = create_paused_loop();
        el.create_time_event(Duration::ZERO, move |el, _, id| {
            assert!(el.reset_time_event(id, ms(5)));
            rearm
        });

        run_iteration(&mut el);
        assert_eq!(el.next_deadline(), Some(el.now() + ms(5)));
    }
}

fn stale_id_and_id_of_another_loop_have_no_effect() {
    let mut el = create_paused_loop();
    let mut other_loop = create_paused_loop();
    let other_loop_id = other_loop.create_time_event(HOUR, log_timer("other loop"));
    assert!(!el.delete_time_event(other_loop_id));

    let stale_id = el.create_time_event(Duration::ZERO, log_timer("stale"));
    run_iteration(&mut el);
    el.create_time_event(Duration::ZERO, log_timer("successor"));

    for id in [stale_id, other_loop_id] {
        assert!(!el.delete_time_event(id));
        assert!(!el.reset_time_event(id, HOUR));
        assert!(!el.set_time_finalizer(id, |_| unreachable!()));
    }
    assert_eq!(run_iteration(&mut el), ["successor"]);
}

fn finalizer_runs_before_next_sleep_and_never_during_deletion() {
    let finalizer_count = Counter::default();
    let mut el = create_loop();
    let expiring_id = el.create_time_event(Duration::ZERO, log_timer("due"));
    assert!(el.set_time_finalizer(expiring_id, finalizer_count.create_finalizer()));
    assert_eq!(run_iteration(&mut el), ["due"]);
    assert_eq!(finalizer_count.get(), 1);

    let deleted_id = el.create_time_event(HOUR, log_timer("deleted"));
    el.set_time_finalizer(deleted_id, |_| unreachable!("a replaced finalizer must not run"));
    el.set_time_finalizer(deleted_id, finalizer_count.create_finalizer());
    assert!(el.delete_time_event(deleted_id));
    assert!(!el.delete_time_event(deleted_id));
    assert_eq!(finalizer_count.get(), 1);

    let shared_count = finalizer_count.clone();
    el.set_after_sleep(move |_, _| assert_eq!(shared_count.get(), 2));
    assert_sleeps(&mut el);

    // The loop does not block with a finalizer pending, even if the last hook deleted the timer.
    let hook_deleted_id = el.create_time_event(HOUR, log_timer("deleted by hook"));
    el.set_time_finalizer(hook_deleted_id, finalizer_count.create_finalizer());
    el.add_before_sleep(move |el, _| {
        el.delete_time_event(hook_deleted_id);
    });
    run_iteration_with(&mut el, Flags::FULL_TURN);
    assert_eq!(finalizer_count.get(), 3);
}

fn deletion_in_handler_overrides_returned_period() {
    let finalizer_count = Counter::default();
    let count_in_handler = finalizer_count.clone();
    let count_in_finalizer = finalizer_count.clone();
    let mut el = create_paused_loop();
    let id = el.create_time_event(Duration::ZERO, move |el, log, id| {
        assert!(el.reset_time_event(id, ms(1)));
        assert!(el.delete_time_event(id));
        assert!(!el.delete_time_event(id));
        assert!(!el.reset_time_event(id, ms(1)));

        run_iteration(el);
        assert_eq!(count_in_handler.get(), 0);
        log.push("last".into());
        Rearm::Every(ms(1))
    });
    el.set_time_finalizer(id, move |el| {
        count_in_finalizer.increment();
        el.create_time_event(Duration::ZERO, log_timer("from the finalizer"));
    });
    assert_eq!(run_iteration(&mut el), ["last"]);

    el.advance_time(HOUR);
    assert_eq!(run_iteration(&mut el), ["from the finalizer"]);
    assert_eq!((finalizer_count.get(), el.metrics().timers), (1, 0));
}

fn dropping_loop_runs_each_finalizer_once_with_usable_loop() {
    let finalizer_count = Counter::default();
    let mut el = create_loop();
    for should_delete in [false, true] {
        let id = el.create_time_event(HOUR, log_timer("never"));
        let shared_count = finalizer_count.clone();
        el.set_time_finalizer(id, move |el| {
            shared_count.increment();

            let (socket, _peer) = create_ready_pair();
            let file_id = el.create_file_event(socket, R, log_event("a")).unwrap();
            assert_eq!(run_iteration(el).last().unwrap(), "a:R");
            el.close_file(file_id);

            let new_id = el.create_time_event(HOUR, log_timer("never"));
            assert!(el.set_time_finalizer(new_id, |_| {
                unreachable!("a finalizer set during drop must not run, or drop might never return")
            }));
        });
        if should_delete {
            el.delete_time_event(id);
        }
    }

    drop(el);
    assert_eq!(finalizer_count.get(), 2);
}

fn closures_of_any_size_are_dropped_once_with_their_timer() {
    fn create_timer<const PADDING: usize>(
        el: &mut Loop,
        drop_count: &Counter,
        delay: Duration,
    ) -> TimerId {
        let captured = (drop_count.create_drop_tracker(), [7u8; PADDING]);
        el.create_time_event(delay, move |_, _, _| {
            let (_, padding) = &captured;
            assert_eq!(*padding, [7; PADDING]);
            Rearm::NoMore
        })
    }

    let drop_count = Counter::default();
    let mut el = create_paused_loop();
    let mut create_small_and_large_timer = |delay| {
        let small_id = create_timer::<1>(&mut el, &drop_count, delay);
        let large_id = create_timer::<100>(&mut el, &drop_count, delay);
        [small_id, large_id]
    };
    let deleted_ids = create_small_and_large_timer(HOUR);
    let _due_ids = create_small_and_large_timer(Duration::ZERO);
    let _pending_ids = create_small_and_large_timer(HOUR);

    for id in deleted_ids {
        assert!(el.delete_time_event(id));
    }
    assert_eq!(drop_count.get(), 2);

    run_iteration(&mut el);
    assert_eq!(drop_count.get(), 4);

    drop(el);
    assert_eq!(drop_count.get(), 6);
}

fn now_is_constant_within_iteration_and_advances_between_iterations() {
    let mut el = create_loop_with_state::<Vec<Time>>();
    el.create_time_event(ms(1), |el, timestamps, _| {
        let now = el.now();
        thread::sleep(ms(1));
        assert_eq!(el.now(), now);

        timestamps.push(now);
        if timestamps.len() == 2 {
            el.stop();
        }
        Rearm::After(Duration::ZERO)
    });

    let mut timestamps = Vec::new();
    el.run(&mut timestamps).unwrap();
    assert!(timestamps[1] - timestamps[0] >= ms(1));
    assert!(el.now() - timestamps[1] >= ms(1));
}

fn due_timer_with_small_closure_can_be_deleted_or_given_finalizer() {
    let finalizer_count = Counter::default();
    let mut el = create_paused_loop();
    let deleted_id =
        el.create_time_event(ms(2), |_, _, _| unreachable!("a deleted timer must not run"));
    let retained_id = el.create_time_event(ms(2), |_, log, _| {
        log.push("retained".into());
        Rearm::NoMore
    });
    let shared_count = finalizer_count.clone();
    el.create_time_event(ms(1), move |el, _, _| {
        assert!(el.delete_time_event(deleted_id));
        assert!(el.set_time_finalizer(retained_id, shared_count.create_finalizer()));
        Rearm::NoMore
    });

    el.advance_time(ms(2));
    assert_eq!(run_iteration(&mut el), ["retained"]);
    assert_eq!(finalizer_count.get(), 1);
}

fn timers_exceeding_cache_size_fire_in_order() {
    let mut el = create_loop_with_state::<Vec<u64>>();
    el.use_virtual_time(Advance::Manually);
    for index in 0..10_000 {
        let delay_millis = index * 7919 % 10_000;
        el.create_time_event(ms(delay_millis), move |_, fired_delays, _| {
            fired_delays.push(delay_millis);
            Rearm::NoMore
        });
    }

    el.advance_time(HOUR);
    let mut fired_delays = Vec::new();
    el.process_events(&mut fired_delays, NO_WAIT).unwrap();
    assert!(fired_delays.into_iter().eq(0..10_000));
}

fn one_shot_timer_consumes_its_captures_and_can_be_reset_or_deleted_until_it_fires() {
    let mut el = create_paused_loop();
    let drop_count = Counter::default();

    let message = String::from("moved");
    let id_cell = Rc::new(OnceCell::new());
    let shared_id_cell = Rc::clone(&id_cell);
    let postponed_id = el.call_after(ms(1), move |el, log| {
        assert!(!el.reset_time_event(*shared_id_cell.get().unwrap(), ms(1)));
        log.push(message);
    });
    id_cell.set(postponed_id).unwrap();

    let drop_tracker = drop_count.create_drop_tracker();
    let deleted_id = el.call_at(el.now(), move |_, _| drop(drop_tracker));
    assert!(el.reset_time_event(postponed_id, ms(2)));
    assert!(el.delete_time_event(deleted_id));

    el.advance_time(ms(1));
    assert_eq!(run_iteration(&mut el), EMPTY_LOG);
    assert_eq!(drop_count.get(), 1);

    el.advance_time(ms(1));
    assert_eq!(run_iteration(&mut el), ["moved"]);
    assert_eq!(el.metrics().timers, 0);
}

on_every_backend!(
    timer_fires_after_one_sleep_and_never_early,
    cancelled_or_postponed_timer_does_not_wake_loop,
    delay_is_measured_from_arming_even_in_slow_callback,
    very_long_delays_saturate_and_do_not_affect_other_timers,
    signals_do_not_change_deadline,
    timer_rearmed_with_zero_delay_runs_once_per_iteration,
    timer_created_during_iteration_runs_in_next_iteration,
    due_timers_are_ordered_by_deadline_then_by_creation,
    due_timer_can_be_cancelled_or_postponed_by_earlier_timer,
    periodic_timer_preserves_phase_and_skips_missed_ticks,
    reset_in_handler_overrides_returned_rearm,
    stale_id_and_id_of_another_loop_have_no_effect,
    finalizer_runs_before_next_sleep_and_never_during_deletion,
    deletion_in_handler_overrides_returned_period,
    dropping_loop_runs_each_finalizer_once_with_usable_loop,
    closures_of_any_size_are_dropped_once_with_their_timer,
    now_is_constant_within_iteration_and_advances_between_iterations,
    due_timer_with_small_closure_can_be_deleted_or_given_finalizer,
    timers_exceeding_cache_size_fire_in_order,
    one_shot_timer_consumes_its_captures_and_can_be_reset_or_deleted_until_it_fires,
);
