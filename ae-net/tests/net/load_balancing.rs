//! Accepted connections are distributed to responsive workers, and failures are isolated.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{self, Receiver, Sender};

use ae_net::Workers;
use ae_testkit::get_cpu_time;

use crate::support::*;

on_every_backend!(
    callback_panic_closes_only_its_connection,
    worker_panic_outside_connection_callback_closes_its_connections,
    stopped_worker_closes_its_connections,
    blocked_worker_is_skipped,
    worker_that_is_shutting_down_is_skipped,
    on_worker_end_reports_each_worker_exit,
    connections_are_refused_after_all_workers_exit,
    join_preserves_grace_period_of_stop,
    on_worker_end_callback_is_dropped_even_if_it_owns_stop_handle,
    acceptor_does_not_busy_loop_at_connection_limit,
    connection_queued_for_exiting_worker_is_reset,
    only_failed_accept_is_reported_to_worker,
);

// Other systems' backlogs are too short for these.
#[cfg(target_os = "linux")]
on_every_backend!(
    connections_wait_in_backlog_while_all_workers_are_blocked,
    many_clients_are_served_with_few_available_fds,
    blocked_worker_does_not_retain_available_fds,
);

type WorkerPool = Workers<u8, TestBackend>;

/// Starts workers that reply to each byte with their index, panic on `!` and ignore a shutdown.
/// Also returns a receiver of their close reasons.
fn start_workers(thread_count: usize) -> (WorkerPool, Receiver<Reason>) {
    let (reason_sender, close_reasons) = mpsc::channel();
    let workers = Workers::start("127.0.0.1:0", thread_count, move |_, index| {
        let reason_sender = reason_sender.clone();
        let service = Service::<u8, _>::new(|el, index, conn, input| {
            if input[0] == b'!' {
                resume_unwind(Box::new("injected panic"));
            }
            el.send(conn, [*index]);
            1
        })
        .on_shutdown(|_, _, _| {})
        .on_close(move |_, _, _, reason| _ = reason_sender.send(reason));
        Ok((index as u8, service))
    });
    (workers.unwrap(), close_reasons)
}

fn connect_client(workers: &WorkerPool) -> TcpStream {
    TcpStream::connect(to_socket_addr(workers.address())).unwrap()
}

fn read_reply(mut peer: impl Read) -> u8 {
    let mut index = [0];
    peer.read_exact(&mut index).unwrap();
    index[0]
}

fn query_worker(mut peer: &TcpStream) -> u8 {
    peer.write_all(b"?").unwrap();
    read_reply(peer)
}

fn connect_to_worker(workers: &WorkerPool, index: u8) -> TcpStream {
    for _ in 0..100 {
        let peer = connect_client(workers);
        if query_worker(&peer) == index {
            return peer;
        }
    }
    panic!("none of 100 connections was assigned to worker {index}");
}

/// Blocks the first worker until the returned sender is dropped.
fn block_first_worker(workers: &WorkerPool) -> Sender<()> {
    let (release_sender, release_receiver) = mpsc::channel();
    let (blocked_sender, blocked_receiver) = mpsc::channel();
    let first_worker = workers.handles().next().unwrap();

    first_worker
        .post(move |_, _| {
            blocked_sender.send(()).unwrap();
            _ = release_receiver.recv();
        })
        .unwrap();
    blocked_receiver.recv().unwrap();
    release_sender
}

#[track_caller]
fn assert_first_worker_is_skipped(workers: &WorkerPool) {
    let peers = [(); 12].map(|()| connect_client(workers));
    for peer in &peers {
        assert_ne!(query_worker(peer), 0);
    }
}

fn callback_panic_closes_only_its_connection() {
    let (workers, close_reasons) = start_workers(2);
    let unaffected_clients = [0, 1].map(|index| connect_to_worker(&workers, index));
    for index in [0, 1] {
        let mut panicking_client = connect_to_worker(&workers, index);
        panicking_client.write_all(b"!").unwrap();
        assert!(!matches!(panicking_client.read(&mut [0]), Ok(1)));
        assert_eq!(unaffected_clients.each_ref().map(query_worker), [0, 1]);
        let reason = close_reasons.iter().find(|reason| !reason.is_clean());
        assert!(matches!(reason, Some(Reason::Panicked)), "{reason:?}");
    }
    assert!(query_worker(&connect_client(&workers)) < 2);
    workers.stop(Duration::ZERO).unwrap();
}

