//! The adapters for libevent 2.1, without locks, with its changelist, and with preallocated events.
//!
//! Safety of every FFI call in this module: the base is valid until it is dropped, and the events
//! and the context outlive it without moving.

use std::cell::RefCell;
use std::ffi::{c_int, c_short};
use std::net::TcpStream;
use std::os::fd::{IntoRawFd, RawFd};
use std::ptr;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, ensure};
use libc::timeval;

use super::c_support::{Arena, Context, Pointer, c_functions, round_up_to_millis};
use crate::sample::create_skip_error;
use crate::workloads::files::{FileLoop, FileLoopFamily, Progress, ReadHandler};
use crate::workloads::heartbeat::{RepeatMode, RepeatingTimerLoop, record_firing};
use crate::workloads::servers::Server;
use crate::workloads::timers::{TimerLoop, TimerOptions};

const FLAG_NOLOCK: c_int = 0x01;
const FLAG_CHANGELIST: c_int = 0x10;
const FLAG_PRECISE_TIMER: c_int = 0x20;
const LOOP_ONCE: c_int = 1;
const LOOP_NONBLOCK: c_int = 2;
const READ: c_short = 0x02;
const WRITE: c_short = 0x04;
const PERSIST: c_short = 0x10;
const CLOSE_ON_FREE: c_int = 1;

type Callback = unsafe extern "C" fn(c_int, c_short, Pointer);
type DataCallback = Option<unsafe extern "C" fn(Pointer, Pointer)>;

c_functions! {
    fn event_config_new() -> Pointer;
    fn event_config_set_flag(Pointer, c_int) -> c_int;
    fn event_config_free(Pointer);
    fn event_base_new_with_config(Pointer) -> Pointer;
    fn event_base_free(Pointer);
    fn event_base_loop(Pointer, c_int) -> c_int;
    fn event_base_loopbreak(Pointer) -> c_int;
    fn event_base_init_common_timeout(Pointer, *const timeval) -> *const timeval;
    fn event_get_struct_event_size() -> usize;
    fn event_assign(Pointer, Pointer, c_int, c_short, Callback, Pointer) -> c_int;
    fn event_add(Pointer, *const timeval) -> c_int;
    fn event_del(Pointer) -> c_int;
    fn event_active(Pointer, c_int, c_short);
    fn bufferevent_socket_new(Pointer, c_int, c_int) -> Pointer;
    fn bufferevent_setcb(Pointer, DataCallback, DataCallback, Pointer, Pointer);
    fn bufferevent_enable(Pointer, c_short) -> c_int;
    fn bufferevent_get_input(Pointer) -> Pointer;
    fn bufferevent_write(Pointer, *const u8, usize) -> c_int;
    fn bufferevent_write_buffer(Pointer, Pointer) -> c_int;
    fn bufferevent_free(Pointer);
    fn evbuffer_get_length(Pointer) -> usize;
}

struct Base {
    api: &'static Functions,
    base: Pointer,
}

impl Base {
    fn new(flags: c_int) -> Result<Self> {
        static FUNCTIONS: LazyLock<Result<Functions, String>> =
            LazyLock::new(|| load_functions("libevent_core-2.1.so.7"));
        let api = FUNCTIONS.as_ref().map_err(create_skip_error)?;
        // SAFETY: `config` is freed only after the base has been created from it.
        let base = unsafe {
            let config = (api.event_config_new)();
            (api.event_config_set_flag)(config, FLAG_NOLOCK | FLAG_CHANGELIST | flags);
            let base = (api.event_base_new_with_config)(config);
            (api.event_config_free)(config);
            base
        };
        ensure!(!base.is_null(), "event_base_new_with_config failed");
        Ok(Self { api, base })
    }

    fn allocate_events(&self, count: usize) -> Arena {
        // SAFETY: the function has no parameters.
        Arena::new(count, unsafe { (self.api.event_get_struct_event_size)() })
    }

    #[inline]
    fn run(&self, flags: c_int) -> Result<()> {
        // SAFETY: see the module documentation.
        let status = unsafe { (self.api.event_base_loop)(self.base, flags) };
        ensure!(status >= 0, "event_base_loop failed");
        Ok(())
    }
}

