//! Ownership of a registered socket and its data, when they are dropped, and stale ids.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::rc::Rc;

use crate::support::*;

fn assert_reads_eof(mut peer: &UnixStream) {
    assert_eq!(peer.read(&mut [0]).unwrap(), 0);
}

#[track_caller]
fn assert_id_is_stale(el: &mut Loop, id: FileId<UnixStream>) {
    assert_eq!(el.get_file_events(id), Mask::NONE);
    assert!(matches!(el.set_file_events(id, W), Err(Error::DeadId)));
    assert!(matches!(el.add_file_event(id, W, log_event("stale")), Err(Error::DeadId)));
    assert!(matches!(el.add_reentrant_file_event(id, W, log_event("stale")), Err(Error::DeadId)));
    assert!(matches!(el.take_file(id), Err(Error::DeadId)));
    assert!(matches!(el.take_file_then(id, |_, _, _, ()| {}), Err(Error::DeadId)));
    assert!(el.file(id).is_none());
    assert!(el.file_and_data(id).is_none());
    assert!(!el.delete_file_event(id, RW));
    assert!(!el.close_file(id));
}

fn stale_id_does_not_affect_file_that_reuses_its_fd() {
    let mut el = create_loop();
    let old_id = el.create_file_event(create_socket_pair().0, R, log_event("old")).unwrap();
    assert!(el.close_file(old_id));

    let (socket, _peer) = create_ready_pair();
    let new_id = el.create_file_event(socket, R, log_event("new")).unwrap();
    assert_eq!(new_id.fd(), old_id.fd());

    assert_id_is_stale(&mut el, old_id);
    assert_eq!(run_iteration(&mut el), ["new:R"]);
}

fn id_has_no_effect_on_another_loop() {
    let mut first_loop = create_loop();
    let mut second_loop = create_loop();
    let (socket, _peer) = create_ready_pair();
    let first_id = first_loop.create_file_event(socket, R, log_event("first")).unwrap();

    let (socket, ()) = first_loop.take_file(first_id).unwrap();
    second_loop.create_file_event(socket, R, log_event("second")).unwrap();

    assert_id_is_stale(&mut second_loop, first_id);
    assert_eq!(run_iteration(&mut second_loop), ["second:R"]);
    assert_sleeps(&mut first_loop);
}

fn handler_can_close_its_file_and_register_another() {
    let (socket, mut peer) = create_ready_pair();
    let (next_socket, _next_peer) = create_ready_pair();
    let mut next_socket = Some(next_socket);
    let mut el = create_loop();
    el.create_file_event(socket, R, move |el, log, mut event| {
        assert!(el.close_file(event.id));
        el.create_file_event(next_socket.take().unwrap(), R, log_event("next")).unwrap();
        assert_id_is_stale(el, event.id);

        event.io.read_exact(&mut [0]).unwrap();
        event.io.write_all(b"still open").unwrap();
        log.push("closed".into());
    })
    .unwrap();
    assert_eq!(run_iteration(&mut el), ["closed"]);

    let mut reply = String::new();
    peer.read_to_string(&mut reply).unwrap();
    assert_eq!(reply, "still open");
    assert_eq!(run_iteration(&mut el), ["next:R"]);
}

fn duplicate_registration_is_rejected() {
    let (socket, _peer) = create_ready_pair();
    let socket = Rc::new(socket);
    let mut el = create_loop();
    el.create_file_event(Rc::clone(&socket), R, log_event("first")).unwrap();

    let error =
        el.create_file_event_with(Rc::clone(&socket), 7, W, log_event("second")).unwrap_err();
    assert_eq!(error.to_string(), format!("fd {} is registered already", socket.as_raw_fd()));
    assert_eq!(error.data, 7);
    assert_eq!(run_iteration(&mut el), ["first:R"]);
}

fn closed_fd_with_open_duplicate_produces_no_events() {
    for should_poll_first in [false, true] {
        let (socket, peer) = create_socket_pair();
        let _duplicate = socket.try_clone().unwrap();
        let mut el = create_loop();
        let id = el.create_file_event(socket, R, log_event("closed")).unwrap();
        if should_poll_first {
            run_iteration(&mut el);
        }

        el.set_file_events(id, Mask::NONE).unwrap();
        el.close_file(id);
        send_byte(&peer);
        assert_sleeps(&mut el);
    }
}

