//! A connection's panic on a worker does not hide a later one.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc;

use ae_net::Workers;

use crate::support::*;

on_every_backend!(stop_propagates_timer_panic_after_caught_connection_panic);

/// Runs nested iterations until a connection has panicked and closed. The loop may contain that
/// panic itself, or let it unwind to here.
fn catch_connection_panic(el: &mut Loop, state: &mut TestState) {
    let (socket, mut peer) = UnixStream::pair().unwrap();
    peer.write_all(b"request").unwrap();
    el.adopt(socket, &create_service(|_, _, _, _| resume_unwind(Box::new("connection")))).unwrap();
    while state.close_reasons.is_empty() {
        _ = catch_unwind(AssertUnwindSafe(|| el.process_events(state, NO_WAIT)));
    }
}

fn stop_propagates_timer_panic_after_caught_connection_panic() {
    let setup = |_: &mut Loop, _| Ok((TestState::default(), create_echo_service()));
    let workers = Workers::start("127.0.0.1:0", 1, setup).unwrap();
    let (reason_sender, reason_receiver) = mpsc::channel();
    let worker = workers.handles().next().unwrap();

    worker
        .post(move |el, state| {
            catch_connection_panic(el, state);
            el.create_time_event(MILLISECOND, move |_, state, _| {
                reason_sender.send(state.close_reasons[0].name()).unwrap();
                resume_unwind(Box::new("timer"))
            });
        })
        .unwrap();
    assert_eq!(reason_receiver.recv(), Ok("panicked"));

    let result = catch_unwind(AssertUnwindSafe(|| workers.stop(SECOND)));
    let payload = result.expect_err("`stop` did not propagate the timer's panic");
    assert_eq!(payload.downcast_ref(), Some(&"timer"));
}
