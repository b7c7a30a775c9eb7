//! File event masks, handlers, and dispatch order.

use std::os::fd::OwnedFd;

use crate::support::*;

fn masks_accumulate_and_clear() {
    let (socket, _peer) = create_ready_pair();
    let mut el = create_loop();
    let id = el.create_file_event(socket, R | Mask::HANGUP, log_event("first")).unwrap();
    assert_eq!(el.get_file_events(id), R);
    el.add_file_event(id, W | Mask::BARRIER, log_event("write")).unwrap();
    assert_eq!(el.get_file_events(id), RW | Mask::BARRIER);

    assert!(el.delete_file_event(id, R));
    assert_eq!(el.get_file_events(id), W | Mask::BARRIER);
    assert_eq!(run_iteration(&mut el), ["write:W"]);

    assert!(el.delete_file_event(id, W));
    assert_eq!(el.get_file_events(id), Mask::NONE);
    assert_sleeps(&mut el);
    assert!(el.file(id).is_some(), "delete_file_event must not close the file");

    el.set_file_events(id, RW | Mask::ERROR).unwrap();
    assert_eq!(el.get_file_events(id), RW);
    assert_eq!(run_iteration(&mut el), ["first:R", "write:W"]);
}

fn every_mask_transition_is_applied_to_kernel() {
    let (socket, _peer) = create_ready_pair();
    let mut el = create_loop();
    let id = el.create_file_event(socket, Mask::NONE, log_event("a")).unwrap();

    for old_mask in [Mask::NONE, R, W, RW] {
        for new_mask in [Mask::NONE, R, W, RW] {
            for mask in [old_mask, new_mask] {
                el.set_file_events(id, mask).unwrap();
                if mask.is_empty() {
                    assert_sleeps(&mut el);
                } else {
                    assert_eq!(run_iteration(&mut el), [format_event("a", mask)]);
                }
            }
        }
    }
}

fn handler_for_both_directions_is_called_once() {
    for barrier in [Mask::NONE, Mask::BARRIER] {
        let (socket, _peer) = create_ready_pair();
        let mut el = create_loop();
        let id = el.create_file_event(socket, RW | barrier, log_event("first")).unwrap();
        assert_eq!(run_iteration(&mut el), ["first:RW"]);

        el.add_file_event(id, RW, log_event("added")).unwrap();
        assert_eq!(run_iteration(&mut el), ["added:RW"]);
    }
}

fn read_handler_runs_first_unless_barrier_is_set() {
    let (socket, _peer) = create_ready_pair();
    let mut el = create_loop();
    let id = el.create_file_event(socket, W, log_event("write")).unwrap();
    el.add_file_event(id, R, log_event("read")).unwrap();
    for _ in 0..3 {
        assert_eq!(run_iteration(&mut el), ["read:R", "write:W"]);
    }

    el.add_file_event(id, W | Mask::BARRIER, log_event("reply")).unwrap();
    for _ in 0..3 {
        assert_eq!(run_iteration(&mut el), ["reply:W", "read:R"]);
    }

    let event_count = el.process_events(&mut Log::new(), NO_WAIT).unwrap();
    assert_eq!(event_count, 1, "two handlers of one fd must count as one event");
}

fn many_readable_and_writable_fds_get_one_call_each() {
    let mut el = create_loop();
    let mut peers = Vec::new();
    for _ in 0..40 {
        let (socket, peer) = create_ready_pair();
        peers.push(peer);
        el.create_file_event(socket, RW, log_event("a")).unwrap();
    }

    for _ in 0..3 {
        assert_eq!(run_iteration(&mut el), ["a:RW"; 40]);
    }
}

fn mask_is_rechecked_between_read_and_write_handlers() {
    for should_close in [false, true] {
        let (socket, _peer) = create_ready_pair();
        let mut el = create_loop();
        let id = el
            .create_file_event(socket, R, move |el, log, event| {
                log.push("read".into());
                if should_close {
                    assert!(el.close_file(event.id));
                } else {
                    assert!(el.delete_file_event(event.id, W));
                }
            })
            .unwrap();
        el.add_file_event(id, W, log_event("write")).unwrap();

        assert_eq!(run_iteration(&mut el), ["read"]);
    }
}

fn handler_can_replace_itself() {
    let (socket, _peer) = create_ready_pair();
    let mut el = create_loop();
    let id = el.create_file_event(socket, Mask::NONE, log_event("never")).unwrap();
    let name = String::from("old");
    el.add_file_event(id, R, move |el, log, event| {
        el.add_file_event(event.id, R, log_event("new")).unwrap();
        log.push(name.clone());
    })
    .unwrap();

    assert_eq!(run_iteration(&mut el), ["old"]);
    assert_eq!(run_iteration(&mut el), ["new:R"]);
}

