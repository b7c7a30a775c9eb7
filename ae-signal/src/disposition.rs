//! The process-wide handler for each watched signal, and its chaining with other libraries' handlers.
//!
//! Handlers form a chain, in which each calls the one that it replaced. `on_signal` is installed for a new
//! subscriber. It is uninstalled with the last subscriber, unless another handler has replaced it since.
//!
//! signal-hook-registry is unsuitable: it never uninstalls its handler, so Ctrl-C would stay ignored. Other
//! code cannot uninstall that handler either, because its later users would receive no signals.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::{io, mem, ptr, thread};

use libc::{c_int, c_void, sigaction, siginfo_t};
use nix::errno::Errno;

type WakeFn = Arc<dyn Fn() + Send + Sync>;
type SimpleHandler = extern "C" fn(c_int);
type SiginfoHandler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

#[derive(Clone, Default)]
struct Disposition {
    subscribers: Vec<(Arc<AtomicBool>, WakeFn)>,
    /// The actions that `on_signal` has replaced, oldest first.
    previous_actions: Vec<sigaction>,
}

/// A signal handler cannot take a lock, so the table is copy-on-write: an update swaps in a new table, and
/// frees the old one once no handler is reading.
static TABLE: AtomicPtr<BTreeMap<c_int, Disposition>> = AtomicPtr::new(ptr::null_mut());
static READER_COUNT: AtomicUsize = AtomicUsize::new(0);
static WRITE_LOCK: Mutex<()> = Mutex::new(());

/// Applies `update` to the entry for `signal` in a copy of the table, and swaps the copy in. The caller
/// must hold `WRITE_LOCK`.
fn update_disposition(signal: c_int, update: impl FnOnce(&mut Disposition)) {
    // SAFETY: only the holder of `WRITE_LOCK` frees a table.
    let mut table = unsafe { TABLE.load(SeqCst).as_ref() }.cloned().unwrap_or_default();
    update(table.entry(signal).or_default());

    let old_table = TABLE.swap(Box::into_raw(Box::new(table)), SeqCst);
    while READER_COUNT.load(SeqCst) > 0 {
        thread::yield_now();
    }
    if !old_table.is_null() {
        // SAFETY: `old_table` came from a `Box`, and every handler that loaded it has finished reading.
        drop(unsafe { Box::from_raw(old_table) });
    }
}

/// Returns the current action of `signal`, and replaces it if `new_action` is `Some`.
fn swap_action(signal: c_int, new_action: Option<&sigaction>) -> nix::Result<sigaction> {
    // SAFETY: an all-zero `sigaction` is valid, and `new_action` is `on_signal` or an earlier action of
    // `signal`. nix's wrapper cannot query without setting, and does not support real-time signals.
    unsafe {
        let mut old_action = mem::zeroed();
        let new_action = new_action.map_or(ptr::null(), ptr::from_ref);
        Errno::result(sigaction(signal, new_action, &mut old_action))?;
        Ok(old_action)
    }
}

/// Returns `true` if `on_signal` is the current action of `signal`, and so is first in the chain.
fn is_handler_installed(signal: c_int) -> bool {
    swap_action(signal, None)
        .is_ok_and(|action| action.sa_sigaction == on_signal as SiginfoHandler as usize)
}

#[inline(never)] // The handler is identified by its address, so there must be only one copy.
extern "C" fn on_signal(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // This handler can occur in a chain more than once, and each call must invoke the next older action.
    // `CHAIN_STATE` holds the thread and signal of the current delivery, and in its low byte the depth:
    // the number of calls to this handler that are in progress for that delivery.
    static CHAIN_STATE: AtomicU64 = AtomicU64::new(0);

    // SAFETY: the call takes no argument, and is async-signal-safe.
    let thread_id = unsafe { libc::pthread_self() } as u64;
    let delivery_key = (thread_id << 16) | ((signal as u64) << 8);
    let depth = u8::try_from(CHAIN_STATE.load(SeqCst) ^ delivery_key).unwrap_or(0);

    let saved_errno = Errno::last_raw();
    READER_COUNT.fetch_add(1, SeqCst);
    // SAFETY: a table is not freed while `READER_COUNT` is non-zero.
    let next_action =
        match unsafe { TABLE.load(SeqCst).as_ref() }.and_then(|table| table.get(&signal)) {
            Some(disposition) => deliver_signal(signal, disposition, depth),
            None => None,
        };
    READER_COUNT.fetch_sub(1, SeqCst);
    Errno::set_raw(saved_errno);

    CHAIN_STATE.store(delivery_key | u64::from(depth.saturating_add(1)), SeqCst);
    if let Some(action) = next_action {
        // SAFETY: the `SA_SIGINFO` flag of an action determines the signature of its handler.
        unsafe {
            match (action.sa_sigaction, action.sa_flags & libc::SA_SIGINFO) {
                (libc::SIG_DFL | libc::SIG_IGN, _) => {}
                (address, 0) => mem::transmute::<usize, SimpleHandler>(address)(signal),
                (address, _) => {
                    mem::transmute::<usize, SiginfoHandler>(address)(signal, info, context)
                }
            }
        }
    }
    CHAIN_STATE.store(0, SeqCst);
}

