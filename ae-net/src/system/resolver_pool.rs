//! Runs DNS lookups on detached threads.
//!
//! `getaddrinfo` cannot be cancelled and may block for many seconds, so lookups do not share the loop's
//! job threads, and a resolver thread is never joined.

use std::any::Any;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, process, thread};

use super::interface::ResolveJob;

/// The limit on running lookups that have not been abandoned.
const MAX_ACTIVE_LOOKUPS: usize = 32;

/// The limit on threads, including those that are blocked in an abandoned lookup.
const MAX_THREADS: usize = 1024;

pub(crate) type ResolveResult = io::Result<Vec<SocketAddr>>;
type CompletionCallback = Box<dyn FnOnce(ResolveResult) + Send>;

/// Runs `job` on this thread, and converts a panic to an error.
pub(crate) fn run_resolve_job(job: ResolveJob) -> ResolveResult {
    panic::catch_unwind(AssertUnwindSafe(job)).unwrap_or_else(|payload| {
        let message = get_panic_message(&*payload);
        Err(io::Error::other(format!("the resolver panicked: {message}")))
    })
}

fn get_panic_message(payload: &(dyn Any + Send)) -> &str {
    match payload.downcast_ref::<String>() {
        Some(message) => message,
        None => payload.downcast_ref().copied().unwrap_or("the panic payload is not a string"),
    }
}

/// One loop's resolver threads. A thread exits as soon as it finds no lookup to start.
#[derive(Default)]
pub(crate) struct ResolverPool {
    /// Created on first use, and again in a forked child.
    shared: Option<Arc<SharedPool>>,
    next_id: u64,
}

impl ResolverPool {
    /// Queues `job`. Lookups start in the order of submission, and `on_complete` may run on any thread.
    pub(crate) fn submit(
        &mut self,
        job: ResolveJob,
        on_complete: impl FnOnce(ResolveResult) + Send + 'static,
    ) -> LookupHandle {
        self.shared.take_if(|shared| shared.is_inherited());
        let shared = self.shared.get_or_insert_with(|| SharedPool::new(MAX_THREADS));
        let id = self.next_id;
        self.next_id += 1;
        shared.lock().queued.insert(id, (job, Box::new(on_complete)));
        shared.start_queued_lookups();
        LookupHandle { shared: Arc::clone(shared), id }
    }
}

/// Dropping this abandons the lookup: its callback is dropped, it never starts if it is still queued, and
/// it no longer counts as active if it is running.
pub(crate) struct LookupHandle {
    shared: Arc<SharedPool>,
    id: u64,
}

impl LookupHandle {
    /// Returns `true` in a forked child if the lookup is the parent's, and so never completes here.
    pub(crate) fn is_inherited(&self) -> bool {
        self.shared.is_inherited()
    }
}

impl Drop for LookupHandle {
    fn drop(&mut self) {
        // A thread that does not exist in a forked child may hold the lock.
        if self.is_inherited() {
            return;
        }
        let mut state = self.shared.lock();
        // Dropped after the lock is released, because the job may own the program's resolver.
        let _queued = state.queued.remove(&self.id);
        let callback = state.active.remove(&self.id);
        drop(state);
        if callback.is_some() {
            self.shared.start_queued_lookups();
        }
    }
}

struct SharedPool {
    state: Mutex<PoolState>,
    max_threads: usize,
    process_id: u32,
}

#[derive(Default)]
struct PoolState {
    queued: BTreeMap<u64, (ResolveJob, CompletionCallback)>,
    /// The running lookups that have not been abandoned.
    active: BTreeMap<u64, CompletionCallback>,
    thread_count: usize,
    /// Threads that have been spawned and have not yet checked the queue.
    starting_count: usize,
}

impl PoolState {
    fn count_startable_lookups(&self) -> usize {
        self.queued.len().min(MAX_ACTIVE_LOOKUPS - self.active.len())
    }

    fn activate_next_lookup(&mut self) -> Option<(u64, ResolveJob)> {
        if self.count_startable_lookups() == 0 {
            return None;
        }
        let (id, (job, callback)) = self.queued.pop_first()?;
        self.active.insert(id, callback);
        Some((id, job))
    }
}

impl SharedPool {
    fn new(max_threads: usize) -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), max_threads, process_id: process::id() })
    }

    fn is_inherited(&self) -> bool {
        self.process_id != process::id()
    }

    /// No user code runs under the lock, so the state is consistent even if the lock is poisoned.
    fn lock(&self) -> MutexGuard<'_, PoolState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Spawns a thread for each queued lookup that the two limits allow.
    fn start_queued_lookups(self: &Arc<Self>) {
        let mut state = self.lock();
        while state.starting_count < state.count_startable_lookups()
            && state.thread_count < self.max_threads
        {
            let shared = Arc::clone(self);
            let builder = thread::Builder::new().name("ae-resolver".into());
            match builder.spawn(move || shared.run_lookups()) {
                Ok(_) => {
                    state.thread_count += 1;
                    state.starting_count += 1;
                }
                // The thread of an active lookup continues with the queue.
                Err(_) if state.active.len() + state.starting_count > 0 => return,
                Err(error) => {
                    let failed_lookups = std::mem::take(&mut state.queued);
                    drop(state);
                    for (_, callback) in failed_lookups.into_values() {
                        let message = format!("cannot spawn a resolver thread: {error}");
                        callback(Err(io::Error::new(error.kind(), message)));
                    }
                    return;
                }
            }
        }
    }

    fn run_lookups(&self) {
        let mut state = self.lock();
        state.starting_count -= 1;
        while let Some((id, job)) = state.activate_next_lookup() {
            drop(state);
            let result = run_resolve_job(job);
            let callback = self.lock().active.remove(&id);
            if let Some(callback) = callback {
                callback(result);
            }
            state = self.lock();
        }
        state.thread_count -= 1;
    }
}

#[test]
fn abandoned_lookups_count_against_the_thread_limit() {
    use std::sync::mpsc;

    let shared = SharedPool::new(2);
    let mut pool = ResolverPool { shared: Some(Arc::clone(&shared)), next_id: 0 };
    let mut release_senders = Vec::new();
    for _ in 0..2 {
        let (start_sender, start_receiver) = mpsc::channel();
        let (release_sender, release_receiver) = mpsc::channel::<()>();
        let job = Box::new(move || {
            start_sender.send(()).unwrap();
            _ = release_receiver.recv();
            Ok(Vec::new())
        });
        let _handle = pool.submit(job, drop);
        start_receiver.recv().unwrap();
        release_senders.push(release_sender);
    }

    let (result_sender, result_receiver) = mpsc::channel();
    let _handle = pool.submit(Box::new(|| Ok(Vec::new())), move |result| {
        result_sender.send(result).unwrap();
    });
    assert_eq!(shared.lock().thread_count, 2);
    assert_eq!(shared.lock().queued.len(), 1);
    release_senders.pop();
    assert!(result_receiver.recv().unwrap().is_ok());
}
