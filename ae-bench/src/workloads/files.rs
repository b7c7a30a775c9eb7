//! The workloads on file events, without a connection layer.

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{hint, io};

use anyhow::{Result, ensure};
use nix::fcntl::{FcntlArg, fcntl};

use super::scale::Scale;
use crate::machine::get_fd_limits;
use crate::sample::{Sample, create_skip_error, measure_time};

/// The maximum number of bytes that circulate in the `chain` workload.
const TOKEN_COUNT: usize = 100;

pub(crate) trait ReadHandler: 'static {
    /// If `true`, an fd is unregistered after its first event.
    const IS_ONE_SHOT: bool = false;

    /// Returns the number of events or bytes that were processed.
    fn on_readable(&mut self, fd: RawFd) -> usize;
}

/// A read handler, and its progress towards `target_count` events or bytes.
pub(crate) struct Progress<H> {
    handler: H,
    completed_count: usize,
    target_count: usize,
}

impl<H: ReadHandler> Progress<H> {
    pub(crate) fn new(handler: H) -> Self {
        Self { handler, completed_count: 0, target_count: 0 }
    }

    /// Calls the handler, and returns `true` if the loop should stop.
    #[inline]
    pub(crate) fn on_readable(&mut self, fd: RawFd) -> bool {
        self.completed_count += self.handler.on_readable(fd);
        self.completed_count >= self.target_count
    }
}

/// An event loop that dispatches the read events of all its fds to one handler.
pub(crate) trait FileLoop<H: ReadHandler>: Sized {
    /// Every fd that is registered later is less than `set_size`, and outlives the loop.
    fn new(progress: Progress<H>, set_size: usize) -> Result<Self>;

    fn with_progress<R>(&mut self, callback: impl FnOnce(&mut Progress<H>) -> R) -> R;

    /// Registers `fd` with read interest.
    fn register_fd(&mut self, fd: RawFd) -> Result<()>;

    fn set_write_interest(&mut self, fd: RawFd, is_enabled: bool) -> Result<()>;

    /// Runs until [`Progress::on_readable`] returns `true`.
    fn run(&mut self) -> Result<()>;

    /// Runs one non-blocking iteration.
    fn run_iteration(&mut self) -> Result<()>;

    /// Enables busy polling, if the loop supports it.
    fn enable_busy_poll(&mut self) {}

    /// Runs until at least `target_count` more events or bytes are processed, and returns their number.
    fn run_until_count(&mut self, target_count: usize) -> Result<usize> {
        self.with_progress(|progress| {
            progress.completed_count = 0;
            progress.target_count = target_count;
        });
        self.run()?;
        Ok(self.with_progress(|progress| std::mem::take(&mut progress.completed_count)))
    }

    /// Creates a loop, and registers `fds`.
    fn with_fds(handler: H, fds: &[RawFd]) -> Result<Self> {
        let mut el = Self::new(Progress::new(handler), compute_set_size(fds))?;
        for &fd in fds {
            el.register_fd(fd)?;
        }
        Ok(el)
    }
}

/// Maps each handler type to a subject's [`FileLoop`] type.
pub(crate) trait FileLoopFamily {
    const IS_EDGE_TRIGGERED: bool = false;
    type Loop<H: ReadHandler>: FileLoop<H>;
}

/// Returns the highest of `fds` plus 1.
fn compute_set_size(fds: &[RawFd]) -> usize {
    fds.iter().max().map_or(0, |&fd| fd as usize + 1)
}

/// Borrows `fd`, which must belong to one of a job's sockets.
#[inline]
pub(crate) fn borrow_fd(fd: RawFd) -> BorrowedFd<'static> {
    // SAFETY: a job's sockets outlive every loop that samples the job.
    unsafe { BorrowedFd::borrow_raw(fd) }
}

/// Counts events without reading, so that a ready fd stays ready.
struct EventCounter<const IS_ONE_SHOT: bool>;

impl<const IS_ONE_SHOT: bool> ReadHandler for EventCounter<IS_ONE_SHOT> {
    const IS_ONE_SHOT: bool = IS_ONE_SHOT;

    #[inline]
    fn on_readable(&mut self, fd: RawFd) -> usize {
        // The cast makes the store word-sized. A 32-bit store would stall the `pop` of its stack slot,
        // and add 4 ns of benchmark overhead.
        hint::black_box(fd as usize);
        1
    }
}

/// Reads one byte, and writes it to the next socket pair.
struct ByteForwarder {
    /// The fd to write to, indexed by the fd that was read.
    next_fds: Vec<RawFd>,
}

