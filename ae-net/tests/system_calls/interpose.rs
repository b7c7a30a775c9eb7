//! Interposes on the C library's functions in this test binary, to trace system calls and to inject a fault.

use std::cell::{Cell, RefCell};
use std::ffi::CString;
use std::mem::DropGuard;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};

use libc::{EAGAIN, EBUSY, ECONNABORTED, EINTR, EMFILE, ENOMEM, ENOSPC};

/// A pseudo-errno: the call succeeds, but transfers only one byte.
pub(crate) const SHORT_TRANSFER: i32 = 0;

/// A system call that was made while tracing was enabled.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TracedCall {
    pub(crate) name: &'static str,
    /// The errors that the call could have returned.
    pub(crate) possible_errnos: &'static [i32],
}

/// Makes one system call fail.
#[derive(Clone, Copy)]
pub(crate) struct Fault {
    pub(crate) call_name: &'static str,
    /// The number of calls of that name that proceed normally before the fault.
    pub(crate) skip_count: usize,
    pub(crate) errno: i32,
}

impl Fault {
    pub(crate) fn on_first_call(call_name: &'static str, errno: i32) -> Self {
        Self { call_name, skip_count: 0, errno }
    }
}

/// Every interposed function takes at most this many integers and pointers.
type Arguments = [usize; 7];

