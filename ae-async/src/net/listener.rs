//! Accepted streams.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use ae_core::ApiBackend;
use ae_net::{Address, Reason, Service, Settings, ToAddress};

use super::stream::Stream;
use crate::context::current;
use crate::context::interface::LoopHandle;
use crate::task::schedule::schedule_tasks;
use crate::task::{Spawn, Task};

/// Listens on an IP address, a host name or a Unix socket path, as [`Net::listen`](ae_net::Net::listen) does.
///
/// # Errors
/// `address` is malformed, in use or not allowed, or this is called outside a task.
#[doc(alias = "bind")]
pub fn listen(address: impl ToAddress) -> io::Result<Listener> {
    listen_with(address, Settings::default())
}

/// As [`listen`], with limits and options such as TLS.
///
/// ```
/// use std::time::Duration;
///
/// let settings = ae_async::Settings::default().idle_timeout(Duration::from_secs(60));
/// ae_async::run(async { ae_async::listen_with("127.0.0.1:0", settings).map(drop) })?;
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// # Errors
/// As [`listen`].
pub fn listen_with(address: impl ToAddress, settings: Settings) -> io::Result<Listener> {
    let address = address.to_address()?;
    let (loop_handle, listener) = current::open_resource(|el| el.listen(address, settings))?;
    Ok(Listener { loop_handle, listener })
}

/// A listening socket, created by [`listen`]. Dropping it stops listening, and resets the connections that
/// [`accept`](Self::accept) has not returned.
#[derive(Debug)]
#[doc(alias = "TcpListener", alias = "UnixListener")]
pub struct Listener {
    loop_handle: Arc<LoopHandle>,
    listener: ae_net::Listener,
}

impl Listener {
    /// Returns the local address, with the port that the system has assigned if port 0 was requested.
    #[must_use]
    #[doc(alias = "local_addr")]
    pub fn address(&self) -> &Address {
        self.listener.address()
    }

    /// Waits for a connection that has completed any TLS handshake.
    ///
    /// # Cancel safety
    /// It is cancel safe: a cancelled call has removed no connection from the accept queue.
    ///
    /// # Errors
    /// A [`shutdown`](crate::shutdown) has closed the listener, or this is awaited outside the tasks of its loop.
    /// A transient failure, such as a lack of fds, is not returned: the listener retries automatically.
    pub async fn accept(&self) -> io::Result<Stream> {
        let conn = poll_fn(|cx| {
            self.loop_handle
                .poll_driver(cx, |driver, cx| driver.poll_accept(&self.listener, cx).map(Ok))
        })
        .await?;
        match conn {
            Some(conn) => Ok(Stream::new_accepted(Arc::clone(&self.loop_handle), conn)),
            None => Err(io::Error::new(ErrorKind::ConnectionAborted, Reason::Shutdown)),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let listener = self.listener.clone();
        self.loop_handle.run_or_post(move |el| el.close_listener(&listener));
    }
}

/// Creates a service that spawns a task for each connection, for [`Net::listen`](ae_net::Net::listen) and for
/// [`Workers`](ae_net::Workers). It accepts limits and options as any other service does, but no further callbacks
/// except `on_accept_error`, which also receives failed TLS handshakes.
///
/// A panic in one of its tasks resets that connection, and goes to [`on_task_panic`](Spawn::on_task_panic) if that
/// is set. It never unwinds from the loop. `serve` itself runs as a callback.
///
/// ```
/// use ae_net::Net;
///
/// let greeter = ae_async::service(|task, mut stream| async move {
///     let count: u32 = task.with(|_, count| {
///         *count += 1;
///         *count
///     });
///     stream.write_all(format!("you are client {count}\n").as_bytes()).await
/// });
/// let mut el = ae_core::EventLoop::<u32>::unbounded()?;
/// el.listen("127.0.0.1:0", &greeter.max_connections(100))?;
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn service<S: 'static, B: ApiBackend, F: Future<Output: 'static> + 'static>(
    serve: impl Fn(Task<S, B>, Stream) -> F + 'static,
) -> Service<S, B> {
    Service::for_streams(move |el, _, conn| {
        let loop_handle = Arc::clone(&schedule_tasks(el).loop_handle);
        let stream = Stream::new_accepted(loop_handle, conn);
        el.spawn(|task| serve(task, stream)).isolate_panic();
    })
}
