//! The adapters for libuv 1, with preallocated handles.
//!
//! Safety of every FFI call in this module: the loop is valid until it is dropped, and the handles
//! and the context outlive it without moving.

use std::ffi::{c_int, c_uint};
use std::io::IoSlice;
use std::net::TcpStream;
use std::os::fd::{IntoRawFd, RawFd};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, ensure};
use libc::iovec;

use super::c_support::{Arena, Context, Pointer, c_functions, round_up_to_millis};
use crate::sample::create_skip_error;
use crate::workloads::files::{FileLoop, FileLoopFamily, Progress, ReadHandler};
use crate::workloads::heartbeat::{RepeatMode, RepeatingTimerLoop, record_firing};
use crate::workloads::servers::{READ_BUFFER_LEN, Server};
use crate::workloads::timers::{TimerLoop, TimerOptions};

const RUN_DEFAULT: c_int = 0;
const RUN_ONCE: c_int = 1;
const RUN_NOWAIT: c_int = 2;
const POLL: c_int = 8;
const TCP: c_int = 12;
const TIMER: c_int = 13;
const READABLE: c_int = 1;
const WRITABLE: c_int = 2;

/// The leading public fields of `uv_handle_t`. `uv_loop_t` also starts with a `data` pointer, which
/// holds the `Loop`'s context.
#[repr(C)]
struct Handle {
    data: usize,
    el: *mut Pointer,
}

c_functions! {
    fn uv_loop_size() -> usize;
    fn uv_loop_init(Pointer) -> c_int;
    fn uv_loop_close(Pointer) -> c_int;
    fn uv_run(Pointer, c_int) -> c_int;
    fn uv_stop(Pointer);
    fn uv_update_time(Pointer);
    fn uv_walk(Pointer, unsafe extern "C" fn(Pointer, Pointer), Pointer);
    fn uv_close(Pointer, Pointer);
    fn uv_handle_size(c_int) -> usize;
    fn uv_poll_init(Pointer, Pointer, c_int) -> c_int;
    fn uv_poll_start(Pointer, c_int, unsafe extern "C" fn(*mut Handle, c_int, c_int)) -> c_int;
    fn uv_poll_stop(*mut Handle) -> c_int;
    fn uv_timer_init(Pointer, Pointer) -> c_int;
    fn uv_timer_start(Pointer, unsafe extern "C" fn(*mut Handle), u64, u64) -> c_int;
    fn uv_timer_stop(Pointer) -> c_int;
    fn uv_tcp_init(Pointer, Pointer) -> c_int;
    fn uv_tcp_open(Pointer, c_int) -> c_int;
    fn uv_read_start(Pointer, unsafe extern "C" fn(*mut Handle, usize, *mut iovec), unsafe extern "C" fn(*mut Handle, isize, *const iovec)) -> c_int;
    fn uv_try_write(Pointer, *const iovec, c_uint) -> c_int;
}

struct Loop<T> {
    api: &'static Functions,
    el: Pointer,
    context: Context<(T, &'static Functions)>,
    handles: Arena,
    _loop_memory: Arena,
}

impl<T> Loop<T> {
    fn new(state: T, handle_type: c_int, handle_count: usize) -> Result<Self> {
        static FUNCTIONS: LazyLock<Result<Functions, String>> =
            LazyLock::new(|| load_functions("libuv.so.1"));
        let api = FUNCTIONS.as_ref().map_err(create_skip_error)?;
        // SAFETY: `loop_memory` has the size that `uv_loop_size` returns.
        unsafe {
            let mut loop_memory = Arena::new(1, (api.uv_loop_size)());
            let context = Context::new((state, api));
            let el = loop_memory.element_ptr(0);
            ensure!((api.uv_loop_init)(el) == 0, "uv_loop_init failed");
            el.cast::<Pointer>().write(context.as_ptr());
            Ok(Self {
                api,
                el,
                context,
                handles: Arena::new(handle_count, (api.uv_handle_size)(handle_type)),
                _loop_memory: loop_memory,
            })
        }
    }

    #[inline]
    fn run(&self, mode: c_int) {
        // SAFETY: see the module documentation.
        unsafe { (self.api.uv_run)(self.el, mode) };
    }

