//! Fixtures and helpers that the tests share.

use std::cell::Cell;
use std::fs::File;
use std::io::Write;
use std::mem::DropGuard;
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::pthread::{pthread_kill, pthread_self};
use nix::sys::signal::{self, SigHandler, Signal};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use proptest::test_runner::{Config, RngSeed, TestRunner};

pub(crate) use ae_core::{
    Advance, Bindings, Error, EventLoop, FileEvent, FileId, Flags, Mask, Rearm, Stage, Time,
    TimerId,
};
pub(crate) use ae_testkit::{
    BackendCall, TestBackend, fail_next_call, get_backend_name, get_cpu_time, on_every_backend,
    take_call_counts,
};
pub(crate) use std::os::fd::AsRawFd;
pub(crate) use std::os::unix::net::UnixStream;
pub(crate) use std::time::{Duration, Instant};

/// The default loop state. Each callback appends an entry.
pub(crate) type Log = Vec<String>;
pub(crate) type Loop<S = Log> = EventLoop<S, TestBackend>;

pub(crate) const R: Mask = Mask::READABLE;
pub(crate) const W: Mask = Mask::WRITABLE;
pub(crate) const RW: Mask = Mask::BOTH;
pub(crate) const NO_WAIT: Flags = Flags::FULL_TURN.union(Flags::DONT_WAIT);
pub(crate) const HOUR: Duration = Duration::from_secs(3600);
pub(crate) const EMPTY_LOG: [&str; 0] = [];

pub(crate) fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) fn create_loop_with_state<S>() -> Loop<S> {
    EventLoop::with_backend(usize::MAX).unwrap()
}

pub(crate) fn create_loop() -> Loop {
    create_loop_with_state()
}

/// Creates a loop whose clock advances only through `advance_time`.
pub(crate) fn create_paused_loop() -> Loop {
    let mut el = create_loop();
    el.use_virtual_time(Advance::Manually);
    el
}

pub(crate) fn create_socket_pair() -> (UnixStream, UnixStream) {
    let (socket, peer) = UnixStream::pair().unwrap();
    socket.set_nonblocking(true).unwrap();
    peer.set_nonblocking(true).unwrap();
    (socket, peer)
}

/// Creates a socket pair whose first socket is readable and writable.
pub(crate) fn create_ready_pair() -> (UnixStream, UnixStream) {
    let (socket, peer) = create_socket_pair();
    send_byte(&peer);
    (socket, peer)
}

pub(crate) fn send_byte(mut socket: &UnixStream) {
    socket.write_all(b"x").unwrap();
}

/// Writes to the non-blocking `socket` until a write fails.
pub(crate) fn fill_send_buffer(mut socket: &UnixStream) {
    while socket.write(&[0; 4096]).is_ok() {}
}

/// Duplicates `io` to `target_fd`, which must be unused.
pub(crate) fn duplicate_fd(io: impl AsFd, target_fd: RawFd) -> OwnedFd {
    assert_eq!(fcntl(io, FcntlArg::F_DUPFD_CLOEXEC(target_fd)), Ok(target_fd));
    // SAFETY: the call above has just opened `target_fd`.
    unsafe { OwnedFd::from_raw_fd(target_fd) }
}

pub(crate) fn list_open_fds() -> Vec<RawFd> {
    // SAFETY: the call takes no pointer, and the kernel validates `fd`.
    (0..2048).filter(|&fd| unsafe { libc::fcntl(fd, libc::F_GETFD) } >= 0).collect()
}

/// Lowers the fd limit, and opens files until it is reached. Dropping the result frees the fds.
pub(crate) fn exhaust_fds() -> Vec<File> {
    ae_testkit::set_fd_limit(64);
    let mut files = Vec::new();
    while let Ok(file) = File::open("/dev/null") {
        files.push(file);
    }
    files
}

/// Returns a file handler that logs `name:R`, `name:W` or `name:RW`.
pub(crate) fn log_event<T, D>(
    name: &'static str,
) -> impl Fn(&mut Loop, &mut Log, FileEvent<'_, T, D>) {
    move |_, log, event| log.push(format_event(name, event.ready))
}

pub(crate) fn format_event(name: &str, ready: Mask) -> String {
    let read_suffix = if ready.contains(R) { "R" } else { "" };
    let write_suffix = if ready.contains(W) { "W" } else { "" };
    format!("{name}:{read_suffix}{write_suffix}")
}

/// Returns a hook or deferred call that logs `name`.
pub(crate) fn log_call(name: &'static str) -> impl Fn(&mut Loop, &mut Log) + Send {
    move |_, log| log.push(name.into())
}

/// Returns a timer handler that logs `name` and returns `rearm`.
pub(crate) fn log_and_rearm(
    name: &'static str,
    rearm: Rearm,
) -> impl Fn(&mut Loop, &mut Log, TimerId) -> Rearm {
    move |_, log, _| {
        log.push(name.into());
        rearm
    }
}

/// Returns a one-shot timer handler that logs `name`.
pub(crate) fn log_timer(name: &'static str) -> impl Fn(&mut Loop, &mut Log, TimerId) -> Rearm {
    log_and_rearm(name, Rearm::NoMore)
}

pub(crate) fn schedule_stop<S>(el: &mut Loop<S>, delay: Duration) {
    el.call_after(delay, |el, _| el.stop());
}

