//! Watching child processes for their exit.

use std::io::{self, BufRead};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};

use ae_core::signal::{ChildId, SIGKILL};
use nix::errno::Errno;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use crate::support::*;

fn spawn_shell(script: &str) -> Child {
    Command::new("sh")
        .args(["-c", script])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap()
}

/// Spawns a child that exits with `exit_code`, and waits until the exit has closed its stdout.
fn spawn_exited_child(exit_code: i32) -> Child {
    let mut child = spawn_shell(&format!("exit {exit_code}"));
    io::read_to_string(child.stdout.take().unwrap()).unwrap();
    std::thread::sleep(ms(5));
    child
}

/// Spawns and watches a child that exits with code 3 when the returned stdin is dropped.
fn watch_blocked_child(el: &mut Loop) -> (ChildId, Option<ChildStdin>) {
    let mut child = spawn_shell("read line; exit 3");
    let stdin = child.stdin.take();
    drop(child.stdout.take());

    let id = el.watch_child(child, log_exit).unwrap();
    (id, stdin)
}

fn log_exit(_: &mut Loop, log: &mut Log, result: io::Result<ExitStatus>) {
    let code_or_errno = result.map(|status| status.code()).map_err(|error| error.raw_os_error());
    log.push(format!("{code_or_errno:?}"));
}

fn assert_all_children_are_reaped() {
    assert_eq!(waitpid(None, Some(WaitPidFlag::WNOHANG)), Err(Errno::ECHILD));
}

fn each_child_reports_its_status_and_is_reaped() {
    let mut el = create_loop();
    for exit_code in 10..20 {
        // `read` returns when the loop closes the child's stdin.
        let child = spawn_shell(&format!("read line; exit {exit_code}"));
        el.watch_child(child, log_exit).unwrap();
    }

    let mut log = Log::new();
    while log.len() < 10 {
        log.extend(wait_for_events(&mut el));
    }

    let expected: Vec<_> = (10..20).map(|exit_code| format!("Ok(Some({exit_code}))")).collect();
    assert_eq!(sort_log(log), expected);
    assert_all_children_are_reaped();
    assert_eq!(
        run_iteration_with(&mut el, Flags::FILE_EVENTS),
        EMPTY_LOG,
        "SIGCHLD must be unwatched after the last exit"
    );
}

fn child_that_exited_before_watch_is_reported() {
    let mut el = create_loop();
    el.watch_child(spawn_exited_child(7), log_exit).unwrap();
    assert_eq!(wait_for_events(&mut el), ["Ok(Some(7))"]);

    let mut reaped_child = spawn_exited_child(8);
    reaped_child.wait().unwrap();
    el.watch_child(reaped_child, log_exit).unwrap();
    assert_eq!(run_iteration_with(&mut el, Flags::FILE_EVENTS), ["Ok(Some(8))"]);
    assert_all_children_are_reaped();
}

fn unwatched_child_is_not_reaped() {
    let mut unwatched_child = spawn_exited_child(5);
    let mut el = create_loop();
    el.watch_child(spawn_shell("read line; exit 6"), log_exit).unwrap();

    assert_eq!(wait_for_events(&mut el), ["Ok(Some(6))"]);
    assert_eq!(unwatched_child.wait().unwrap().code(), Some(5));
}

fn externally_reaped_child_is_reported_as_error() {
    let mut el = create_loop();
    let mut child = spawn_shell("read line");
    let stdin = child.stdin.take();
    el.watch_child(child, log_exit).unwrap();

    drop(stdin);
    while nix::sys::wait::wait() == Err(Errno::EINTR) {}
    assert_eq!(wait_for_events(&mut el), [format!("Err(Some({}))", libc::ECHILD)]);
}

fn child_can_be_signalled_until_it_is_reaped() {
    let mut el = create_loop();
    let id = el.watch_child(spawn_shell("exec sleep 100"), log_exit).unwrap();
    assert!(el.signal_child(id, 100_000).is_err());

    el.signal_child(id, SIGKILL).unwrap();
    assert_eq!(wait_for_events(&mut el), ["Ok(None)"]);
    assert!(matches!(el.signal_child(id, SIGKILL), Err(Error::DeadId)));
}

fn child_process_group_can_be_signalled() {
    let mut command = Command::new("sh");
    command.args(["-c", "sleep 1000 & echo started; wait"]).process_group(0).stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let pid = child.id();
    let mut lines = io::BufReader::new(child.stdout.take().unwrap()).lines();

    let mut el = create_loop();
    let id = el.watch_child(child, log_exit).unwrap();
    assert_eq!(id.pid(), pid);
    assert_eq!(lines.next().unwrap().unwrap(), "started");

    el.signal_child_group(id, SIGKILL).unwrap();
    assert_eq!(wait_for_events(&mut el), ["Ok(None)"]);
    assert!(lines.next().is_none(), "expected EOF, because SIGKILL also terminates `sleep`");
}

fn exit_handler_can_wait_for_another_child() {
    let mut el = create_loop();
    el.watch_child(spawn_shell("read line"), |el, log, _| {
        el.watch_child(spawn_shell("read line; exit 2"), log_exit).unwrap();
        log.extend(wait_for_events(el));
    })
    .unwrap();

    assert_eq!(wait_for_events(&mut el), ["Ok(Some(2))"]);
}

fn externally_reaped_child_among_two_is_reported_and_not_signalled() {
    let mut el = create_loop();
    let (first_id, first_stdin) = watch_blocked_child(&mut el);
    let (_, second_stdin) = watch_blocked_child(&mut el);

    drop(first_stdin);
    while waitpid(Pid::from_raw(first_id.pid() as i32), None) == Err(Errno::EINTR) {}
    assert!(matches!(el.signal_child(first_id, SIGKILL), Err(Error::DeadId)));
    assert_eq!(wait_for_events(&mut el), [format!("Err(Some({}))", libc::ECHILD)]);

    drop(second_stdin);
    assert_eq!(wait_for_events(&mut el), ["Ok(Some(3))"]);
}