/// Starts two workers, opens a connection to the first, and posts `terminate` to that worker.
fn terminate_first_worker(terminate: fn(&mut EventLoop<u8, TestBackend>, &mut u8)) -> WorkerPool {
    let (workers, close_reasons) = start_workers(2);
    let mut peer = connect_to_worker(&workers, 0);
    workers.handles().next().unwrap().post(terminate).unwrap();
    assert!(!matches!(peer.read(&mut [0]), Ok(1)));
    // Every other connection so far has been closed by its peer.
    assert!(close_reasons.iter().any(|reason| !matches!(reason, Reason::PeerClosed)));
    assert_first_worker_is_skipped(&workers);
    workers
}

fn worker_panic_outside_connection_callback_closes_its_connections() {
    let workers = terminate_first_worker(|_, _| resume_unwind(Box::new("injected panic")));
    let payload = catch_unwind(AssertUnwindSafe(|| workers.stop(Duration::ZERO))).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&"injected panic"));
}

fn stopped_worker_closes_its_connections() {
    let workers = terminate_first_worker(|el, _| el.stop());
    workers.stop(Duration::ZERO).unwrap();
}

fn blocked_worker_is_skipped() {
    let (workers, _) = start_workers(4);
    let block_guard = block_first_worker(&workers);
    assert_first_worker_is_skipped(&workers);

    drop(block_guard);
    // The worker is assigned connections again once it is unblocked.
    while query_worker(&connect_client(&workers)) != 0 {
        std::thread::sleep(10 * MILLISECOND);
    }
}

fn worker_that_is_shutting_down_is_skipped() {
    let (workers, _) = start_workers(4);
    let (shutdown_sender, shutdown_receiver) = mpsc::channel();
    let existing_client = connect_to_worker(&workers, 0);
    let first_worker = workers.handles().next().unwrap();

    first_worker
        .post(move |el, _| {
            el.shutdown(HOUR);
            shutdown_sender.send(()).unwrap();
        })
        .unwrap();
    shutdown_receiver.recv().unwrap();
    assert_first_worker_is_skipped(&workers);
    assert_eq!(query_worker(&existing_client), 0);
}

#[cfg(target_os = "linux")]
fn connections_wait_in_backlog_while_all_workers_are_blocked() {
    let count_open_fds = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let client_count = ((ae_testkit::get_fd_limit() - 64) / 2).min(400);
    let (workers, _) = start_workers(1);
    let block_guard = block_first_worker(&workers);
    let initial_fd_count = count_open_fds();
    let peers: Vec<TcpStream> = (0..client_count).map(|_| connect_client(&workers)).collect();

    // Gives the acceptor time to accept too many. A slow machine accepts fewer instead of failing.
    std::thread::sleep(300 * MILLISECOND);
    let accepted_count = count_open_fds().saturating_sub(initial_fd_count + client_count);
    assert!(
        accepted_count < client_count / 2,
        "{accepted_count} of {client_count} connections were accepted while the worker was blocked"
    );

    drop(block_guard);
    for peer in &peers {
        assert_eq!(query_worker(peer), 0);
    }
}

/// Sends a request from each of 200 short-lived clients while only 10 fds are available. Returns
/// the index of the worker that replied to each.
#[cfg(target_os = "linux")]
fn query_workers_at_fd_limit(workers: &WorkerPool) -> Vec<u8> {
    // The clients are created first and closed last, so that only the server uses the 10 fds.
    let create_socket = || Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    let peers: Vec<Socket> = (0..200).map(|_| create_socket()).collect();
    let next_fd = std::os::fd::AsRawFd::as_raw_fd(&create_socket());
    let original_limit = set_fd_limit(next_fd as usize + 10);

    for mut peer in &peers {
        peer.connect(&to_socket_addr(workers.address()).into()).unwrap();
        peer.write_all(b"?").unwrap();
    }

    for peer in &peers {
        peer.shutdown(Shutdown::Write).unwrap();
    }

    let worker_indexes = peers.iter().map(read_reply).collect();
    set_fd_limit(original_limit);
    worker_indexes
}

#[cfg(target_os = "linux")]
fn many_clients_are_served_with_few_available_fds() {
    let (workers, close_reasons) = start_workers(4);
    assert_eq!(query_workers_at_fd_limit(&workers).len(), 200);
    assert!(close_reasons.iter().take(200).all(|reason| reason.is_clean()));
}

#[cfg(target_os = "linux")]
fn blocked_worker_does_not_retain_available_fds() {
    let (workers, _) = start_workers(4);
    let _block_guard = block_first_worker(&workers);
    assert!(!query_workers_at_fd_limit(&workers).contains(&0));
}

