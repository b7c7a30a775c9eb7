//! A soak test: connection churn, timers, posts and signals run concurrently, and every byte is verified.
//!
//! By default it is small and short. `ci/soak` sets `AE_SOAK_SECONDS`, which selects the full size, and the test
//! then also checks that the fd count and the memory usage do not grow.

use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use ae_core::signal::SIGUSR1;
use ae_core::{EventLoop, Handle, Rearm, TimerId};
use ae_net::{Address, Conn, Net, Reason, Service};
use ae_testkit::{TestBackend, on_every_backend, set_fd_limit};
use nix::sys::signal::{Signal, raise};

type Loop<S> = EventLoop<S, TestBackend>;
type ServerHandle = Handle<Server, TestBackend>;

/// There are several listeners, so that the churn does not exhaust the ephemeral ports.
const LISTENER_COUNT: usize = 8;

const POST_BATCH_SIZE: u64 = 200;

/// The number of resource samples in a full-size run.
const SAMPLE_COUNT: u32 = 30;

#[derive(Clone, Copy)]
struct SoakConfig {
    is_full_size: bool,
    duration: Duration,
    connection_count: usize,
    timer_count: usize,
    /// The maximum delay between two messages of a connection.
    max_message_delay: Duration,
}

impl SoakConfig {
    fn from_env() -> Self {
        match env::var("AE_SOAK_SECONDS") {
            Ok(seconds) => Self {
                is_full_size: true,
                duration: Duration::from_secs(seconds.parse().unwrap()),
                connection_count: 8000,
                timer_count: 1_000_000,
                max_message_delay: Duration::from_secs(2),
            },
            Err(_) => Self {
                is_full_size: false,
                duration: Duration::from_millis(200),
                connection_count: 20,
                timer_count: 1000,
                max_message_delay: Duration::from_millis(10),
            },
        }
    }
}

#[derive(Debug, Default)]
struct ServerCounters {
    fired_timer_count: u64,
    post_count: u64,
    signal_count: u64,
}

#[derive(Default)]
struct Server {
    timers: Vec<TimerId>,
    counters: ServerCounters,
}

fn sample_delay(max_delay: Duration) -> Duration {
    max_delay.mul_f64(fastrand::f64())
}

fn start_repeating_timer(el: &mut Loop<Server>, max_delay: Duration) -> TimerId {
    el.create_time_event(sample_delay(max_delay), move |_, server, _| {
        server.counters.fired_timer_count += 1;
        Rearm::After(sample_delay(max_delay))
    })
}

/// Runs an echo server that resets one random timer and replaces another for each message.
fn run_server(
    config: SoakConfig,
    ready_sender: mpsc::Sender<(ServerHandle, Vec<Address>)>,
) -> ServerCounters {
    let max_timer_delay = config.max_message_delay * 50;
    let echo = Service::<Server, _>::new(move |el, server, conn, input| {
        let reset_index = fastrand::usize(..config.timer_count);
        let replaced_index = fastrand::usize(..config.timer_count);
        assert!(el.reset_time_event(server.timers[reset_index], sample_delay(max_timer_delay)));
        assert!(el.delete_time_event(server.timers[replaced_index]));
        server.timers[replaced_index] = start_repeating_timer(el, max_timer_delay);

        el.send(conn, input);
        input.len()
    })
    .idle_timeout(Duration::from_secs(600));

    fastrand::seed(1);
    let mut el = Loop::with_backend(usize::MAX).unwrap();
    let timers =
        (0..config.timer_count).map(|_| start_repeating_timer(&mut el, max_timer_delay)).collect();
    let mut server = Server { timers, ..Server::default() };
    el.watch_signal(SIGUSR1, |_, server, _| server.counters.signal_count += 1).unwrap();

    let mut addresses = Vec::new();
    for _ in 0..LISTENER_COUNT {
        let listener = el.listen("127.0.0.1:0", &echo).unwrap();
        addresses.push(listener.address().clone());
    }
    ready_sender.send((el.handle(), addresses)).unwrap();
    el.run(&mut server).unwrap();

    assert_eq!(el.metrics().files, 0);
    for &timer in &server.timers {
        assert!(el.delete_time_event(timer));
    }
    server.counters
}

