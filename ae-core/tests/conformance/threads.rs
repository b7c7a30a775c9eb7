//! Cross-thread handles and channels.

use std::sync::mpsc;
use std::thread;

use ae_core::{SendError, Sender};

use crate::support::*;

/// Divides `full_count` by 50 unless `AE_TEST_FULL_SIZE` is set, as it is by `ci/sanitize`. In a
/// debug build, the full counts take minutes across all backends.
fn scale_count(full_count: usize) -> usize {
    if std::env::var_os("AE_TEST_FULL_SIZE").is_some() { full_count } else { full_count / 50 }
}

fn wake_interrupts_only_current_or_next_sleep() {
    for flags in [Flags::FULL_TURN, Flags::TIME_EVENTS] {
        let mut el = create_loop();
        let handle = el.handle();
        handle.wake();
        handle.wake();
        assert_eq!(el.process_events(&mut Log::new(), flags).unwrap(), 0);
        assert_sleeps(&mut el);

        let wake_thread = thread::spawn(move || {
            thread::sleep(ms(5));
            handle.wake();
        });
        assert_eq!(el.process_events(&mut Log::new(), flags).unwrap(), 0);
        wake_thread.join().unwrap();
        assert_sleeps(&mut el);
    }
}

fn remote_stop_stays_pending_until_run_consumes_it() {
    let mut el = create_loop();
    el.handle().stop();
    assert_eq!(run_until_stopped(&mut el), EMPTY_LOG);

    el.handle().stop();
    run_iteration(&mut el);
    assert_eq!(run_until_stopped(&mut el), EMPTY_LOG);

    el.create_time_event(ms(1), log_timer("timer"));
    schedule_stop(&mut el, ms(2));
    assert_eq!(run_until_stopped(&mut el), ["timer"]);
}

fn stop_is_ordered_after_earlier_posts_and_messages() {
    let mut el = create_loop_with_state::<usize>();
    let handle = el.handle();
    let sender = el.channel(|_, sum, value: usize| *sum += value);
    for _ in 0..5000 {
        handle.post(|_, sum| *sum += 1).unwrap();
    }
    for _ in 0..5000 {
        sender.send(1).unwrap();
    }
    handle.stop();

    let mut sum = 0;
    el.run(&mut sum).unwrap();
    assert_eq!(sum, 10_000);
}

fn post_to_awake_loop_does_not_write_to_wakeup_fd() {
    let mut el = create_loop();
    let handle = el.handle();
    assert_sleeps(&mut el);

    handle.post(log_call("posted")).unwrap();
    if let Some(fd) = el.poll_fd() {
        assert_eq!(ae_core::wait(fd, R, Duration::ZERO).unwrap(), Mask::NONE);
    }
    assert_eq!(run_iteration_with(&mut el, Flags::FULL_TURN), ["posted"]);
}

fn message_flood_does_not_starve_files_or_timers() {
    #[derive(Default)]
    struct State {
        /// The next expected sequence number from each producer thread.
        next_sequence_numbers: [usize; 4],
        messages_since_file_event: usize,
        tick_count: usize,
    }

    fn receive_message(state: &mut State, (producer_index, sequence_number): (usize, usize)) {
        assert_eq!(state.next_sequence_numbers[producer_index], sequence_number);
        state.next_sequence_numbers[producer_index] += 1;

        state.messages_since_file_event += 1;
        assert!(
            state.messages_since_file_event <= 1024,
            "a ready socket was starved by more than 1024 consecutive messages"
        );
    }

    let messages_per_producer = scale_count(1_000_000);
    let (socket, _peer) = create_ready_pair();
    let mut el = create_loop_with_state::<State>();
    el.create_file_event(socket, R, |_, state, _| state.messages_since_file_event = 0).unwrap();
    el.create_time_event(ms(1), |_, state, _| {
        state.tick_count += 1;
        Rearm::Every(ms(1))
    });
    let handle = el.handle();
    let senders = [usize::MAX, 4096].map(|capacity| {
        el.bounded_channel(capacity, |_, state, message| receive_message(state, message))
    });

    let mut state = State::default();
    thread::scope(|scope| {
        // The first two producers use the channels, and the other two use the handle.
        for producer_index in 0..4 {
            let handle = &handle;
            let sender = senders.get(producer_index);
            scope.spawn(move || {
                for sequence_number in 0..messages_per_producer {
                    let message = (producer_index, sequence_number);
                    match sender {
                        Some(sender) => sender.send(message).unwrap(),
                        None => {
                            handle.post(move |_, state| receive_message(state, message)).unwrap()
                        }
                    }
                }
            });
        }

        // The scope owns the loop, so a panic drops it and unblocks senders on a full channel.
        let mut el = el;
        while state.next_sequence_numbers != [messages_per_producer; 4] {
            let is_timer_due = el.next_deadline().unwrap() <= Time::now();
            let previous_tick_count = state.tick_count;
            el.process_events(&mut state, Flags::FULL_TURN).unwrap();
            assert!(
                !is_timer_due || state.tick_count > previous_tick_count,
                "a due timer did not run in the next iteration"
            );
        }
    });
}

