//! A failure in one connection of `ae_async::service` is reported, and affects no other.

use std::cell::RefCell;
use std::panic::resume_unwind;

use crate::fixture::*;
use crate::support::*;

/// Echoes one line, and panics if that line is "panic".
fn create_panicking_service() -> Service {
    ae_async::service(|_, mut stream| async move {
        let request = read_line(&mut stream).await?;
        if request == "panic\n" {
            resume_unwind(Box::new("injected panic"));
        }
        stream.write_all(request.as_bytes()).await
    })
}

/// A panic that unwinds from the host's loop fails the simulation.
fn assert_panic_resets_one_connection(sim: &mut Sim, server: ae_sim::Host<()>) {
    let mut unaffected_client = sim.connect("server:80").unwrap();
    let mut panicking_client = sim.connect("server:80").unwrap();
    panicking_client.write_all(b"panic\n").unwrap();
    Received::read_from(panicking_client).assert_is(b"", Some(ErrorKind::ConnectionReset));
    unaffected_client.write_all(b"request\n").unwrap();
    Received::read_from(unaffected_client).assert_is(b"request\n", None);

    let counters = sim.with(server, |el, ()| el.counters());
    assert_eq!(counters.closes().find(|&(name, _)| name == "panicked"), Some(("panicked", 1)));
}

#[test]
fn task_panic_resets_its_connection_and_does_not_unwind_loop() {
    ae_sim::check(SEED_COUNT, |sim| {
        let server = start_server(sim, create_panicking_service());
        assert_panic_resets_one_connection(sim, server);
    });
}

#[test]
fn task_panic_is_reported_to_on_task_panic() {
    ae_sim::check(SEED_COUNT, |sim| {
        let server = start_server(sim, create_panicking_service());
        let payloads = Rc::new(RefCell::new(Vec::new()));
        let recorded_payloads = payloads.clone();
        sim.with(server, |el, ()| {
            el.on_task_panic(move |_, (), error| {
                let payload = error.into_panic().unwrap();
                recorded_payloads.borrow_mut().push(*payload.downcast::<&str>().unwrap());
            });
        });
        assert_panic_resets_one_connection(sim, server);
        assert_eq!(*payloads.borrow(), ["injected panic"]);
    });
}

#[test]
fn failed_tls_handshake_is_reported_to_on_accept_error() {
    let cases: [(&[u8], ErrorKind); 2] =
        [(b"GET / HTTP/1.1\r\n\r\n", ErrorKind::InvalidData), (b"", ErrorKind::TimedOut)];
    for (input, expected_kind) in cases {
        let mut sim = Sim::new(0);
        let server = sim.host("server", |el: &mut EventLoop<Vec<ErrorKind>>| {
            let service = ae_async::service(|_, _| async {})
                .tls(TlsConfigs::new().server)
                .on_accept_error(|_, kinds: &mut Vec<ErrorKind>, error| kinds.push(error.kind()));
            el.listen(":443", &service)?;
            Ok(Vec::new())
        });
        let mut client = sim.connect("server:443").unwrap();
        client.write_all(input).unwrap();
        sim.run_for(60 * SECOND);
        assert_eq!(sim.with(server, |_, kinds| kinds.clone()), [expected_kind]);
    }
}
