//! Signal watches.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;

use ae_core::signal::{SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction, signal};
use nix::sys::wait::WaitStatus;

use crate::support::*;

/// Returns a signal callback that logs `name` and the signal, as in `name:SIGHUP`.
fn log_signal(name: &'static str) -> impl FnMut(&mut Loop, &mut Log, i32) {
    move |_, log, signal| log.push(format!("{name}:{}", Signal::try_from(signal).unwrap()))
}

fn each_watch_receives_its_signal_once() {
    let mut el = create_loop();
    let first_id = el.watch_signal(SIGUSR1, log_signal("first")).unwrap();
    el.watch_signal(SIGHUP, log_signal("other")).unwrap();
    el.watch_signal(SIGUSR1, log_signal("second")).unwrap();

    raise(Signal::SIGUSR1).unwrap();
    raise(Signal::SIGUSR1).unwrap();
    let log = run_iteration_with(&mut el, Flags::FILE_EVENTS);
    assert_eq!(log, ["first:SIGUSR1", "second:SIGUSR1"]);
    assert_sleeps(&mut el);

    raise(Signal::SIGUSR1).unwrap();
    assert!(el.unwatch_signal(first_id));
    assert!(!el.unwatch_signal(first_id));
    assert_eq!(run_iteration(&mut el), ["second:SIGUSR1"]);
}

fn signal_wakes_every_loop_that_watches_it() {
    let (ready_sender, ready_receiver) = mpsc::channel();
    let mut threads = Vec::new();
    for _ in 0..3 {
        let ready_sender = ready_sender.clone();
        threads.push(thread::spawn(move || {
            let mut el = create_loop();
            el.watch_signal(SIGUSR1, log_signal("a")).unwrap();
            ready_sender.send(()).unwrap();
            wait_for_events(&mut el)
        }));
    }
    assert_eq!(ready_receiver.iter().take(3).count(), 3);

    thread::sleep(ms(5));
    raise(Signal::SIGUSR1).unwrap();
    for thread in threads {
        assert_eq!(thread.join().unwrap(), ["a:SIGUSR1"]);
    }
}

fn default_sigint_action_is_restored_after_last_watch() {
    // A shell may have started this process with SIGINT ignored.
    // SAFETY: `SigDfl` installs no handler function.
    unsafe { signal(Signal::SIGINT, SigHandler::SigDfl) }.unwrap();

    for _ in 0..2 {
        let mut first_loop = create_loop();
        let mut second_loop = create_loop();
        let id = first_loop.watch_signal(SIGINT, log_signal("first")).unwrap();
        second_loop.watch_signal(SIGINT, log_signal("second")).unwrap();

        first_loop.unwatch_signal(id);
        raise(Signal::SIGINT).unwrap();
        assert_eq!(run_iteration(&mut second_loop), ["second:SIGINT"]);

        drop(second_loop);
        let status = run_in_child(|| raise(Signal::SIGINT).unwrap());
        assert!(matches!(status, WaitStatus::Signaled(_, Signal::SIGINT, _)), "{status:?}");
    }
}

