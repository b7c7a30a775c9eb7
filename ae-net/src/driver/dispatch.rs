//! Runs the application's callbacks.

use std::io;
use std::mem::DropGuard;
use std::rc::Rc;

use ae_core::{ApiBackend, EventLoop};

use super::callbacks::{Callbacks, OnDatagram, SentCallbacks};
use super::config::ServiceConfig;
use super::connection_table::Conn;
use super::extension::driver_mut;
use super::udp_entry::Udp;
use crate::connection::{Event, InputBuffer, Reason};
use crate::system::Datagrams;

/// Dispatches the events of `conn` until it has used its quota for the iteration. Sets `is_closed` before the close
/// callback, so that the caller can release the connection even after a panic.
#[inline(always)]
pub(super) fn dispatch_events<S: 'static, B: ApiBackend>(
    el: &mut EventLoop<S, B>,
    state: &mut S,
    conn: Conn,
    is_closed: &mut bool,
) {
    let Some((config, work_limit)) = driver_mut(el).begin_dispatch(conn) else { return };
    let callbacks = Callbacks::<S, B>::from_config(&config);
    while let Some(event) = driver_mut(el).poll_event(conn, work_limit) {
        match event {
            Event::Input(mut input) => {
                let max_len = config.settings.limits.max_input_len;
                let mut has_consumed = false;
                while input.deliver(max_len, |input| (callbacks.data)(el, state, conn, input)) > 0 {
                    has_consumed = true;
                    if input.is_empty() || !driver_mut(el).delivers_more_input(conn, work_limit) {
                        break;
                    }
                }
                driver_mut(el).end_input_event(conn, input, has_consumed);
                continue;
            }
            Event::Opened => match &callbacks.open {
                Some(on_open) => on_open(el, state, conn),
                None if config.queues_streams => driver_mut(el).enqueue_stream(conn),
                None => {}
            },
            Event::Sent(is_sent) => {
                if let Some(sent_callbacks) = driver_mut(el).take_data::<SentCallbacks<S, B>>(conn)
                {
                    for on_sent in sent_callbacks.0 {
                        on_sent(el, state, is_sent);
                    }
                }
            }
            Event::Drained => {
                if let Some(on_drained) = &callbacks.drained {
                    on_drained(el, state, conn);
                }
            }
            Event::Shutdown => match &callbacks.shutdown {
                Some(on_shutdown) => on_shutdown(el, state, conn),
                None => driver_mut(el).close_for_shutdown(conn),
            },
            Event::Eof(input) => dispatch_eof(el, state, conn, callbacks, input),
            Event::Closed => {
                *is_closed = true;
                return dispatch_close(el, state, conn, callbacks);
            }
        }
        driver_mut(el).end_event(conn);
    }
}

fn dispatch_eof<S, B: ApiBackend>(
    el: &mut EventLoop<S, B>,
    state: &mut S,
    conn: Conn,
    callbacks: &Callbacks<S, B>,
    input: Option<Box<InputBuffer>>,
) {
    if let Some(on_end) = &callbacks.end {
        input.unwrap_or_default().deliver(usize::MAX, |input| {
            on_end(el, state, conn, input);
            0
        });
    } else {
        let reason = input.map_or(Reason::PeerClosed, |input| Reason::Truncated(input.len()));
        driver_mut(el)
            .update(conn, |connection, buffers| connection.close_after_replies(reason, buffers));
    }
}

fn dispatch_close<S, B: ApiBackend>(
    el: &mut EventLoop<S, B>,
    state: &mut S,
    conn: Conn,
    callbacks: &Callbacks<S, B>,
) {
    let driver = driver_mut(el);
    let handshake_error = driver.record_close(conn);
    let outer_conn = driver.closing.replace(conn);
    let mut el = DropGuard::new(el, |el| driver_mut(el).closing = outer_conn);
    if let Some(on_close) = &callbacks.close {
        // The error shares the reason, which the callback is to own.
        drop(handshake_error);
        if let Some(reason) =
            driver_mut(&mut el).update(conn, |connection, _| connection.take_close_reason())
        {
            on_close(&mut el, state, conn, reason);
        }
    } else if let Some(error) = handshake_error
        && let Some(on_accept_error) = &callbacks.accept_error
    {
        on_accept_error(&mut el, state, &error);
    }
}

/// Counts a failure to accept a connection, and reports it to the service.
pub(crate) fn report_accept_error<S: 'static, B: ApiBackend>(
    el: &mut EventLoop<S, B>,
    state: &mut S,
    config: &ServiceConfig,
    error: &io::Error,
) {
    driver_mut(el).counters.accept_errors += 1;
    if let Some(on_accept_error) = &Callbacks::<S, B>::from_config(config).accept_error {
        on_accept_error(el, state, error);
    }
}

/// Runs the callback for each datagram, from the end of the list. A panic loses only the datagram that caused it.
pub(super) fn dispatch_datagrams<S: 'static, B: ApiBackend>(
    el: &mut EventLoop<S, B>,
    state: &mut S,
    udp: Udp,
    datagrams: Datagrams,
) {
    let callback = driver_mut(el).get_udp_callback(udp).map(Rc::clone);
    let on_datagram =
        callback.as_deref().and_then(|callback| callback.downcast_ref::<OnDatagram<S, B>>());
    let mut guard = DropGuard::new((el, datagrams), |(el, remainder)| {
        if remainder.list.is_empty() {
            driver_mut(el).datagrams = remainder;
        } else {
            el.defer(move |el, state| dispatch_datagrams(el, state, udp, remainder));
        }
    });
    let (el, Datagrams { buffer, list }) = &mut *guard;
    while let Some((range, sender)) = list.pop() {
        // The last callback may have closed the socket.
        if let Some(on_datagram) = on_datagram
            && driver_mut(el).get_udp_callback(udp).is_some()
        {
            on_datagram(el, state, udp, &buffer[range], sender);
        }
    }
}
