//! Allocations and backend calls, which can be counted exactly.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ae_testkit::CallCounts;

use crate::support::*;

struct CountingAllocator;

thread_local! {
    static ALLOCATION_COUNT: Cell<usize> = const { Cell::new(0) };
    static ALLOCATED_BYTES: Cell<isize> = const { Cell::new(0) };
}

// SAFETY: every call is forwarded to the system allocator unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATION_COUNT.set(ALLOCATION_COUNT.get() + 1);
        ALLOCATED_BYTES.set(ALLOCATED_BYTES.get() + layout.size() as isize);
        // SAFETY: `System.alloc` has the same preconditions as this function.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        ALLOCATED_BYTES.set(ALLOCATED_BYTES.get() - layout.size() as isize);
        // SAFETY: `System.dealloc` has the same preconditions as this function.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn count_allocations(body: impl FnOnce()) -> usize {
    ALLOCATION_COUNT.set(0);
    body();
    ALLOCATION_COUNT.get()
}

fn steady_state_iteration_polls_once_and_does_not_allocate() {
    let mut el = create_loop_with_state::<usize>();
    let mut peers = Vec::new();
    for _ in 0..20 {
        let (socket, peer) = create_ready_pair();
        peers.push(peer);
        el.create_file_event(socket, R, |el, event_count, event| {
            el.set_file_events(event.id, RW).unwrap();
            el.delete_file_event(event.id, W);
            *event_count += 1;
        })
        .unwrap();
    }
    el.create_time_event(HOUR, |_, _, _| Rearm::NoMore);
    el.set_before_sleep(|_, _| {});
    el.add_before_sleep(|_, _| {});
    let _handle = el.handle();

    let mut event_count = 0;
    let mut run_iterations = |iteration_count| {
        for _ in 0..iteration_count {
            el.process_events(&mut event_count, Flags::FULL_TURN).unwrap();
        }
    };
    run_iterations(3);
    take_call_counts();
    let allocation_count = count_allocations(|| run_iterations(100));

    assert_eq!(take_call_counts(), CallCounts { adds: 0, deletes: 0, polls: 100, sleeps: 100 });
    assert_eq!(event_count, 103 * 20);
    assert_eq!(allocation_count, 0);
}

fn mask_changes_are_deferred_to_poll_but_last_deletion_is_immediate() {
    let (socket, _peer) = create_socket_pair();
    let mut el = create_loop();
    take_call_counts();
    let id = el.create_file_event(socket, R, log_event("a")).unwrap();
    assert_eq!(take_call_counts().adds, 1);

    for mask in [RW, Mask::NONE, W, R] {
        el.set_file_events(id, mask).unwrap();
    }
    run_iteration(&mut el);
    assert_eq!(take_call_counts(), CallCounts { polls: 1, ..CallCounts::default() });

    el.delete_file_event(id, R);
    assert_eq!(take_call_counts().deletes, 1);

    el.close_file(id);
    assert_eq!(take_call_counts(), CallCounts::default());
}

fn one_million_timer_changes_do_not_allocate() {
    let mut el = create_loop_with_state::<u64>();
    let captured_values = [1u64, 2, 3];
    let create_timer = |el: &mut Loop<u64>| {
        el.create_time_event_at(el.now() + HOUR, move |_, sum, _| {
            *sum += captured_values.iter().sum::<u64>();
            Rearm::NoMore
        })
    };
    let mut ids: Vec<_> = (0..200).map(|_| create_timer(&mut el)).collect();

    let allocation_count = count_allocations(|| {
        for round in 0..340_000 {
            let id = &mut ids[round % 200];
            assert!(el.delete_time_event(*id));
            *id = create_timer(&mut el);
            assert!(el.reset_time_event_at(*id, el.now() + ms(round as u64 % 977)));
        }
    });
    assert_eq!(allocation_count, 0);

    el.advance_time(HOUR);
    let mut sum = 0;
    el.process_events(&mut sum, NO_WAIT).unwrap();
    assert_eq!(sum, 200 * 6);
}

fn large_closure_without_destructor_is_deallocated() {
    let mut el = create_loop();
    el.create_time_event(HOUR, log_timer("first"));
    let initial_bytes = ALLOCATED_BYTES.get();

    let large_capture = [0u64; 8];
    let id =
        el.create_time_event(HOUR, move |_, _, _| Rearm::After(ms(large_capture.iter().sum())));
    el.delete_time_event(id);
    assert_eq!(ALLOCATED_BYTES.get(), initial_bytes);
}

