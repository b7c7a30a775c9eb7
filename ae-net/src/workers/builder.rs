//! Configures and starts workers.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::{fmt, io};

use ae_core::{ApiBackend, EventLoop};

use super::accept_queues::AcceptQueues;
use super::acceptor::Acceptor;
use super::control::Stopper;
use super::loop_thread::spawn_loop_thread;
use super::threads::Workers;
use super::worker;
use crate::api::{Net, Service};
use crate::driver::iteration::begin_shutdown;
use crate::driver::{ListenSource, ServiceConfig, Settings, driver_mut};
use crate::system::{Options, System, ToAddress};

/// Creates the `System` of one thread.
type SystemFactory = Arc<dyn Fn() -> Box<dyn System> + Send + Sync>;

/// Configures [`Workers`] with several addresses, sockets that are already bound, or listener options.
///
/// ```
/// use ae_core::EventLoop;
/// use ae_net::{Service, WorkersBuilder};
///
/// let inherited = std::net::TcpListener::bind("127.0.0.1:0")?;
/// let workers = WorkersBuilder::new()
///     .listen("127.0.0.1:0")
///     .listen_on(inherited)
///     .max_connections(10_000)
///     .start(2, |_: &mut EventLoop<()>, _index| {
///         let public = Service::new(|_, _, _, _| 0);
///         let admin = Service::new(|_, _, _, _| 0);
///         Ok(((), [public, admin]))
///     })?;
/// assert_eq!(workers.addresses().len(), 2);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct WorkersBuilder {
    sources: Vec<io::Result<ListenSource>>,
    system_factory: Option<SystemFactory>,
    options: Options,
    max_connections: Option<usize>,
    stopper: Stopper,
}

impl WorkersBuilder {
    /// Creates a builder without any listen address.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a listen `address`, which is interpreted as in [`Net::listen`].
    pub fn listen(mut self, address: impl ToAddress) -> Self {
        self.sources.push(address.to_address().map(ListenSource::Address));
        self
    }

    /// Adds a `socket` that is already listening, such as one from socket activation.
    pub fn listen_on(mut self, socket: impl Into<OwnedFd>) -> Self {
        self.sources.push(Ok(ListenSource::Socket(socket.into())));
        self
    }

    /// As [`Service::max_connections`], for all workers and addresses together.
    pub fn max_connections(self, max_connections: usize) -> Self {
        Self { max_connections: Some(max_connections), ..self }
    }

    /// As [`Service::reuse_port`].
    #[doc(alias = "SO_REUSEPORT")]
    pub fn reuse_port(mut self, reuse: bool) -> Self {
        self.options.reuse_port = reuse;
        self
    }

    /// As [`Service::backlog`].
    pub fn backlog(mut self, backlog: u32) -> Self {
        self.options.backlog = Some(backlog);
        self
    }

    /// As [`Service::path_mode`].
    pub fn path_mode(mut self, mode: u32) -> Self {
        self.options.path_mode = Some(mode);
        self
    }

    /// Makes each worker and the acceptor thread use the system that `create_system` returns. The listen addresses are
    /// then resolved by that system's resolver.
    ///
    /// ```
    /// use ae_core::EventLoop;
    /// use ae_net::system::Kernel;
    /// use ae_net::{Service, WorkersBuilder};
    ///
    /// let workers = WorkersBuilder::new()
    ///     .system(|| Kernel::with_resolver(|_host| Ok(vec![[127, 0, 0, 1].into()])))
    ///     .listen("api.internal:0")
    ///     .start(2, |_: &mut EventLoop<()>, _| Ok(((), [Service::new(|_, _, _, _| 0)])))?;
    /// assert!(workers.address().to_string().starts_with("127.0.0.1:"));
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn system<T: System + 'static>(
        mut self,
        create_system: impl Fn() -> T + Send + Sync + 'static,
    ) -> Self {
        self.system_factory = Some(Arc::new(move || Box::new(create_system())));
        self
    }

    /// Returns the same stop handle as [`Workers::stopper`], for use in `setup`.
    #[must_use]
    #[doc(alias = "stop_handle")]
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// As [`Workers::start`]. `setup` returns either one service for all addresses, or one for each call of
    /// [`listen`](Self::listen) and [`listen_on`](Self::listen_on), in the order of those calls.
    ///
    /// # Errors
    /// As [`Workers::start`], or there is no address, or the number of services does not match the addresses.
    ///
    /// # Panics
    /// `setup` panics.
    pub fn start<S: 'static, B: ApiBackend, F, I>(
        self,
        thread_count: usize,
        setup: F,
    ) -> io::Result<Workers<S, B>>
    where
        F: Fn(&mut EventLoop<S, B>, usize) -> io::Result<(S, I)> + Send + Sync + 'static,
        I: IntoIterator<Item = Service<S, B>>,
    {
        let source_count = self.sources.len();
        if thread_count == 0 || source_count == 0 {
            return Err(new_invalid_input_error(format!(
                "expected at least 1 thread and 1 listen address, \
                 got {thread_count} threads and {source_count} addresses"
            )));
        }

        let sources = self.sources.into_iter().collect::<io::Result<Vec<_>>>()?;
        // The services are not known yet, and most keep the default.
        let options =
            Options { keep_alive: Settings::default().options.keep_alive, ..self.options };
        let max_connections = self.max_connections.unwrap_or(usize::MAX);
        let queues = Arc::new(AcceptQueues::new(thread_count, max_connections));
        let mut workers = Workers::new(self.stopper);

        let system_factory = self.system_factory.clone();
        let acceptor_queues = Arc::clone(&queues);
        let prepare = move |el: &mut EventLoop<Acceptor, B>| {
            install_system(el, system_factory)?;
            Acceptor::new(el, sources, &options, acceptor_queues)
        };
        let (acceptor, listener) =
            spawn_loop_thread("ae-acceptor".into(), workers.stopper(), prepare, |_, _, _| true)?;
        let acceptor_handle = acceptor.handle.clone();
        let stop_handle = acceptor.handle.clone();
        workers.stopper().on_stop(move |_| stop_handle.stop());
        workers.acceptor = Some(acceptor);
        workers.addresses = listener.addresses().to_vec();

        let setup = Arc::new(setup);
        for index in 0..thread_count {
            let setup = Arc::clone(&setup);
            let system_factory = self.system_factory.clone();
            let prepare = move |el: &mut EventLoop<S, B>| {
                install_system(el, system_factory)?;
                let (state, services) = setup(el, index)?;
                Ok((state, validate_services(services, source_count)?))
            };
            start_worker(&mut workers, &queues, index, prepare)?;
        }
        // The post fails only if a worker's setup has already stopped the acceptor.
        _ = acceptor_handle.post(move |el, _| _ = el.resume_listener(&listener));
        Ok(workers)
    }
}

