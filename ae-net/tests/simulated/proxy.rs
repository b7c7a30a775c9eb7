//! Under random faults, the proxy changes no byte, never forwards a truncated stream without a reset, and leaks no
//! connection or timer.

#[path = "../../examples/proxy.rs"]
#[expect(dead_code, reason = "the simulator replaces `main`")]
mod example;

use std::time::Duration;

use ae_core::EventLoop;
use ae_net::{Conn, Net, Service, ToAddress};
use ae_sim::{Fault, Faults, Rng, Sim};

use crate::{MAX_CLEANUP_TIME, SECOND, SEED_COUNT, get_payload, pause_randomly, sample_len};

type Loop = EventLoop<Endpoint>;

/// The state of a client or of the server. Each stream has a header with the offset and the length of its payload,
/// then that payload, and then EOF.
struct Endpoint {
    rng: Rng,
    complete_stream_count: usize,
}

/// Per-connection data: the part of the payload that has not been received yet.
struct ExpectedPayload(&'static [u8]);

/// Per-connection data: the connection sends its stream only after the peer's EOF.
struct SendsAfterEof;

/// Sends a stream in two chunks, and then half-closes or, with a probability of 1 in 10, aborts.
fn send_stream(el: &mut Loop, endpoint: &mut Endpoint, conn: Conn) {
    let offset = endpoint.rng.u32(..1000);
    let len = sample_len(&mut endpoint.rng) as u32;
    el.send(conn, [offset.to_be_bytes(), len.to_be_bytes()].concat());

    let payload = get_payload(offset as usize, len as usize);
    let (first_chunk, second_chunk) = payload.split_at(endpoint.rng.usize(..=payload.len()));
    el.send(conn, first_chunk);

    let should_abort = endpoint.rng.u8(..10) == 0;
    let delay = Duration::from_millis(endpoint.rng.u64(..200));
    el.call_after(delay, move |el, _| {
        el.send(conn, second_chunk);
        if should_abort {
            el.abort(conn);
        } else {
            el.close_write(conn);
        }
    });
}

fn create_endpoint_service(may_send_after_eof: bool) -> Service<Endpoint> {
    Service::<Endpoint>::new(|el, endpoint, conn, input| {
        pause_randomly(el, conn, &mut endpoint.rng);
        if let Some(ExpectedPayload(remainder)) = el.data(conn) {
            *remainder =
                remainder.strip_prefix(&**input).expect("the input matches the expected payload");
            return input.len();
        }

        let Some(header) = input.get(..8) else { return 0 };
        let offset = u32::from_be_bytes(header[..4].try_into().unwrap());
        let len = u32::from_be_bytes(header[4..].try_into().unwrap());
        el.set_data(conn, ExpectedPayload(get_payload(offset as usize, len as usize)));
        header.len()
    })
    .on_open(move |el, endpoint, conn| {
        if may_send_after_eof && endpoint.rng.bool() {
            el.set_data(conn, SendsAfterEof);
        } else {
            send_stream(el, endpoint, conn);
        }
    })
    .on_end(|el, endpoint, conn, _| {
        assert!(
            matches!(el.data(conn), Some(ExpectedPayload([]))),
            "the stream was truncated without a reset"
        );
        endpoint.complete_stream_count += 1;
        if let Some(SendsAfterEof) = el.take_data(conn) {
            send_stream(el, endpoint, conn);
        }
    })
}

/// Connects now, and again after a random delay each time that the connection closes.
fn connect_repeatedly(el: &mut Loop) {
    let service = create_endpoint_service(false).on_close(|el, endpoint, _, _| {
        let delay = Duration::from_millis(endpoint.rng.u64(..2000));
        el.call_after(delay, |el, _| connect_repeatedly(el));
    });
    el.connect("proxy:80", 5 * SECOND, &service).unwrap();
}

fn start_server(el: &mut Loop) {
    el.listen(":80", &create_endpoint_service(true)).unwrap();
}

fn start_client(el: &mut Loop) {
    for _ in 0..2 {
        connect_repeatedly(el);
    }
}

fn run_scenario(sim: &mut Sim) {
    const CLIENT_NAMES: [&str; 2] = ["client-1", "client-2"];

    let mut add_endpoint = |name, start_endpoint: fn(&mut Loop)| {
        let mut rng = sim.rng();
        sim.host(name, move |el| {
            start_endpoint(el);
            Ok(Endpoint { rng: rng.fork(), complete_stream_count: 0 })
        })
    };
    let server = add_endpoint("server", start_server);
    let clients = CLIENT_NAMES.map(|name| add_endpoint(name, start_client));
    let proxy = sim.host("proxy", |el| {
        let service = example::proxy("server:80".to_address()?);
        el.listen(":80", &service)?;
        Ok(())
    });
    // The kernel sends FIN for a killed process, so its streams are truncated without a reset.
    let faults = Faults::all().except([Fault::Kill]).every(SECOND / 2);
    sim.run_with_faults(15 * SECOND, &faults);

    // Every client makes progress once the faults have ended.
    for host in clients {
        let initial_count = sim.with(host, |_, client| client.complete_stream_count);
        sim.run_until(host, |client| client.complete_stream_count > initial_count);
    }

    // The proxy and the server release the connections of crashed clients.
    for name in CLIENT_NAMES {
        sim.crash(name);
    }
    sim.run_for(MAX_CLEANUP_TIME);
    sim.with(proxy, |el, ()| assert_eq!((el.counters().open, el.metrics().timers), (0, 0)));
    sim.with(server, |el, _| assert_eq!(el.counters().open, 0));
}

#[test]
fn streams_are_intact_under_random_faults() {
    ae_sim::check(SEED_COUNT, run_scenario);
}