/// Notifies the subscribers if `depth` is 0, and returns the next action in the chain. It runs in the signal
/// handler, so it must be async-signal-safe.
fn deliver_signal(signal: c_int, disposition: &Disposition, depth: u8) -> Option<sigaction> {
    let Disposition { subscribers, previous_actions } = disposition;
    if subscribers.is_empty() && is_handler_installed(signal) {
        // Another library has reinstalled `on_signal` after its last subscriber was dropped. Restore the
        // previous action, and raise the signal again for it.
        swap_action(signal, Some(previous_actions.last()?)).ok()?;
        // SAFETY: the call takes no pointer. The signal stays blocked until the handler returns.
        unsafe { libc::raise(signal) };
        return None;
    }

    if depth == 0 {
        for (raised, wake) in subscribers {
            raised.store(true, SeqCst);
            wake();
        }
    }
    previous_actions.iter().rev().nth(depth.into()).copied()
}

/// A subscription to a signal. Until it is dropped, each delivery sets a flag and calls a function.
#[derive(Debug)]
pub struct Subscription {
    signal: c_int,
    raised: Arc<AtomicBool>,
}

/// Checks that a [`Subscription`] to `signal` is allowed.
///
/// # Errors
/// `signal` cannot be caught, or it reports a fault.
pub fn check_watchable(signal: c_int) -> io::Result<()> {
    use libc::{SIGBUS, SIGFPE, SIGILL, SIGKILL, SIGSEGV, SIGSTOP};

    if [SIGKILL, SIGSTOP, SIGBUS, SIGFPE, SIGILL, SIGSEGV].contains(&signal) {
        let message = "the signal cannot be caught, or reports a fault that cannot be deferred";
        return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    }
    Ok(())
}

impl Subscription {
    /// Subscribes to `signal`. A previously installed handler is still called.
    ///
    /// # Errors
    /// `signal` is invalid, cannot be caught, or reports a fault.
    ///
    /// # Safety
    /// `wake` must be async-signal-safe.
    pub unsafe fn new(signal: c_int, wake: impl Fn() + Send + Sync + 'static) -> io::Result<Self> {
        check_watchable(signal)?;
        let _guard = WRITE_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        // This query fails if `signal` is invalid, before the table is modified.
        swap_action(signal, None)?;

        let raised = Arc::new(AtomicBool::new(false));
        update_disposition(signal, |disposition| {
            disposition.subscribers.push((Arc::clone(&raised), Arc::new(wake)));
        });

        if !is_handler_installed(signal) {
            let mut action = swap_action(signal, None)?;
            update_disposition(signal, |disposition| {
                let previous_actions = &mut disposition.previous_actions;
                previous_actions.retain(|previous| previous.sa_sigaction != action.sa_sigaction);
                previous_actions.push(action);
            });

            action.sa_sigaction = on_signal as SiginfoHandler as usize;
            action.sa_flags =
                libc::SA_SIGINFO | libc::SA_RESTART | (action.sa_flags & libc::SA_ONSTACK);
            swap_action(signal, Some(&action))?;
        }
        Ok(Self { signal, raised })
    }

    /// Returns `true` if the signal has been received since the last call.
    pub fn take_raised(&self) -> bool {
        self.raised.swap(false, SeqCst)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let _guard = WRITE_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        update_disposition(self.signal, |disposition| {
            disposition.subscribers.retain(|(raised, _)| !Arc::ptr_eq(raised, &self.raised));
            if disposition.subscribers.is_empty() && is_handler_installed(self.signal) {
                let previous_action = disposition.previous_actions.pop();
                _ = swap_action(self.signal, previous_action.as_ref());
            }
        });
    }
}
