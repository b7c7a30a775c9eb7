//! Two clients compete for a lease. With the bug, its expiry is a wall-clock time that the server sends.

use std::net::SocketAddr;
use std::time::{Instant, SystemTime};

use super::{assert_is_found, assert_passes};
use crate::support::*;

const LEASE_DURATION: Duration = SECOND;

/// It covers the clients' usual skew, so the bug needs a clock that has jumped.
const SAFETY_MARGIN: Duration = Duration::from_millis(300);

pub(super) fn encode_numbers<const N: usize>(numbers: [u64; N]) -> Vec<u8> {
    numbers.map(u64::to_le_bytes).concat()
}

pub(super) fn decode_numbers<const N: usize>(bytes: &[u8]) -> [u64; N] {
    std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]))
}

fn read_wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

fn start_server(el: &mut EventLoop<(u64, Instant)>) -> io::Result<(u64, Instant)> {
    el.bind_udp("0.0.0.0:7", |el, (token, free_time), socket, request, client| {
        if Instant::now() < *free_time {
            return;
        }
        *token += 1;
        *free_time = Instant::now() + LEASE_DURATION + SAFETY_MARGIN;
        let [request_nanos] = decode_numbers(request);
        let expiry_nanos = (read_wall_clock() + LEASE_DURATION).as_nanos() as u64;
        el.send_to(socket, client, encode_numbers([*token, request_nanos, expiry_nanos]));
    })?;
    Ok((0, Instant::now()))
}

#[derive(Default)]
struct Lease {
    token: u64,
    request_time: Duration,
    wall_clock_expiry: Duration,
}

fn start_client(
    el: &mut EventLoop<Lease>,
    last_token: Rc<Cell<u64>>,
    has_bug: bool,
) -> io::Result<Lease> {
    let socket = el.bind_udp("0.0.0.0:7", |_, lease: &mut Lease, _, reply, _| {
        let [token, request_nanos, expiry_nanos] = decode_numbers(reply);
        let request_time = Duration::from_nanos(request_nanos);
        *lease =
            Lease { token, request_time, wall_clock_expiry: Duration::from_nanos(expiry_nanos) };
    })?;
    el.create_time_event(MILLISECOND, move |el, lease, _| {
        let now = Duration::from_nanos(el.now().as_nanos());
        let is_valid = match has_bug {
            true => read_wall_clock() < lease.wall_clock_expiry,
            false => now < lease.request_time + LEASE_DURATION,
        };
        if is_valid && lease.token > 0 {
            assert!(last_token.replace(lease.token) <= lease.token, "an expired lease is used");
        } else {
            let request = encode_numbers([now.as_nanos() as u64]);
            el.send_to(socket, SocketAddr::from(([192, 0, 2, 1], 7)), request);
        }
        Rearm::Every(100 * MILLISECOND)
    });
    Ok(Lease::default())
}

fn run_lease(sim: &mut Sim, has_bug: bool) {
    sim.host("192.0.2.1", start_server);
    let last_token = Rc::new(Cell::new(0));
    for name in ["client-1", "client-2"] {
        let last_token = Rc::clone(&last_token);
        sim.host(name, move |el| start_client(el, Rc::clone(&last_token), has_bug));
    }
    sim.run_with_faults(20 * SECOND, &Faults::all().exclude_host("192.0.2.1"));
    sim.run_for(3 * SECOND);
    assert!(last_token.get() > 1);
}

#[test]
fn lease_on_the_wall_clock_is_found() {
    assert_is_found("an expired lease is used", |sim| run_lease(sim, true));
}

#[test]
fn lease_on_the_monotonic_clock_passes() {
    assert_passes(|sim| run_lease(sim, false));
}
