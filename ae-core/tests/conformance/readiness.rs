//! The conditions under which an fd is reported as ready.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::net::{Shutdown, TcpListener};
use std::os::fd::{OwnedFd, RawFd};
use std::thread;

use socket2::{Domain, Socket, Type};

use crate::support::*;

fn drain_input(mut socket: &UnixStream) {
    while socket.read(&mut [0; 65536]).is_ok() {}
}

/// Returns the number of fds that the backend and the process's fd limit allow, up to 3,000.
fn get_large_fd_count() -> usize {
    const RESERVED_FD_COUNT: usize = 100;

    let mut fd_limit = ae_testkit::get_fd_limit();
    if let Some(backend_limit) = ae_testkit::get_backend_fd_limit(get_backend_name()) {
        fd_limit = fd_limit.min(backend_limit);
    }
    (fd_limit - RESERVED_FD_COUNT).min(3000)
}

fn readiness_is_level_triggered() {
    let (socket, mut peer) = create_socket_pair();
    peer.write_all(b"0123456789").unwrap();
    let mut el = create_loop();
    el.create_file_event(socket, R, |_, log, mut event| {
        let mut buffer = [0];
        event.io.read_exact(&mut buffer).unwrap();
        log.push(char::from(buffer[0]).into());
    })
    .unwrap();

    for digit in 0..10 {
        assert_eq!(run_iteration(&mut el), [digit.to_string()]);
    }
    assert_sleeps(&mut el);
}

fn sleeping_loop_wakes_when_fd_becomes_readable_or_writable() {
    let (socket, peer) = create_socket_pair();
    fill_send_buffer(&socket);
    let mut el = create_loop();
    let id = el.create_file_event(socket, RW, log_event("a")).unwrap();
    assert_sleeps(&mut el);

    let spawn_delayed_action = |action: fn(&UnixStream)| {
        let peer = peer.try_clone().unwrap();
        thread::spawn(move || {
            thread::sleep(ms(5));
            action(&peer);
        })
    };

    let writer_thread = spawn_delayed_action(send_byte);
    assert_eq!(run_iteration_with(&mut el, Flags::FILE_EVENTS), ["a:R"]);
    writer_thread.join().unwrap();

    el.delete_file_event(id, R);
    let reader_thread = spawn_delayed_action(drain_input);
    assert_eq!(run_iteration_with(&mut el, Flags::FILE_EVENTS), ["a:W"]);
    reader_thread.join().unwrap();
}

fn data_that_races_with_deadline_is_not_lost() {
    let (socket, peer) = create_socket_pair();
    let mut el = create_loop_with_state::<usize>();
    el.create_file_event(socket, R, |_, byte_count, mut event| {
        *byte_count += event.io.read(&mut [0; 64]).unwrap_or(0);
    })
    .unwrap();
    let period = Duration::from_micros(200);
    el.create_time_event(period, move |_, _, _| Rearm::After(period));

    let mut byte_count = 0;
    for round in 1..=100 {
        let peer = peer.try_clone().unwrap();
        let writer_thread = thread::spawn(move || {
            thread::sleep(Duration::from_micros(round * 4));
            send_byte(&peer);
        });
        while byte_count < round as usize {
            el.process_events(&mut byte_count, Flags::FULL_TURN).unwrap();
        }
        writer_thread.join().unwrap();
    }
    assert_eq!(byte_count, 100);
}

fn regular_files_and_dev_null_are_always_ready() {
    let mut file_at_eof = File::open(std::env::current_exe().unwrap()).unwrap();
    file_at_eof.seek(SeekFrom::End(0)).unwrap();

    for file in [file_at_eof, File::open("/dev/null").unwrap()] {
        let mut el = create_loop();
        let id = el.create_file_event(file, R, log_event("file")).unwrap();
        for mask in [R, R, RW, W, Mask::NONE, R] {
            el.set_file_events(id, mask).unwrap();
            if mask.is_empty() {
                assert_sleeps(&mut el);
            } else {
                let log = run_iteration_with(&mut el, Flags::FULL_TURN);
                assert_eq!(log, [format_event("file", mask)]);
            }
        }

        el.add_reentrant_file_event(id, W, log_event("reentrant")).unwrap();
        assert_eq!(run_iteration_with(&mut el, Flags::FULL_TURN), ["file:R", "reentrant:W"]);

        el.close_file(id);
        assert_sleeps(&mut el);
    }
}

fn writer_close_fires_both_directions_and_preserves_buffered_data() {
    let (reader, writer) = io::pipe().unwrap();
    check_hangup_after_writer_closes(reader.into(), writer.into());

    // A socket pair is bidirectional on every system, as a pipe is on FreeBSD.
    let (reader, writer) = create_socket_pair();
    check_hangup_after_writer_closes(reader.into(), writer.into());
}

fn check_hangup_after_writer_closes(reader: OwnedFd, writer: OwnedFd) {
    // select cannot distinguish a hang-up from an fd that is both readable and writable.
    let is_bidirectional = ae_core::wait(&reader, W, Duration::ZERO).unwrap().contains(W);
    let may_omit_hangup = is_bidirectional && get_backend_name() == "select";
    let mut el = create_loop();
    let id = el.create_file_event(File::from(reader), R, log_event("read")).unwrap();

    File::from(writer).write_all(b"final data").unwrap();
    assert_eq!(wait_for_events(&mut el), ["read:R"]);
    assert_eq!(io::read_to_string(el.file(id).unwrap()).unwrap(), "final data");
    assert_eq!(wait_for_events(&mut el), ["read:R"]);

    el.add_file_event(id, W, move |_, log, event| {
        assert!(may_omit_hangup || event.ready.intersects(Mask::HANGUP | Mask::ERROR));
        log.push("write".into());
    })
    .unwrap();
    assert_eq!(wait_for_events(&mut el), ["read:R", "write"]);
}

