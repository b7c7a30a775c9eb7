//! Metrics.

use crate::support::*;

fn counters_are_recorded_by_default_and_durations_are_not() {
    let (socket, _peer) = create_ready_pair();
    let mut el = create_loop();
    el.create_file_event(socket, RW, log_event("a")).unwrap();
    el.create_file_event(create_socket_pair().0, Mask::NONE, log_event("paused")).unwrap();
    el.create_time_event(Duration::ZERO, log_timer("due"));
    el.create_time_event(HOUR, log_timer("pending"));
    for _ in 0..3 {
        run_iteration(&mut el);
    }

    let metrics = el.metrics();
    assert_eq!((metrics.turns, metrics.file_events, metrics.timers_fired), (3, 3, 1));
    assert_eq!((metrics.files, metrics.timers), (2, 1));
    let duration_sum = metrics.asleep + metrics.busy + metrics.longest_turn + metrics.timer_lag;
    assert_eq!(duration_sum, Duration::ZERO);

    el.reset_metrics();
    assert_eq!((el.metrics().turns, el.metrics().files), (0, 2));
}

fn timing_separates_poll_time_from_busy_time_and_excludes_time_between_iterations() {
    let mut el = create_loop();
    el.set_timing(true);
    el.create_time_event(Duration::ZERO, |el, _, _| {
        std::thread::sleep(ms(5));
        run_iteration(el);
        std::thread::sleep(ms(10));
        Rearm::NoMore
    });

    let mut total_iteration_time = Duration::ZERO;
    for _ in 0..2 {
        let start = Instant::now();
        run_iteration_with(&mut el, Flags::FULL_TURN);
        total_iteration_time += start.elapsed();

        std::thread::sleep(ms(10));
        // The timer is armed immediately before the poll, so nearly all of its delay is poll time.
        el.defer(|el, _| {
            el.create_time_event(ms(50), log_timer("later"));
        });
    }

    let metrics = el.metrics();
    assert!(metrics.busy >= ms(15));
    assert!(metrics.longest_turn >= ms(10));
    assert!(metrics.longest_turn <= metrics.busy - ms(5));
    assert!(metrics.asleep > Duration::ZERO);
    assert!(metrics.asleep + metrics.busy >= ms(65));
    assert!(metrics.asleep + metrics.busy <= total_iteration_time);
}

fn timer_lag_is_measured_from_deadline() {
    let mut el = create_paused_loop();
    el.set_timing(true);
    el.create_time_event(ms(3), log_timer("a"));
    el.create_time_event(ms(8), log_timer("b"));

    el.advance_time(ms(10));
    run_iteration(&mut el);
    assert_eq!((el.metrics().timer_lag, el.metrics().longest_timer_lag), (ms(9), ms(7)));
}

on_every_backend!(
    counters_are_recorded_by_default_and_durations_are_not,
    timing_separates_poll_time_from_busy_time_and_excludes_time_between_iterations,
    timer_lag_is_measured_from_deadline,
);
