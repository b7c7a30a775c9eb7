//! The adapters for tokio's single-threaded runtime.

use std::cell::{Cell, RefCell};
use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufWriter, Interest};
use tokio::net::{TcpStream, UdpSocket};
use tokio::runtime::{Builder, LocalOptions, LocalRuntime};
use tokio::sync::{Notify, mpsc};
use tokio::task::yield_now;
use tokio::time::{Instant, MissedTickBehavior, Sleep, interval_at, sleep_until};

use crate::sample::create_skip_error;
use crate::workloads::datagrams::{BurstBuffer, DatagramLoop};
use crate::workloads::files::{FileLoop, FileLoopFamily, Progress, ReadHandler};
use crate::workloads::heartbeat::{HeartbeatLoop, RepeatMode, get_fired_count, record_firing};
use crate::workloads::posts::{MessageCounter, PostLoop};
use crate::workloads::servers::{READ_BUFFER_LEN, Server};
use crate::workloads::tasks::{CompletionCounter, Runtime, TASK_BUFFER_LEN, WriteMode};
use crate::workloads::timers::{TimerLoop, TimerOptions};

fn create_runtime() -> Result<LocalRuntime> {
    Ok(Builder::new_current_thread().enable_all().build_local(LocalOptions::default())?)
}

pub(super) struct Tokio;

impl FileLoopFamily for Tokio {
    const IS_EDGE_TRIGGERED: bool = true;
    type Loop<H: ReadHandler> = FileAdapter<H>;
}

struct SharedProgress<H> {
    progress: RefCell<Progress<H>>,
    stop_requested: Notify,
}

/// One task per fd.
pub(super) struct FileAdapter<H> {
    runtime: LocalRuntime,
    shared: Rc<SharedProgress<H>>,
}

impl<H: ReadHandler> FileLoop<H> for FileAdapter<H> {
    fn new(progress: Progress<H>, _: usize) -> Result<Self> {
        let runtime = create_runtime()?;
        let shared =
            SharedProgress { progress: RefCell::new(progress), stop_requested: Notify::new() };
        Ok(Self { runtime, shared: Rc::new(shared) })
    }

    fn with_progress<R>(&mut self, callback: impl FnOnce(&mut Progress<H>) -> R) -> R {
        callback(&mut self.shared.progress.borrow_mut())
    }

    fn register_fd(&mut self, fd: RawFd) -> Result<()> {
        let _runtime_guard = self.runtime.enter();
        let shared = Rc::clone(&self.shared);
        // SAFETY: a job's sockets outlive every loop that samples the job.
        let source = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }
            .map_err(std::io::Error::from)?;

        self.runtime.spawn_local(async move {
            while let Ok(mut readiness) = source.readable().await {
                readiness.clear_ready();
                if shared.progress.borrow_mut().on_readable(fd) {
                    shared.stop_requested.notify_waiters();
                }
                if H::IS_ONE_SHOT {
                    break;
                }
            }
        });
        Ok(())
    }

    fn set_write_interest(&mut self, _: RawFd, _: bool) -> Result<()> {
        Err(create_skip_error("an fd's interest cannot change after registration"))
    }

    fn run(&mut self) -> Result<()> {
        self.runtime.block_on(self.shared.stop_requested.notified());
        Ok(())
    }

    fn run_iteration(&mut self) -> Result<()> {
        self.runtime.block_on(yield_now());
        Ok(())
    }
}

/// Increments `count` instead of waking a task, so that the measurement excludes the scheduler.
#[derive(Default)]
struct CountingWaker {
    count: AtomicUsize,
    /// Ends a blocking iteration when the first timer fires.
    blocked_waker: std::sync::Mutex<Option<Waker>>,
    is_blocked: std::sync::atomic::AtomicBool,
}

