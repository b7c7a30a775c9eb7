//! Blocking jobs.

use std::collections::HashSet;
use std::io::{self, Read};
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, mpsc};
use std::thread;

use ae_core::{Job, JobError};

use crate::support::*;

fn log_result<T: std::fmt::Debug>(_: &mut Loop, log: &mut Log, result: Result<T, JobError>) {
    match result {
        Ok(value) => log.push(format!("{value:?}")),
        Err(error) => log.push(error.to_string()),
    }
}

/// Runs iterations until every job has completed, and returns the resulting state.
fn wait_for_jobs<S: Default + 'static>(el: &mut Loop<S>) -> S {
    let mut state = S::default();
    while el.running_jobs() > 0 {
        el.process_events(&mut state, Flags::FILE_EVENTS).unwrap();
    }
    state
}

fn job_runs_on_worker_thread_and_completion_callback_on_loop_thread() {
    let mut el = create_loop();
    let (sender, receiver) = mpsc::channel();
    let loop_thread_id = thread::current().id();
    // Capturing a `Counter` proves that the completion callback need not be `Send`.
    let non_send_counter = Counter::default();
    el.spawn_blocking(
        move || (receiver.recv().unwrap(), thread::current().id()),
        move |el, log, result| {
            let (message, worker_thread_id) = result.unwrap();
            assert_ne!(worker_thread_id, loop_thread_id);
            assert_eq!(thread::current().id(), loop_thread_id);
            assert_eq!(el.running_jobs(), 0);
            non_send_counter.increment();
            log.push(message);
        },
    );

    assert_sleeps(&mut el);
    assert_eq!(el.running_jobs(), 1);

    sender.send("result".to_owned()).unwrap();
    assert_eq!(wait_for_jobs(&mut el), ["result"]);
}

fn job_panic_is_passed_to_completion_callback_and_next_job_runs() {
    let mut el = create_loop();
    el.set_job_threads(0);
    el.spawn_blocking(|| resume_unwind(Box::new("plain")), log_result::<()>);
    el.spawn_blocking(|| resume_unwind(Box::new(1.to_string())), log_result::<()>);
    el.spawn_blocking(
        || resume_unwind(Box::new(7u8)),
        |_, log, result: Result<(), _>| {
            let payload = result.unwrap_err().into_panic().unwrap();
            log.push(payload.downcast::<u8>().unwrap().to_string());
        },
    );
    el.spawn_blocking(|| 42, log_result);

    let expected = ["the job panicked: plain", "the job panicked: 1", "7", "42"];
    assert_eq!(wait_for_jobs(&mut el), expected);
}

fn thread_pool_grows_exactly_to_its_limit() {
    const DEFAULT_THREAD_LIMIT: usize = 32;

    for thread_limit in [DEFAULT_THREAD_LIMIT, 3] {
        let mut el = create_loop_with_state::<HashSet<thread::ThreadId>>();
        if thread_limit != DEFAULT_THREAD_LIMIT {
            el.set_job_threads(thread_limit);
        }

        let barrier = Arc::new(Barrier::new(thread_limit));
        for _ in 0..thread_limit * 5 {
            let barrier = Arc::clone(&barrier);
            el.spawn_blocking(
                move || {
                    barrier.wait();
                    thread::current().id()
                },
                |_, thread_ids, result| {
                    thread_ids.insert(result.unwrap());
                },
            );
        }
        assert_eq!(wait_for_jobs(&mut el).len(), thread_limit);
    }
}

fn changed_thread_limit_applies_to_queued_jobs() {
    let mut el = create_loop();
    el.set_job_threads(1);
    let barrier = Arc::new(Barrier::new(4));
    for _ in 0..4 {
        let barrier = Arc::clone(&barrier);
        el.spawn_blocking(
            move || {
                barrier.wait();
            },
            |_, _, result| result.unwrap(),
        );
    }
    el.set_job_threads(4);
    wait_for_jobs(&mut el);

    el.set_job_threads(1);
    for index in 0..500 {
        el.spawn_blocking(move || index, log_result);
    }
    let expected: Vec<_> = (0..500).map(|index| index.to_string()).collect();
    assert_eq!(wait_for_jobs(&mut el), expected);
}

fn custom_runner_can_run_reject_or_drop_job() {
    let mut el = create_loop();
    let (job_sender, job_receiver) = mpsc::channel::<Job>();
    el.set_job_runner(move |job| job_sender.send(job).unwrap());
    for index in 0..4 {
        el.spawn_blocking(move || index, log_result);
    }
    let [first_job, second_job, third_job, fourth_job] =
        std::array::from_fn(|_| job_receiver.recv().unwrap());
    assert_eq!(run_iteration(&mut el), EMPTY_LOG);

    third_job.run();
    drop(second_job);
    first_job.refuse(io::Error::other("too busy"));
    let expected =
        ["2", "the job was not run: its runner dropped it", "the job was not run: too busy"];
    assert_eq!(run_iteration(&mut el), expected);
    assert_eq!(el.running_jobs(), 1);

    drop(el);
    fourth_job.run();
}

