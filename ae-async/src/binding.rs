//! Implements the type-erased [`AnyLoop`] interface for a concrete `EventLoop<S, B>`.

use std::any::Any;
use std::io;
use std::net::SocketAddr;
use std::process::{Child, ExitStatus};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use ae_core::signal::{ChildId, SignalId};
use ae_core::{ApiBackend, EventLoop, FileId, JobError, Mask, Time, TimerId};
use ae_net::{Address, Conn, Driver, Listener, Net, Service, Settings, Udp};
use async_channel::Sender;
use event_listener::{Event, EventListener};

use crate::context::interface::{
    AnyFd, AnyLoop, JobOutput, LoopContext, LoopHandle, OnDatagram, OnReady,
};
use crate::task::schedule::schedule_tasks;

/// A loop extension with the event that notifies tasks of the loop's next shutdown.
#[derive(Default)]
struct NextShutdown(Option<Event>);

/// Sends `value` to a task. It is discarded if the receiver has been dropped, or if an earlier signal is still queued.
fn notify_task<S: 'static, B: ApiBackend, T>(
    el: &mut EventLoop<S, B>,
    sender: &Sender<T>,
    value: T,
) {
    schedule_tasks(el);
    _ = sender.try_send(value);
}

impl<S: 'static, B: ApiBackend> AnyLoop for LoopContext<'_, S, B> {
    fn loop_handle(&self) -> &Arc<LoopHandle> {
        self.loop_handle
    }

    fn as_any_parts(&mut self) -> (&mut dyn Any, &mut dyn Any) {
        (self.el, self.state)
    }

    fn now(&self) -> Time {
        self.el.now()
    }

    fn read_clock(&mut self) -> Time {
        self.el.refresh_now();
        self.el.now()
    }

    fn wake_task_at(&mut self, deadline: Time, slot: u32) -> TimerId {
        self.el.call_at(deadline, move |el, _| schedule_tasks(el).wake(slot))
    }

    fn wake_at(&mut self, deadline: Time, waker: Waker) -> TimerId {
        self.el.call_at(deadline, |el, _| {
            schedule_tasks(el);
            waker.wake();
        })
    }

    fn delete_time_event(&mut self, timer: TimerId) {
        self.el.delete_time_event(timer);
    }

    fn spawn_blocking(
        &mut self,
        work: Box<dyn FnOnce() -> JobOutput + Send>,
        result_sender: Sender<Result<JobOutput, JobError>>,
    ) {
        self.el.spawn_blocking(work, move |el, _, result| notify_task(el, &result_sender, result));
    }

    fn watch_signal(&mut self, signal: i32, signal_sender: Sender<()>) -> io::Result<SignalId> {
        Ok(self.el.watch_signal(signal, move |el, _, _| notify_task(el, &signal_sender, ()))?)
    }

    fn unwatch_signal(&mut self, id: SignalId) {
        self.el.unwatch_signal(id);
    }

    fn watch_child(
        &mut self,
        child: Child,
        status_sender: Sender<io::Result<ExitStatus>>,
    ) -> io::Result<ChildId> {
        Ok(self
            .el
            .watch_child(child, move |el, _, status| notify_task(el, &status_sender, status))?)
    }

    fn signal_child(&mut self, id: ChildId, signal: i32) -> io::Result<()> {
        Ok(self.el.signal_child(id, signal)?)
    }

    fn watch_file(&mut self, fd: AnyFd, on_ready: OnReady) -> io::Result<FileId<AnyFd>> {
        let id = self.el.create_file_event(fd, Mask::NONE, move |el, _, event| {
            el.delete_file_event(event.id, event.ready & Mask::BOTH);
            schedule_tasks(el);
            match event.watch_error() {
                Some(error) => on_ready(Err(error)),
                None => on_ready(Ok(event.ready)),
            }
        })?;
        Ok(id)
    }

    fn add_file_interest(&mut self, id: FileId<AnyFd>, direction: Mask) -> io::Result<()> {
        let interest = self.el.get_file_events(id) | direction;
        Ok(self.el.set_file_events(id, interest)?)
    }

    fn close_file(&mut self, id: FileId<AnyFd>) {
        self.el.close_file(id);
    }

    #[inline]
    fn driver(&mut self) -> &mut Driver {
        self.el.driver()
    }

    fn listen(&mut self, address: Address, settings: Settings) -> io::Result<Listener> {
        self.el.listen(address, &Service::for_polled_streams().settings(settings))
    }

    fn close_listener(&mut self, listener: &Listener) {
        self.el.close_listener(listener);
    }

    fn connect(
        &mut self,
        address: &Address,
        timeout: Duration,
        settings: Settings,
    ) -> io::Result<Conn> {
        self.el.connect(address, timeout, &Service::for_polled_streams().settings(settings))
    }

    #[cfg(feature = "hyper")]
    fn when_sent(&mut self, conn: Conn, callback: Box<dyn FnOnce(bool)>) {
        self.el.when_sent(conn, |el, _, is_sent| {
            schedule_tasks(el);
            callback(is_sent);
        });
    }

    fn bind_udp(
        &mut self,
        address: Address,
        on_datagram: OnDatagram,
    ) -> io::Result<(Udp, Vec<SocketAddr>)> {
        let udp = self.el.bind_udp(address, move |el, _, _, bytes, from| {
            schedule_tasks(el);
            on_datagram(bytes, from);
        })?;
        Ok((udp, self.el.udp_addresses(udp)))
    }

    fn shutdown(&mut self, grace_period: Duration) {
        self.el.shutdown(grace_period);
    }

    fn listen_for_shutdown(&mut self) -> Option<EventListener> {
        if self.el.is_shutting_down() {
            return None;
        }
        if self.el.extension::<NextShutdown>().0.is_none() {
            self.el.when_shutting_down(|el, _| {
                schedule_tasks(el);
                if let Some(event) = el.extension::<NextShutdown>().0.take() {
                    event.notify(usize::MAX);
                }
            });
        }
        Some(self.el.extension::<NextShutdown>().0.get_or_insert_default().listen())
    }
}