    /// # Safety
    /// `handle` must belong to a `Loop<T>`, and the caller must be one of that loop's callbacks.
    #[inline]
    unsafe fn get_context<'a>(handle: *mut Handle) -> &'a mut (T, &'static Functions) {
        // SAFETY: `new` has stored the context in the loop's `data` field.
        unsafe { &mut *(*(*handle).el).cast() }
    }
}

impl<T> Drop for Loop<T> {
    fn drop(&mut self) {
        unsafe extern "C" fn close_handle(handle: Pointer, api: Pointer) {
            // SAFETY: `api` is the function table that is passed to `uv_walk`.
            unsafe { ((*api.cast::<Functions>()).uv_close)(handle, std::ptr::null_mut()) }
        }
        // SAFETY: `run` completes the closing of the handles, and the loop is not used afterwards.
        unsafe {
            (self.api.uv_walk)(
                self.el,
                close_handle,
                std::ptr::from_ref(self.api).cast_mut().cast(),
            );
            self.run(RUN_DEFAULT);
            (self.api.uv_loop_close)(self.el);
        }
    }
}

pub(super) struct Libuv;

impl FileLoopFamily for Libuv {
    type Loop<H: ReadHandler> = FileAdapter<H>;
}

pub(super) struct FileAdapter<H>(Loop<Progress<H>>);

unsafe extern "C" fn on_poll<H: ReadHandler>(handle: *mut Handle, _: c_int, _: c_int) {
    // SAFETY: see the module documentation.
    unsafe {
        let (progress, api) = Loop::<Progress<H>>::get_context(handle);
        if progress.on_readable((*handle).data as RawFd) {
            (api.uv_stop)((*handle).el.cast());
        }
        if H::IS_ONE_SHOT {
            (api.uv_poll_stop)(handle);
        }
    }
}

impl<H: ReadHandler> FileLoop<H> for FileAdapter<H> {
    fn new(progress: Progress<H>, set_size: usize) -> Result<Self> {
        Loop::new(progress, POLL, set_size).map(Self)
    }

    fn with_progress<R>(&mut self, callback: impl FnOnce(&mut Progress<H>) -> R) -> R {
        self.0.context.with(|(progress, _)| callback(progress))
    }

    /// A handle is initialized once and then only started and stopped, which is the cheapest use of libuv.
    fn register_fd(&mut self, fd: RawFd) -> Result<()> {
        let handle = self.0.handles.element_ptr(fd as usize).cast::<Handle>();
        // SAFETY: see the module documentation. A handle is zeroed until it is initialized.
        unsafe {
            if (*handle).el.is_null() {
                let status = (self.0.api.uv_poll_init)(self.0.el, handle.cast(), fd);
                ensure!(status == 0, "uv_poll_init failed");
                (*handle).data = fd as usize;
            }
        }
        self.set_write_interest(fd, false)
    }

    #[inline]
    fn set_write_interest(&mut self, fd: RawFd, is_enabled: bool) -> Result<()> {
        let events = if is_enabled { READABLE | WRITABLE } else { READABLE };
        // SAFETY: see the module documentation.
        let status = unsafe {
            (self.0.api.uv_poll_start)(
                self.0.handles.element_ptr(fd as usize),
                events,
                on_poll::<H>,
            )
        };
        ensure!(status == 0, "uv_poll_start failed");
        Ok(())
    }

    fn run(&mut self) -> Result<()> {
        self.0.run(RUN_DEFAULT);
        Ok(())
    }

    fn run_iteration(&mut self) -> Result<()> {
        self.0.run(RUN_NOWAIT);
        Ok(())
    }
}

pub(super) struct TimerAdapter(Loop<usize>);

unsafe extern "C" fn on_timer(handle: *mut Handle) {
    // SAFETY: see the module documentation.
    unsafe {
        let (fired_count, api) = Loop::<usize>::get_context(handle);
        *fired_count += 1;
        // Otherwise an iteration that fires its timers before the poll would then block.
        (api.uv_stop)((*handle).el.cast());
    }
}

impl TimerLoop for TimerAdapter {
    type Delay = u64;

    fn new(options: TimerOptions) -> Result<Self> {
        let mut el = Loop::new(0, TIMER, options.capacity)?;
        for index in 0..options.capacity {
            // SAFETY: see the module documentation.
            unsafe { (el.api.uv_timer_init)(el.el, el.handles.element_ptr(index)) };
        }
        Ok(Self(el))
    }

    fn convert_delay(delay: Duration) -> u64 {
        round_up_to_millis(delay)
    }

    #[inline]
    fn start_timer<const READS_CLOCK: bool>(&mut self, index: usize, delay: u64) {
        // SAFETY: see the module documentation.
        unsafe {
            if READS_CLOCK {
                (self.0.api.uv_update_time)(self.0.el);
            }
            (self.0.api.uv_timer_start)(self.0.handles.element_ptr(index), on_timer, delay, 0);
        }
    }