impl ReadHandler for ByteForwarder {
    #[inline]
    fn on_readable(&mut self, fd: RawFd) -> usize {
        let mut byte = [0];
        if nix::unistd::read(borrow_fd(fd), &mut byte) != Ok(1) {
            return 0;
        }
        let next_fd = borrow_fd(self.next_fds[fd as usize]);
        nix::unistd::write(next_fd, &byte).expect("the send buffer has capacity for 1 byte")
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum FileScenario {
    Dispatch {
        /// The distance between the registered fd numbers. With 0, they are consecutive.
        fd_stride: usize,
    },
    IdleIteration,
    Chain,
    Toggle,
    ShortWatch,
    CreateDrop,
}

#[derive(Debug)]
struct SocketPair {
    /// The endpoint that is registered with the loop.
    local: UnixStream,
    peer: UnixStream,
}

#[derive(Debug)]
pub(crate) struct FileJob {
    scenario: FileScenario,
    scale: Scale,
    pairs: Vec<SocketPair>,
    local_fds: Vec<RawFd>,
}

/// Moves `socket` to the lowest unused fd that is at least `min_fd`.
fn renumber_socket(socket: UnixStream, min_fd: usize) -> io::Result<UnixStream> {
    let min_fd = min_fd.try_into().unwrap_or(RawFd::MAX);
    let new_fd = fcntl(&socket, FcntlArg::F_DUPFD_CLOEXEC(min_fd))
        .map_err(|_| io::Error::from_raw_os_error(libc::EMFILE))?;
    // SAFETY: `fcntl` has just opened `new_fd`, so it has no other owner.
    Ok(unsafe { UnixStream::from_raw_fd(new_fd) })
}

impl FileJob {
    pub(super) fn new(scenario: FileScenario, scale: Scale) -> Result<Self> {
        let mut pairs = Vec::new();
        for index in 0..scale.size {
            let (mut local, mut peer) = UnixStream::pair()?;
            local.set_nonblocking(true)?;

            match scenario {
                FileScenario::Dispatch { fd_stride: fd_stride @ 1.. } => {
                    let min_fd = clamp_fd_stride(fd_stride, scale)?.saturating_mul(index + 1);
                    local = renumber_socket(local, min_fd)?;
                }
                // Keeps the local fds consecutive, as if the peers were in another process.
                _ => peer = renumber_socket(peer, scale.size + 16)?,
            }

            if matches!(scenario, FileScenario::Dispatch { .. } | FileScenario::ShortWatch) {
                peer.write_all(b"x")?;
            }
            pairs.push(SocketPair { local, peer });
        }

        let local_fds = pairs.iter().map(|pair| pair.local.as_raw_fd()).collect();
        Ok(Self { scenario, scale, pairs, local_fds })
    }

    pub(crate) fn sample<F: FileLoopFamily>(&self) -> Result<Sample> {
        match self.scenario {
            FileScenario::Dispatch { .. } if F::IS_EDGE_TRIGGERED => {
                Err(create_skip_error("edge-triggered polling reports a ready fd only once"))
            }
            FileScenario::Dispatch { .. } => self.measure_dispatch::<F>(),
            FileScenario::IdleIteration => self.measure_idle_iterations::<F>(1, |_| Ok(())),
            FileScenario::Toggle => self.measure_idle_iterations::<F>(self.scale.size, |el| {
                for &fd in &self.local_fds {
                    el.set_write_interest(fd, true)?;
                    el.set_write_interest(fd, false)?;
                }
                Ok(())
            }),
            FileScenario::Chain => self.measure_chain::<F>(),
            FileScenario::ShortWatch => self.measure_short_watch::<F>(),
            FileScenario::CreateDrop => self.measure_create_drop::<F>(),
        }
    }

    fn measure_dispatch<F: FileLoopFamily>(&self) -> Result<Sample> {
        let size = self.scale.size;
        let mut el = F::Loop::with_fds(EventCounter::<false>, &self.local_fds)?;
        el.run_until_count(size * 3)?;

        let pass_count = self.scale.count_passes(40_000.min(size * 5000));
        measure_run(&mut el, pass_count * size)
    }

    /// Measures iterations in which no fd is ready. Before each one, `update_interests` performs
    /// `operations_per_iteration` operations.
    fn measure_idle_iterations<F: FileLoopFamily>(
        &self,
        operations_per_iteration: usize,
        update_interests: impl Fn(&mut F::Loop<EventCounter<false>>) -> Result<()>,
    ) -> Result<Sample> {
        let mut el = F::Loop::with_fds(EventCounter::<false>, &self.local_fds)?;
        let mut run_iteration = |_| {
            update_interests(&mut el)?;
            el.run_iteration()
        };
        (0..10).try_for_each(&mut run_iteration)?;

        // Subjects differ by a factor of 1,000, so the iteration count is calibrated to take 2 ms.
        let iteration_time = measure_time(|| (0..3).try_for_each(&mut run_iteration))? / 3;
        let iteration_count =
            Duration::from_millis(2).div_duration_f64(iteration_time).clamp(3.0, 20_000.0) as usize;

        let elapsed = measure_time(|| (0..iteration_count).try_for_each(run_iteration))?;
        let event_count = el.with_progress(|progress| progress.completed_count);
        ensure!(event_count == 0, "idle fds produced {event_count} events, expected 0");

        let mut local = &self.pairs[0].local;
        let mut peer = &self.pairs[0].peer;
        peer.write_all(b"x")?;
        let event_count = el.run_until_count(1)?;
        ensure!(event_count == 1, "one ready fd produced {event_count} events, expected 1");
        local.read_exact(&mut [0])?;

        Ok(Sample::from_elapsed(iteration_count * operations_per_iteration, elapsed))
    }

    /// Each token circulates in a separate ring of socket pairs. No socket ever holds two tokens, so
    /// every subject does the same work.
    fn measure_chain<F: FileLoopFamily>(&self) -> Result<Sample> {
        let rings = self.pairs.chunks(self.scale.size.div_ceil(TOKEN_COUNT));
        let token_count = rings.len();
        let mut next_fds = vec![-1; compute_set_size(&self.local_fds)];
        for ring in rings {
            for (pair, next_pair) in ring.iter().zip(ring.iter().cycle().skip(1)) {
                next_fds[pair.local.as_raw_fd() as usize] = next_pair.peer.as_raw_fd();
            }
            (&ring[0].peer).write_all(b"x")?;
        }

        let forwarder = ByteForwarder { next_fds };
        let result = F::Loop::with_fds(forwarder, &self.local_fds).and_then(|mut el| {
            el.run_until_count(self.scale.size)?;
            measure_run(&mut el, self.scale.count_passes(8000) * self.scale.size)
        });

        // The next subject uses the same sockets, so they are drained even after an error.
        let mut drained_count = 0;
        for pair in &self.pairs {
            drained_count += (&pair.local).read(&mut [0; 2]).unwrap_or(0);
        }
        ensure!(
            drained_count == token_count,
            "the sockets hold {drained_count} tokens, expected {token_count}"
        );
        result
    }

    fn measure_short_watch<F: FileLoopFamily>(&self) -> Result<Sample> {
        let size = self.scale.size;
        let pass_count = self.scale.count_passes(5000);

        // One idle fd stays registered, like a server's listener. A loop without any registered fd
        // might skip its iteration.
        let idle_fd = self.pairs[0].peer.as_raw_fd();
        let set_size = compute_set_size(&self.local_fds).max(compute_set_size(&[idle_fd]));
        let mut el = F::Loop::new(Progress::new(EventCounter::<true>), set_size)?;
        el.register_fd(idle_fd)?;

        let mut run_pass = |_| {
            for &fd in &self.local_fds {
                el.register_fd(fd)?;
            }
            let event_count = el.run_until_count(size)?;
            ensure!(event_count == size, "{size} one-shot fds produced {event_count} events");

            // Applies deferred unregistrations, which the next pass would otherwise cancel at no cost.
            el.run_iteration()?;
            let event_count = el.with_progress(|progress| progress.completed_count);
            ensure!(event_count == 0, "unregistered fds produced {event_count} events, expected 0");
            Ok(())
        };

        run_pass(0)?;
        let elapsed = measure_time(|| (0..pass_count).try_for_each(run_pass))?;
        Ok(Sample::from_elapsed(pass_count * size, elapsed))
    }

    fn measure_create_drop<F: FileLoopFamily>(&self) -> Result<Sample> {
        let loop_count = self.scale.count_passes(100);
        let elapsed = measure_time(|| {
            for _ in 0..loop_count {
                F::Loop::with_fds(EventCounter::<false>, &self.local_fds)?.run_iteration()?;
            }
            Ok(())
        })?;
        Ok(Sample::from_elapsed(loop_count, elapsed))
    }
}

/// Measures the time per event while `el` processes at least `target_count` events.
fn measure_run<H: ReadHandler>(el: &mut impl FileLoop<H>, target_count: usize) -> Result<Sample> {
    let mut event_count = 0;
    let elapsed = measure_time(|| {
        event_count = el.run_until_count(target_count)?;
        Ok(())
    })?;

    ensure!(
        event_count >= target_count,
        "the loop stopped after {event_count} of {target_count} events"
    );
    Ok(Sample::from_elapsed(event_count, elapsed))
}

/// Reduces `fd_stride` to fit the fd limit, but only in a smoke test, whose timings are not used.
fn clamp_fd_stride(fd_stride: usize, scale: Scale) -> Result<usize> {
    let max_stride = get_fd_limits()?.rlim_cur as usize / (scale.size + 1);
    Ok(if scale.is_smoke_test { fd_stride.min(max_stride) } else { fd_stride })
}
