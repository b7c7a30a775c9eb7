//! A backend wrapper that selects the real backend at run time, so that each test compiles once.
//!
//! It also asserts the contract between the loop and the backend, counts calls, and injects faults.

use std::cell::Cell;
use std::collections::HashMap;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::LazyLock;
use std::{env, fmt, io};

use ae_backend::{Added, ApiBackend, FiredQueue, Mask, Wait};

use crate::isolate::BACKEND_VARIABLE;
#[cfg(target_os = "linux")]
use crate::model::{self, FreeBsd, MacOs, NetBsd};

pub(crate) fn create_backend(name: &str, set_size: usize) -> io::Result<Box<dyn AnyBackend>> {
    fn create_boxed<B: ApiBackend>(set_size: usize) -> io::Result<Box<dyn AnyBackend>> {
        Ok(Box::new(B::api_create(set_size)?))
    }

    match name {
        #[cfg(any(target_os = "linux", target_os = "android"))]
        "epoll" => create_boxed::<ae_epoll::Epoll>(set_size),
        "select" => create_boxed::<ae_select::Select>(set_size),
        #[cfg(all(target_os = "linux", target_pointer_width = "64"))]
        "uring" => create_boxed::<ae_uring::Uring>(set_size),
        #[cfg(any(
            target_vendor = "apple",
            target_os = "dragonfly",
            target_os = "freebsd",
            target_os = "netbsd",
            target_os = "openbsd"
        ))]
        "kqueue" => create_boxed::<ae_kqueue::Kqueue>(set_size),
        #[cfg(any(target_os = "illumos", target_os = "solaris"))]
        "evport" => create_boxed::<ae_evport::EvPort>(set_size),
        #[cfg(target_os = "linux")]
        "kqueue_model_macos" => create_boxed::<model::Kqueue<MacOs>>(set_size),
        #[cfg(target_os = "linux")]
        "kqueue_model_freebsd" => create_boxed::<model::Kqueue<FreeBsd>>(set_size),
        #[cfg(target_os = "linux")]
        "kqueue_model_netbsd" => create_boxed::<model::Kqueue<NetBsd>>(set_size),
        #[cfg(target_os = "linux")]
        "evport_model" => create_boxed::<model::EvPort>(set_size),
        _ => panic!("unknown backend name {name:?}"),
    }
}

/// Returns the name of the backend or model under test, which is the last segment of the test's
/// name.
pub fn get_backend_name() -> &'static str {
    static NAME: LazyLock<String> = LazyLock::new(|| {
        env::var(BACKEND_VARIABLE)
            .expect("AE_TEST_BACKEND is set, as for every test listed in on_every_backend!")
    });
    &NAME
}

/// The number of backend calls that this thread's loops have made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallCounts {
    /// Calls that add a direction.
    pub adds: usize,
    /// Calls that remove a direction.
    pub deletes: usize,
    /// Calls of `api_poll`.
    pub polls: usize,
    /// Calls of `api_poll` that were allowed to block.
    pub sleeps: usize,
}

/// A backend call into which [`fail_next_call`] can inject an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendCall {
    /// `api_create`.
    Create,
    /// `api_resize`.
    Resize,
    /// A call that adds a direction.
    Add,
    /// A call that removes a direction, but leaves the fd registered.
    Delete,
    /// `api_poll`.
    Poll,
}

thread_local! {
    static CALL_COUNTS: Cell<CallCounts> = Cell::default();
    static PENDING_FAULT: Cell<Option<(BackendCall, i32)>> = const { Cell::new(None) };
}

/// Returns this thread's call counts, and resets them to zero.
pub fn take_call_counts() -> CallCounts {
    CALL_COUNTS.take()
}

/// Makes this thread's next `call` fail with `errno`, before it reaches the backend.
pub fn fail_next_call(call: BackendCall, errno: i32) {
    PENDING_FAULT.set(Some((call, errno)));
}

/// Consumes the pending fault and returns its error, if it was set for `call`.
fn check_fault(call: BackendCall) -> io::Result<()> {
    match PENDING_FAULT.get() {
        Some((failing_call, errno)) if failing_call == call => {
            PENDING_FAULT.set(None);
            Err(io::Error::from_raw_os_error(errno))
        }
        _ => Ok(()),
    }
}

fn update_call_counts(update: impl FnOnce(&mut CallCounts)) {
    let mut counts = CALL_COUNTS.get();
    update(&mut counts);
    CALL_COUNTS.set(counts);
}

/// Delegates to the backend that [`get_backend_name`] returns.
pub struct TestBackend {
    inner: Box<dyn AnyBackend>,
    /// Each registered fd's mask, and the `poll_count` at which it was last reported.
    registrations: HashMap<RawFd, (Mask, u64)>,
    poll_count: u64,
}

impl TestBackend {
    fn check_old_mask(&self, fd: RawFd, old_mask: Mask) {
        let expected = self.registrations.get(&fd).map_or(Mask::NONE, |(mask, _)| *mask);
        assert_eq!(old_mask, expected, "the loop passed the wrong old mask for fd {fd}");
    }

    fn record_mask(&mut self, fd: RawFd, mask: Mask) {
        if mask.is_empty() {
            self.registrations.remove(&fd);
        } else {
            self.registrations.insert(fd, (mask, 0));
        }
    }

    fn check_fired_events(&mut self, fired: &FiredQueue) {
        self.poll_count += 1;

        for event in &fired.ready {
            let Some((_, last_poll)) = self.registrations.get_mut(&event.fd) else {
                panic!("the backend reported fd {}, which is not registered", event.fd);
            };
            assert_ne!(*last_poll, self.poll_count, "one poll reported fd {} twice", event.fd);
            *last_poll = self.poll_count;
        }

        for failure in &fired.failures {
            self.registrations.remove(&failure.fd);
        }
    }
}

