//! The adapters for the API of ae.h, as implemented by Redis's ae.c or by ae's C library.
//!
//! Safety of every FFI call in this module: the loop is valid until it is dropped, and the context
//! outlives it.

use std::cell::Cell;
use std::ffi::{c_int, c_longlong};
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::c_support::{Context, Pointer, c_functions, round_up_to_millis};
use crate::sample::create_skip_error;
use crate::workloads::files::{FileLoop, FileLoopFamily, Progress, ReadHandler};
use crate::workloads::heartbeat::{RepeatMode, RepeatingTimerLoop, record_firing};
use crate::workloads::timers::{TimerLoop, TimerOptions};

const READABLE: c_int = 1;
const WRITABLE: c_int = 2;
const ALL_EVENTS: c_int = 3;
const DONT_WAIT: c_int = 4;
const NO_MORE: c_int = -1;

type FileProc = unsafe extern "C" fn(Pointer, c_int, Pointer, c_int);
type TimeProc = unsafe extern "C" fn(Pointer, c_longlong, Pointer) -> c_int;

c_functions! {
    fn aeCreateEventLoop(c_int) -> Pointer;
    fn aeDeleteEventLoop(Pointer);
    fn aeCreateFileEvent(Pointer, c_int, c_int, FileProc, Pointer) -> c_int;
    fn aeDeleteFileEvent(Pointer, c_int, c_int);
    fn aeCreateTimeEvent(Pointer, c_longlong, TimeProc, Pointer, Pointer) -> c_longlong;
    fn aeDeleteTimeEvent(Pointer, c_longlong) -> c_int;
    fn aeProcessEvents(Pointer, c_int) -> c_int;
    fn aeMain(Pointer);
    fn aeStop(Pointer);
}

pub(super) trait Library: 'static {
    const MAX_TIMER_COUNT: usize;
    const NEVER_FIRES_EARLY: bool = false;
    fn get_functions() -> &'static Result<Functions, String>;
}

pub(super) struct LibAe;
pub(super) struct RedisAe;

impl Library for LibAe {
    const MAX_TIMER_COUNT: usize = usize::MAX;
    const NEVER_FIRES_EARLY: bool = true;

    fn get_functions() -> &'static Result<Functions, String> {
        static FUNCTIONS: LazyLock<Result<Functions, String>> =
            LazyLock::new(|| load_functions("libae.so"));
        &FUNCTIONS
    }
}

impl Library for RedisAe {
    const MAX_TIMER_COUNT: usize = 10_000;

    fn get_functions() -> &'static Result<Functions, String> {
        static FUNCTIONS: LazyLock<Result<Functions, String>> =
            LazyLock::new(|| load_functions("libredis-ae.so"));
        &FUNCTIONS
    }
}

struct Loop {
    api: &'static Functions,
    el: Pointer,
}

impl Loop {
    fn new<L: Library>(set_size: usize) -> Result<Self> {
        let api = L::get_functions().as_ref().map_err(create_skip_error)?;
        // SAFETY: the function has no pointer parameters.
        let el = unsafe { (api.aeCreateEventLoop)(set_size as c_int) };
        ensure!(!el.is_null(), "aeCreateEventLoop failed");
        Ok(Self { api, el })
    }

    #[inline]
    fn run_iteration(&self, may_block: bool) {
        let flags = if may_block { ALL_EVENTS } else { ALL_EVENTS | DONT_WAIT };
        // SAFETY: see the module documentation.
        unsafe { (self.api.aeProcessEvents)(self.el, flags) };
    }
}

impl Drop for Loop {
    fn drop(&mut self) {
        // SAFETY: the loop is not used after this call.
        unsafe { (self.api.aeDeleteEventLoop)(self.el) }
    }
}

pub(super) struct AeC<L>(PhantomData<L>);

impl<L: Library> FileLoopFamily for AeC<L> {
    type Loop<H: ReadHandler> = FileAdapter<H, L>;
}

pub(super) struct FileAdapter<H, L> {
    base: Loop,
    context: Context<(Progress<H>, &'static Functions)>,
    library: PhantomData<L>,
}

unsafe extern "C" fn on_file<H: ReadHandler>(el: Pointer, fd: c_int, context: Pointer, _: c_int) {
    // SAFETY: see the module documentation.
    unsafe {
        let (progress, api) = &mut *context.cast::<(Progress<H>, &Functions)>();
        if progress.on_readable(fd) {
            (api.aeStop)(el);
        }
        if H::IS_ONE_SHOT {
            (api.aeDeleteFileEvent)(el, fd, READABLE);
        }
    }
}

impl<H: ReadHandler, L> FileAdapter<H, L> {
    #[inline]
    fn create_file_event(&self, fd: RawFd, mask: c_int) -> Result<()> {
        // SAFETY: see the module documentation.
        let status = unsafe {
            (self.base.api.aeCreateFileEvent)(
                self.base.el,
                fd,
                mask,
                on_file::<H>,
                self.context.as_ptr(),
            )
        };
        ensure!(status == 0, "aeCreateFileEvent failed");
        Ok(())
    }
}

impl<H: ReadHandler, L: Library> FileLoop<H> for FileAdapter<H, L> {
    fn new(progress: Progress<H>, set_size: usize) -> Result<Self> {
        let base = Loop::new::<L>(set_size)?;
        Ok(Self { context: Context::new((progress, base.api)), base, library: PhantomData })
    }