fn no_wakeup_is_lost_in_many_round_trips() {
    struct State {
        post_count: usize,
        ack_sender: mpsc::Sender<()>,
    }

    let round_count = scale_count(100_000);
    let mut el = create_loop_with_state::<State>();
    let handle = el.handle();
    let (ack_sender, ack_receiver) = mpsc::channel();
    let post_thread = thread::spawn(move || {
        for _ in 0..round_count {
            handle
                .post(|_, state| {
                    state.post_count += 1;
                    state.ack_sender.send(()).unwrap();
                })
                .unwrap();
            ack_receiver.recv().unwrap();
        }
        handle.stop();
    });

    let mut state = State { post_count: 0, ack_sender };
    el.run(&mut state).unwrap();
    post_thread.join().unwrap();
    assert_eq!(state.post_count, round_count);
}

fn channel_handler_is_dropped_after_last_message_and_sender() {
    let drop_count = Counter::default();
    let drop_tracker = drop_count.create_drop_tracker();
    let mut el = create_loop();
    let first_sender = el.channel(move |_, log, message: &str| {
        let _captured = &drop_tracker;
        log.push(message.into());
    });
    let second_sender = first_sender.clone();

    first_sender.send("one").unwrap();
    drop(first_sender);
    let mut log = Log::new();
    assert_eq!(el.process_events(&mut log, Flags::FILE_EVENTS).unwrap(), 1);
    assert_eq!(log, ["one"]);
    assert_eq!(drop_count.get(), 0);

    second_sender.send("two").unwrap();
    drop(second_sender);
    assert_eq!(run_iteration(&mut el), ["two"]);
    assert_eq!(drop_count.get(), 1);
    assert_eq!(run_iteration_with(&mut el, Flags::FILE_EVENTS), EMPTY_LOG);
}

fn full_channel_fails_try_send_and_blocks_send() {
    let mut el = create_loop();
    let sender = el.bounded_channel(2, |_, log, message: &str| log.push(message.into()));
    sender.try_send("a").unwrap();
    sender.try_send("b").unwrap();
    assert_eq!(sender.try_send("c"), Err(SendError::Full("c")));

    let blocked_thread = thread::spawn(move || sender.send("c").unwrap());
    thread::sleep(ms(5));
    assert_eq!(wait_for_events(&mut el), ["a", "b"]);
    assert_eq!(wait_for_events(&mut el), ["c"]);
    blocked_thread.join().unwrap();
}

fn send_to_full_channel_fails_on_loop_thread() {
    let mut el = create_loop();
    let sender = el.bounded_channel(1, |_, log, message: &str| log.push(message.into()));
    sender.send("queued").unwrap();
    let error = sender.send("rejected").unwrap_err();
    assert_eq!(error, SendError::Full("rejected"));
    assert!(error.to_string().contains("would deadlock"), "{error}");
    assert_eq!(wait_for_events(&mut el), ["queued"]);

    // A callback of another loop on this thread would block the receiving loop too.
    let mut other_loop = create_loop();
    other_loop.defer(move |_, log| {
        sender.send("queued in a callback").unwrap();
        let error = sender.send("rejected in a callback").unwrap_err();
        log.push(error.into_inner().into());
    });
    assert_eq!(run_iteration(&mut other_loop), ["rejected in a callback"]);
    assert_eq!(wait_for_events(&mut el), ["queued in a callback"]);
}

