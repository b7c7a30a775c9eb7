//! Virtual time.

use std::io::Read;

use crate::support::*;

fn idle_loop_advances_to_deadline_without_sleeping_and_io_has_priority() {
    let (socket, peer) = create_socket_pair();
    let mut el = create_loop();
    el.use_virtual_time(Advance::WhenIdle);
    let start = el.now();
    let timeout_id = el.create_time_event(HOUR, log_timer("timed out"));
    el.create_file_event(socket, R, move |el, log, mut event| {
        event.io.read_exact(&mut [0]).unwrap();
        log.push(format!("data after {:?}", el.now() - start));
        el.reset_time_event(timeout_id, HOUR);
    })
    .unwrap();
    el.create_time_event(HOUR / 2, move |_, _, _| {
        send_byte(&peer);
        Rearm::After(Duration::MAX)
    });

    assert_eq!(wait_for_events(&mut el), ["data after 1800s"]);
    assert_eq!(run_iteration(&mut el), EMPTY_LOG);
    assert_eq!(
        el.now() - start,
        HOUR / 2,
        "an iteration with DONT_WAIT must not advance the clock"
    );

    assert_eq!(run_iteration_with(&mut el, Flags::TIME_EVENTS), ["timed out"]);
    assert_eq!(el.now() - start, HOUR * 3 / 2);
    assert_eq!(take_call_counts().sleeps, 0);
}

fn pending_post_runs_before_clock_advances() {
    let mut el = create_loop();
    el.use_virtual_time(Advance::WhenIdle);
    el.create_time_event(HOUR, log_timer("timer"));
    el.handle().post(log_call("posted")).unwrap();

    assert_eq!(run_iteration_with(&mut el, Flags::FULL_TURN), ["posted"]);
    assert_eq!(run_iteration_with(&mut el, Flags::FULL_TURN), ["timer"]);
}

fn manual_clock_advances_only_through_advance_time() {
    let mut el = create_loop();
    el.advance_time(HOUR * 24 * 365);
    el.create_time_event(ms(1), log_timer("timer"));

    let handle = el.handle();
    let stop_thread = std::thread::spawn(move || {
        std::thread::sleep(ms(10));
        handle.stop();
    });
    assert_eq!(run_until_stopped(&mut el), EMPTY_LOG);
    stop_thread.join().unwrap();

    el.advance_time(ms(1) - Duration::from_nanos(1));
    assert_eq!(run_iteration(&mut el), EMPTY_LOG);

    el.advance_time(Duration::from_nanos(1));
    assert_eq!(run_iteration_with(&mut el, Flags::FULL_TURN), ["timer"]);
}

fn maximum_deadline_is_never_reached() {
    let mut el = create_paused_loop();
    el.create_time_event(Duration::MAX, log_timer("never"));
    el.create_time_event(HOUR, log_and_rearm("last", Rearm::Every(HOUR)));

    el.advance_time(Duration::MAX);
    assert_eq!(run_iteration(&mut el), ["last"]);
    assert_eq!(run_iteration(&mut el), EMPTY_LOG);
    assert_eq!((el.next_deadline(), el.metrics().timers), (None, 2));
}

on_every_backend!(
    idle_loop_advances_to_deadline_without_sleeping_and_io_has_priority,
    pending_post_runs_before_clock_advances,
    manual_clock_advances_only_through_advance_time,
    maximum_deadline_is_never_reached,
);