impl fmt::Debug for TestBackend {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(get_backend_name())
    }
}

impl ApiBackend for TestBackend {
    const NAME: &'static str = "test";

    fn api_create(set_size: usize) -> io::Result<Self> {
        check_fault(BackendCall::Create)?;
        let inner = create_backend(get_backend_name(), set_size)?;
        Ok(Self { inner, registrations: HashMap::new(), poll_count: 0 })
    }

    fn api_resize(&mut self, set_size: usize) -> io::Result<()> {
        check_fault(BackendCall::Resize)?;
        self.inner.resize(set_size)
    }

    fn api_add_event(&mut self, fd: RawFd, old: Mask, added: Mask) -> io::Result<Added> {
        self.check_old_mask(fd, old);
        assert!(
            !added.is_empty() && Mask::BOTH.contains(added),
            "the loop added the invalid mask {added:?} to fd {fd}"
        );
        update_call_counts(|counts| counts.adds += 1);
        check_fault(BackendCall::Add)?;

        let status = self.inner.add_event(fd, old, added)?;
        let new_mask = if status == Added::Watched { old | added } else { Mask::NONE };
        self.record_mask(fd, new_mask);
        Ok(status)
    }

    fn api_del_event(&mut self, fd: RawFd, old: Mask, removed: Mask) -> io::Result<()> {
        self.check_old_mask(fd, old);
        assert!(
            !removed.is_empty() && old.contains(removed),
            "the loop deleted {removed:?} from fd {fd}, whose mask is {old:?}"
        );
        update_call_counts(|counts| counts.deletes += 1);

        if old == removed {
            self.record_mask(fd, Mask::NONE);
            return self.inner.delete_event(fd, old, removed);
        }

        check_fault(BackendCall::Delete)?;
        self.inner.delete_event(fd, old, removed)?;
        self.record_mask(fd, old - removed);
        Ok(())
    }

    fn api_change_event(&mut self, fd: RawFd, old: Mask, new: Mask) -> io::Result<Added> {
        self.check_old_mask(fd, old);
        assert!(
            !old.is_empty() && !new.is_empty() && old != new,
            "the loop made an invalid change of fd {fd} from {old:?} to {new:?}"
        );

        let adds_direction = !old.contains(new);
        let removes_direction = !new.contains(old);
        update_call_counts(|counts| {
            counts.adds += usize::from(adds_direction);
            counts.deletes += usize::from(removes_direction);
        });
        if adds_direction {
            check_fault(BackendCall::Add)?;
        }
        if removes_direction {
            check_fault(BackendCall::Delete)?;
        }

        let status = self.inner.change_event(fd, old, new)?;
        let new_mask = if status == Added::Watched { new } else { Mask::NONE };
        self.record_mask(fd, new_mask);
        Ok(status)
    }

    fn api_poll(&mut self, wait: Wait, fired: &mut FiredQueue) -> io::Result<()> {
        assert!(fired.is_empty(), "the loop polled with a non-empty fired queue");
        update_call_counts(|counts| {
            counts.polls += 1;
            counts.sleeps += usize::from(wait != Wait::No);
        });
        check_fault(BackendCall::Poll)?;

        let result = self.inner.poll(wait, fired);
        self.check_fired_events(fired);
        result
    }

    fn api_flush(&mut self, fired: &mut FiredQueue) -> io::Result<()> {
        let result = self.inner.flush(fired);
        self.check_fired_events(fired);
        result
    }

    fn api_fd(&self) -> Option<BorrowedFd<'_>> {
        self.inner.fd()
    }

    fn api_disown(&mut self) {
        self.inner.disown();
    }
}

/// The dyn-compatible subset of `ApiBackend`.
pub(crate) trait AnyBackend {
    fn resize(&mut self, set_size: usize) -> io::Result<()>;
    fn add_event(&mut self, fd: RawFd, old: Mask, added: Mask) -> io::Result<Added>;
    fn delete_event(&mut self, fd: RawFd, old: Mask, removed: Mask) -> io::Result<()>;
    fn change_event(&mut self, fd: RawFd, old: Mask, new: Mask) -> io::Result<Added>;
    fn poll(&mut self, wait: Wait, fired: &mut FiredQueue) -> io::Result<()>;
    fn flush(&mut self, fired: &mut FiredQueue) -> io::Result<()>;
    fn fd(&self) -> Option<BorrowedFd<'_>>;
    fn disown(&mut self);
}

impl<B: ApiBackend> AnyBackend for B {
    fn resize(&mut self, set_size: usize) -> io::Result<()> {
        self.api_resize(set_size)
    }

    fn add_event(&mut self, fd: RawFd, old: Mask, added: Mask) -> io::Result<Added> {
        self.api_add_event(fd, old, added)
    }

    fn delete_event(&mut self, fd: RawFd, old: Mask, removed: Mask) -> io::Result<()> {
        self.api_del_event(fd, old, removed)
    }

    fn change_event(&mut self, fd: RawFd, old: Mask, new: Mask) -> io::Result<Added> {
        self.api_change_event(fd, old, new)
    }

    fn poll(&mut self, wait: Wait, fired: &mut FiredQueue) -> io::Result<()> {
        self.api_poll(wait, fired)
    }

    fn flush(&mut self, fired: &mut FiredQueue) -> io::Result<()> {
        self.api_flush(fired)
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.api_fd()
    }

    fn disown(&mut self) {
        self.api_disown();
    }
}