fn send_to_dropped_loop_returns_message() {
    let mut el = create_loop();
    let handle = el.handle();
    let sender = el.bounded_channel(0, |_, _, _: &str| {});
    let (reply_sender, reply_receiver) = mpsc::channel::<()>();
    handle.post(move |_, _| drop(reply_sender)).unwrap();
    sender.send("queued").unwrap();
    let blocked_thread = thread::spawn(move || sender.send("blocked"));
    thread::sleep(ms(5));

    drop(el);
    assert_eq!(blocked_thread.join().unwrap(), Err(SendError::Closed("blocked")));
    assert!(reply_receiver.recv().is_err(), "a pending post must be dropped with the loop");

    handle.wake();
    handle.stop();
    let callback = handle.post(log_call("returned")).unwrap_err().into_inner();
    let mut log = Log::new();
    callback(&mut create_loop(), &mut log);
    assert_eq!(log, ["returned"]);
}

fn nested_iteration_dispatches_posts_but_not_running_channel() {
    struct State {
        log: Log,
        sender: Option<Sender<&'static str>>,
    }

    let mut el = create_loop_with_state::<State>();
    let sender = el.channel(|el, state, message: &str| {
        if let Some(sender) = state.sender.take() {
            sender.send("third").unwrap();
            drop(sender);
            el.handle().post(|_, state| state.log.push("posted".into())).unwrap();
            el.process_events(state, Flags::FULL_TURN).unwrap();
        }
        state.log.push(message.into());
    });
    sender.send("first").unwrap();
    sender.send("second").unwrap();

    let mut state = State { log: Log::new(), sender: Some(sender) };
    el.process_events(&mut state, NO_WAIT).unwrap();
    assert_eq!(state.log, ["posted", "first", "second", "third"]);
    assert_eq!(el.process_events(&mut state, Flags::FILE_EVENTS).unwrap(), 0);
}

fn stop_is_ordered_after_message_batched_with_another_thread() {
    let mut el = create_loop_with_state::<usize>();
    let handle = el.handle();
    let sender = el.bounded_channel(64, |_, sum, value: usize| *sum += value);

    thread::scope(|scope| {
        // The scope owns the loop, because dropping it terminates the first sender thread.
        let mut el = el;
        scope.spawn(|| while sender.send(0).is_ok() {});

        for _ in 0..scale_count(10_000) {
            let mut sum = 0;
            scope.spawn(|| {
                sender.send(1).unwrap();
                handle.stop();
            });
            el.run(&mut sum).unwrap();
            assert_eq!(sum, 1);
        }
    });
}

fn channel_capacity_is_enforced_during_nested_iteration() {
    let mut el = create_loop_with_state::<Option<Sender<()>>>();
    let sender = el.bounded_channel(1, |el, sender, ()| {
        let Some(sender) = sender.take() else {
            el.stop();
            return;
        };
        sender.try_send(()).unwrap();
        el.process_events(&mut None, NO_WAIT).unwrap();
        assert_eq!(sender.try_send(()), Err(SendError::Full(())));
    });

    sender.send(()).unwrap();
    el.run(&mut Some(sender)).unwrap();
}

fn file_iteration_dispatches_posts_without_registered_fds() {
    let mut el = create_loop();
    let handle = el.handle();
    for _ in 0..1500 {
        handle.post(log_call("posted")).unwrap();
    }

    for expected_count in [1024, 476, 0] {
        assert_eq!(run_iteration_with(&mut el, Flags::FILE_EVENTS).len(), expected_count);
    }
}

on_every_backend!(
    wake_interrupts_only_current_or_next_sleep,
    remote_stop_stays_pending_until_run_consumes_it,
    stop_is_ordered_after_earlier_posts_and_messages,
    post_to_awake_loop_does_not_write_to_wakeup_fd,
    message_flood_does_not_starve_files_or_timers,
    no_wakeup_is_lost_in_many_round_trips,
    channel_handler_is_dropped_after_last_message_and_sender,
    full_channel_fails_try_send_and_blocks_send,
    send_to_full_channel_fails_on_loop_thread,
    send_to_dropped_loop_returns_message,
    nested_iteration_dispatches_posts_but_not_running_channel,
    stop_is_ordered_after_message_batched_with_another_thread,
    channel_capacity_is_enforced_during_nested_iteration,
    file_iteration_dispatches_posts_without_registered_fds,
);

#[test]
fn handle_and_sender_are_pointer_sized_send_and_sync_for_any_state() {
    fn is_pointer_sized<T: Clone + Send + Sync>() -> bool {
        size_of::<T>() == size_of::<usize>()
    }

    assert!(is_pointer_sized::<ae_core::Handle<std::rc::Rc<()>, TestBackend>>());
    assert!(is_pointer_sized::<Sender<std::cell::Cell<u8>>>());
}
