//! The callbacks and limits that connections share.

use std::marker::PhantomData;
use std::rc::Rc;
use std::{fmt, io};

use ae_core::{ApiBackend, DefaultBackend, EventLoop};

use super::setters::setters;
use crate::connection::{Consumer, Input, Reason};
use crate::driver::{Callbacks, Conn, ServiceConfig, Settings};

/// The callbacks and limits for one kind of connection. Every limit has a safe default.
///
/// `S` is the loop's state, which every callback borrows. The callbacks are `Fn`, so that one of them can run a nested
/// iteration that serves other connections. Keep mutable state in `S` or in the connection's
/// [data](crate::Net::set_data). The callbacks of one connection are never re-entered or nested.
///
/// ```
/// use std::time::Duration;
///
/// use ae_net::{Net, Service};
///
/// let echo = Service::<()>::new(|el, _, conn, input| {
///     el.send(conn, input);
///     input.len()
/// })
/// .on_close(|_, _, _, reason| println!("{reason}"))
/// .idle_timeout(Duration::from_secs(60));
/// ```
#[must_use]
pub struct Service<S = (), B: ApiBackend = DefaultBackend> {
    pub(crate) config: Rc<ServiceConfig>,
    /// The type of the callbacks in `config`.
    callbacks: PhantomData<Callbacks<S, B>>,
}

