//! Busy polling.

use std::io::Read;

use crate::support::*;

fn idle_loop_sleeps_without_busy_polling() {
    let mut el = create_loop();
    el.set_busy_poll(Duration::from_micros(200));
    let start = Instant::now();
    let initial_cpu_time = get_cpu_time();

    el.create_time_event(ms(200), log_timer("due"));
    assert_eq!(run_iteration_with(&mut el, Flags::FULL_TURN), ["due"]);

    assert!(start.elapsed() >= ms(200));
    assert!(get_cpu_time() - initial_cpu_time < ms(100));
    assert_eq!(take_call_counts().sleeps, 1);
}

fn busy_polling_starts_with_traffic_and_stops_when_idle() {
    let (socket, peer) = create_socket_pair();
    let mut el = create_loop();
    el.create_file_event(socket, R, |_, log, mut event| {
        let byte_count = event.io.read(&mut [0]).unwrap();
        log.push(byte_count.to_string());
    })
    .unwrap();
    // With this limit, every event arrives within the busy-poll window, even on a slow machine.
    el.set_busy_poll(HOUR);

    let count_sleeps_for_byte = |el: &mut Loop| {
        send_byte(&peer);
        take_call_counts();
        assert_eq!(run_iteration_with(el, Flags::FULL_TURN), ["1"]);
        take_call_counts().sleeps
    };
    assert_eq!([count_sleeps_for_byte(&mut el), count_sleeps_for_byte(&mut el)], [1, 0]);

    // A busy-polling loop also receives posts from other threads.
    let handle = el.handle();
    let post_thread = std::thread::spawn(move || handle.post(log_call("posted")).unwrap());
    assert_eq!(run_iteration_with(&mut el, Flags::FULL_TURN), ["posted"]);
    post_thread.join().unwrap();
    assert_eq!(take_call_counts().sleeps, 0);

    assert_sleeps(&mut el);
    assert_eq!([count_sleeps_for_byte(&mut el), count_sleeps_for_byte(&mut el)], [1, 0]);

    el.set_busy_poll(Duration::ZERO);
    assert_eq!([count_sleeps_for_byte(&mut el), count_sleeps_for_byte(&mut el)], [1, 1]);
}

fn timers_never_fire_early_with_any_busy_poll_limit() {
    for limit in [Duration::from_nanos(1), ms(1), Duration::MAX] {
        let mut el = create_loop();
        el.set_busy_poll(limit);

        for (flags, micros) in [
            (Flags::FULL_TURN, 0),
            (Flags::FULL_TURN, 50),
            (Flags::FULL_TURN, 900),
            (Flags::TIME_EVENTS, 900),
        ] {
            let start = Instant::now();
            let delay = Duration::from_micros(micros);
            el.create_time_event(delay, log_timer("due"));
            assert_eq!(run_iteration_with(&mut el, flags), ["due"]);
            assert!(start.elapsed() >= delay);
        }
    }
}

on_every_backend!(
    idle_loop_sleeps_without_busy_polling,
    busy_polling_starts_with_traffic_and_stops_when_idle,
    timers_never_fire_early_with_any_busy_poll_limit,
);
