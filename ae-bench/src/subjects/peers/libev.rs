//! The adapters for libev 4 on epoll, with preallocated watchers.
//!
//! Safety of every FFI call in this module: the loop is valid until it is dropped, and the watchers
//! and the context outlive it without moving.

use std::ffi::{c_int, c_uint};
use std::os::fd::RawFd;
use std::ptr;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::c_support::{Context, Pointer, c_functions};
use crate::sample::create_skip_error;
use crate::workloads::files::{FileLoop, FileLoopFamily, Progress, ReadHandler};
use crate::workloads::heartbeat::{RepeatMode, RepeatingTimerLoop, record_firing};
use crate::workloads::timers::{TimerLoop, TimerOptions};

const BACKEND_EPOLL: c_uint = 4;
const RUN_NOWAIT: c_int = 1;
const RUN_ONCE: c_int = 2;
const BREAK_ONE: c_int = 1;
const READ: c_int = 1;
const WRITE: c_int = 2;
/// The flag that `ev_io_set` adds, to indicate that the fd may refer to a new file.
const NEW_FD: c_int = 0x80;

#[repr(C)]
#[derive(Clone, Copy)]
struct Watcher<T> {
    active: c_int,
    pending: c_int,
    priority: c_int,
    data: Pointer,
    callback: unsafe extern "C" fn(Pointer, *mut Self, c_int),
    kind: T,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Io {
    next: Pointer,
    fd: c_int,
    events: c_int,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Timer {
    after: f64,
    repeat: f64,
}

impl<T> Watcher<T> {
    fn new(
        data: Pointer,
        callback: unsafe extern "C" fn(Pointer, *mut Self, c_int),
        kind: T,
    ) -> Self {
        Self { active: 0, pending: 0, priority: 0, data, callback, kind }
    }
}

c_functions! {
    fn ev_loop_new(c_uint) -> Pointer;
    fn ev_loop_destroy(Pointer);
    fn ev_run(Pointer, c_int) -> c_int;
    fn ev_break(Pointer, c_int);
    fn ev_now_update(Pointer);
    fn ev_io_start(Pointer, *mut Watcher<Io>);
    fn ev_io_stop(Pointer, *mut Watcher<Io>);
    fn ev_timer_start(Pointer, *mut Watcher<Timer>);
    fn ev_timer_stop(Pointer, *mut Watcher<Timer>);
    fn ev_timer_again(Pointer, *mut Watcher<Timer>);
}

struct Loop {
    api: &'static Functions,
    el: Pointer,
}

impl Loop {
    fn new() -> Result<Self> {
        static FUNCTIONS: LazyLock<Result<Functions, String>> =
            LazyLock::new(|| load_functions("libev.so.4"));
        let api = FUNCTIONS.as_ref().map_err(create_skip_error)?;
        // SAFETY: the function has no pointer parameters.
        let el = unsafe { (api.ev_loop_new)(BACKEND_EPOLL) };
        ensure!(!el.is_null(), "ev_loop_new failed");
        Ok(Self { api, el })
    }

    #[inline]
    fn run(&self, flags: c_int) {
        // SAFETY: see the module documentation.
        unsafe { (self.api.ev_run)(self.el, flags) };
    }
}

impl Drop for Loop {
    fn drop(&mut self) {
        // SAFETY: the loop is not used after this call.
        unsafe { (self.api.ev_loop_destroy)(self.el) }
    }
}

pub(super) struct Libev;

impl FileLoopFamily for Libev {
    type Loop<H: ReadHandler> = FileAdapter<H>;
}

pub(super) struct FileAdapter<H> {
    base: Loop,
    context: Context<(Progress<H>, &'static Functions)>,
    readers: Vec<Watcher<Io>>,
    writers: Vec<Watcher<Io>>,
}

unsafe extern "C" fn on_io<H: ReadHandler>(el: Pointer, watcher: *mut Watcher<Io>, _: c_int) {
    // SAFETY: see the module documentation.
    unsafe {
        let (progress, api) = &mut *(*watcher).data.cast::<(Progress<H>, &Functions)>();
        if progress.on_readable((*watcher).kind.fd) {
            (api.ev_break)(el, BREAK_ONE);
        }
        if H::IS_ONE_SHOT {
            (api.ev_io_stop)(el, watcher);
        }
    }
}

impl<H: ReadHandler> FileLoop<H> for FileAdapter<H> {
    fn new(progress: Progress<H>, set_size: usize) -> Result<Self> {
        let base = Loop::new()?;
        let context = Context::new((progress, base.api));
        let create_watchers = |events: c_int| {
            let create_watcher = |fd| {
                Watcher::new(context.as_ptr(), on_io::<H>, Io { next: ptr::null_mut(), fd, events })
            };
            (0..set_size as c_int).map(create_watcher).collect()
        };
        Ok(Self { base, readers: create_watchers(READ), writers: create_watchers(WRITE), context })
    }

    fn with_progress<R>(&mut self, callback: impl FnOnce(&mut Progress<H>) -> R) -> R {
        self.context.with(|(progress, _)| callback(progress))
    }

    fn register_fd(&mut self, fd: RawFd) -> Result<()> {
        let reader = &mut self.readers[fd as usize];
        reader.kind.events = READ | NEW_FD;
        // SAFETY: see the module documentation.
        unsafe { (self.base.api.ev_io_start)(self.base.el, reader) };
        Ok(())
    }

    #[inline]
    fn set_write_interest(&mut self, fd: RawFd, is_enabled: bool) -> Result<()> {
        let start_or_stop =
            if is_enabled { self.base.api.ev_io_start } else { self.base.api.ev_io_stop };
        // SAFETY: see the module documentation.
        unsafe { start_or_stop(self.base.el, &mut self.writers[fd as usize]) };
        Ok(())
    }

    fn run(&mut self) -> Result<()> {
        self.base.run(0);
        Ok(())
    }

    fn run_iteration(&mut self) -> Result<()> {
        self.base.run(RUN_NOWAIT);
        Ok(())
    }
}

pub(super) struct TimerAdapter {
    base: Loop,
    fired_count: Context<usize>,
    watchers: Vec<Watcher<Timer>>,
}

unsafe extern "C" fn on_timer(_: Pointer, watcher: *mut Watcher<Timer>, _: c_int) {
    // SAFETY: see the module documentation.
    unsafe { *(*watcher).data.cast::<usize>() += 1 };
}

impl TimerAdapter {
    #[inline]
    fn call_timer_function<const READS_CLOCK: bool>(
        &mut self,
        function: unsafe extern "C" fn(Pointer, *mut Watcher<Timer>),
        index: usize,
    ) {
        // SAFETY: see the module documentation.
        unsafe {
            if READS_CLOCK {
                (self.base.api.ev_now_update)(self.base.el);
            }
            function(self.base.el, &mut self.watchers[index]);
        }
    }
}

impl TimerLoop for TimerAdapter {
    type Delay = f64;

    fn new(options: TimerOptions) -> Result<Self> {
        let fired_count = Context::new(0);
        let watcher =
            Watcher::new(fired_count.as_ptr(), on_timer, Timer { after: 0.0, repeat: 0.0 });
        Ok(Self { base: Loop::new()?, fired_count, watchers: vec![watcher; options.capacity] })
    }

    fn convert_delay(delay: Duration) -> f64 {
        delay.as_secs_f64()
    }

    #[inline]
    fn start_timer<const READS_CLOCK: bool>(&mut self, index: usize, delay: f64) {
        self.watchers[index].kind = Timer { after: delay, repeat: 0.0 };
        self.call_timer_function::<READS_CLOCK>(self.base.api.ev_timer_start, index);
    }

    #[inline]
    fn cancel_timer(&mut self, index: usize) {
        self.call_timer_function::<false>(self.base.api.ev_timer_stop, index);
    }

    #[inline]
    fn reset_timer<const READS_CLOCK: bool>(&mut self, index: usize, delay: f64) {
        self.watchers[index].kind.repeat = delay;
        self.call_timer_function::<READS_CLOCK>(self.base.api.ev_timer_again, index);
    }

    fn run_iteration(&mut self, may_block: bool) -> Result<usize> {
        self.base.run(if may_block { RUN_ONCE } else { RUN_NOWAIT });
        Ok(self.fired_count.with(|fired_count| *fired_count))
    }
}

impl RepeatingTimerLoop for TimerAdapter {
    fn start_repeating_timer(&mut self, index: usize, initial_delay: Duration, period: Duration) {
        unsafe extern "C" fn on_heartbeat(_: Pointer, watcher: *mut Watcher<Timer>, _: c_int) {
            // SAFETY: see the module documentation.
            record_firing(unsafe { (*watcher).data.addr() }, RepeatMode::FixedRate);
        }

        let schedule = Timer {
            after: Self::convert_delay(initial_delay),
            repeat: Self::convert_delay(period),
        };
        self.watchers[index] =
            Watcher::new(ptr::without_provenance_mut(index), on_heartbeat, schedule);
        self.call_timer_function::<true>(self.base.api.ev_timer_start, index);
    }
}
