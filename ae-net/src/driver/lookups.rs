//! Tracks which connects wait for which DNS lookup. Concurrent connects to one host share a lookup.

use std::collections::{BTreeMap, BTreeSet};

use super::connection_table::Conn;
use crate::system::{LookupHandle, ResolverPool};

#[derive(Default)]
pub(super) struct Lookups {
    pub(super) pool: ResolverPool,
    /// How many of the loop's running jobs are simulated lookups. A shutdown does not wait for those.
    pub(super) job_count: usize,
    by_host: BTreeMap<String, LookupEntry>,
    next_id: LookupId,
}

/// Distinguishes a lookup from an abandoned one for the same host, whose result may still arrive.
type LookupId = u64;

/// Identifies a lookup when its result arrives.
#[derive(Clone)]
pub(crate) struct Lookup {
    host: String,
    id: LookupId,
}

struct LookupEntry {
    id: LookupId,
    waiters: BTreeSet<Conn>,
    /// `None` unless the lookup runs in the pool.
    handle: Option<LookupHandle>,
}

impl Lookups {
    /// Adds `conn` to the waiters for `host`. Returns the lookup if the caller has to start it.
    pub(super) fn add_waiter(&mut self, host: &str, conn: Conn) -> Option<Lookup> {
        if let Some(lookup) = self.by_host.get_mut(host) {
            lookup.waiters.insert(conn);
            let is_inherited = lookup.handle.as_ref().is_some_and(LookupHandle::is_inherited);
            return is_inherited.then(|| Lookup { host: host.into(), id: lookup.id });
        }
        let id = self.next_id;
        self.next_id += 1;
        self.by_host.insert(host.into(), LookupEntry { id, waiters: [conn].into(), handle: None });
        Some(Lookup { host: host.into(), id })
    }

    /// Keeps `handle` for as long as any connect waits for `host`.
    pub(super) fn set_handle(&mut self, host: &str, handle: LookupHandle) {
        if let Some(lookup) = self.by_host.get_mut(host) {
            lookup.handle = Some(handle);
        }
    }

    /// Abandons the lookup of `host` if `conn` is its last waiter.
    pub(super) fn remove_waiter(&mut self, host: &str, conn: Conn) {
        let Some(lookup) = self.by_host.get_mut(host) else { return };
        lookup.waiters.remove(&conn);
        if lookup.waiters.is_empty() {
            self.by_host.remove(host);
        }
    }

    /// Removes a completed lookup and returns its waiters, oldest first. An abandoned one has none.
    pub(super) fn take_waiters(&mut self, Lookup { host, id }: &Lookup) -> BTreeSet<Conn> {
        if self.by_host.get(host).is_some_and(|lookup| lookup.id != *id) {
            return BTreeSet::new();
        }
        self.by_host.remove(host).map(|lookup| lookup.waiters).unwrap_or_default()
    }
}
