//! The type-erased interface of an event loop.

use std::any::Any;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::process::{Child, ExitStatus};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;
use std::{fmt, io};

use ae_core::signal::{ChildId, SignalId};
use ae_core::{ApiBackend, EventLoop, FileId, JobError, Mask, Time, TimerId};
use ae_net::{Address, Conn, Driver, Listener, Peer, Settings, Udp};
use async_channel::Sender;
use event_listener::EventListener;

pub(crate) type JobOutput = Box<dyn Any + Send>;
pub(crate) type LoopCallback = Box<dyn FnOnce(&mut dyn AnyLoop) + Send>;
pub(crate) type AnyFd = Arc<dyn AsFd>;
pub(crate) type OnReady = Box<dyn Fn(io::Result<Mask>)>;
pub(crate) type OnDatagram = Box<dyn Fn(&[u8], Peer)>;

/// Identifies a loop, and posts callbacks to it from any thread.
pub(crate) struct LoopHandle {
    /// Unique in the process, and never reused.
    pub(crate) id: u64,
    /// The index of the loop among the loops of its thread.
    pub(crate) index: usize,
    /// Posts a callback, after which the loop's tasks run. If the loop has been dropped, so is the callback.
    pub(crate) post: Box<dyn Fn(LoopCallback) + Send + Sync>,
}

impl fmt::Debug for LoopHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Loop").field(&self.id).finish()
    }
}

/// A borrowed loop and its state, which together implement [`AnyLoop`].
pub(crate) struct LoopContext<'a, S, B: ApiBackend> {
    pub(crate) el: &'a mut EventLoop<S, B>,
    pub(crate) state: &'a mut S,
    pub(crate) loop_handle: &'a Arc<LoopHandle>,
}

/// The operations that futures need from a loop. A method with the name of an `EventLoop` or `Net` method forwards to
/// it, and each callback that it registers also schedules the tasks.
pub(crate) trait AnyLoop {
    fn loop_handle(&self) -> &Arc<LoopHandle>;
    /// Returns the `EventLoop<S, B>` and the `S`.
    fn as_any_parts(&mut self) -> (&mut dyn Any, &mut dyn Any);

    /// The cached time of this iteration.
    fn now(&self) -> Time;
    fn read_clock(&mut self) -> Time;
    fn wake_task_at(&mut self, deadline: Time, slot: u32) -> TimerId;
    fn wake_at(&mut self, deadline: Time, waker: Waker) -> TimerId;
    fn delete_time_event(&mut self, timer: TimerId);

    fn spawn_blocking(
        &mut self,
        work: Box<dyn FnOnce() -> JobOutput + Send>,
        result_sender: Sender<Result<JobOutput, JobError>>,
    );
    fn watch_signal(&mut self, signal: i32, signal_sender: Sender<()>) -> io::Result<SignalId>;
    fn unwatch_signal(&mut self, id: SignalId);
    fn watch_child(
        &mut self,
        child: Child,
        status_sender: Sender<io::Result<ExitStatus>>,
    ) -> io::Result<ChildId>;
    fn signal_child(&mut self, id: ChildId, signal: i32) -> io::Result<()>;

    /// Registers `fd` with an empty interest. Each direction is one-shot: it is cleared when `on_ready` reports it.
    fn watch_file(&mut self, fd: AnyFd, on_ready: OnReady) -> io::Result<FileId<AnyFd>>;
    fn add_file_interest(&mut self, id: FileId<AnyFd>, direction: Mask) -> io::Result<()>;
    fn close_file(&mut self, id: FileId<AnyFd>);

    /// Returns ae-net's driver, through which futures read and write their streams.
    fn driver(&mut self) -> &mut Driver;
    fn listen(&mut self, address: Address, settings: Settings) -> io::Result<Listener>;
    fn close_listener(&mut self, listener: &Listener);
    fn connect(
        &mut self,
        address: &Address,
        timeout: Duration,
        settings: Settings,
    ) -> io::Result<Conn>;
    #[cfg(feature = "hyper")]
    fn when_sent(&mut self, conn: Conn, callback: Box<dyn FnOnce(bool)>);
    fn bind_udp(
        &mut self,
        address: Address,
        on_datagram: OnDatagram,
    ) -> io::Result<(Udp, Vec<SocketAddr>)>;

    fn shutdown(&mut self, grace_period: Duration);
    /// Returns `None` if a shutdown is in progress.
    fn listen_for_shutdown(&mut self) -> Option<EventListener>;
}