impl Wake for CountingWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.count.store(self.count.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        if self.is_blocked.load(Ordering::Relaxed) {
            self.is_blocked.store(false, Ordering::Relaxed);
            let mut blocked_waker = self.blocked_waker.lock().expect("the mutex is not poisoned");
            if let Some(waker) = blocked_waker.take() {
                waker.wake();
            }
        }
    }
}

/// One preallocated `Sleep` future per timer.
pub(super) struct TimerAdapter {
    sleeps: Vec<Pin<Box<Option<Sleep>>>>,
    counter: Arc<CountingWaker>,
    waker: Waker,
    cached_time: Instant,
    _runtime_guard: tokio::runtime::EnterGuard<'static>,
    runtime: &'static LocalRuntime,
}

impl TimerAdapter {
    #[inline]
    fn compute_deadline<const READS_CLOCK: bool>(&self, delay: Duration) -> Instant {
        let now = if READS_CLOCK { Instant::now() } else { self.cached_time };
        now + delay
    }
}

impl TimerLoop for TimerAdapter {
    type Delay = Duration;

    fn new(options: TimerOptions) -> Result<Self> {
        // All samples share one leaked runtime, because `_runtime_guard` needs a `'static` borrow of it.
        thread_local! {
            static RUNTIME: &'static LocalRuntime =
                Box::leak(Box::new(create_runtime().expect("the runtime can be created")));
        }
        let runtime = RUNTIME.with(|runtime| *runtime);
        let counter = Arc::new(CountingWaker::default());
        Ok(Self {
            sleeps: (0..options.capacity).map(|_| Box::pin(None)).collect(),
            waker: Arc::clone(&counter).into(),
            counter,
            cached_time: Instant::now(),
            _runtime_guard: runtime.enter(),
            runtime,
        })
    }

    fn convert_delay(delay: Duration) -> Duration {
        delay
    }

    #[inline]
    fn start_timer<const READS_CLOCK: bool>(&mut self, index: usize, delay: Duration) {
        let deadline = self.compute_deadline::<READS_CLOCK>(delay);
        self.sleeps[index].set(Some(sleep_until(deadline)));
        // A `Sleep` registers its timer when it is first polled.
        let sleep = self.sleeps[index].as_mut().as_pin_mut().expect("the slot holds a Sleep");
        if sleep.poll(&mut Context::from_waker(&self.waker)).is_ready() {
            self.counter.wake_by_ref();
        }
    }

    #[inline]
    fn cancel_timer(&mut self, index: usize) {
        self.sleeps[index].set(None);
    }

    #[inline]
    fn reset_timer<const READS_CLOCK: bool>(&mut self, index: usize, delay: Duration) {
        let deadline = self.compute_deadline::<READS_CLOCK>(delay);
        self.sleeps[index]
            .as_mut()
            .as_pin_mut()
            .expect("the timer has been started")
            .reset(deadline);
    }

    fn with_cached_clock(&mut self, body: impl FnOnce(&mut Self)) {
        self.cached_time = Instant::now();
        body(self);
    }

    fn run_iteration(&mut self, may_block: bool) -> Result<usize> {
        let initial_count = self.counter.count.load(Ordering::Relaxed);
        let next_timer = std::future::poll_fn(|context| {
            if self.counter.count.load(Ordering::Relaxed) > initial_count {
                return Poll::Ready(());
            }
            *self.counter.blocked_waker.lock().expect("the mutex is not poisoned") =
                Some(context.waker().clone());
            self.counter.is_blocked.store(true, Ordering::Relaxed);
            Poll::Pending
        });

        if may_block {
            self.runtime.block_on(next_timer);
        } else {
            self.runtime.block_on(yield_now());
        }
        Ok(self.counter.count.load(Ordering::Relaxed))
    }
}

/// The firing count that ends a run.
#[derive(Default)]
struct HeartbeatTarget {
    fired_count: Cell<usize>,
    reached: Notify,
}