impl Drop for Base {
    fn drop(&mut self) {
        // SAFETY: the base is not used after this call.
        unsafe { (self.api.event_base_free)(self.base) }
    }
}

pub(super) struct Libevent;

impl FileLoopFamily for Libevent {
    type Loop<H: ReadHandler> = FileAdapter<H>;
}

struct ReadState<H> {
    progress: Progress<H>,
    api: &'static Functions,
    base: Pointer,
    events: Arena,
}

pub(super) struct FileAdapter<H> {
    base: Base,
    read_state: Context<ReadState<H>>,
    write_events: Arena,
}

unsafe extern "C" fn on_io<H: ReadHandler>(fd: c_int, _: c_short, read_state: Pointer) {
    // SAFETY: see the module documentation.
    unsafe {
        let read_state = &mut *read_state.cast::<ReadState<H>>();
        if read_state.progress.on_readable(fd) {
            (read_state.api.event_base_loopbreak)(read_state.base);
        }
    }
}

impl<H: ReadHandler> FileLoop<H> for FileAdapter<H> {
    fn new(progress: Progress<H>, set_size: usize) -> Result<Self> {
        let base = Base::new(0)?;
        let read_state = Context::new(ReadState {
            progress,
            api: base.api,
            base: base.base,
            events: base.allocate_events(set_size),
        });
        Ok(Self { read_state, write_events: base.allocate_events(set_size), base })
    }

    fn with_progress<R>(&mut self, callback: impl FnOnce(&mut Progress<H>) -> R) -> R {
        self.read_state.with(|read_state| callback(&mut read_state.progress))
    }

    fn register_fd(&mut self, fd: RawFd) -> Result<()> {
        let Base { api, base } = &self.base;
        let context = self.read_state.as_ptr();
        let read_event =
            self.read_state.with(|read_state| read_state.events.element_ptr(fd as usize));
        // libevent deletes an event without `PERSIST` when it fires.
        let read_flags = if H::IS_ONE_SHOT { READ } else { READ | PERSIST };

        // SAFETY: see the module documentation.
        let status = unsafe {
            (api.event_assign)(read_event, *base, fd, read_flags, on_io::<H>, context);
            if !H::IS_ONE_SHOT {
                (api.event_assign)(
                    self.write_events.element_ptr(fd as usize),
                    *base,
                    fd,
                    WRITE | PERSIST,
                    on_io::<H>,
                    context,
                );
            }
            (api.event_add)(read_event, ptr::null())
        };
        ensure!(status == 0, "event_add failed");
        Ok(())
    }

    #[inline]
    fn set_write_interest(&mut self, fd: RawFd, is_enabled: bool) -> Result<()> {
        let api = self.base.api;
        let write_event = self.write_events.element_ptr(fd as usize);
        // SAFETY: see the module documentation.
        let status = unsafe {
            if is_enabled {
                (api.event_add)(write_event, ptr::null())
            } else {
                (api.event_del)(write_event)
            }
        };
        ensure!(status == 0, "event_add or event_del failed");
        Ok(())
    }

    fn run(&mut self) -> Result<()> {
        self.base.run(0)
    }

    fn run_iteration(&mut self) -> Result<()> {
        self.base.run(LOOP_ONCE | LOOP_NONBLOCK)
    }
}

pub(super) struct TimerAdapter {
    base: Base,
    fired_count: Context<usize>,
    events: Arena,
}

unsafe extern "C" fn on_timer(_: c_int, _: c_short, fired_count: Pointer) {
    // SAFETY: see the module documentation.
    unsafe { *fired_count.cast::<usize>() += 1 };
}

impl TimerLoop for TimerAdapter {
    type Delay = timeval;

    fn new(options: TimerOptions) -> Result<Self> {
        let base = Base::new(if options.is_precise { FLAG_PRECISE_TIMER } else { 0 })?;
        let fired_count = Context::new(0);
        let mut events = base.allocate_events(options.capacity);
        for index in 0..options.capacity {
            // SAFETY: see the module documentation.
            unsafe {
                (base.api.event_assign)(
                    events.element_ptr(index),
                    base.base,
                    -1,
                    0,
                    on_timer,
                    fired_count.as_ptr(),
                )
            };
        }
        Ok(Self { base, fired_count, events })
    }

