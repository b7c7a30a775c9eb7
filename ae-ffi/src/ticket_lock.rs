//! A ticket lock, which threads acquire in FIFO order.
//!
//! A plain mutex is unfair: a thread that calls in a tight loop reacquires it before the next waiter
//! has woken up.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

/// Waiters are distributed over this many condition variables. With at most this many waiters, a
/// release wakes only the holder of the next ticket.
const CONDVAR_COUNT: usize = 32;

#[derive(Debug, Default)]
struct TicketCounters {
    /// The ticket that the next thread to arrive receives.
    next_ticket: usize,
    /// The ticket whose thread may hold the lock.
    current_ticket: usize,
}

#[derive(Debug, Default)]
pub(crate) struct TicketLock {
    counters: Mutex<TicketCounters>,
    /// Indexed by ticket, modulo `CONDVAR_COUNT`.
    condvars: [Condvar; CONDVAR_COUNT],
}

/// Holds a [`TicketLock`]. Dropping it passes the lock to the next ticket.
#[derive(Debug)]
pub(crate) struct TicketGuard<'a>(&'a TicketLock);

impl TicketLock {
    /// Blocks until every thread that arrived earlier has released the lock.
    pub(crate) fn lock(&self) -> TicketGuard<'_> {
        let mut counters = self.lock_counters();
        let ticket = counters.next_ticket;
        counters.next_ticket = ticket.wrapping_add(1);

        let condvar = &self.condvars[ticket % CONDVAR_COUNT];
        drop(condvar.wait_while(counters, |counters| counters.current_ticket != ticket));
        TicketGuard(self)
    }

    fn lock_counters(&self) -> MutexGuard<'_, TicketCounters> {
        self.counters.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for TicketGuard<'_> {
    fn drop(&mut self) {
        let mut counters = self.0.lock_counters();
        counters.current_ticket = counters.current_ticket.wrapping_add(1);
        if counters.current_ticket != counters.next_ticket {
            // Notify while `counters` is locked, because the next holder may free the lock.
            self.0.condvars[counters.current_ticket % CONDVAR_COUNT].notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn threads_acquire_in_fifo_order_even_when_they_share_a_condvar() {
        let ticket_lock = TicketLock::default();
        let acquisition_order = Mutex::new(Vec::new());
        let thread_count = 2 * CONDVAR_COUNT + 1;
        let lock_and_record = |ticket: usize| {
            let _guard = ticket_lock.lock();
            acquisition_order.lock().unwrap().push(ticket);
        };

        thread::scope(|scope| {
            let guard = ticket_lock.lock();
            for ticket in 1..=thread_count {
                scope.spawn(move || lock_and_record(ticket));
                while ticket_lock.lock_counters().next_ticket <= ticket {
                    thread::yield_now();
                }
            }
            drop(guard);
            lock_and_record(thread_count + 1);
        });

        let expected_order = Vec::from_iter(1..=thread_count + 1);
        assert_eq!(acquisition_order.into_inner().unwrap(), expected_order);
    }
}