struct Clients {
    config: SoakConfig,
    addresses: Vec<Address>,
    is_stopping: bool,
    open_count: usize,
    closed_count: u64,
    received_len: u64,
}

/// Per-connection data: two generators with the same seed, which produce the sent bytes and their expected echo.
struct EchoStream {
    send_rng: fastrand::Rng,
    receive_rng: fastrand::Rng,
    in_flight_len: usize,
}

fn send_message(el: &mut Loop<Clients>, conn: Conn) {
    let stream = el.data::<EchoStream>(conn).unwrap();
    let is_large = fastrand::u8(..) == 0;
    stream.in_flight_len =
        if is_large { fastrand::usize(1..300_000) } else { fastrand::usize(1..2000) };

    let message: Vec<u8> = (0..stream.in_flight_len).map(|_| stream.send_rng.u8(..)).collect();
    assert!(el.send(conn, message));
}

fn run_random_action(el: &mut Loop<Clients>, clients: &Clients, conn: Conn) {
    if clients.is_stopping {
        el.close(conn);
        return;
    }
    match fastrand::u8(..12) {
        0 => el.close(conn),
        1 => el.close_write(conn),
        2 => el.abort(conn),
        _ => send_message(el, conn),
    }
}

/// Opens a connection that is replaced when it closes, until `clients.is_stopping` is set.
fn connect_client(el: &mut Loop<Clients>, clients: &mut Clients) {
    let service = Service::<Clients, _>::new(|el, clients, conn, input| {
        let stream = el.data::<EchoStream>(conn).unwrap();
        for &byte in input.iter() {
            assert_eq!(byte, stream.receive_rng.u8(..), "the echo differs from the sent bytes");
        }
        stream.in_flight_len -= input.len();
        clients.received_len += input.len() as u64;

        if stream.in_flight_len == 0 {
            let delay = sample_delay(clients.config.max_message_delay);
            el.create_time_event(delay, move |el, clients, _| {
                run_random_action(el, clients, conn);
                Rearm::NoMore
            });
        }
        input.len()
    })
    .on_close(|el, clients, conn, reason| {
        assert!(reason.is_clean() || matches!(reason, Reason::Aborted), "{reason}");
        let in_flight_len = el.data::<EchoStream>(conn).unwrap().in_flight_len;
        assert_eq!(in_flight_len, 0, "the connection closed before its echo was complete");
        clients.open_count -= 1;
        clients.closed_count += 1;

        if !clients.is_stopping {
            connect_client(el, clients);
        } else if clients.open_count == 0 {
            el.stop();
        }
    });

    let address = &clients.addresses[fastrand::usize(..LISTENER_COUNT)];
    let conn = el.connect(address, Duration::from_secs(600), &service).unwrap();
    let rng = fastrand::Rng::with_seed(fastrand::u64(..));
    el.set_data(conn, EchoStream { send_rng: rng.clone(), receive_rng: rng, in_flight_len: 0 });
    send_message(el, conn);
    clients.open_count += 1;
}

#[derive(Debug)]
struct ResourceUsage {
    fd_count: usize,
    resident_kib: usize,
}

fn read_resource_usage() -> ResourceUsage {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let (_, after_label) = status.split_once("VmRSS:").unwrap();
    let resident_kib = after_label.split_whitespace().next().unwrap().parse().unwrap();
    let fd_count = fs::read_dir("/proc/self/fd").unwrap().count();
    ResourceUsage { fd_count, resident_kib }
}