    fn convert_delay(delay: Duration) -> timeval {
        timeval { tv_sec: delay.as_secs() as _, tv_usec: delay.subsec_micros() as _ }
    }

    /// `event_add` reads the clock unless it is called from a callback.
    #[inline]
    fn start_timer<const READS_CLOCK: bool>(&mut self, index: usize, delay: timeval) {
        // SAFETY: see the module documentation.
        unsafe { (self.base.api.event_add)(self.events.element_ptr(index), &delay) };
    }

    #[inline]
    fn cancel_timer(&mut self, index: usize) {
        // SAFETY: see the module documentation.
        unsafe { (self.base.api.event_del)(self.events.element_ptr(index)) };
    }

    #[inline]
    fn reset_timer<const READS_CLOCK: bool>(&mut self, index: usize, delay: timeval) {
        self.start_timer::<READS_CLOCK>(index, delay);
    }

    fn with_cached_clock(&mut self, body: impl FnOnce(&mut Self)) {
        unsafe extern "C" fn call_body(_: c_int, _: c_short, body: Pointer) {
            // SAFETY: `body` points to `run_body`, which outlives the iteration.
            unsafe { (*body.cast::<&mut dyn FnMut()>())() }
        }

        let api = self.base.api;
        let base = self.base.base;
        let mut event = self.base.allocate_events(1);
        let mut body = Some(body);
        let mut run_body: &mut dyn FnMut() = &mut || {
            if let Some(body) = body.take() {
                body(self);
            }
            // SAFETY: see the module documentation.
            unsafe { (api.event_base_loopbreak)(base) };
        };
        let user_data = ptr::from_mut(&mut run_body).cast();

        // SAFETY: the iteration runs the callback, so `event` is inactive before it is freed.
        unsafe {
            (api.event_assign)(event.element_ptr(0), base, -1, 0, call_body, user_data);
            (api.event_active)(event.element_ptr(0), 0, 0);
            (api.event_base_loop)(base, LOOP_ONCE | LOOP_NONBLOCK);
        }
    }

    fn run_iteration(&mut self, may_block: bool) -> Result<usize> {
        self.base.run(if may_block { LOOP_ONCE } else { LOOP_ONCE | LOOP_NONBLOCK })?;
        Ok(self.fired_count.with(|fired_count| *fired_count))
    }
}

/// The data that a heartbeat handler needs to re-arm its event.
struct RearmState {
    api: &'static Functions,
    first_event: Pointer,
    stride: usize,
    /// A common timeout, whose events are stored in a list instead of libevent's min-heap.
    period: *const timeval,
}

/// Each handler re-arms its event. A persistent event would use one delay for both its phase and its
/// period, and re-inserting a late one requires a linear search of the list.
impl RepeatingTimerLoop for TimerAdapter {
    fn start_repeating_timer(&mut self, index: usize, initial_delay: Duration, period: Duration) {
        thread_local! {
            /// Shared by all timers, because a timer's only user-data pointer holds its index.
            static REARM_STATE: RefCell<Option<RearmState>> = const { RefCell::new(None) };
        }
        unsafe extern "C" fn on_heartbeat(_: c_int, _: c_short, index: Pointer) {
            record_firing(index.addr(), RepeatMode::FixedDelay);
            REARM_STATE.with_borrow(|state| {
                let RearmState { api, first_event, stride, period } =
                    state.as_ref().expect("the timer has been started");
                // SAFETY: see the module documentation.
                unsafe { (api.event_add)(first_event.byte_add(index.addr() * stride), *period) };
            });
        }

        let Base { api, base } = &self.base;
        let user_data = ptr::without_provenance_mut(index);
        // SAFETY: see the module documentation. The base keeps one common timeout for each duration.
        let period = unsafe {
            (api.event_assign)(
                self.events.element_ptr(index),
                *base,
                -1,
                0,
                on_heartbeat,
                user_data,
            );
            (api.event_base_init_common_timeout)(*base, &Self::convert_delay(period))
        };
        let first_event = self.events.element_ptr(0);
        let stride = self.events.stride_in_bytes();
        REARM_STATE.set(Some(RearmState { api, first_event, stride, period }));

        if let Some(common_timeout) = self.get_common_timeout(index, initial_delay) {
            // SAFETY: see the module documentation.
            unsafe { (api.event_add)(self.events.element_ptr(index), common_timeout) };
        } else {
            self.start_timer::<true>(index, Self::convert_delay(initial_delay));
        }
    }
}