impl<S: 'static, B: ApiBackend> Service<S, B> {
    /// Creates a service whose data callback, `on_data`, receives a connection's input and returns the number of bytes
    /// that it has consumed.
    ///
    /// Handle one message and return its length. `on_data` is called again immediately with the remainder, unless the
    /// connection has to pause. Return 0 if the message is incomplete: it stays buffered, and is delivered again when
    /// more input arrives. Returning more than the input's length causes a panic.
    pub fn new(
        on_data: impl Fn(&mut EventLoop<S, B>, &mut S, Conn, &Input<'_>) -> usize + 'static,
    ) -> Self {
        Self::from_parts(Settings::default(), Callbacks::new(Rc::new(on_data)), false)
    }

    /// For libraries: creates a service whose connections are streams, which tasks consume through the poll methods of
    /// [`Driver`](crate::Driver). `on_open` receives each stream, and must ensure that both of its halves are
    /// eventually dropped. The service is [sealed](Self::seal).
    pub fn for_streams(on_open: impl Fn(&mut EventLoop<S, B>, &mut S, Conn) + 'static) -> Self {
        Self::new_stream_service(false).on_open(on_open).seal()
    }

    /// As [`for_streams`](Self::for_streams), but an accepted stream waits for
    /// [`poll_accept`](crate::Driver::poll_accept), and an outbound one for [`poll_open`](crate::Driver::poll_open).
    pub fn for_polled_streams() -> Self {
        Self::new_stream_service(true).seal()
    }

    fn new_stream_service(queues_streams: bool) -> Self {
        let mut settings = Settings::default();
        settings.limits.consumer = Consumer::Stream;
        // A stream has no input event, so this callback never runs.
        Self::from_parts(settings, Callbacks::new(Rc::new(|_, _, _, _| 0)), queues_streams)
    }

    fn from_parts(settings: Settings, callbacks: Callbacks<S, B>, queues_streams: bool) -> Self {
        let config = ServiceConfig::new(settings, Rc::new(callbacks), queues_streams);
        Self { config: Rc::new(config), callbacks: PhantomData }
    }

    /// Returns a changed copy, so that the connections of the original are unaffected.
    fn update(self, change: impl FnOnce(&mut Settings, &mut Callbacks<S, B>)) -> Self {
        let mut settings = self.config.settings.clone();
        let mut callbacks = Callbacks::<S, B>::from_config(&self.config).clone();
        change(&mut settings, &mut callbacks);
        Self::from_parts(settings, callbacks, self.config.queues_streams)
    }

    fn update_settings(self, change: impl FnOnce(&mut Settings)) -> Self {
        self.update(|settings, _| change(settings))
    }

    #[track_caller]
    fn set_callback(self, change: impl FnOnce(&mut Callbacks<S, B>)) -> Self {
        assert!(
            !Callbacks::<S, B>::from_config(&self.config).is_sealed,
            "cannot set a callback on a sealed service: its callbacks are those of the library that created it"
        );
        self.update(|_, callbacks| change(callbacks))
    }

    /// Sets the callback that runs first: when a connection has been accepted or adopted or has connected, and has
    /// completed any TLS handshake.
    #[doc(alias("on_connect", "on_accept"))]
    pub fn on_open(self, callback: impl Fn(&mut EventLoop<S, B>, &mut S, Conn) + 'static) -> Self {
        self.set_callback(|callbacks| callbacks.open = Some(Rc::new(callback)))
    }

    /// Sets the callback that runs each time the kernel has accepted all queued output. To stream a large response with
    /// back-pressure, send the next chunk from it.
    #[doc(alias("drain", "on_writable", "backpressure", "back-pressure"))]
    pub fn on_drained(
        self,
        callback: impl Fn(&mut EventLoop<S, B>, &mut S, Conn) + 'static,
    ) -> Self {
        self.set_callback(|callbacks| callbacks.drained = Some(Rc::new(callback)))
            .update_settings(|settings| settings.limits.reports_drained = true)
    }

    /// Sets the callback that runs at EOF, when the peer has closed or half-closed the connection. It receives any
    /// unconsumed input.
    ///
    /// Without this callback, the connection closes after its queued output and any [deferred
    /// reply](crate::Net::owe_reply). With it, the connection stays open for writing until you close it.
    #[doc(alias("on_eof", "half-close", "allowHalfOpen"))]
    pub fn on_end(
        self,
        callback: impl Fn(&mut EventLoop<S, B>, &mut S, Conn, &Input<'_>) + 'static,
    ) -> Self {
        self.set_callback(|callbacks| callbacks.end = Some(Rc::new(callback)))
    }

    /// Sets the callback that runs for each connection when a [graceful shutdown](crate::Net::shutdown) begins, or when
    /// the connection opens during one.
    ///
    /// Without this callback, the connection closes after its received input, its queued output and any [deferred
    /// reply](crate::Net::owe_reply). With it, the connection is served until you close it or the grace period expires.
    pub fn on_shutdown(
        self,
        callback: impl Fn(&mut EventLoop<S, B>, &mut S, Conn) + 'static,
    ) -> Self {
        self.set_callback(|callbacks| callbacks.shutdown = Some(Rc::new(callback)))
    }

    /// Sets the callback that runs last and exactly once, even for a connection that never opened. The connection's
    /// [data](crate::Net::data) is still available in it.
    #[doc(alias("on_disconnect", "on_error"))]
    pub fn on_close(
        self,
        callback: impl Fn(&mut EventLoop<S, B>, &mut S, Conn, Reason) + 'static,
    ) -> Self {
        self.set_callback(|callbacks| callbacks.close = Some(Rc::new(callback)))
    }

    /// Sets the callback that runs when a listener cannot accept a connection, for example with `EMFILE`. The listener
    /// retries when a connection closes, or after 100 ms.
    ///
    /// If the service has no close callback, this also receives each failed TLS handshake.
    pub fn on_accept_error(
        self,
        callback: impl Fn(&mut EventLoop<S, B>, &mut S, &io::Error) + 'static,
    ) -> Self {
        self.update(|_, callbacks| callbacks.accept_error = Some(Rc::new(callback)))
    }

    /// For libraries: makes every later attempt to set a connection's callback panic, since that would replace one of
    /// the library's callbacks.
    pub fn seal(self) -> Self {
        self.update(|_, callbacks| callbacks.is_sealed = true)
    }

    /// Replaces all limits and options.
    pub fn settings(self, new_settings: Settings) -> Self {
        self.update_settings(|settings| {
            // `reports_drained` and `consumer` are derived from the callbacks, so they are preserved.
            let old_limits = settings.limits;
            *settings = new_settings;
            settings.limits.reports_drained = old_limits.reports_drained;
            settings.limits.consumer = old_limits.consumer;
        })
    }

    setters!();
}

// Deriving would require `S` and `B` to be `Clone`.
impl<S, B: ApiBackend> Clone for Service<S, B> {
    fn clone(&self) -> Self {
        Self { config: Rc::clone(&self.config), callbacks: PhantomData }
    }
}

impl<S, B: ApiBackend> fmt::Debug for Service<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Service").field("settings", &self.config.settings).finish_non_exhaustive()
    }
}
