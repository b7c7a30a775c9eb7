//! The acceptor thread: a loop with an ordinary listener, whose sink is the workers' queues.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use ae_core::{ApiBackend, EventLoop};

use super::accept_queues::{AcceptQueues, RESPONSE_TIMEOUT};
use crate::api::Net;
use crate::driver::iteration::with_reactor;
use crate::driver::{AcceptResult, ListenSource, Listener, RemoteSink};
use crate::system::Options;

struct Distributor {
    queues: Arc<AcceptQueues>,
    next_index: Cell<usize>,
}

impl RemoteSink for Distributor {
    fn has_capacity(&self) -> bool {
        self.queues.find_available_worker(self.next_index.get()).is_some()
    }

    fn push(&self, result: AcceptResult) {
        // If the last available worker has just become blocked, the connection is redistributed later.
        let next_index = self.next_index.get() % self.queues.worker_count();
        let index = self.queues.find_available_worker(next_index).unwrap_or(next_index);
        self.next_index.set(index + usize::from(result.connection.is_ok()));
        self.queues.push(index, result);
    }
}

pub(super) struct Acceptor {
    distributor: Rc<Distributor>,
    is_timer_set: bool,
}

impl Acceptor {
    /// Opens the listener, which is paused until the workers have started.
    pub(super) fn new<B: ApiBackend>(
        el: &mut EventLoop<Self, B>,
        sources: Vec<ListenSource>,
        options: &Options,
        queues: Arc<AcceptQueues>,
    ) -> io::Result<(Self, Listener)> {
        let limiter = Arc::clone(&queues.limiter);
        let handle = el.handle();
        // The post fails only if the acceptor has exited.
        limiter.set_waker(move || _ = handle.post(|el, acceptor| acceptor.check_workers(el)));

        let distributor = Rc::new(Distributor { queues, next_index: Cell::new(0) });
        let sink = Rc::clone(&distributor);
        let listener = with_reactor(el, |driver, reactor| {
            driver.listen_for_remote(reactor, sources, options, sink, limiter)
        })?;

        el.pause_listener(&listener);
        el.add_before_sleep(|el, acceptor| acceptor.set_timer_if_queued(el));
        Ok((Self { distributor, is_timer_set: false }, listener))
    }

    /// No event reports that a worker has become blocked, so a timer checks while any connection is queued.
    fn set_timer_if_queued<B: ApiBackend>(&mut self, el: &mut EventLoop<Self, B>) {
        if self.is_timer_set || self.distributor.queues.are_all_empty() {
            return;
        }
        self.is_timer_set = true;
        el.call_after(RESPONSE_TIMEOUT / 2, |el, acceptor| {
            acceptor.is_timer_set = false;
            acceptor.check_workers(el);
        });
    }

    /// Redistributes the connections of blocked workers, and resumes the listener.
    fn check_workers<B: ApiBackend>(&mut self, el: &mut EventLoop<Self, B>) {
        let queues = &self.distributor.queues;
        if queues.are_all_closed() {
            // Reset the queued connections, whose clients would otherwise wait forever.
            while queues.take_orphan().is_some() {}
            el.stop();
            return;
        }

        while self.distributor.has_capacity()
            && let Some(orphan) = queues.take_orphan()
        {
            self.distributor.push(orphan);
        }
        with_reactor(el, |driver, reactor| driver.resume_suspended_listeners(reactor));
    }
}
