//! Loops, simulated hosts and probes for the tests.

pub(crate) use std::cell::Cell;
pub(crate) use std::future::{pending, poll_fn};
pub(crate) use std::io::{self, ErrorKind, Read, Write};
pub(crate) use std::rc::Rc;
pub(crate) use std::task::{Poll, Waker};
pub(crate) use std::time::Duration;

pub(crate) use ae_async::{Settings, Spawn, Stream, Task, sleep, spawn, timeout, yield_now};
pub(crate) use ae_core::{Advance, EventLoop, Flags};
pub(crate) use ae_net::{Net, Service};
pub(crate) use ae_sim::Sim;
pub(crate) use futures_lite::future::{or, poll_once, zip};

pub(crate) const MILLISECOND: Duration = Duration::from_millis(1);
pub(crate) const SECOND: Duration = Duration::from_secs(1);
pub(crate) const HOUR: Duration = Duration::from_secs(3600);

pub(crate) const SEED_COUNT: u64 = if cfg!(miri) { 1 } else { 6 };

/// Creates a loop whose virtual clock skips idle time.
pub(crate) fn create_loop<S>() -> EventLoop<S> {
    let mut el = EventLoop::unbounded().unwrap();
    el.use_virtual_time(Advance::WhenIdle);
    el
}

pub(crate) fn run_iteration<S>(el: &mut EventLoop<S>, state: &mut S) {
    el.process_events(state, Flags::FULL_TURN | Flags::DONT_WAIT).unwrap();
}

pub(crate) fn block_on<T: 'static>(future: impl Future<Output = T> + 'static) -> T {
    create_loop().block_on(&mut (), |_| future).unwrap()
}

/// Runs a task on a simulated host until it has finished.
pub(crate) fn run_on_host<F: Future<Output = io::Result<()>> + 'static>(
    sim: &mut Sim,
    host_name: &str,
    create_task: impl Fn(Task<bool>) -> F + 'static,
) {
    let host = sim.host(host_name, move |el| {
        el.spawn(|task| {
            let test = create_task(task);
            async move {
                test.await.unwrap();
                task.with(|_, is_done| *is_done = true);
            }
        });
        Ok(false)
    });
    sim.set_wait_timeout(24 * HOUR);
    sim.run_until(host, |&is_done| is_done);
}

pub(crate) fn run_in_simulation<F: Future<Output = io::Result<()>> + 'static>(
    create_task: fn(Task<bool>) -> F,
) {
    ae_sim::check(SEED_COUNT, |sim| run_on_host(sim, "host", create_task));
}

/// Returns an outbound stream and its accepted peer. `settings` apply to the accepted stream.
pub(crate) async fn create_stream_pair_with(settings: Settings) -> io::Result<(Stream, Stream)> {
    let listener = ae_async::listen_with("127.0.0.1:0", settings)?;
    let client = ae_async::connect(listener.address()).await?;
    let server = listener.accept().await?;
    Ok((client, server))
}

pub(crate) async fn create_stream_pair() -> io::Result<(Stream, Stream)> {
    create_stream_pair_with(Settings::default()).await
}

pub(crate) async fn read_line(stream: &mut Stream) -> io::Result<String> {
    let mut line = String::new();
    stream.read_line(&mut line).await?;
    Ok(line)
}

pub(crate) async fn read_to_end(stream: impl futures_lite::AsyncRead) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    futures_lite::io::copy(stream, &mut bytes).await?;
    Ok(bytes)
}

pub(crate) async fn get_task_waker() -> Waker {
    poll_fn(|cx| Poll::Ready(cx.waker().clone())).await
}

pub(crate) fn generate_payload(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    ae_sim::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

pub(crate) struct OnDrop<F: FnMut()>(pub(crate) F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

/// Asserts that `body` panics with a message that contains `expected`.
#[track_caller]
pub(crate) fn assert_panics<R>(expected: &str, body: impl FnOnce() -> R) {
    let Err(payload) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)) else {
        panic!("expected a panic with {expected:?}, but the call returned");
    };
    let message = match payload.downcast_ref::<String>() {
        Some(message) => message.as_str(),
        None => payload.downcast_ref::<&str>().unwrap(),
    };
    assert!(message.contains(expected), "expected a panic with {expected:?}, got {message:?}");
}
