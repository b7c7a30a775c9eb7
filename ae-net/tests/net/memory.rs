//! Memory usage is proportional to the buffered bytes, and is bounded.

use allocation_counter::{AllocationInfo, measure};

use crate::support::*;

on_every_network!(unsent_remainder_of_large_reply_retains_no_large_buffer);

on_every_backend!(
    partial_input_retains_no_buffer_of_another_connection,
    remainder_after_large_message_retains_no_large_buffer,
    blocked_output_retains_no_buffer_of_another_connection,
);

#[cfg(target_pointer_width = "64")]
on_every_backend!(default_memory_budget_is_one_gibibyte);

const CLIENT_COUNT: usize = 8;
const PARTIAL_LEN: usize = 40 << 10;

#[track_caller]
fn assert_heap_is_proportional(allocations: AllocationInfo, buffered_len: usize) {
    // An idle loop may retain one or two pooled buffers.
    assert!(
        allocations.bytes_current <= (4 * buffered_len + MIB / 2) as i64,
        "{buffered_len} buffered bytes use {allocations:?}"
    );
}

/// Returns a service that counts lines without copying them.
fn create_line_counting_service() -> TestService {
    create_service(|_, state, _, input| {
        let Some(line) = input.line() else { return 0 };
        state.counter += 1;
        line.len()
    })
}

fn generate_large_line() -> Vec<u8> {
    [&vec![b'x'; 3 * MIB][..], b"\n"].concat()
}

fn partial_input_retains_no_buffer_of_another_connection() {
    let mut fixture = Fixture::new();
    let line = generate_large_line();
    let (_, large_message_peer) = fixture.open_pair(&create_line_counting_service());
    let clients = [(); CLIENT_COUNT]
        .map(|()| fixture.open_connection(ConnectionKind::Unix, &create_line_counting_service()));
    let allocations = measure(|| {
        for (index, (_, peer)) in clients.iter().enumerate() {
            fixture.write_all(&large_message_peer, &line);
            fixture.run_until(|fixture| fixture.state.counter > index);
            fixture.write_all(peer, &line[..PARTIAL_LEN]);
            fixture.run_iterations(3);
        }
        fixture.assert_idle();
    });
    assert_heap_is_proportional(allocations, CLIENT_COUNT * PARTIAL_LEN);
}

fn remainder_after_large_message_retains_no_large_buffer() {
    let mut fixture = Fixture::new();
    let line = generate_large_line();
    let (line_body, newline) = line.split_at(line.len() - 1);
    let newline_and_partial_line = [newline, &line_body[..PARTIAL_LEN]].concat();
    let clients = [(); CLIENT_COUNT]
        .map(|()| fixture.open_connection(ConnectionKind::Unix, &create_line_counting_service()));
    let allocations = measure(|| {
        for (index, (_, peer)) in clients.iter().enumerate() {
            fixture.write_all(peer, line_body);
            fixture.write_all(peer, &newline_and_partial_line);
            fixture.run_until(|fixture| fixture.state.counter > index);
        }
        fixture.assert_idle();
    });
    assert_heap_is_proportional(allocations, CLIENT_COUNT * PARTIAL_LEN);
}

fn blocked_output_retains_no_buffer_of_another_connection() {
    let mut fixture = Fixture::new();
    let reply = generate_payload(3 * MIB);
    let (large_reply_conn, reader) = fixture.open_pair(&create_echo_service());
    let clients = [(); CLIENT_COUNT].map(|()| fixture.open_pair(&create_echo_service()));
    let allocations = measure(|| {
        for &(conn, _) in &clients {
            SockRef::from(&fixture.el.socket(conn).unwrap()).set_send_buffer_size(4096).unwrap();
            fixture.el.send(large_reply_conn, &reply);
            while discard_input(&reader) + fixture.el.unsent(large_reply_conn) > 0 {
                fixture.run_iteration();
            }
            fixture.el.send(conn, &reply[..PARTIAL_LEN]);
            fixture.run_iterations(3);
        }
        fixture.assert_idle();
    });
    let unsent_len = clients.iter().map(|&(conn, _)| fixture.el.unsent(conn)).sum();
    assert_heap_is_proportional(allocations, unsent_len);
}

fn unsent_remainder_of_large_reply_retains_no_large_buffer() {
    let mut fixture = Fixture::new();
    let reply = generate_payload(LARGE_PAYLOAD_LEN);
    let (conn, peer) = fixture.open_connection(ConnectionKind::Unix, &create_echo_service());
    let allocations = measure(|| {
        fixture.el.send(conn, &reply);
        while fixture.el.unsent(conn) > MIB {
            discard_input(&peer);
            fixture.run_iteration();
        }
        fixture.assert_idle();
        // A simulated socket's buffer is on the heap too, until it is empty.
        while discard_input(&peer) > 0 {}
    });

    assert!(fixture.el.unsent(conn) > 0);
    assert_heap_is_proportional(allocations, fixture.el.unsent(conn));
}

/// Returns `len` zero bytes that use address space but no physical memory.
#[cfg(target_pointer_width = "64")]
fn map_zero_pages(len: usize) -> Bytes {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANON;
    // SAFETY: a new mapping, at an address that the system chooses.
    let start = unsafe { libc::mmap(std::ptr::null_mut(), len, libc::PROT_READ, flags, -1, 0) };
    assert_ne!(start, libc::MAP_FAILED);
    // SAFETY: the mapping has `len` readable bytes, and is never written or unmapped.
    Bytes::from_static(unsafe { std::slice::from_raw_parts(start.cast(), len) })
}

#[cfg(target_pointer_width = "64")]
fn default_memory_budget_is_one_gibibyte() {
    let mut fixture = Fixture::new();
    let (_, unaffected_client) = fixture.open_pair(&create_echo_service());
    let clients = [(); 18].map(|()| fixture.open_pair(&create_echo_service()));

    for (index, &(conn, _)) in clients.iter().enumerate() {
        assert!(fixture.state.close_reasons.is_empty(), "closed with {index} payloads queued");
        let len = if index == 5 { 62 * MIB } else { 59 * MIB };
        fixture.el.send_shared(conn, &map_zero_pages(len));
        fixture.run_iterations(3);
    }
    assert_eq!(
        format!("{:?}", fixture.state.close_reasons),
        format!("[MemoryBudget({})]", 1 << 30)
    );
    assert!(
        fixture.el.socket(clients[5].0).is_none(),
        "the connection with the largest payload is still open"
    );
    fixture.assert_echoes(&unaffected_client);
}
