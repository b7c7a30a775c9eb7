//! Runs a loop on a thread of its own, or in a simulated host as one more loop of its process.

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc;
use std::{io, thread};

use ae_core::{ApiBackend, EventLoop, Handle};

use super::control::Stopper;

/// How one call of `run` has ended.
pub(super) type RunResult = thread::Result<io::Result<()>>;

/// Is called whenever `run` has ended, and returns `false` if the loop must run again.
pub(super) trait OnStop<S, B: ApiBackend>:
    FnMut(&mut EventLoop<S, B>, &mut S, &RunResult) -> bool + Send + 'static
{
}

impl<S, B: ApiBackend, F> OnStop<S, B> for F where
    F: FnMut(&mut EventLoop<S, B>, &mut S, &RunResult) -> bool + Send + 'static
{
}

pub(super) struct LoopThread<S, B: ApiBackend> {
    pub(super) handle: Handle<S, B>,
    /// Waits for the loop to exit.
    pub(super) join: Box<dyn FnOnce() -> RunResult + Send + Sync>,
}

/// Creates a loop, calls `prepare` and runs the loop. Blocks until `prepare` has returned the loop's state and a
/// `T`.
pub(super) fn spawn_loop_thread<S: 'static, B: ApiBackend, T: Send + 'static>(
    name: String,
    #[cfg_attr(not(feature = "simulation"), expect(unused_variables))] stopper: Stopper,
    prepare: impl FnOnce(&mut EventLoop<S, B>) -> io::Result<(S, T)> + Send + 'static,
    mut on_stop: impl OnStop<S, B>,
) -> io::Result<(LoopThread<S, B>, T)> {
    #[cfg(feature = "simulation")]
    if let Some(spawner) = crate::simulation::get_loop_spawner()
        && spawner.is_in_host()
    {
        return spawn_simulated_loop(spawner, stopper, prepare, on_stop);
    }

    let (ready_sender, ready_receiver) = mpsc::channel();
    let thread = thread::Builder::new().name(name).spawn(move || -> io::Result<()> {
        let mut el = EventLoop::<S, B>::with_backend(usize::MAX)?;
        let (mut state, value) = prepare(&mut el)?;
        _ = ready_sender.send((el.handle(), value));
        loop {
            let result = panic::catch_unwind(AssertUnwindSafe(|| Ok(el.run(&mut state)?)));
            if on_stop(&mut el, &mut state, &result) {
                return result.unwrap_or_else(|payload| panic::resume_unwind(payload));
            }
        }
    })?;

    match ready_receiver.recv() {
        Ok((handle, value)) => Ok((LoopThread { handle, join: Box::new(|| thread.join()) }, value)),
        Err(mpsc::RecvError) => match thread.join() {
            Ok(result) => {
                Err(result.expect_err("the thread drops ready_sender unused only after an error"))
            }
            Err(payload) => panic::resume_unwind(payload),
        },
    }
}

/// The simulator fails the run if the loop panics or fails, so `on_stop` and `join` only see success.
#[cfg(feature = "simulation")]
fn spawn_simulated_loop<S: 'static, B: ApiBackend, T>(
    spawner: &'static dyn crate::simulation::LoopSpawner,
    stopper: Stopper,
    prepare: impl FnOnce(&mut EventLoop<S, B>) -> io::Result<(S, T)>,
    mut on_stop: impl OnStop<S, B>,
) -> io::Result<(LoopThread<S, B>, T)> {
    use std::sync::Arc;

    // The runner holds the only strong reference.
    let runner_token = Arc::new(());
    let weak_token = Arc::downgrade(&runner_token);
    let mut prepared = None;
    spawner.spawn_loop(Box::new(|parts| {
        let mut el = parts.create_loop()?;
        let (state, value) = prepare(&mut el)?;
        prepared = Some((el.handle(), value));
        let mut runner = crate::simulation::LoopRunner::new(el, state);
        runner.on_stop = Box::new(move |el, state| on_stop(el, state, &Ok(Ok(()))));
        runner.on_exit_request = Box::new(move || {
            let _owned_token = &runner_token;
            stopper.stop_unless_requested();
        });
        Ok(Box::new(runner))
    }))?;

    let (handle, value) = prepared.expect("`spawn_loop` has succeeded, so `prepare` has");
    let join = move || {
        spawner.run_until(&|| weak_token.strong_count() == 0);
        Ok(Ok(()))
    };
    Ok((LoopThread { handle, join: Box::new(join) }, value))
}
