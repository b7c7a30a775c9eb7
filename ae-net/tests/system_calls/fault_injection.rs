//! Runs one workload repeatedly, and fails a different one of its system calls in each run.

use std::collections::BTreeMap;
use std::mem::{self, DropGuard};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, io, thread};

use ae_core::{Flags, Mask, Rearm};
use ae_net::system::Kernel;
use ae_net::{Bytes, Net, Service};
use ae_testkit::{get_backend_name, on_backends};

use crate::interpose::{
    Fault, SHORT_TRANSFER, get_traced_calls, run_untraced, trace_calls, trace_with_fault,
};
use crate::{HOUR, Loop, State, create_readable_socket_pair, heap};

// The model backends are excluded, since their own system calls would be traced and failed too.
run_on!([epoll, select, uring]: loop_recovers_from_any_failed_call_without_leak);

fn exercise_file_events(el: &mut Loop, state: &mut State) {
    let (socket, _peer) = run_untraced(create_readable_socket_pair);
    // The file's data is the mask that the current step expects.
    let id = state.retry_once(|| {
        el.create_file_event_with(
            run_untraced(|| socket.try_clone().unwrap()),
            Mask::NONE,
            Mask::READABLE,
            |el, state, event| match event.watch_error() {
                Some(error) => {
                    state.errors.push(error.to_string());
                    el.set_file_events(event.id, *event.data).unwrap();
                }
                None => state.is_done = event.ready == *event.data,
            },
        )
    });

    for mask in [Mask::READABLE, Mask::BOTH, Mask::WRITABLE, Mask::READABLE] {
        let (_, expected_mask) = el.file_and_data(id).unwrap();
        *expected_mask = mask;
        el.set_file_events(id, mask).unwrap();
        state.run_until_done(el, Flags::FULL_TURN);
    }
    el.close_file(id);
}

fn exercise_timers_and_wakers(el: &mut Loop, state: &mut State) {
    for flags in [Flags::FULL_TURN, Flags::TIME_EVENTS] {
        el.create_time_event(Duration::from_millis(2), |_, state, _| {
            state.is_done = true;
            Rearm::NoMore
        });
        state.run_until_done(el, flags);
    }

    // After `prepare_sleep`, a post has to wake the loop through its fd.
    let handle = el.handle();
    while state.retry_once(|| el.prepare_sleep(&mut State::default())).is_some() {
        state.retry_once(|| {
            el.process_events(&mut State::default(), Flags::ALL_EVENTS | Flags::DONT_WAIT)
        });
    }
    handle.post(|_, state| state.is_done = true).unwrap();
    if let Some(fd) = el.poll_fd() {
        assert_eq!(state.retry_once(|| ae_core::wait(fd, Mask::READABLE, None)), Mask::READABLE);
    }
    state.run_until_done(el, Flags::FULL_TURN);
}

fn exercise_child_process(el: &mut Loop, state: &mut State) {
    let child = run_untraced(|| Command::new("cat").stdin(Stdio::piped()).spawn().unwrap());
    el.watch_child(child, |_, state, status| state.is_done = status.unwrap().success()).unwrap();
    state.run_until_done(el, Flags::FULL_TURN);
}