/// Runs one iteration with `flags`, and returns its log.
pub(crate) fn run_iteration_with(el: &mut Loop, flags: Flags) -> Log {
    let mut log = Log::new();
    el.process_events(&mut log, flags).unwrap();
    log
}

/// Runs one non-blocking iteration, and returns its log.
pub(crate) fn run_iteration(el: &mut Loop) -> Log {
    run_iteration_with(el, NO_WAIT)
}

/// Runs iterations with `flags` until one logs an entry, and returns that log.
pub(crate) fn wait_for_events_with(el: &mut Loop, flags: Flags) -> Log {
    loop {
        let log = run_iteration_with(el, flags);
        if !log.is_empty() {
            return log;
        }
    }
}

/// Runs blocking iterations until one logs an entry, and returns that log.
pub(crate) fn wait_for_events(el: &mut Loop) -> Log {
    wait_for_events_with(el, Flags::FULL_TURN)
}

pub(crate) fn run_until_stopped(el: &mut Loop) -> Log {
    let mut log = Log::new();
    el.run(&mut log).unwrap();
    log
}

pub(crate) fn sort_log(mut log: Log) -> Log {
    log.sort();
    log
}

/// Asserts that the loop is idle: one iteration blocks until a new timer expires.
#[track_caller]
pub(crate) fn assert_sleeps(el: &mut Loop) {
    el.create_time_event(ms(10), log_timer("slept"));
    assert_eq!(run_iteration_with(el, Flags::ALL_EVENTS), ["slept"]);
}

/// A counter whose clones share one value.
#[derive(Clone, Default)]
pub(crate) struct Counter(Rc<Cell<usize>>);

/// Increments a [`Counter`] when it is dropped.
pub(crate) struct DropTracker(Counter);

impl Counter {
    pub(crate) fn get(&self) -> usize {
        self.0.get()
    }

    pub(crate) fn increment(&self) {
        self.0.set(self.get() + 1);
    }

    /// Returns a timer finalizer that increments this counter.
    pub(crate) fn create_finalizer<S>(&self) -> impl FnOnce(&mut Loop<S>) + use<S> {
        let counter = self.clone();
        move |_| counter.increment()
    }

    pub(crate) fn create_drop_tracker(&self) -> DropTracker {
        DropTracker(self.clone())
    }
}

impl Drop for DropTracker {
    fn drop(&mut self) {
        self.0.increment();
    }
}

struct InjectedPanic;

/// Panics without printing a message.
pub(crate) fn inject_panic() -> ! {
    panic::resume_unwind(Box::new(InjectedPanic))
}

/// Returns `true` if `body` panicked through [`inject_panic`]. Any other panic propagates.
pub(crate) fn catch_injected_panic(body: impl FnOnce()) -> bool {
    match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(()) => false,
        Err(payload) if payload.is::<InjectedPanic>() => true,
        Err(payload) => panic::resume_unwind(payload),
    }
}

/// Sends `signal` to this thread repeatedly while `body` runs.
pub(crate) fn run_with_repeated_signal<T>(signal: Signal, body: impl FnOnce() -> T) -> T {
    // musl's thread ids are pointers, which are not `Send`.
    let target_thread = pthread_self() as usize;
    let is_finished = AtomicBool::new(false);

    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_finished.load(Ordering::Relaxed) {
                pthread_kill(target_thread as _, signal).unwrap();
                thread::sleep(Duration::from_micros(100));
            }
        });
        let _stop_guard = DropGuard::new((), |()| is_finished.store(true, Ordering::Relaxed));
        body()
    })
}

/// Like [`run_with_repeated_signal`], with a signal that the loop does not watch.
pub(crate) fn run_with_interrupts<T>(body: impl FnOnce() -> T) -> T {
    extern "C" fn ignore_signal(_: i32) {}
    // SAFETY: the handler does nothing.
    unsafe { signal::signal(Signal::SIGUSR2, SigHandler::Handler(ignore_signal)) }.unwrap();

    run_with_repeated_signal(Signal::SIGUSR2, body)
}

/// Runs `body` in a forked child, and returns the child's wait status.
pub(crate) fn run_in_child(body: impl FnOnce()) -> WaitStatus {
    // SAFETY: each test runs in a separate process, in which no other thread is active.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => waitpid(child, None).unwrap(),
        ForkResult::Child => {
            nix::unistd::alarm::set(60);
            let has_panicked = panic::catch_unwind(AssertUnwindSafe(body)).is_err();
            // SAFETY: the child exits here, without running the parent's exit handlers.
            unsafe { libc::_exit(has_panicked.into()) }
        }
    }
}

#[track_caller]
pub(crate) fn assert_succeeds_in_child(body: impl FnOnce()) {
    let status = run_in_child(body);
    assert!(matches!(status, WaitStatus::Exited(_, 0)), "the forked child failed: {status:?}");
}

/// Creates a property test runner with a fixed seed. `PROPTEST_CASES` and `PROPTEST_RNG_SEED`
/// override `case_count` and the seed, for soak tests.
pub(crate) fn create_seeded_runner(case_count: u32) -> TestRunner {
    let config = Config {
        cases: case_count,
        rng_seed: RngSeed::Fixed(0xae),
        failure_persistence: None,
        ..Config::default()
    };
    TestRunner::new(proptest::test_runner::contextualize_config(config))
}
