//! `Workers`, which runs one event loop per thread.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use ae_net::Workers;

use crate::support::*;

on_every_backend!(
    connections_are_distributed_round_robin_and_all_workers_stop,
    failed_start_leaks_no_state,
    remaining_workers_continue_after_panic,
);

/// Starts workers that reply to each byte with their index, and panic on `!`.
fn start_workers(thread_count: usize) -> Workers<u8, TestBackend> {
    let create_index_service = || {
        Service::<u8, _>::new(|el, index, conn, input| {
            if input[0] == b'!' {
                resume_unwind(Box::new("injected panic"));
            }
            el.send(conn, [*index]);
            1
        })
        .on_shutdown(|el, _, conn| {
            el.send(conn, "bye");
            el.close(conn);
        })
    };

    Workers::start("127.0.0.1:0", thread_count, move |_, index| {
        Ok((index as u8, create_index_service()))
    })
    .unwrap()
}

fn query_worker(address: &Address, request: u8) -> io::Result<(TcpStream, u8)> {
    let mut peer = TcpStream::connect(to_socket_addr(address))?;
    let mut index = [0];
    peer.write_all(&[request])?;
    peer.read_exact(&mut index)?;
    Ok((peer, index[0]))
}

fn connections_are_distributed_round_robin_and_all_workers_stop() {
    let workers = start_workers(3);
    let address = workers.address().clone();
    for handle in workers.handles() {
        handle.post(|_, index| *index += 10).unwrap();
    }

    let (peers, indexes): (Vec<_>, Vec<_>) =
        (0..6).map(|_| query_worker(&address, b'?').unwrap()).unzip();
    assert_eq!(indexes, [10, 11, 12, 10, 11, 12]);

    let reader_thread =
        std::thread::spawn(|| peers.into_iter().flat_map(io::read_to_string).collect::<String>());
    workers.stop(600 * SECOND).unwrap();
    assert_eq!(reader_thread.join().unwrap(), "bye".repeat(6));
    TcpListener::bind(to_socket_addr(&address)).unwrap();
}

fn failed_start_leaks_no_state() {
    let drop_tracker = std::sync::Arc::new(());
    let setup = {
        let drop_tracker = drop_tracker.clone();
        move |_: &mut EventLoop<_, TestBackend>, index| match index {
            2 => Err(io::Error::other("setup of worker 2 failed")),
            _ => Ok((drop_tracker.clone(), Service::new(|_, _, _, _| 0))),
        }
    };

    assert_eq!(
        Workers::start("127.0.0.1:0", 0, setup.clone()).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    assert_eq!(
        Workers::start("127.0.0.1:0", 4, setup).unwrap_err().to_string(),
        "setup of worker 2 failed"
    );
    assert_eq!(std::sync::Arc::strong_count(&drop_tracker), 1);
}

fn remaining_workers_continue_after_panic() {
    let workers = start_workers(2);
    query_worker(workers.address(), b'!').unwrap_err();
    assert_eq!([(); 3].map(|()| query_worker(workers.address(), b'?').unwrap().1), [1, 0, 1]);

    workers
        .handles()
        .next()
        .unwrap()
        .post(|_, _| resume_unwind(Box::new("injected panic")))
        .unwrap();
    while workers.handles().next().unwrap().post(|_, _| {}).is_ok() {
        std::thread::yield_now();
    }
    assert_eq!([(); 3].map(|()| query_worker(workers.address(), b'?').unwrap().1), [1; 3]);

    let payload = catch_unwind(AssertUnwindSafe(|| workers.stop(SECOND))).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&"injected panic"));
}
