//! Runs tests on the simulated network as an additional backend, so that the same tests verify
//! ae-sim's model against the kernel.
//!
//! Like a kernel, the simulator has its own clock. All packets in flight are delivered before the
//! test's next operation.

use std::cell::RefCell;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::rc::{Rc, Weak};
use std::time::Duration;

use ae_core::{EventLoop, Mask};
use ae_sim::Sim;
use ae_testkit::TestBackend;

/// Like `on_every_backend!`, but also runs each test on the simulated network. The tests must not
/// need a real fd.
macro_rules! on_every_network {
    ($($test:ident),+ $(,)?) => {
        ae_testkit::on_every_backend!($($test),+);
        mod simulated {$(
            #[test]
            fn $test() {
                let module = concat!(module_path!(), "::", stringify!($test));
                ae_testkit::run_isolated_as(module, "select", || {
                    crate::simulated::run_test(super::$test)
                });
            }
        )+}
    };
}
pub(crate) use on_every_network;

thread_local! {
    static SIM: RefCell<Option<Sim>> = const { RefCell::new(None) };
    /// One per attached loop. Each wakes its loop if a simulated socket of that loop is ready.
    static WAKERS: RefCell<Vec<Weak<dyn Fn()>>> = const { RefCell::new(Vec::new()) };
}

pub(crate) fn run_test(test: fn()) {
    let seed = std::env::var("AE_SEED").map_or(0, |seed| seed.parse().unwrap());
    let mut sim = Sim::new(seed);
    // Matches the buffer sizes that `set_fixed_buffer_sizes` obtains from a real kernel.
    sim.set_buffers(200 << 10..=400 << 10);
    SIM.set(Some(sim));

    test();
    assert_ne!(SIM.take().unwrap().trace(), "", "the test has not used the simulated network");
}

pub(crate) fn is_simulated() -> bool {
    with_sim(|_| ()).is_some()
}

/// Calls `operation` with the simulator. Returns `None` on the real network.
pub(crate) fn with_sim<R>(operation: impl FnOnce(&mut Sim) -> R) -> Option<R> {
    SIM.with_borrow_mut(|sim| sim.as_mut().map(operation))
}

/// Delivers all packets in flight, and wakes the loops that receive them.
pub(crate) fn deliver_pending_packets() {
    with_sim(|sim| sim.run_for(Duration::from_millis(50)));
    WAKERS.with_borrow(|wakers| {
        for wake_loop in wakers.iter().filter_map(Weak::upgrade) {
            wake_loop();
        }
    });
}

/// Attaches `el` to the simulated network, if there is one. A real fd is readable whenever a
/// simulated socket is ready, so that any iteration of `el` dispatches the simulated events.
pub(crate) fn attach_loop<S: 'static>(el: &mut EventLoop<S, TestBackend>) {
    let Some(adapter) = with_sim(|sim| sim.plug_in(el).unwrap()) else { return };
    let adapter = Rc::new(adapter);
    let (wake_reader, wake_writer) = UnixStream::pair().unwrap();
    wake_reader.set_nonblocking(true).unwrap();

    let waker_adapter = adapter.clone();
    let drain_reader = wake_reader.try_clone().unwrap();
    let wake_loop: Rc<dyn Fn()> = Rc::new(move || {
        _ = io::copy(&mut Read::by_ref(&mut &drain_reader), &mut io::sink());
        if waker_adapter.is_ready() {
            (&wake_writer).write_all(b"!").unwrap();
        }
    });
    WAKERS.with_borrow_mut(|wakers| wakers.push(Rc::downgrade(&wake_loop)));
    el.add_before_sleep(move |_, _| {
        deliver_pending_packets();
        wake_loop();
    });

    let deliver_events =
        move |el: &mut _, state: &mut S, _: ae_core::FileEvent<'_, _>| adapter.deliver(el, state);
    ae_core::Bindings::create_reentrant_file_event(el, wake_reader, Mask::READABLE, deliver_events)
        .unwrap();
}