fn exit_is_reported_with_any_sigchld_disposition() {
    extern "C" fn ignore_signal(_: i32) {}
    // SAFETY: the only handler function that is passed does nothing.
    let set_disposition = |handler| unsafe { signal(Signal::SIGCHLD, handler) }.unwrap();
    let wait_for_exit = |el: &mut Loop, stdin| {
        drop(stdin);
        wait_for_events(el)
    };

    // A forked child has no other thread that could receive the signal.
    assert_succeeds_in_child(|| {
        let mut el = create_loop();
        let (_, stdin) = watch_blocked_child(&mut el);
        set_disposition(SigHandler::Handler(ignore_signal));
        assert_eq!(wait_for_exit(&mut el, stdin), ["Ok(Some(3))"], "SIGCHLD handler is replaced");

        set_disposition(SigHandler::SigIgn);
        let (_, stdin) = watch_blocked_child(&mut el);
        assert_eq!(wait_for_exit(&mut el, stdin), ["Ok(Some(3))"], "SIG_IGN precedes the watch");

        let (_, stdin) = watch_blocked_child(&mut el);
        set_disposition(SigHandler::SigIgn);
        assert_eq!(wait_for_exit(&mut el, stdin), [format!("Err(Some({}))", libc::ECHILD)]);

        set_disposition(SigHandler::SigDfl);
        SigSet::from(Signal::SIGCHLD).thread_block().unwrap();
        let (_, stdin) = watch_blocked_child(&mut el);
        assert_eq!(wait_for_exit(&mut el, stdin), ["Ok(Some(3))"], "SIGCHLD is blocked");
    });
}

fn exit_is_reported_with_any_flags_and_set_size_zero() {
    let mut el = Loop::with_backend(0).unwrap();
    for flags in [Flags::FILE_EVENTS, Flags::TIME_EVENTS, Flags::TIME_EVENTS | Flags::DONT_WAIT] {
        let (_, stdin) = watch_blocked_child(&mut el);
        assert_eq!(el.metrics().files, 0);

        drop(stdin);
        assert_eq!(wait_for_events_with(&mut el, flags), ["Ok(Some(3))"]);
    }
}

fn exit_is_reported_when_fds_are_exhausted() {
    let mut el = create_loop();
    let mut child = spawn_shell("read line; exit 4");
    let stdin = child.stdin.take();

    let _open_files = exhaust_fds();
    el.watch_child(child, log_exit).unwrap();
    assert_sleeps(&mut el);

    drop(stdin);
    assert_eq!(wait_for_events(&mut el), ["Ok(Some(4))"]);
    assert_all_children_are_reaped();
}

fn forked_process_does_not_inherit_child_watches() {
    let mut el = create_loop();
    let (id, _stdin) = watch_blocked_child(&mut el);
    el.signal_child(id, SIGKILL).unwrap();

    assert_succeeds_in_child(|| {
        assert!(matches!(el.signal_child(id, SIGKILL), Err(Error::DeadId)));
        // If SIGCHLD arrived before the fork, its wake-up is inherited and uses one iteration.
        assert!(run_iteration(&mut el).is_empty());
        assert_sleeps(&mut el);
    });
    assert_eq!(wait_for_events(&mut el), ["Ok(None)"]);
}

/// Counts the `waitpid` calls that `Child::try_wait` makes, by interposing the libc function.
#[cfg(not(target_os = "solaris"))] // The libc crate has no `wait4` on Solaris.
mod cost {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    static WAITPID_COUNT: AtomicUsize = AtomicUsize::new(0);

    #[unsafe(no_mangle)]
    unsafe extern "C" fn waitpid(pid: libc::pid_t, status: *mut i32, options: i32) -> libc::pid_t {
        WAITPID_COUNT.fetch_add(1, Ordering::Relaxed);
        // SAFETY: `wait4` has the preconditions of `waitpid`, and its `rusage` may be null.
        unsafe { libc::wait4(pid, status, options, std::ptr::null_mut()) }
    }

    fn exit_costs_one_waitpid_despite_unwatched_zombie() {
        let mut unwatched_child = spawn_exited_child(5);
        let mut el = create_loop();
        let children: Vec<_> = (0..20).map(|_| watch_blocked_child(&mut el)).collect();

        for (_, stdin) in children {
            WAITPID_COUNT.store(0, Ordering::Relaxed);
            drop(stdin);
            assert_eq!(wait_for_events(&mut el), ["Ok(Some(3))"]);
            assert_eq!(WAITPID_COUNT.load(Ordering::Relaxed), 1);
        }
        assert_eq!(unwatched_child.wait().unwrap().code(), Some(5));
    }

    on_every_backend!(exit_costs_one_waitpid_despite_unwatched_zombie);
}

on_every_backend!(
    each_child_reports_its_status_and_is_reaped,
    child_that_exited_before_watch_is_reported,
    unwatched_child_is_not_reaped,
    externally_reaped_child_is_reported_as_error,
    child_can_be_signalled_until_it_is_reaped,
    child_process_group_can_be_signalled,
    exit_handler_can_wait_for_another_child,
    externally_reaped_child_among_two_is_reported_and_not_signalled,
    exit_is_reported_with_any_sigchld_disposition,
    exit_is_reported_with_any_flags_and_set_size_zero,
    exit_is_reported_when_fds_are_exhausted,
    forked_process_does_not_inherit_child_watches,
);