fn install_system<S: 'static, B: ApiBackend>(
    el: &mut EventLoop<S, B>,
    system_factory: Option<SystemFactory>,
) -> io::Result<()> {
    match system_factory {
        Some(create_system) => driver_mut(el).set_system(create_system()),
        None => Ok(()),
    }
}

fn validate_services<S, B: ApiBackend>(
    services: impl IntoIterator<Item = Service<S, B>>,
    source_count: usize,
) -> io::Result<Rc<[Rc<ServiceConfig>]>> {
    let configs: Rc<[_]> = services.into_iter().map(|service| service.config).collect();
    if configs.len() != 1 && configs.len() != source_count {
        return Err(new_invalid_input_error(format!(
            "expected 1 service or one for each of {source_count} addresses, got {}",
            configs.len()
        )));
    }
    if configs.iter().any(|config| config.settings.has_listener_options()) {
        let message = "set max_connections, backlog, reuse_port and path_mode on the WorkersBuilder, not on a Service";
        return Err(new_invalid_input_error(message.into()));
    }
    Ok(configs)
}

/// Adds a worker whose state and services come from `prepare`, which runs on its thread.
fn start_worker<S: 'static, B: ApiBackend>(
    workers: &mut Workers<S, B>,
    queues: &Arc<AcceptQueues>,
    index: usize,
    prepare: impl FnOnce(&mut EventLoop<S, B>) -> io::Result<(S, Rc<[Rc<ServiceConfig>]>)>
    + Send
    + 'static,
) -> io::Result<()> {
    let prepare_queues = Arc::clone(queues);
    let prepare = move |el: &mut EventLoop<S, B>| {
        let (state, services) = prepare(el)?;
        worker::register(el, services, &prepare_queues, index);
        Ok((state, ()))
    };

    let on_stop = worker::create_stop_handler(Arc::clone(queues), workers.stopper(), index);
    let name = format!("ae-worker-{index}");
    let (thread, ()) = spawn_loop_thread(name, workers.stopper(), prepare, on_stop)?;

    let handle = thread.handle.clone();
    // A loop that has exited has nothing left to shut down.
    workers
        .stopper()
        .on_stop(move |deadline| _ = handle.post(move |el, _| begin_shutdown(el, deadline)));
    workers.workers.push(thread);
    Ok(())
}

impl fmt::Debug for WorkersBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkersBuilder").field("options", &self.options).finish_non_exhaustive()
    }
}

impl<S: 'static, B: ApiBackend> Workers<S, B> {
    /// Listens at `address` and starts `thread_count` loops. Each calls `setup` on its own thread with its index, to
    /// create its state and its service. [`WorkersBuilder`] has more options.
    ///
    /// A panic in a task or in a connection's callback affects only that task or connection. A worker exits after any
    /// other panic, or when its loop stops or shuts down, and new connections then go to the other workers.
    ///
    /// # Errors
    /// `thread_count` is 0, listening fails, a thread or a loop cannot be created, or `setup` fails. No thread is left
    /// running after an error.
    ///
    /// # Panics
    /// `setup` panics.
    pub fn start<F>(address: impl ToAddress, thread_count: usize, setup: F) -> io::Result<Self>
    where
        F: Fn(&mut EventLoop<S, B>, usize) -> io::Result<(S, Service<S, B>)>,
        F: Send + Sync + 'static,
    {
        let setup = move |el: &mut _, index| {
            let (state, service) = setup(el, index)?;
            Ok((state, [service]))
        };
        WorkersBuilder::new().listen(address).start(thread_count, setup)
    }
}

fn new_invalid_input_error(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}