impl TimerAdapter {
    /// Rounds `initial_delay` up to a common timeout if `index` is at least `MAX_HEAP_TIMER_COUNT`.
    ///
    /// The min-heap is too slow for a million initial firings, and the resulting backlog would recur in
    /// every period. Starting that many timers takes longer than `GRANULARITY_MILLIS`, so their
    /// deadlines stay spread out.
    fn get_common_timeout(&self, index: usize, initial_delay: Duration) -> Option<*const timeval> {
        const MAX_HEAP_TIMER_COUNT: usize = 100_000;
        const GRANULARITY_MILLIS: u64 = 10;
        if index < MAX_HEAP_TIMER_COUNT {
            return None;
        }

        let rounded_millis = round_up_to_millis(initial_delay).next_multiple_of(GRANULARITY_MILLIS);
        let rounded_delay = Self::convert_delay(Duration::from_millis(rounded_millis));
        // SAFETY: see the module documentation.
        let common_timeout = unsafe {
            (self.base.api.event_base_init_common_timeout)(self.base.base, &rounded_delay)
        };
        (!common_timeout.is_null()).then_some(common_timeout)
    }
}

struct EchoState {
    api: &'static Functions,
    bytes_read: usize,
    /// The number of connections with unsent output.
    pending_write_count: usize,
}

/// One bufferevent per connection.
pub(super) struct ServerAdapter {
    base: Base,
    state: Context<EchoState>,
    connections: Vec<Pointer>,
}

unsafe extern "C" fn on_data(connection: Pointer, state: Pointer) {
    // SAFETY: see the module documentation.
    unsafe {
        let state = &mut *state.cast::<EchoState>();
        let input = (state.api.bufferevent_get_input)(connection);
        state.bytes_read += (state.api.evbuffer_get_length)(input);
        state.pending_write_count += 1;
        (state.api.bufferevent_write_buffer)(connection, input);
    }
}

unsafe extern "C" fn on_written(_: Pointer, state: Pointer) {
    // SAFETY: see the module documentation.
    unsafe { (*state.cast::<EchoState>()).pending_write_count -= 1 };
}

impl Server for ServerAdapter {
    fn new(sockets: &mut Vec<TcpStream>) -> Result<Self> {
        let base = Base::new(0)?;
        let api = base.api;
        let state = Context::new(EchoState { api, bytes_read: 0, pending_write_count: 0 });

        // SAFETY: see the module documentation. Each bufferevent takes ownership of its socket.
        let adopt_socket = |socket: TcpStream| unsafe {
            let connection =
                (api.bufferevent_socket_new)(base.base, socket.into_raw_fd(), CLOSE_ON_FREE);
            (api.bufferevent_setcb)(
                connection,
                Some(on_data),
                Some(on_written),
                ptr::null_mut(),
                state.as_ptr(),
            );
            (api.bufferevent_enable)(connection, READ);
            connection
        };
        let connections = sockets.drain(..).map(adopt_socket).collect();
        Ok(Self { base, state, connections })
    }

    fn echo_bytes(&mut self, byte_count: usize) -> Result<()> {
        self.state.with(|state| state.bytes_read = 0);
        while self
            .state
            .with(|state| state.bytes_read < byte_count || state.pending_write_count > 0)
        {
            self.base.run(LOOP_ONCE)?;
        }
        Ok(())
    }

    fn broadcast_messages(&mut self, messages: &[&[u8]]) -> Result<()> {
        for message in messages {
            for &connection in &self.connections {
                // SAFETY: see the module documentation. The call copies the message.
                unsafe {
                    (self.base.api.bufferevent_write)(connection, message.as_ptr(), message.len())
                };
            }
        }
        self.state.with(|state| state.pending_write_count = self.connections.len());
        self.echo_bytes(0)
    }
}

impl Drop for ServerAdapter {
    fn drop(&mut self) {
        for &connection in &self.connections {
            // SAFETY: `connection` is not used after this call.
            unsafe { (self.base.api.bufferevent_free)(connection) };
        }
    }
}