/// One task per `Interval`, because a timer can be re-armed only by polling it.
pub(super) struct HeartbeatAdapter {
    runtime: LocalRuntime,
    target: Rc<HeartbeatTarget>,
}

impl HeartbeatLoop for HeartbeatAdapter {
    const NEVER_FIRES_EARLY: bool = false;

    fn with_capacity(_: usize) -> Result<Self> {
        Ok(Self { runtime: create_runtime()?, target: Rc::default() })
    }

    fn start_heartbeat(&mut self, index: usize, initial_delay: Duration, period: Duration) {
        let first_deadline = Instant::now() + initial_delay;
        let target = Rc::clone(&self.target);
        self.runtime.spawn_local(async move {
            let mut interval = interval_at(first_deadline, period);
            interval.set_missed_tick_behavior(MissedTickBehavior::Skip);
            loop {
                interval.tick().await;
                record_firing(index, RepeatMode::FixedRate);
                if get_fired_count() == target.fired_count.get() {
                    target.reached.notify_one();
                }
            }
        });
    }

    /// Tasks start in spawn order, so an empty task completes after all earlier ones have armed their
    /// timers.
    fn finish_setup(&mut self) -> Result<()> {
        Ok(self.runtime.block_on(self.runtime.spawn_local(async {}))?)
    }

    fn run_until_fired(&mut self, target_count: usize) -> Result<()> {
        self.target.fired_count.set(target_count);
        if get_fired_count() < target_count {
            self.runtime.block_on(self.target.reached.notified());
        }
        Ok(())
    }
}

pub(super) struct PostAdapter {
    runtime: LocalRuntime,
    sender: mpsc::UnboundedSender<u64>,
    receiver: mpsc::UnboundedReceiver<u64>,
}

impl PostLoop for PostAdapter {
    fn new() -> Result<Self> {
        let (sender, receiver) = mpsc::unbounded_channel();
        Ok(Self { runtime: create_runtime()?, sender, receiver })
    }

    fn create_sender(&mut self) -> impl FnMut(u64) + Send + 'static {
        let sender = self.sender.clone();
        move |message| sender.send(message).expect("the loop is running")
    }

    fn run(&mut self, counter: &mut MessageCounter) -> Result<()> {
        self.runtime.block_on(async {
            let mut batch = Vec::new();
            while !batch.drain(..).any(|message| counter.record_message(message)) {
                self.receiver.recv_many(&mut batch, 1024).await;
            }
        });
        Ok(())
    }
}

struct EchoState {
    /// Shared by all tasks, so that an idle task holds no buffer.
    buffer: RefCell<Vec<u8>>,
    remaining_len: Cell<usize>,
    completed: Notify,
}

/// One task per `TcpStream`.
pub(super) struct ServerAdapter {
    streams: Vec<Rc<TcpStream>>,
    state: Rc<EchoState>,
    runtime: LocalRuntime,
}

async fn echo_unbuffered(stream: Rc<TcpStream>, state: Rc<EchoState>) {
    // Uses `poll_read_ready`, because the future of `readable` would increase the size of each task.
    while std::future::poll_fn(|context| stream.poll_read_ready(context)).await.is_ok() {
        let buffer: &mut [u8] = &mut state.buffer.borrow_mut();
        match stream.try_read(buffer) {
            Ok(0) => return,
            Ok(len) => {
                assert_eq!(stream.try_write(&buffer[..len]).ok(), Some(len));
                state.remaining_len.update(|remaining_len| remaining_len - len);
                if state.remaining_len.get() == 0 {
                    state.completed.notify_one();
                }
            }
            Err(_) => {}
        }
    }
}