fn get_peak_usage(samples: &[ResourceUsage]) -> ResourceUsage {
    ResourceUsage {
        fd_count: samples.iter().map(|sample| sample.fd_count).max().unwrap(),
        resident_kib: samples.iter().map(|sample| sample.resident_kib).max().unwrap(),
    }
}

/// Sends posts and signals to the server for `config.duration`. Returns the number of posts, and the resource
/// samples of a full-size run.
fn send_posts_and_signals(
    config: SoakConfig,
    server_handle: &ServerHandle,
) -> (u64, Vec<ResourceUsage>) {
    let start_time = Instant::now();
    let mut post_count = 0;
    let mut samples = Vec::new();

    while start_time.elapsed() < config.duration {
        for sequence_number in post_count..post_count + POST_BATCH_SIZE {
            let check_order = move |_: &mut _, server: &mut Server| {
                assert_eq!(server.counters.post_count, sequence_number);
                server.counters.post_count += 1;
            };
            server_handle.post(check_order).unwrap();
        }
        post_count += POST_BATCH_SIZE;
        raise(Signal::SIGUSR1).unwrap();
        thread::sleep(Duration::from_millis(5));

        let next_sample_time = config.duration / SAMPLE_COUNT * (samples.len() as u32 + 1);
        if config.is_full_size && start_time.elapsed() > next_sample_time {
            samples.push(read_resource_usage());
        }
    }
    (post_count, samples)
}

fn mixed_load_loses_no_data_and_leaks_nothing() {
    let config = SoakConfig::from_env();
    set_fd_limit(3 * config.connection_count + 100);
    let initial_usage = config.is_full_size.then(read_resource_usage);

    let (ready_sender, ready_receiver) = mpsc::channel();
    let server_thread = thread::spawn(move || run_server(config, ready_sender));
    let (server_handle, addresses) = ready_receiver.recv().unwrap();

    fastrand::seed(2);
    let mut el = Loop::with_backend(usize::MAX).unwrap();
    let mut clients = Clients {
        config,
        addresses,
        is_stopping: false,
        open_count: 0,
        closed_count: 0,
        received_len: 0,
    };
    for _ in 0..config.connection_count {
        connect_client(&mut el, &mut clients);
    }

    let clients_handle = el.handle();
    let load_thread = thread::spawn(move || {
        let (post_count, samples) = send_posts_and_signals(config, &server_handle);
        clients_handle.post(|_, clients| clients.is_stopping = true).unwrap();
        (server_handle, post_count, samples)
    });
    el.run(&mut clients).unwrap();
    drop(el);

    let (server_handle, post_count, samples) = load_thread.join().unwrap();
    server_handle.post(|el, _| el.shutdown(Duration::from_secs(600))).unwrap();
    drop(server_handle);
    let counters = server_thread.join().unwrap();
    assert_eq!(counters.post_count, post_count);
    assert!(counters.signal_count > 0);
    assert!(clients.received_len > 0);

    let Some(initial_usage) = initial_usage else { return };
    let usage_pairs: Vec<_> =
        samples.iter().map(|sample| (sample.fd_count, sample.resident_kib)).collect();
    eprintln!(
        "{} connections, {} bytes, {counters:?}\n(fds, KiB): {usage_pairs:?}",
        clients.closed_count, clients.received_len
    );

    // The first third is the warm-up, in which every pool and table reaches its steady size.
    let middle_peak = get_peak_usage(&samples[10..20]);
    let final_peak = get_peak_usage(&samples[20..]);
    assert!(
        final_peak.fd_count <= middle_peak.fd_count + middle_peak.fd_count / 50
            && final_peak.resident_kib <= middle_peak.resident_kib + middle_peak.resident_kib / 50,
        "{middle_peak:?} grew by more than 2% to {final_peak:?}"
    );
    assert_eq!(read_resource_usage().fd_count, initial_usage.fd_count);
}

on_every_backend!(mixed_load_loses_no_data_and_leaks_nothing);
