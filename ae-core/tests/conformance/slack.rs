//! Timer slack, which coalesces timers into one wake-up. Each check reads the clock before and after
//! the call under test, so a slow machine cannot make it fail.

use proptest::collection::vec;

use crate::support::*;

const MINUTE: Duration = Duration::from_secs(60);

/// Returns a lower and an upper bound for the time of the loop's next wake-up. Returns `None` if no
/// wake-up is scheduled, or if it is overdue.
fn get_wakeup_bounds(el: &mut Loop) -> Option<(Time, Time)> {
    let start = Time::now();
    let timeout = el.prepare_sleep(&mut Log::new()).unwrap()?;
    if timeout.is_zero() {
        return None;
    }
    Some((start + timeout, Time::now() + timeout))
}

#[track_caller]
fn assert_wakes_at(el: &mut Loop, expected: Time) {
    match get_wakeup_bounds(el) {
        Some((lower_bound, upper_bound)) => assert!(
            (lower_bound..=upper_bound).contains(&expected),
            "expected a wake-up at {expected:?}, got {lower_bound:?}..={upper_bound:?}"
        ),
        None => assert!(expected <= Time::now()),
    }
}

fn many_timers_wake_loop_once_per_millisecond_and_none_fires_early() {
    let mut el = create_loop_with_state::<usize>();
    let start = el.now() + ms(20);
    for index in 0..4000 {
        let deadline = start + Duration::from_micros(index * 7919 % 4000 * 10);
        el.call_at(deadline, move |_, fired_count| {
            assert!(Time::now() >= deadline);
            *fired_count += 1;
        });
    }

    let mut fired_count = 0;
    while fired_count < 4000 {
        el.process_events(&mut fired_count, Flags::FULL_TURN).unwrap();
    }
    assert!(take_call_counts().polls <= 40);
}

fn wakeup_is_at_last_deadline_within_slack_and_exact_for_single_timer() {
    let mut el = create_loop();
    let first_deadline = el.now() + HOUR;
    let get_deadline = |offset_micros| first_deadline + Duration::from_micros(offset_micros);
    el.create_time_event_at(get_deadline(1001), log_timer("beyond the slack"));
    let second_id = el.create_time_event_at(get_deadline(700), log_timer("second"));
    el.create_time_event_at(first_deadline, log_timer("first"));

    assert_wakes_at(&mut el, get_deadline(700));
    assert_eq!(el.next_deadline(), Some(first_deadline));

    el.reset_time_event_at(second_id, get_deadline(5000));
    assert_wakes_at(&mut el, first_deadline);
}

fn slack_is_configurable_and_ignored_in_virtual_time() {
    let mut el = create_loop();
    let first_deadline = el.now() + HOUR;
    for seconds in 0..100 {
        el.create_time_event_at(first_deadline + Duration::from_secs(seconds), log_timer("never"));
    }

    for (slack, expected_delay) in [(MINUTE, MINUTE), (Duration::ZERO, ms(0)), (ms(2500), ms(2000))]
    {
        el.set_timer_slack(slack);
        assert_wakes_at(&mut el, first_deadline + expected_delay);
    }

    el.use_virtual_time(Advance::WhenIdle);
    assert_eq!(run_iteration_with(&mut el, Flags::FULL_TURN).len(), 1);
    assert_eq!(el.now(), first_deadline);
}

fn short_timer_is_not_delayed_by_slack_with_any_arming_method() {
    const SHORT_DELAY: Duration = Duration::from_millis(10);

    let arming_methods: [fn(&mut Loop, TimerId); 7] = [
        |el, _| {
            el.create_time_event(SHORT_DELAY, log_timer("short"));
        },
        |el, _| {
            el.create_time_event_at(el.now() + SHORT_DELAY, log_timer("short"));
        },
        |el, _| {
            el.call_after(SHORT_DELAY, log_call("short"));
        },
        |el, id| assert!(el.reset_time_event(id, SHORT_DELAY)),
        |el, id| assert!(el.reset_time_event_at(id, Time::now() + SHORT_DELAY / 2)),
        |el, _| {
            el.create_time_event(ms(0), log_and_rearm("short", Rearm::After(SHORT_DELAY)));
            run_iteration(el);
        },
        |el, _| {
            el.create_time_event(ms(0), log_and_rearm("short", Rearm::Every(SHORT_DELAY)));
            run_iteration(el);
        },
    ];

    for arm_short_timer in arming_methods {
        let mut el = create_loop();
        el.set_timer_slack(HOUR);
        let long_timer_ids: Vec<_> =
            (0..10).map(|_| el.create_time_event(MINUTE, log_timer("long"))).collect();
        get_wakeup_bounds(&mut el);

        arm_short_timer(&mut el, long_timer_ids[0]);
        let deadline = el.next_deadline().unwrap();
        assert_wakes_at(&mut el, deadline);
    }
}

fn long_timers_are_not_delayed_beyond_deadline_of_short_timer() {
    let mut el = create_loop();
    el.set_timer_slack(HOUR);
    let start = el.now();
    for millis in 11..30 {
        el.create_time_event_at(start + ms(millis), log_timer("long"));
    }
    std::thread::sleep(ms(4));
    el.prepare_sleep(&mut Log::new()).unwrap();

    let deadline = el.now() + ms(10);
    el.create_time_event_at(deadline, log_timer("short"));
    assert_wakes_at(&mut el, deadline);
}

fn wakeup_after_random_resets_is_within_slack_and_delayed_only_to_coalesce() {
    let slack = 5 * MINUTE;
    let any_steps = vec((0..12usize, proptest::option::weighted(0.8, 0..40u32)), 1..60);

    let check_steps = |steps: Vec<(usize, Option<u32>)>| {
        let mut el = create_loop();
        el.set_timer_slack(slack);
        let start = el.now() + HOUR;
        let ids: Vec<_> =
            (0..12).map(|_| el.create_time_event_at(Time::MAX, log_timer("never"))).collect();
        let mut deadlines = [Time::MAX; 12];

        for (index, minutes) in steps {
            deadlines[index] = minutes.map_or(Time::MAX, |minutes| start + MINUTE * minutes);
            el.reset_time_event_at(ids[index], deadlines[index]);

            let mut sorted_deadlines = deadlines;
            sorted_deadlines.sort();
            let [first_deadline, second_deadline, ..] = sorted_deadlines;
            let can_coalesce = second_deadline <= first_deadline + slack;
            let latest_wakeup = if can_coalesce { first_deadline + slack } else { first_deadline };

            match get_wakeup_bounds(&mut el) {
                Some((lower_bound, upper_bound)) => {
                    assert!(upper_bound >= first_deadline);
                    assert!(lower_bound <= latest_wakeup);
                }
                None => assert_eq!(first_deadline, Time::MAX),
            }
        }
        Ok(())
    };
    create_seeded_runner(100).run(&any_steps, check_steps).unwrap();
}

on_every_backend!(
    many_timers_wake_loop_once_per_millisecond_and_none_fires_early,
    wakeup_is_at_last_deadline_within_slack_and_exact_for_single_timer,
    slack_is_configurable_and_ignored_in_virtual_time,
    short_timer_is_not_delayed_by_slack_with_any_arming_method,
    long_timers_are_not_delayed_beyond_deadline_of_short_timer,
    wakeup_after_random_resets_is_within_slack_and_delayed_only_to_coalesce,
);