fn close_takes_effect_without_another_iteration() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let (socket, peer) = create_socket_pair();
    let mut el = create_loop();
    let listener_id = el.create_file_event(listener, R, log_event("listener")).unwrap();
    let socket_id = el.create_file_event(socket, R, log_event("socket")).unwrap();
    assert_eq!(run_iteration(&mut el), EMPTY_LOG);

    el.delete_file_event(listener_id, R);
    el.close_file(listener_id);
    el.close_file(socket_id);

    assert_reads_eof(&peer);
    assert!(TcpStream::connect(address).is_err());
    TcpListener::bind(address).unwrap();
}

fn dropping_loop_closes_files_and_drops_handlers() {
    let (socket, peer) = create_socket_pair();
    let drop_count = Counter::default();
    let mut el = create_loop();
    let data = drop_count.create_drop_tracker();
    let id = el.create_file_event_with(socket, data, R, log_event("a")).unwrap();
    let drop_tracker = drop_count.create_drop_tracker();
    el.add_file_event(id, R, move |_, _, _| {
        let _captured = &drop_tracker;
    })
    .unwrap();
    run_iteration(&mut el);

    drop(el);
    assert_reads_eof(&peer);
    assert_eq!(drop_count.get(), 2);
}

fn data_is_shared_by_both_handlers_and_external_code() {
    let (socket, _peer) = create_ready_pair();
    let mut el = create_loop();
    let id = el
        .create_file_event_with(socket, String::new(), R, |el, _, event| {
            assert!(el.file(event.id).is_some());
            assert!(el.file_and_data(event.id).is_none());
            event.data.push('r');
        })
        .unwrap();
    el.add_file_event(id, W, |_, _, event| event.data.push('w')).unwrap();

    run_iteration(&mut el);
    let (_, data) = el.file_and_data(id).unwrap();
    data.push('o');
    run_iteration(&mut el);

    let (mut socket, data) = el.take_file(id).unwrap();
    assert_eq!(data, "rworw");
    assert_eq!(socket.read(&mut [0]).unwrap(), 1);
    assert_sleeps(&mut el);
}

fn handler_can_move_its_file_to_another_thread() {
    let (socket, mut peer) = create_ready_pair();
    let mut el = create_loop();
    el.create_file_event(socket, R, |el, log, event| {
        assert!(matches!(el.take_file(event.id), Err(Error::InUse { .. })));
        el.take_file_then(event.id, |_, log, mut socket, ()| {
            std::thread::spawn(move || socket.write_all(b"!").unwrap()).join().unwrap();
            log.push("taken".into());
        })
        .unwrap();

        assert_id_is_stale(el, event.id);
        assert_sleeps(el);
        log.push("returning".into());
    })
    .unwrap();

    assert_eq!(run_iteration(&mut el), ["returning", "taken"]);
    assert_eq!(peer.read(&mut [0]).unwrap(), 1);
}

fn take_callback_from_outside_handler_runs_before_next_sleep() {
    let (socket, _peer) = create_socket_pair();
    let mut el = create_loop();
    let id = el.create_file_event(socket, R, log_event("a")).unwrap();
    el.add_before_sleep(move |el, _| {
        _ = el.take_file_then(id, |_, log, _, ()| log.push("taken".into()));
    });

    assert_eq!(run_iteration_with(&mut el, Flags::FULL_TURN), ["taken"]);
}

on_every_backend!(
    stale_id_does_not_affect_file_that_reuses_its_fd,
    id_has_no_effect_on_another_loop,
    handler_can_close_its_file_and_register_another,
    duplicate_registration_is_rejected,
    closed_fd_with_open_duplicate_produces_no_events,
    close_takes_effect_without_another_iteration,
    dropping_loop_closes_files_and_drops_handlers,
    data_is_shared_by_both_handlers_and_external_code,
    handler_can_move_its_file_to_another_thread,
    take_callback_from_outside_handler_runs_before_next_sleep,
);

#[test]
fn ids_are_small_copy_send_and_sync() {
    fn get_option_size<T: Copy + Send + Sync>() -> usize {
        size_of::<Option<T>>()
    }

    assert_eq!(get_option_size::<FileId<Rc<UnixStream>>>(), 12);
    assert_eq!(get_option_size::<TimerId>(), 12);
}