    #[inline]
    fn cancel_timer(&mut self, index: usize) {
        // SAFETY: see the module documentation.
        unsafe { (self.0.api.uv_timer_stop)(self.0.handles.element_ptr(index)) };
    }

    #[inline]
    fn reset_timer<const READS_CLOCK: bool>(&mut self, index: usize, delay: u64) {
        self.start_timer::<READS_CLOCK>(index, delay);
    }

    fn run_iteration(&mut self, may_block: bool) -> Result<usize> {
        self.0.run(if may_block { RUN_ONCE } else { RUN_NOWAIT });
        Ok(self.0.context.with(|(fired_count, _)| *fired_count))
    }
}

impl RepeatingTimerLoop for TimerAdapter {
    fn start_repeating_timer(&mut self, index: usize, initial_delay: Duration, period: Duration) {
        unsafe extern "C" fn on_heartbeat(handle: *mut Handle) {
            // SAFETY: see the module documentation.
            record_firing(unsafe { (*handle).data }, RepeatMode::FixedDelay);
        }
        let handle = self.0.handles.element_ptr(index);
        // SAFETY: see the module documentation.
        unsafe {
            (*handle.cast::<Handle>()).data = index;
            (self.0.api.uv_update_time)(self.0.el);
            (self.0.api.uv_timer_start)(
                handle,
                on_heartbeat,
                round_up_to_millis(initial_delay),
                round_up_to_millis(period),
            );
        }
    }
}

struct EchoState {
    /// Shared by all connections.
    buffer: Vec<u8>,
    echoed_len: usize,
}

/// One `uv_tcp_t` per connection. `uv_try_write` needs no write request while the send buffer has capacity.
pub(super) struct ServerAdapter {
    el: Loop<EchoState>,
    connection_count: usize,
}

unsafe extern "C" fn on_alloc(handle: *mut Handle, _: usize, uv_buffer: *mut iovec) {
    // SAFETY: see the module documentation.
    unsafe {
        let buffer = &mut Loop::<EchoState>::get_context(handle).0.buffer;
        *uv_buffer = iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    }
}

unsafe extern "C" fn on_read(handle: *mut Handle, read_result: isize, uv_buffer: *const iovec) {
    let Ok(read_len @ 1..) = usize::try_from(read_result) else { return };
    // SAFETY: see the module documentation.
    unsafe {
        let (state, api) = Loop::<EchoState>::get_context(handle);
        let output = iovec { iov_len: read_len, ..*uv_buffer };
        let sent_len = (api.uv_try_write)(handle.cast(), &output, 1);
        assert_eq!(sent_len, read_len as c_int);
        state.echoed_len += read_len;
    }
}

impl Server for ServerAdapter {
    fn new(sockets: &mut Vec<TcpStream>) -> Result<Self> {
        let connection_count = sockets.len();
        let state = EchoState { buffer: vec![0; READ_BUFFER_LEN], echoed_len: 0 };
        let mut el = Loop::new(state, TCP, connection_count)?;

        for (index, socket) in sockets.drain(..).enumerate() {
            let handle = el.handles.element_ptr(index);
            // SAFETY: see the module documentation. The handle takes ownership of the socket.
            let status = unsafe {
                (el.api.uv_tcp_init)(el.el, handle)
                    | (el.api.uv_tcp_open)(handle, socket.into_raw_fd())
                    | (el.api.uv_read_start)(handle, on_alloc, on_read)
            };
            ensure!(status == 0, "uv_tcp_init, uv_tcp_open or uv_read_start failed");
        }
        Ok(Self { el, connection_count })
    }

    fn echo_bytes(&mut self, byte_count: usize) -> Result<()> {
        self.el.context.with(|(state, _)| state.echoed_len = 0);
        while self.el.context.with(|(state, _)| state.echoed_len < byte_count) {
            self.el.run(RUN_ONCE);
        }
        Ok(())
    }

    fn broadcast_messages(&mut self, messages: &[&[u8]]) -> Result<()> {
        let io_slices: Vec<_> = messages.iter().map(|message| IoSlice::new(message)).collect();
        for index in 0..self.connection_count {
            // SAFETY: see the module documentation. `IoSlice` and `uv_buf_t` both have the layout of
            // `iovec`.
            let sent_len = unsafe {
                (self.el.api.uv_try_write)(
                    self.el.handles.element_ptr(index),
                    io_slices.as_ptr().cast(),
                    io_slices.len() as c_uint,
                )
            };
            ensure!(sent_len > 0, "uv_try_write failed");
        }
        Ok(())
    }
}
