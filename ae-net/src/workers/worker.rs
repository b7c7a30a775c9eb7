//! One worker: it serves the connections that are assigned to it, and survives their panics.

use std::rc::Rc;
use std::sync::Arc;

use ae_core::{ApiBackend, EventLoop};

use super::accept_queues::AcceptQueues;
use super::control::Stopper;
use super::loop_thread::{OnStop, RunResult};
use crate::api::Net;
use crate::connection::Reason;
use crate::driver::iteration::{abandon_connections, with_reactor};
use crate::driver::{ServiceConfig, driver_mut, report_accept_error};

/// The loop's extension while it receives connections: one service for all addresses, or one for each.
#[derive(Default)]
struct ActiveServices(Option<Rc<[Rc<ServiceConfig>]>>);

/// Registers `el` as worker `index`.
pub(super) fn register<S: 'static, B: ApiBackend>(
    el: &mut EventLoop<S, B>,
    services: Rc<[Rc<ServiceConfig>]>,
    queues: &Arc<AcceptQueues>,
    index: usize,
) {
    el.extension::<ActiveServices>().0 = Some(services);
    driver_mut(el).isolates_panics = true;

    let handle = el.handle();
    // Weak, since the queues own this closure.
    let weak_queues = Arc::downgrade(queues);
    let wake = move || {
        let Some(queues) = weak_queues.upgrade() else { return };
        // A worker that has exited has closed its queue, and the acceptor redistributes its connections.
        _ = handle.post(move |el, state| take_connections(el, state, &queues, index));
    };
    queues.set_waker(index, Box::new(wake));
}

fn take_connections<S: 'static, B: ApiBackend>(
    el: &mut EventLoop<S, B>,
    state: &mut S,
    queues: &AcceptQueues,
    index: usize,
) {
    let services = el.extension::<ActiveServices>().0.clone();
    let Some(services) = services.filter(|_| !el.is_shutting_down()) else {
        return queues.close(index);
    };

    let results = queues.take_all(index);
    // An accept error frees no fd or permit, so waking the acceptor would only produce the same error again.
    if results.is_empty() || results.iter().any(|result| result.connection.is_ok()) {
        queues.limiter.notify();
    }

    for result in results {
        let config = &services[result.source_index % services.len()];
        let attach_result = result.connection.and_then(|(socket, permit)| {
            with_reactor(el, |driver, reactor| driver.attach(reactor, socket, permit, config))
        });
        if let Err(error) = attach_result {
            report_accept_error(el, state, config, &error);
        }
    }
}

/// Returns the handler for the end of worker `index`'s run. If the loop has stopped with open connections, it
/// runs once more to deliver their output. Each connection's close callback has run before the worker exits, even
/// after an error or a panic.
pub(super) fn create_stop_handler<S: 'static, B: ApiBackend>(
    queues: Arc<AcceptQueues>,
    stopper: Stopper,
    index: usize,
) -> impl OnStop<S, B> {
    move |el: &mut EventLoop<S, B>, state: &mut S, result: &RunResult| {
        let is_first_stop = el.extension::<ActiveServices>().0.take().is_some();
        if is_first_stop {
            queues.close(index);
            if matches!(result, Ok(Ok(()))) && driver_mut(el).has_sockets() {
                el.shutdown_after_output();
                return false;
            }
        }

        // After a panic in the before-sleep hook, the output that it guards must not be written. So no further
        // iteration runs.
        let has_panicked = result.is_err();
        let get_reason = || if has_panicked { Reason::Panicked } else { Reason::Aborted };
        abandon_connections(el, state, get_reason);
        stopper.record_exit(index);
        true
    }
}