/// Given a call's name and arguments, returns its result, or `None` to let the call proceed.
type Hook = Rc<dyn Fn(&'static str, Arguments) -> Option<isize>>;

const MAX_TRACED_CALLS: usize = 4096;

/// It has a fixed size, so that tracing does not allocate.
struct CallLog {
    calls: [TracedCall; MAX_TRACED_CALLS],
    len: usize,
}

impl CallLog {
    const fn new() -> Self {
        Self { calls: [TracedCall { name: "", possible_errnos: &[] }; MAX_TRACED_CALLS], len: 0 }
    }
}

thread_local! {
    static IS_TRACING: Cell<bool> = const { Cell::new(false) };
    static CALL_LOG: RefCell<CallLog> = const { RefCell::new(CallLog::new()) };
    static PENDING_FAULT: Cell<Option<Fault>> = const { Cell::new(None) };
    static HOOK: RefCell<Option<Hook>> = const { RefCell::new(None) };
}

/// Runs `body`, and records its system calls for [`get_traced_calls`].
pub(crate) fn trace_calls(body: impl FnOnce()) {
    CALL_LOG.with_borrow_mut(|log| log.len = 0);
    IS_TRACING.set(true);
    body();
    IS_TRACING.set(false);
}

/// As [`trace_calls`], with `fault`. Returns `true` if `body` has reached the fault.
pub(crate) fn trace_with_fault(fault: Fault, body: impl FnOnce()) -> bool {
    PENDING_FAULT.set(Some(fault));
    trace_calls(body);
    PENDING_FAULT.take().is_none()
}

/// As [`trace_calls`], and passes each call to `hook` first.
pub(crate) fn trace_with_hook(
    hook: impl Fn(&'static str, Arguments) -> Option<isize> + 'static,
    body: impl FnOnce(),
) {
    HOOK.set(Some(Rc::new(hook)));
    trace_calls(body);
    HOOK.set(None);
}

/// Sets `errno`, and returns the result of a failed call.
pub(crate) fn fail_with_errno(errno: i32) -> isize {
    nix::errno::Errno::set_raw(errno);
    -1
}

/// Returns the calls of the last trace.
pub(crate) fn get_traced_calls() -> Vec<TracedCall> {
    CALL_LOG.with_borrow(|log| log.calls[..log.len].to_vec())
}

/// Suspends tracing while `body` runs, for the test's own system calls.
pub(crate) fn run_untraced<T>(body: impl FnOnce() -> T) -> T {
    let was_tracing = IS_TRACING.replace(false);
    let _guard = DropGuard::new((), |()| IS_TRACING.set(was_tracing));
    body()
}

/// Returns `None` for a call that is not traced.
fn classify_call(name: &'static str, arguments: Arguments) -> Option<TracedCall> {
    let syscall_number = arguments[0] as libc::c_long;
    let command = arguments[1] as i32;
    let (name, possible_errnos): (_, &[i32]) = match (name, syscall_number, command) {
        ("syscall", libc::SYS_io_uring_setup, _) => ("io_uring_setup", &[EMFILE, ENOMEM]),
        ("syscall", libc::SYS_io_uring_enter, _) => {
            ("io_uring_enter", &[EINTR, EAGAIN, ENOMEM, EBUSY])
        }
        ("syscall", ..) => return None,
        // These need no resource, so they fail only for an invalid fd.
        ("epoll_ctl", _, libc::EPOLL_CTL_DEL) => ("epoll_ctl(DEL)", &[]),
        ("fcntl", _, libc::F_GETFD) => return None,
        ("fcntl", _, libc::F_DUPFD_CLOEXEC) => ("fcntl(DUPFD)", &[EMFILE]),
        ("epoll_ctl", ..) => (name, &[ENOMEM, ENOSPC]),
        ("epoll_create1" | "timerfd_create" | "eventfd" | "socket", ..) => {
            (name, &[EMFILE, ENOMEM])
        }
        ("epoll_wait" | "pselect" | "ppoll" | "connect", ..) => (name, &[EINTR, ENOMEM, EAGAIN]),
        ("accept4", ..) => (name, &[EINTR, EAGAIN, EMFILE, ENOMEM, ECONNABORTED]),
        ("splice", ..) => (name, &[EINTR, EAGAIN, ENOMEM]),
        ("pipe2", ..) => (name, &[EMFILE]),
        ("recv" | "send" | "sendmsg", ..) => (name, &[EINTR, EAGAIN, ENOMEM, SHORT_TRANSFER]),
        ("read", ..) => (name, &[EINTR, EAGAIN]),
        ("write" | "waitid", ..) => (name, &[EINTR]),
        _ => (name, &[ENOMEM]),
    };
    Some(TracedCall { name, possible_errnos })
}

fn intercept_call(
    name: &'static str,
    arguments: Arguments,
    call_libc: impl Fn(Arguments) -> isize,
) -> isize {
    let Some(call) = classify_call(name, arguments).filter(|_| IS_TRACING.get()) else {
        return call_libc(arguments);
    };
    CALL_LOG.with_borrow_mut(|log| {
        log.calls[log.len] = call;
        log.len += 1;
    });

    if let Some(hook) = HOOK.with_borrow(Clone::clone)
        && let Some(result) = hook(name, arguments)
    {
        return result;
    }

    match PENDING_FAULT.get() {
        Some(fault) if fault.call_name == call.name && fault.skip_count > 0 => {
            PENDING_FAULT.set(Some(Fault { skip_count: fault.skip_count - 1, ..fault }));
            call_libc(arguments)
        }
        Some(fault) if fault.call_name == call.name => {
            PENDING_FAULT.set(None);
            inject_fault(fault, arguments, call_libc)
        }
        _ => call_libc(arguments),
    }
}

fn inject_fault(
    fault: Fault,
    mut arguments: Arguments,
    call_libc: impl Fn(Arguments) -> isize,
) -> isize {
    match (fault.call_name, fault.errno) {
        ("sendmsg", SHORT_TRANSFER) => {
            let fd = arguments[0] as i32;
            let message = arguments[1] as *const libc::msghdr;
            // SAFETY: the caller has passed a message with at least one slice, which is not empty.
            unsafe { libc::send(fd, (*(*message).msg_iov).iov_base, 1, 0) }
        }
        (_, SHORT_TRANSFER) => {
            // The third argument of `recv` and `send` is the length.
            arguments[2] = 1;
            call_libc(arguments)
        }
        ("connect", EINTR) => {
            // An interrupted connect continues asynchronously.
            call_libc(arguments);
            fail_with_errno(EINTR)
        }
        (_, errno) => fail_with_errno(errno),
    }
}

/// Calls the C library's function of this name, through [`intercept_call`].
macro_rules! forward_to_libc {
    ($name:ident, $arguments:expr) => {{
        static LIBC_ADDRESS: AtomicUsize = AtomicUsize::new(0);
        if LIBC_ADDRESS.load(Ordering::Relaxed) == 0 {
            let name = CString::new(stringify!($name)).unwrap();
            // SAFETY: the name is a C string.
            let address = unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) };
            LIBC_ADDRESS.store(address as usize, Ordering::Relaxed);
        }
        type Function = extern "C" fn(usize, usize, usize, usize, usize, usize, usize) -> isize;
        let address = LIBC_ADDRESS.load(Ordering::Relaxed);
        // SAFETY: on x86-64, a function ignores the integer arguments that it does not have.
        let function = unsafe { std::mem::transmute::<usize, Function>(address) };
        intercept_call(stringify!($name), $arguments, |[a, b, c, d, e, f, g]| {
            function(a, b, c, d, e, f, g)
        })
    }};
}

macro_rules! interpose {
    ($($name:ident)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize, g: usize) -> isize {
            forward_to_libc!($name, [a, b, c, d, e, f, g])
        }
    )+};
}

interpose! {
    epoll_create1 epoll_ctl epoll_wait timerfd_create timerfd_settime eventfd pselect ppoll syscall mmap
    fcntl ioctl waitid pipe2 splice
    socket bind listen accept4 connect recv send sendmsg sendmmsg shutdown getsockname getsockopt setsockopt
}

// The compiler requires the real signatures for `read` and `write`, since the standard library relies on them.
#[unsafe(no_mangle)]
unsafe extern "C" fn read(fd: i32, buffer: *mut libc::c_void, len: usize) -> isize {
    forward_to_libc!(read, [fd as usize, buffer as usize, len, 0, 0, 0, 0])
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(fd: i32, bytes: *const libc::c_void, len: usize) -> isize {
    forward_to_libc!(write, [fd as usize, bytes as usize, len, 0, 0, 0, 0])
}