/// Sends a payload through a proxy to an echo server.
fn exercise_connections(el: &mut Loop, state: &mut State) {
    let payload: Bytes = (0..200_000).map(|index| (index % 251) as u8).collect();
    let echo_service = Service::new(|el, _, conn, input| {
        el.send(conn, input);
        input.len()
    });
    let client_service = Service::<State, _>::new(|_, state, _, input| {
        state.echoed_bytes.extend_from_slice(input);
        input.len()
    })
    .on_close(|_, state, _, reason| {
        if !reason.is_clean() {
            state.errors.push(reason.to_string());
        }
        state.is_done = true;
    });

    let echo_listener = state.retry_once(|| el.listen("127.0.0.1:0", &echo_service));
    let relay_service = Service::<State, _>::new(|_, _, _, _| 0);
    let proxy_service = relay_service.clone().on_open(move |el, _, conn| {
        match el.connect(echo_listener.address(), HOUR, &relay_service) {
            Ok(upstream) => {
                el.relay(conn, upstream);
            }
            Err(_) => el.abort(conn),
        }
    });
    let proxy_listener = state.retry_once(|| el.listen("127.0.0.1:0", &proxy_service));

    for is_last_attempt in [false, true] {
        let initial_error_count = state.errors.len();
        let conn = state.retry_once(|| el.connect(proxy_listener.address(), HOUR, &client_service));
        el.send_shared(conn, &payload);
        el.close_write(conn);
        state.run_until_done(el, Flags::FULL_TURN);

        let echoed_bytes = mem::take(&mut state.echoed_bytes);
        if echoed_bytes == payload {
            break;
        }
        assert!(payload.starts_with(&echoed_bytes), "the echo is not a prefix of the payload");
        assert!(!is_last_attempt, "the echo was truncated in both attempts");
        assert!(
            state.errors.len() > initial_error_count,
            "the echo was truncated without an error"
        );
    }
}

/// Exercises every feature that makes a system call, and returns the number of reported errors.
fn run_workload() -> usize {
    let state = &mut State::default();
    let el = &mut state.retry_once(|| Loop::with_backend(500));
    // With the feature `uring`, this sends even a single read or write through the ring.
    el.use_system(Kernel::default().smallest_batch(1)).unwrap();

    exercise_file_events(el, state);
    exercise_timers_and_wakers(el, state);
    exercise_child_process(el, state);
    exercise_connections(el, state);
    state.errors.len()
}

fn count_open_fds() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

fn count_threads() -> usize {
    fs::read_dir("/proc/self/task").unwrap().count()
}

fn loop_recovers_from_any_failed_call_without_leak() {
    trace_calls(|| assert_eq!(run_workload(), 0));
    assert!(get_traced_calls().iter().any(|call| call.name == "splice"));
    let initial_fd_count = count_open_fds();
    let initial_thread_count = count_threads();

    let mut last_call_indexes = BTreeMap::<&str, usize>::new();
    let mut injected_count = 0;
    let mut reported_count = 0;
    for call in get_traced_calls() {
        let call_index =
            *last_call_indexes.entry(call.name).and_modify(|index| *index += 1).or_default();
        for &errno in call.possible_errnos {
            let description = format!(
                "call {call_index} of {} with {}",
                call.name,
                io::Error::from_raw_os_error(errno)
            );
            let _fault_reporter = DropGuard::new((), |()| {
                if thread::panicking() {
                    eprintln!("while failing {description}");
                }
            });

            let initial_heap_size = heap::get_allocated_bytes();
            let fault = Fault { call_name: call.name, skip_count: call_index, errno };
            let mut error_count = 0;
            // A run may make fewer calls than the first run, and so not reach a late fault.
            let was_injected = trace_with_fault(fault, || error_count = run_workload());
            injected_count += usize::from(was_injected);
            while count_threads() > initial_thread_count {
                thread::yield_now();
            }

            assert_eq!(heap::get_allocated_bytes(), initial_heap_size, "memory has leaked");
            assert_eq!(count_open_fds(), initial_fd_count, "an fd has leaked");
            if [libc::EINTR, SHORT_TRANSFER].contains(&errno) {
                assert_eq!(
                    error_count, 0,
                    "EINTR or a short transfer must be retried, not reported"
                );
            }
            reported_count += usize::from(error_count > 0);
        }
    }

    assert!(reported_count > 0);
    assert!(injected_count > reported_count);
    eprintln!(
        "{}: {injected_count} faults in {} kinds of call, {reported_count} reported",
        get_backend_name(),
        last_call_indexes.len()
    );
}