fn virtual_time_does_not_advance_while_job_runs() {
    let mut el = create_loop();
    el.use_virtual_time(Advance::WhenIdle);
    let start = el.now();
    el.call_after(HOUR, log_call("timed out"));
    el.call_after(ms(0), log_call("due"));
    el.spawn_blocking(|| thread::sleep(ms(30)), log_result);

    let mut log = wait_for_events(&mut el);
    while el.running_jobs() > 0 {
        log.extend(wait_for_events(&mut el));
    }
    assert_eq!(sort_log(log), ["()", "due"]);
    assert_eq!(el.now(), start);

    assert_eq!(wait_for_events(&mut el), ["timed out"]);
}

fn dropping_loop_waits_for_jobs_and_calls_no_completion_callback() {
    static FINISHED_JOB_COUNT: AtomicUsize = AtomicUsize::new(0);

    fn run_slow_job() {
        thread::sleep(ms(10));
        FINISHED_JOB_COUNT.fetch_add(1, SeqCst);
    }

    for has_custom_runner in [false, true] {
        let mut el = create_loop();
        el.set_job_threads(2);
        if has_custom_runner {
            el.set_job_runner(|job| {
                thread::spawn(|| job.run());
            });
        }
        for _ in 0..6 {
            el.spawn_blocking(run_slow_job, |_, _, _| {
                panic!("a completion callback ran during drop, which has no state to pass")
            });
        }

        if has_custom_runner {
            // With a custom runner, drop waits without a timeout only for jobs that have started.
            while FINISHED_JOB_COUNT.load(SeqCst) < 6 {
                thread::yield_now();
            }
            let (started_sender, started_receiver) = mpsc::channel();
            el.spawn_blocking(
                move || {
                    _ = started_sender.send(());
                    run_slow_job();
                },
                |_, _, _| {},
            );
            started_receiver.recv().unwrap();
        }

        drop(el);
        assert_eq!(FINISHED_JOB_COUNT.swap(0, SeqCst), 6 + usize::from(has_custom_runner));
    }
}

fn job_blocked_on_loop_does_not_deadlock_drop() {
    let mut el = create_loop();
    let (socket, mut peer) = UnixStream::pair().unwrap();
    let sender = el.bounded_channel(1, |_, _, ()| {});
    el.create_file_event(socket, R, log_event("never")).unwrap();

    let (read_result_sender, result_receiver) = mpsc::channel();
    let send_result_sender = read_result_sender.clone();
    let read_until_eof = move || {
        let is_eof = peer.read(&mut [0]).unwrap() == 0;
        read_result_sender.send(is_eof)
    };
    el.spawn_blocking(read_until_eof, |_, _, _| {});
    let send_until_closed = move || {
        let has_send_failed = (0..3).any(|_| sender.send(()).is_err());
        send_result_sender.send(has_send_failed)
    };
    el.spawn_blocking(send_until_closed, |_, _, _| {});

    drop(el);
    assert!(result_receiver.try_iter().eq([true; 2]));
}

fn send_to_full_channel_fails_in_job_on_loop_thread() {
    let mut el = create_loop();
    let sender = el.bounded_channel(1, |_, _, ()| {});
    sender.send(()).unwrap();

    el.set_job_runner(Job::run);
    el.spawn_blocking(move || sender.send(()), log_result);
    assert_eq!(wait_for_jobs(&mut el), ["Err(Full(..))"]);
}

fn forked_child_does_not_inherit_running_jobs_and_can_spawn_jobs() {
    let mut el = create_loop();
    let (resume_sender, resume_receiver) = mpsc::channel::<()>();
    let (started_sender, started_receiver) = mpsc::channel();
    el.spawn_blocking(
        move || {
            _ = started_sender.send(());
            resume_receiver.recv().is_ok()
        },
        log_result,
    );
    started_receiver.recv().unwrap();

    let mut el = Some(el);
    assert_succeeds_in_child(|| drop(el.take()));
    assert_succeeds_in_child(|| {
        let mut el = el.take().unwrap();
        assert_eq!(el.running_jobs(), 0);
        el.set_job_runner(Job::run);
        el.spawn_blocking(|| "child", log_result);
        assert_eq!(wait_for_jobs(&mut el), ["\"child\""]);
    });

    resume_sender.send(()).unwrap();
    assert_eq!(wait_for_jobs(&mut el.unwrap()), ["true"]);
}

on_every_backend!(
    job_runs_on_worker_thread_and_completion_callback_on_loop_thread,
    job_panic_is_passed_to_completion_callback_and_next_job_runs,
    thread_pool_grows_exactly_to_its_limit,
    changed_thread_limit_applies_to_queued_jobs,
    custom_runner_can_run_reject_or_drop_job,
    virtual_time_does_not_advance_while_job_runs,
    dropping_loop_waits_for_jobs_and_calls_no_completion_callback,
    job_blocked_on_loop_does_not_deadlock_drop,
    send_to_full_channel_fails_in_job_on_loop_thread,
    forked_child_does_not_inherit_running_jobs_and_can_spawn_jobs,
);