fn unwatch_restores_previous_disposition_and_preserves_newer_one() {
    static SIGNAL_COUNT: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count_signal(_: i32) {
        SIGNAL_COUNT.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the only handler function that is passed does one atomic addition.
    let set_disposition = |handler| unsafe { signal(Signal::SIGHUP, handler) }.unwrap();

    let mut el = create_loop();
    set_disposition(SigHandler::SigIgn);
    let id = el.watch_signal(SIGHUP, log_signal("a")).unwrap();
    el.unwatch_signal(id);
    assert!(matches!(set_disposition(SigHandler::SigDfl), SigHandler::SigIgn));

    let id = el.watch_signal(SIGHUP, log_signal("a")).unwrap();
    set_disposition(SigHandler::Handler(count_signal));
    el.unwatch_signal(id);
    raise(Signal::SIGHUP).unwrap();
    assert_eq!(SIGNAL_COUNT.load(Ordering::Relaxed), 1);
}

fn unwatchable_signals_are_rejected() {
    let mut el = create_loop();
    for signal in [SIGKILL, libc::SIGSTOP, libc::SIGSEGV, libc::SIGBUS, -1, 100_000] {
        let error = el.watch_signal(signal, log_signal("never")).unwrap_err();
        assert!(error.to_string().starts_with(&format!("cannot watch signal {signal}: ")));
    }
}

fn signal_mask_is_unchanged_so_child_can_be_terminated() {
    let initial_mask = SigSet::thread_get_mask().unwrap();
    let mut el = create_loop();
    el.watch_signal(libc::SIGTERM, log_signal("a")).unwrap();
    assert!(SigSet::thread_get_mask().unwrap().iter().eq(initial_mask.iter()));

    let status = Command::new("sh").args(["-c", "kill -TERM $$; exit 3"]).status().unwrap();
    assert_eq!(status.signal(), Some(libc::SIGTERM));
}

fn signal_flood_does_not_block_handler_or_starve_timers() {
    let mut el = create_loop();
    el.watch_signal(SIGUSR1, |_, _, _| raise(Signal::SIGUSR1).unwrap()).unwrap();
    // The count exceeds the capacity of any pipe, and the loop does not run in between.
    for _ in 0..70_000 {
        raise(Signal::SIGUSR1).unwrap();
    }

    el.create_time_event(ms(10), log_timer("timer"));
    schedule_stop(&mut el, ms(20));
    let log = run_with_repeated_signal(Signal::SIGUSR1, || run_until_stopped(&mut el));
    assert_eq!(log, ["timer"]);
}

fn signal_stays_pending_while_its_callback_runs() {
    let mut el = create_loop();
    el.watch_signal(SIGUSR1, |el, log, _| {
        log.push("signal".into());
        raise(Signal::SIGUSR1).unwrap();
        run_iteration(el);
        assert_sleeps(el);
    })
    .unwrap();

    raise(Signal::SIGUSR1).unwrap();
    for _ in 0..2 {
        assert_eq!(run_iteration_with(&mut el, Flags::FULL_TURN), ["signal"]);
    }
}

/// Each letter is a step: `w` adds a watch, `u` removes one, and `h` registers a hook with
/// `signal_hook_registry`, as tokio does.
fn other_library_receives_signal_in_any_registration_order() {
    static HOOK_CALL_COUNT: AtomicUsize = AtomicUsize::new(0);
    fn count_hook_call() {
        HOOK_CALL_COUNT.fetch_add(1, Ordering::Relaxed);
    }

    for steps in ["wuh", "hwu", "whu", "wuhwu", "whuwu", "whwuu", "whuwuw"] {
        assert_succeeds_in_child(|| {
            let mut el = create_loop();
            let mut watch_ids = Vec::new();
            let mut has_hook = false;

            for step in steps.chars() {
                match step {
                    'w' => watch_ids.push(el.watch_signal(SIGTERM, log_signal("a")).unwrap()),
                    'u' => assert!(el.unwatch_signal(watch_ids.remove(0))),
                    _ => {
                        // SAFETY: the action does one atomic addition.
                        let result =
                            unsafe { signal_hook_registry::register(SIGTERM, count_hook_call) };
                        assert!(result.is_ok());
                        has_hook = true;
                    }
                }

                if has_hook || !watch_ids.is_empty() {
                    raise(Signal::SIGTERM).unwrap();
                    let hook_call_count = HOOK_CALL_COUNT.swap(0, Ordering::Relaxed);
                    assert_eq!(hook_call_count, usize::from(has_hook), "steps = {steps}");
                    assert_eq!(run_iteration(&mut el).len(), watch_ids.len(), "steps = {steps}");
                }
            }
        });
    }
}

fn previous_handler_is_chained_until_it_is_replaced() {
    static SIGNAL_COUNT: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count_signal(_: i32) {
        SIGNAL_COUNT.fetch_add(1, Ordering::Relaxed);
    }
    let raise_and_count_calls = || {
        raise(Signal::SIGHUP).unwrap();
        SIGNAL_COUNT.swap(0, Ordering::Relaxed)
    };
    // SAFETY: the only handler function that is passed does one atomic addition.
    let set_disposition = |handler| unsafe { signal(Signal::SIGHUP, handler) }.unwrap();

    let mut el = create_loop();
    set_disposition(SigHandler::Handler(count_signal));
    let id = el.watch_signal(SIGHUP, log_signal("a")).unwrap();
    assert_eq!(raise_and_count_calls(), 1);

    // SAFETY: the action does nothing.
    unsafe { signal_hook_registry::register(SIGHUP, || {}) }.unwrap();
    el.unwatch_signal(id);
    let id = el.watch_signal(SIGHUP, log_signal("a")).unwrap();
    assert_eq!(
        raise_and_count_calls(),
        1,
        "count_signal must be called once through the handler chain: loop, library, loop"
    );
    el.unwatch_signal(id);

    set_disposition(SigHandler::SigIgn);
    el.watch_signal(SIGHUP, log_signal("b")).unwrap();
    assert_eq!(raise_and_count_calls(), 0);
    assert_eq!(run_iteration(&mut el), ["b:SIGHUP"]);
}

fn default_action_applies_when_library_restores_handler_of_removed_watch() {
    let status = run_in_child(|| {
        let mut el = create_loop();
        let id = el.watch_signal(SIGTERM, log_signal("a")).unwrap();

        let ignore_action = SigAction::new(SigHandler::SigIgn, SaFlags::empty(), SigSet::empty());
        // SAFETY: `ignore_action` installs no handler function.
        let loop_action = unsafe { sigaction(Signal::SIGTERM, &ignore_action) }.unwrap();
        el.unwatch_signal(id);
        // SAFETY: `loop_action` is the action that was installed before `ignore_action`.
        unsafe { sigaction(Signal::SIGTERM, &loop_action) }.unwrap();

        raise(Signal::SIGTERM).unwrap();
    });
    assert!(matches!(status, WaitStatus::Signaled(_, Signal::SIGTERM, _)), "{status:?}");
}

fn watch_does_not_receive_signal_raised_before_its_creation() {
    let mut el = create_loop();
    el.watch_signal(SIGUSR1, log_signal("early")).unwrap();
    raise(Signal::SIGUSR1).unwrap();
    el.watch_signal(SIGUSR1, log_signal("late")).unwrap();

    assert_eq!(run_iteration(&mut el), ["early:SIGUSR1"]);
}

/// The test times out if the cost is quadratic in the number of watches.
fn many_watches_each_receive_signal() {
    let mut el = create_loop_with_state::<usize>();
    let mut ids = Vec::new();
    for _ in 0..150_000 {
        ids.push(el.watch_signal(SIGUSR1, |_, call_count, _| *call_count += 1).unwrap());
    }

    raise(Signal::SIGUSR1).unwrap();
    let mut call_count = 0;
    el.process_events(&mut call_count, Flags::FULL_TURN).unwrap();
    assert_eq!(call_count, ids.len());

    for id in ids {
        assert!(el.unwatch_signal(id));
    }
}

on_every_backend!(
    each_watch_receives_its_signal_once,
    signal_wakes_every_loop_that_watches_it,
    default_sigint_action_is_restored_after_last_watch,
    unwatch_restores_previous_disposition_and_preserves_newer_one,
    unwatchable_signals_are_rejected,
    signal_mask_is_unchanged_so_child_can_be_terminated,
    signal_flood_does_not_block_handler_or_starve_timers,
    signal_stays_pending_while_its_callback_runs,
    other_library_receives_signal_in_any_registration_order,
    previous_handler_is_chained_until_it_is_replaced,
    default_action_applies_when_library_restores_handler_of_removed_watch,
    watch_does_not_receive_signal_raised_before_its_creation,
    many_watches_each_receive_signal,
);