fn on_worker_end_reports_each_worker_exit() {
    let workers = Workers::<(), TestBackend>::start("127.0.0.1:0", 4, |_, _| {
        Ok(((), Service::new(|_, _, _, input| input.len())))
    })
    .unwrap();
    let handles: Vec<_> = workers.handles().cloned().collect();

    // Worker 2 exits before the callback is registered.
    handles[2].stop();
    while handles[2].post(|_, _| {}).is_ok() {
        std::thread::yield_now();
    }

    let (exit_sender, exit_receiver) = mpsc::channel();
    workers.on_worker_end(move |index| _ = exit_sender.send(index));
    assert_eq!(exit_receiver.recv(), Ok(2));

    handles[0].post(|_, _| resume_unwind(Box::new("injected panic"))).unwrap();
    assert_eq!(exit_receiver.recv(), Ok(0));
    handles[3].post(|_, _| fail_next_call(BackendCall::Poll, libc::EIO)).unwrap();
    assert_eq!(exit_receiver.recv(), Ok(3));
    assert!(exit_receiver.try_recv().is_err());

    let payload = catch_unwind(AssertUnwindSafe(|| workers.stop(SECOND))).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&"injected panic"));
}

fn connections_are_refused_after_all_workers_exit() {
    let (workers, _) = start_workers(1);
    let address = to_socket_addr(workers.address());
    for handle in workers.handles() {
        handle.stop();
    }
    workers.join().unwrap();
    assert!(TcpStream::connect(address).is_err());
}

fn join_preserves_grace_period_of_stop() {
    let (workers, close_reasons) = start_workers(1);
    let peer = connect_client(&workers);
    query_worker(&peer);
    workers.stopper().stop(HOUR);
    let join_thread = std::thread::spawn(|| workers.join());

    // If `join` shortened the grace period, it would most likely do so during this sleep.
    std::thread::sleep(50 * MILLISECOND);
    query_worker(&peer);
    drop(peer);
    join_thread.join().unwrap().unwrap();
    assert!(close_reasons.recv().unwrap().is_clean());
}

fn on_worker_end_callback_is_dropped_even_if_it_owns_stop_handle() {
    let (workers, _) = start_workers(1);
    let (sender, receiver) = mpsc::channel::<()>();
    let stop_handle = workers.stopper();
    workers.on_worker_end(move |_| _ = (stop_handle.clone(), sender.clone()));
    drop(workers);
    assert_eq!(receiver.try_recv(), Err(mpsc::TryRecvError::Disconnected));
}

fn acceptor_does_not_busy_loop_at_connection_limit() {
    let builder = ae_net::WorkersBuilder::new().listen("127.0.0.1:0").max_connections(1);
    let workers =
        builder.start(1, |_, _| Ok((TestState::default(), [create_echo_service()]))).unwrap();
    let [first_client, second_client] =
        [(); 2].map(|()| TcpStream::connect(to_socket_addr(workers.address())).unwrap());

    query_worker(&first_client);
    let initial_cpu_time = get_cpu_time();
    std::thread::sleep(200 * MILLISECOND);
    assert!(get_cpu_time() - initial_cpu_time < 50 * MILLISECOND);

    drop(first_client);
    assert_eq!(query_worker(&second_client), b'?');
}

fn connection_queued_for_exiting_worker_is_reset() {
    let (workers, _) = start_workers(1);
    let block_guard = block_first_worker(&workers);
    workers.handles().next().unwrap().post(|el, _| el.shutdown(HOUR)).unwrap();
    let mut peer = connect_client(&workers);

    // The connection most likely reaches the worker's queue during this sleep. If it stays in the
    // backlog, it is reset too.
    std::thread::sleep(20 * MILLISECOND);
    drop(block_guard);
    assert_eq!(peer.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
}

fn only_failed_accept_is_reported_to_worker() {
    let (error_sender, error_receiver) = mpsc::channel();
    let workers = Workers::start("127.0.0.1:0", 1, move |_, _| {
        let error_sender = error_sender.clone();
        let report_error = move |_: &mut _, _: &mut _, error: &std::io::Error| {
            _ = error_sender.send(ae_core::raw_os_error(error))
        };
        Ok((TestState::default(), create_echo_service().on_accept_error(report_error)))
    });
    let address = to_socket_addr(workers.as_ref().unwrap().address());
    let first_client = TcpStream::connect(address).unwrap();

    query_worker(&first_client);
    let second_client = Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    let next_fd = std::os::fd::AsRawFd::as_raw_fd(&second_client.try_clone().unwrap());
    let original_limit = set_fd_limit(next_fd as usize);
    second_client.connect(&address.into()).unwrap();
    assert_eq!(error_receiver.recv(), Ok(Some(libc::EMFILE)));
    set_fd_limit(original_limit);
}
