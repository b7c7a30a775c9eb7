//! Compares thousands of timers with a reference model, which is a sorted set of deadlines.

use std::collections::BTreeSet;

use proptest::prelude::*;

use crate::support::*;

#[derive(Clone, Debug)]
enum Step {
    /// Creates `count` timers with pseudorandom delays of at most `max_delay_nanos`.
    Create {
        count: usize,
        max_delay_nanos: u64,
        seed: u64,
    },
    /// Resets the timer at `raw_index` modulo the number of timers.
    Reset {
        raw_index: usize,
        delay_nanos: u64,
    },
    /// Deletes every `stride`th timer.
    DeleteMany {
        stride: usize,
    },
    DeleteEarliest,
    Advance(u64),
    AdvanceToEarliest,
}

fn any_nanos() -> impl Strategy<Value = u64> {
    (0..50u32, any::<u64>()).prop_map(|(bit_count, value)| value % (1 << bit_count))
}

fn any_step() -> impl Strategy<Value = Step> {
    let any_count = prop_oneof![12 => 1..4usize, 6 => 50..300usize, 1 => 4000..5000usize];

    prop_oneof![
        3 => (any_count, any_nanos(), any::<u64>()).prop_map(|(count, max_delay_nanos, seed)| {
            Step::Create { count, max_delay_nanos, seed }
        }),
        4 => (any::<usize>(), any_nanos())
            .prop_map(|(raw_index, delay_nanos)| Step::Reset { raw_index, delay_nanos }),
        1 => (1..9usize).prop_map(|stride| Step::DeleteMany { stride }),
        3 => Just(Step::DeleteEarliest),
        2 => any_nanos().prop_map(Step::Advance),
        2 => Just(Step::AdvanceToEarliest),
    ]
}

fn check_steps(steps: Vec<Step>) {
    let mut el = create_loop_with_state::<Vec<usize>>();
    el.use_virtual_time(Advance::Manually);
    // Every timer's id and most recent deadline, in creation order.
    let mut timers: Vec<(TimerId, Time)> = Vec::new();
    // The deadline and `timers` index of each timer that has not fired or been deleted.
    let mut active_timers = BTreeSet::new();

    for (step_index, step) in steps.into_iter().enumerate() {
        let now = el.now();
        let mut time_increment = None;
        match step {
            Step::Create { count, max_delay_nanos, seed } => {
                for index in timers.len()..timers.len() + count {
                    let hash = seed.wrapping_mul(index as u64 + 1).rotate_left(29);
                    let delay = Duration::from_nanos(hash % (max_delay_nanos + 1));
                    let id = el.create_time_event(delay, move |_, fired_indexes, _| {
                        fired_indexes.push(index);
                        Rearm::NoMore
                    });
                    timers.push((id, now + delay));
                    active_timers.insert((now + delay, index));
                }
            }
            Step::Reset { raw_index, delay_nanos } => {
                let Some(index) = raw_index.checked_rem(timers.len()) else { continue };
                let (id, deadline) = &mut timers[index];
                let was_active = active_timers.remove(&(*deadline, index));
                *deadline = now + Duration::from_nanos(delay_nanos);
                assert_eq!(el.reset_time_event_at(*id, *deadline), was_active);
                if was_active {
                    active_timers.insert((*deadline, index));
                }
            }
            Step::DeleteMany { stride } => {
                for (index, &(id, deadline)) in timers.iter().enumerate().step_by(stride) {
                    let was_active = active_timers.remove(&(deadline, index));
                    assert_eq!(el.delete_time_event(id), was_active);
                }
            }
            Step::DeleteEarliest => {
                if let Some((_, index)) = active_timers.pop_first() {
                    let (id, _) = timers[index];
                    assert!(el.delete_time_event(id));
                }
            }
            Step::Advance(nanos) => time_increment = Some(Duration::from_nanos(nanos)),
            Step::AdvanceToEarliest => {
                time_increment = active_timers.first().map(|&(deadline, _)| deadline - now);
            }
        }

        if let Some(time_increment) = time_increment {
            el.advance_time(time_increment);
            let mut fired_indexes = Vec::new();
            el.process_events(&mut fired_indexes, NO_WAIT).unwrap();

            let future_timers = active_timers.split_off(&(now + time_increment, usize::MAX));
            let due_timers = std::mem::replace(&mut active_timers, future_timers);
            let expected: Vec<_> = due_timers.into_iter().map(|(_, index)| index).collect();
            assert_eq!(fired_indexes, expected);
        }

        assert_eq!(el.metrics().timers, active_timers.len());
        // Some steps skip this check, because `next_deadline` repairs the timer tree and could hide
        // a bug.
        if step_index % 3 != 0 {
            assert_eq!(el.next_deadline(), active_timers.first().map(|&(deadline, _)| deadline));
        }
    }
}

fn timers_match_sorted_set_model() {
    let any_steps = prop::collection::vec(any_step(), 1..60);
    let result = create_seeded_runner(24).run(&any_steps, |steps| {
        check_steps(steps);
        Ok(())
    });
    result.unwrap();
}

on_every_backend!(timers_match_sorted_set_model);