impl Server for ServerAdapter {
    fn new(sockets: &mut Vec<std::net::TcpStream>) -> Result<Self> {
        let state = Rc::new(EchoState {
            buffer: vec![0; READ_BUFFER_LEN].into(),
            remaining_len: Cell::new(0),
            completed: Notify::new(),
        });
        let runtime = create_runtime()?;

        let mut streams = Vec::with_capacity(sockets.len());
        runtime.block_on(async {
            for socket in sockets.drain(..) {
                let stream = Rc::new(TcpStream::from_std(socket)?);
                stream.writable().await?;
                streams.push(stream);
            }
            anyhow::Ok(())
        })?;

        for stream in &streams {
            runtime.spawn_local(echo_unbuffered(Rc::clone(stream), Rc::clone(&state)));
        }
        Ok(Self { streams, state, runtime })
    }

    fn echo_bytes(&mut self, byte_count: usize) -> Result<()> {
        self.state.remaining_len.set(byte_count);
        self.runtime.block_on(self.state.completed.notified());
        Ok(())
    }

    fn broadcast_messages(&mut self, messages: &[&[u8]]) -> Result<()> {
        let io_slices: Vec<_> = messages.iter().map(|message| IoSlice::new(message)).collect();
        for stream in &self.streams {
            ensure!(stream.try_write_vectored(&io_slices)? > 0, "try_write_vectored wrote 0 bytes");
        }
        Ok(())
    }
}

pub(super) struct RuntimeAdapter(pub(super) LocalRuntime);

async fn echo_stream(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    write_mode: WriteMode,
    counter: Rc<CompletionCounter>,
) -> std::io::Result<()> {
    let mut buffer = vec![0; TASK_BUFFER_LEN];
    while let len @ 1.. = stream.read(&mut buffer).await? {
        for chunk in write_mode.split_chunks(&buffer[..len]) {
            stream.write_all(chunk).await?;
        }
        stream.flush().await?;
        counter.record_completions(len);
    }
    Ok(())
}

impl Runtime for RuntimeAdapter {
    fn new() -> Result<Self> {
        create_runtime().map(Self)
    }

    fn run(&mut self, future: impl Future<Output = ()> + 'static) -> Result<()> {
        Ok(self.0.block_on(self.0.spawn_local(future))?)
    }

    fn spawn(future: impl Future<Output = ()> + 'static) {
        tokio::task::spawn_local(future);
    }

    async fn timeout(duration: Duration, future: impl Future<Output = ()>) -> bool {
        tokio::time::timeout(duration, future).await.is_ok()
    }

    fn spawn_echo_task(
        &mut self,
        socket: std::net::TcpStream,
        write_mode: WriteMode,
        counter: Rc<CompletionCounter>,
    ) -> Result<()> {
        let stream = self.0.block_on(async { TcpStream::from_std(socket) })?;
        match write_mode {
            WriteMode::PerMessageBuffered => {
                self.0.spawn_local(echo_stream(BufWriter::new(stream), write_mode, counter))
            }
            _ => self.0.spawn_local(echo_stream(stream, write_mode, counter)),
        };
        Ok(())
    }
}

pub(super) struct DatagramAdapter {
    socket: UdpSocket,
    runtime: LocalRuntime,
}

impl DatagramLoop for DatagramAdapter {
    fn bind() -> Result<(Self, SocketAddr)> {
        let runtime = create_runtime()?;
        let socket = runtime.block_on(UdpSocket::bind("127.0.0.1:0"))?;
        let address = socket.local_addr()?;
        Ok((Self { socket, runtime }, address))
    }

    fn receive_burst(&mut self, burst_buffer: &mut BurstBuffer) -> Result<()> {
        self.runtime.block_on(async {
            let mut buffer = [0; 2048];
            loop {
                let (len, _) = self.socket.recv_from(&mut buffer).await?;
                if burst_buffer.append_payload(&buffer[..len]) {
                    return Ok(());
                }
            }
        })
    }

    fn send_burst(&mut self, datagrams: &[(&[u8], SocketAddr)]) -> Result<()> {
        self.runtime.block_on(async {
            for &(payload, destination) in datagrams {
                self.socket.send_to(payload, destination).await?;
            }
            Ok(())
        })
    }
}