    fn with_progress<R>(&mut self, callback: impl FnOnce(&mut Progress<H>) -> R) -> R {
        self.context.with(|(progress, _)| callback(progress))
    }

    fn register_fd(&mut self, fd: RawFd) -> Result<()> {
        self.create_file_event(fd, READABLE)
    }

    fn set_write_interest(&mut self, fd: RawFd, is_enabled: bool) -> Result<()> {
        if is_enabled {
            return self.create_file_event(fd, WRITABLE);
        }
        // SAFETY: see the module documentation.
        unsafe { (self.base.api.aeDeleteFileEvent)(self.base.el, fd, WRITABLE) };
        Ok(())
    }

    fn run(&mut self) -> Result<()> {
        // SAFETY: see the module documentation.
        unsafe { (self.base.api.aeMain)(self.base.el) };
        Ok(())
    }

    fn run_iteration(&mut self) -> Result<()> {
        self.base.run_iteration(false);
        Ok(())
    }
}

/// ae.h has no cached clock and no reset, so each start reads the clock, and a reset deletes the timer
/// and creates a new one.
pub(super) struct TimerAdapter<L> {
    base: Loop,
    fired_count: Context<usize>,
    ids: Vec<c_longlong>,
    /// Without a registered fd, Redis's loop skips the poll that every other subject makes.
    _idle_pipe: (std::io::PipeReader, std::io::PipeWriter),
    library: PhantomData<L>,
}

unsafe extern "C" fn on_timer(_: Pointer, _: c_longlong, fired_count: Pointer) -> c_int {
    // SAFETY: see the module documentation.
    unsafe { *fired_count.cast::<usize>() += 1 };
    NO_MORE
}

impl<L: Library> TimerLoop for TimerAdapter<L> {
    const MAX_TIMER_COUNT: usize = L::MAX_TIMER_COUNT;
    type Delay = c_longlong;

    fn new(options: TimerOptions) -> Result<Self> {
        unsafe extern "C" fn ignore_event(_: Pointer, _: c_int, _: Pointer, _: c_int) {}

        let base = Loop::new::<L>(1024)?;
        let idle_pipe = std::io::pipe()?;
        let fd = idle_pipe.0.as_raw_fd();
        // SAFETY: see the module documentation.
        let status = unsafe {
            (base.api.aeCreateFileEvent)(base.el, fd, READABLE, ignore_event, ptr::null_mut())
        };
        ensure!(status == 0, "aeCreateFileEvent failed");
        Ok(Self {
            base,
            fired_count: Context::new(0),
            ids: vec![-1; options.capacity],
            _idle_pipe: idle_pipe,
            library: PhantomData,
        })
    }

    fn convert_delay(delay: Duration) -> c_longlong {
        round_up_to_millis(delay) as c_longlong
    }

    #[inline]
    fn start_timer<const READS_CLOCK: bool>(&mut self, index: usize, delay: c_longlong) {
        // SAFETY: see the module documentation.
        self.ids[index] = unsafe {
            (self.base.api.aeCreateTimeEvent)(
                self.base.el,
                delay,
                on_timer,
                self.fired_count.as_ptr(),
                ptr::null_mut(),
            )
        };
    }

    #[inline]
    fn cancel_timer(&mut self, index: usize) {
        // SAFETY: see the module documentation.
        let status = unsafe { (self.base.api.aeDeleteTimeEvent)(self.base.el, self.ids[index]) };
        assert_eq!(status, 0);
    }

    fn run_iteration(&mut self, may_block: bool) -> Result<usize> {
        self.base.run_iteration(may_block);
        Ok(self.fired_count.with(|fired_count| *fired_count))
    }
}

impl<L: Library> RepeatingTimerLoop for TimerAdapter<L> {
    const NEVER_FIRES_EARLY: bool = L::NEVER_FIRES_EARLY;

    fn start_repeating_timer(&mut self, index: usize, initial_delay: Duration, period: Duration) {
        thread_local! {
            /// Shared by all timers, because a timer's only user-data pointer holds its index.
            static PERIOD_MILLIS: Cell<c_int> = const { Cell::new(0) };
        }
        unsafe extern "C" fn on_heartbeat(_: Pointer, _: c_longlong, index: Pointer) -> c_int {
            record_firing(index.addr(), RepeatMode::FixedDelay);
            PERIOD_MILLIS.get()
        }

        PERIOD_MILLIS.set(round_up_to_millis(period) as c_int);
        let Loop { api, el } = &self.base;
        let user_data = ptr::without_provenance_mut(index);
        // SAFETY: see the module documentation.
        self.ids[index] = unsafe {
            (api.aeCreateTimeEvent)(
                *el,
                Self::convert_delay(initial_delay),
                on_heartbeat,
                user_data,
                ptr::null_mut(),
            )
        };
    }
}