fn deleting_unregistered_direction_preserves_registered_direction() {
    for (registered_mask, deleted_mask) in [(R, W), (W, R)] {
        let (socket, _peer) = create_ready_pair();
        let mut el = create_loop();
        let id = el.create_file_event(socket, registered_mask, log_event("a")).unwrap();

        assert!(el.delete_file_event(id, deleted_mask));
        assert_eq!(run_iteration(&mut el), [format_event("a", registered_mask)]);
    }
}

fn deletion_takes_effect_within_current_batch() {
    let mut el = create_loop_with_state::<Vec<FileId<UnixStream>>>();
    let mut ids = Vec::new();
    let mut peers = Vec::new();
    for _ in 0..3 {
        let (socket, peer) = create_ready_pair();
        peers.push(peer);
        let id = el
            .create_file_event(socket, R, |el, ids, _| {
                for &id in ids.iter() {
                    assert!(el.delete_file_event(id, R));
                }
            })
            .unwrap();
        ids.push(id);
    }

    assert_eq!(el.process_events(&mut ids, NO_WAIT).unwrap(), 1);
}

fn reused_fd_receives_no_stale_event_from_current_batch() {
    #[derive(Default)]
    struct State {
        ids: Vec<FileId<OwnedFd>>,
        new_handler_call_count: usize,
    }

    let (ready_socket, _peer) = create_ready_pair();
    let mut el = create_loop_with_state::<State>();
    let mut state = State::default();
    for fd in [100, 101] {
        let (idle_socket, idle_peer) = create_socket_pair();
        let id = el
            .create_file_event(duplicate_fd(&ready_socket, fd), R, move |el, state, event| {
                // Capturing the peer keeps it open, so `idle_socket` does not become readable.
                let _idle_peer = &idle_peer;
                let other_id = *state.ids.iter().find(|&&id| id != event.id).unwrap();
                assert!(el.close_file(other_id));

                let reused_fd = duplicate_fd(&idle_socket, other_id.fd());
                el.create_file_event(reused_fd, R, |_, state, _| state.new_handler_call_count += 1)
                    .unwrap();
                el.delete_file_event(event.id, R);
            })
            .unwrap();
        state.ids.push(id);
    }

    assert_eq!(el.process_events(&mut state, NO_WAIT).unwrap(), 1);
    assert_eq!(el.process_events(&mut state, NO_WAIT).unwrap(), 0);
    assert_eq!(state.new_handler_call_count, 0);
}

fn file_registered_before_sleep_is_polled_in_same_iteration() {
    let (socket, _peer) = create_ready_pair();
    let mut el = create_loop();
    el.defer(|el, _| {
        el.create_file_event(socket, R, log_event("a")).unwrap();
    });

    assert_eq!(run_iteration(&mut el), ["a:R"]);
}

fn reentrant_add_registers_new_file_after_dup2() {
    for (old_mask, new_mask) in [(R, R), (R, W), (RW, R)] {
        let (idle_socket, _idle_peer) = create_socket_pair();
        fill_send_buffer(&idle_socket);
        let mut el = create_loop();
        let id = el.create_reentrant_file_event(idle_socket, old_mask, log_event("old")).unwrap();
        assert_eq!(run_iteration(&mut el), EMPTY_LOG);

        let (socket, _peer) = create_ready_pair();
        // SAFETY: the fd number stays open, and the loop still owns it.
        assert_eq!(unsafe { libc::dup2(socket.as_raw_fd(), id.fd()) }, id.fd());
        el.add_reentrant_file_event(id, new_mask, log_event("new")).unwrap();
        assert_eq!(el.get_file_events(id), old_mask | new_mask);

        let log = run_iteration(&mut el);
        assert!(log.contains(&format_event("new", new_mask)), "{log:?}");
        assert_eq!(log.len(), (old_mask | new_mask).iter().count());
    }
}

on_every_backend!(
    masks_accumulate_and_clear,
    every_mask_transition_is_applied_to_kernel,
    handler_for_both_directions_is_called_once,
    read_handler_runs_first_unless_barrier_is_set,
    many_readable_and_writable_fds_get_one_call_each,
    mask_is_rechecked_between_read_and_write_handlers,
    handler_can_replace_itself,
    deleting_unregistered_direction_preserves_registered_direction,
    deletion_takes_effect_within_current_batch,
    reused_fd_receives_no_stale_event_from_current_batch,
    file_registered_before_sleep_is_polled_in_same_iteration,
    reentrant_add_registers_new_file_after_dup2,
);