fn reader_close_fires_both_directions() {
    let (reader, writer) = io::pipe().unwrap();
    let mut el = create_loop();
    el.create_file_event(writer, RW, log_event("a")).unwrap();
    assert_eq!(wait_for_events(&mut el), ["a:W"]);

    drop(reader);
    assert_eq!(wait_for_events(&mut el), ["a:RW"]);
}

fn refused_connection_fires_every_registered_direction() {
    for mask in [R, W, RW] {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_nonblocking(true).unwrap();
        let error = socket.connect(&address.into()).unwrap_err();
        if error.kind() == io::ErrorKind::ConnectionRefused {
            // On the BSDs, a loopback connect fails synchronously.
            continue;
        }

        let mut el = create_loop();
        el.create_file_event(socket, mask, |_, log, event| {
            let socket_error = event.io.take_error().unwrap().unwrap();
            assert_eq!(socket_error.kind(), io::ErrorKind::ConnectionRefused);
            let has_error_event = event.ready.intersects(Mask::HANGUP | Mask::ERROR);
            assert!(get_backend_name() == "select" || has_error_event);
            assert!(event.watch_error().is_none());
            log.push(format_event("a", event.ready));
        })
        .unwrap();
        assert_eq!(wait_for_events(&mut el), [format_event("a", mask)]);
    }
}

fn hangup_on_fd_with_empty_mask_does_not_wake_loop() {
    let (socket, peer) = create_socket_pair();
    let mut el = create_loop();
    let id = el.create_file_event(socket, R, log_event("a")).unwrap();
    run_iteration(&mut el);

    el.set_file_events(id, Mask::NONE).unwrap();
    drop(peer);
    assert_sleeps(&mut el);

    el.set_file_events(id, R).unwrap();
    assert_eq!(wait_for_events(&mut el), ["a:R"]);
}

fn peer_half_close_does_not_wake_blocked_writer() {
    let (socket, peer) = create_socket_pair();
    fill_send_buffer(&socket);
    peer.shutdown(Shutdown::Write).unwrap();

    let mut el = create_loop();
    el.create_file_event(socket, W, log_event("a")).unwrap();
    assert_sleeps(&mut el);
}

fn ready_fds_beyond_poll_capacity_are_all_dispatched() {
    let fd_count = get_large_fd_count();
    let pairs: Vec<_> = (0..fd_count / 100).map(|_| create_ready_pair()).collect();
    let mut el = create_loop_with_state::<HashSet<RawFd>>();
    for (socket, _) in pairs.iter().cycle().take(fd_count) {
        el.create_file_event(socket.try_clone().unwrap(), RW, |_, dispatched_fds, event| {
            dispatched_fds.insert(event.id.fd());
        })
        .unwrap();
    }

    let mut dispatched_fds = HashSet::new();
    for _ in 0..20 {
        el.process_events(&mut dispatched_fds, NO_WAIT).unwrap();
    }
    assert_eq!(dispatched_fds.len(), fd_count);
}

fn writer_with_half_closed_peer_wakes_among_many_fds() {
    let (socket, peer) = create_socket_pair();
    let (idle_socket, _idle_peer) = create_socket_pair();
    fill_send_buffer(&socket);
    peer.shutdown(Shutdown::Write).unwrap();

    let mut el = create_loop();
    el.create_file_event(socket, W, log_event("a")).unwrap();
    for _ in 0..get_large_fd_count().min(1100) {
        el.create_file_event(idle_socket.try_clone().unwrap(), R, log_event("idle")).unwrap();
    }

    let reader_thread = thread::spawn(move || {
        thread::sleep(ms(50));
        drain_input(&peer);
        // Returning the peer keeps it open until the join.
        peer
    });
    assert_eq!(wait_for_events(&mut el), ["a:W"]);
    reader_thread.join().unwrap();
}

fn peer_shutdown_fires_both_directions_of_full_socket() {
    let (socket, peer) = create_socket_pair();
    fill_send_buffer(&socket);
    let mut el = create_loop();
    el.create_file_event(socket, RW, log_event("a")).unwrap();
    assert_sleeps(&mut el);

    peer.shutdown(Shutdown::Both).unwrap();
    let log = wait_for_events(&mut el);
    match get_backend_name() {
        // These kernels leave the writer blocked until the peer closes.
        "kqueue_model_macos" | "kqueue_model_freebsd" | "kqueue_model_netbsd" => {
            assert_eq!(log, ["a:R"])
        }
        _ if cfg!(any(target_os = "linux", target_os = "android")) => assert_eq!(log, ["a:RW"]),
        _ => assert!(log == ["a:R"] || log == ["a:RW"], "{log:?}"),
    }

    drop(peer);
    assert_eq!(wait_for_events(&mut el), ["a:RW"]);
}

on_every_backend!(
    readiness_is_level_triggered,
    sleeping_loop_wakes_when_fd_becomes_readable_or_writable,
    data_that_races_with_deadline_is_not_lost,
    regular_files_and_dev_null_are_always_ready,
    writer_close_fires_both_directions_and_preserves_buffered_data,
    reader_close_fires_both_directions,
    refused_connection_fires_every_registered_direction,
    hangup_on_fd_with_empty_mask_does_not_wake_loop,
    peer_half_close_does_not_wake_blocked_writer,
    ready_fds_beyond_poll_capacity_are_all_dispatched,
    writer_with_half_closed_peer_wakes_among_many_fds,
    peer_shutdown_fires_both_directions_of_full_socket,
);