fn memory_is_released_after_burst_of_posts() {
    let mut el = create_loop_with_state::<usize>();
    let handle = el.handle();
    let sender = el.channel(|_, call_count, _: [u64; 4]| *call_count += 1);
    let initial_bytes = ALLOCATED_BYTES.get();

    for _ in 0..200_000 {
        handle.post(|_, call_count| *call_count += 1).unwrap();
        sender.send([0; 4]).unwrap();
        el.defer(|_, call_count| *call_count += 1);
    }

    let mut call_count = 0;
    while call_count < 600_000 {
        el.process_events(&mut call_count, Flags::FULL_TURN).unwrap();
    }
    assert!(ALLOCATED_BYTES.get() - initial_bytes < 100_000);
}

fn large_timer_table_is_released_incrementally_before_sleep() {
    let mut el = create_paused_loop();
    let initial_bytes = ALLOCATED_BYTES.get();
    let ids: Vec<_> = (0..500_000).map(|_| el.call_after(HOUR, |_, _| {})).collect();
    for id in ids {
        assert!(el.delete_time_event(id));
    }

    for expected_timeout in [Some(ms(0)), Some(ms(0)), Some(ms(0)), None] {
        let previous_bytes = ALLOCATED_BYTES.get();
        let timeout = el.prepare_sleep(&mut Log::new()).unwrap();
        assert_eq!(timeout, expected_timeout);

        let released_bytes = previous_bytes - ALLOCATED_BYTES.get();
        assert!((1..8 << 20).contains(&released_bytes));
    }
    assert!(ALLOCATED_BYTES.get() - initial_bytes < 100_000);
}

fn timer_table_shrinks_after_peak_and_remaining_ids_stay_valid() {
    let log_id = |_: &mut Loop, log: &mut Log, id| {
        log.push(format!("{id:?}"));
        Rearm::NoMore
    };

    for should_prepare_sleep in [true, false] {
        let mut el = create_paused_loop();
        let initial_bytes = ALLOCATED_BYTES.get();
        let finalizer_count = Counter::default();
        let mut remaining_ids = Vec::new();

        for round in 0..2 {
            for index in 1..=100_000 {
                let id = if index % 25_000 == 0 {
                    let id = el.create_time_event_at(Time::MAX, log_id);
                    remaining_ids.push(id);
                    id
                } else {
                    el.create_time_event(ms(1), |_, _, _| Rearm::NoMore)
                };
                el.set_time_finalizer(id, finalizer_count.create_finalizer());
            }
            el.advance_time(ms(1));
            run_iteration(&mut el);
            assert_eq!(finalizer_count.get(), (round + 1) * 99_996);

            if should_prepare_sleep {
                el.prepare_sleep(&mut Log::new()).unwrap();
            } else {
                for _ in 0..3 {
                    run_iteration(&mut el);
                }
            }
            assert!(ALLOCATED_BYTES.get() - initial_bytes < 100_000);
        }

        let deleted_id = remaining_ids.remove(2);
        assert!(el.delete_time_event(deleted_id));
        assert!(!el.reset_time_event(deleted_id, ms(0)));
        let new_id = el.create_time_event(HOUR, log_timer("never"));
        assert!(!el.delete_time_event(deleted_id));
        assert!(el.delete_time_event(new_id));

        for &id in &remaining_ids {
            assert!(el.reset_time_event(id, ms(0)));
        }
        let expected: Vec<_> = remaining_ids.iter().map(|id| format!("{id:?}")).collect();
        assert_eq!(run_iteration(&mut el), expected);
        assert_eq!((finalizer_count.get(), el.metrics().timers), (200_000, 0));
    }
}

fn reserved_timer_does_not_grow_tables() {
    let mut el = create_loop();
    let mut allocating_indexes = Vec::new();
    for index in 0..20_000 {
        el.reserve_time_event().unwrap();
        let allocation_count = count_allocations(|| {
            el.create_time_event(HOUR, |_, _, _| Rearm::NoMore);
        });
        if allocation_count > 0 {
            allocating_indexes.push(index);
        }
    }

    // Limits the length of the failure message.
    allocating_indexes.truncate(9);
    // At these indexes the timer tree gains a level, which allocates 128 bytes.
    assert_eq!(allocating_indexes, [0, 256, 4096]);
}

on_every_backend!(
    steady_state_iteration_polls_once_and_does_not_allocate,
    mask_changes_are_deferred_to_poll_but_last_deletion_is_immediate,
    one_million_timer_changes_do_not_allocate,
    large_closure_without_destructor_is_deallocated,
    memory_is_released_after_burst_of_posts,
    large_timer_table_is_released_incrementally_before_sleep,
    timer_table_shrinks_after_peak_and_remaining_ids_stay_valid,
    reserved_timer_does_not_grow_tables,
);
