//! A listener accepts as many connections as its tasks request, and a bounded number beyond that.

use crate::fixture::*;
use crate::support::*;

const TLS_CLIENT_COUNT: usize = 200;

/// Adds the host `server`, whose state counts the results of `accept`. It waits `first_delay`
/// before the first call, and ten seconds after each of the first three.
fn start_slow_acceptor(
    sim: &mut Sim,
    tls: &TlsConfigs,
    first_delay: Duration,
) -> ae_sim::Host<usize> {
    let settings = Settings::default().tls(tls.server.clone());
    sim.host("server", move |el| {
        let settings = settings.clone();
        el.spawn(|task| async move {
            let listener = ae_async::listen_with(":443", settings).unwrap();
            sleep(first_delay).await;
            for index in 0..TLS_CLIENT_COUNT {
                listener.accept().await.unwrap();
                task.with(|_, accepted_count| *accepted_count += 1);
                if index < 3 {
                    sleep(10 * SECOND).await;
                }
            }
        });
        Ok(0)
    })
}

fn start_tls_clients(sim: &mut Sim, tls: &TlsConfigs, client_count: usize) {
    let settings = Settings::default().tls(tls.client.clone()).handshake_timeout(HOUR);
    sim.host("clients", move |el| {
        for _ in 0..client_count {
            let settings = settings.clone();
            el.spawn(|_| async {
                let stream = ae_async::connect_with("server:443", HOUR, settings).await.unwrap();
                read_to_end(stream).await
            });
        }
        Ok(())
    });
}

fn assert_slow_acceptor_bounds_open_connections(first_delay: Duration) {
    let mut sim = Sim::new(0);
    let tls = TlsConfigs::new();
    let server = start_slow_acceptor(&mut sim, &tls, first_delay);
    sim.run_for(SECOND);
    start_tls_clients(&mut sim, &tls, TLS_CLIENT_COUNT);
    for _ in 0..20 {
        sim.run_for(SECOND);
        let open_count = sim.with(server, |el, _| el.counters().open);
        assert!(open_count <= 80, "expected about 64 open connections, got {open_count}");
    }
    // The others have waited in the backlog.
    sim.run_until(server, |&accepted_count| accepted_count == TLS_CLIENT_COUNT);
}

#[test]
fn slow_acceptor_that_is_busy_during_burst_has_about_64_tls_connections() {
    assert_slow_acceptor_bounds_open_connections(5 * SECOND);
}

#[test]
fn slow_acceptor_that_is_waiting_during_burst_has_about_64_tls_connections() {
    assert_slow_acceptor_bounds_open_connections(Duration::ZERO);
}

#[test]
fn stalled_handshakes_do_not_block_waiting_accept() {
    let mut sim = Sim::new(0);
    sim.set_delay(MILLISECOND..=MILLISECOND);
    let tls = TlsConfigs::new();
    let server = start_slow_acceptor(&mut sim, &tls, Duration::ZERO);
    sim.run_for(SECOND);
    let _stalled_clients: Vec<_> = (0..200).map(|_| sim.connect("server:443").unwrap()).collect();
    start_tls_clients(&mut sim, &tls, 1);
    // Less than the handshake timeout, which would close the stalled connections.
    sim.run_for(5 * SECOND);
    assert_eq!(sim.with(server, |_, accepted_count| *accepted_count), 1);
}

#[test]
fn each_of_100_pending_accepts_returns_connection() {
    ae_sim::check(SEED_COUNT, |sim| {
        let server = sim.host("server", |el| {
            el.spawn(|task| async move {
                let listener = Rc::new(ae_async::listen(":80").unwrap());
                for _ in 0..100 {
                    let listener = listener.clone();
                    spawn(async move {
                        let _stream = listener.accept().await.unwrap();
                        task.with(|_, accepted_count| *accepted_count += 1);
                        pending::<()>().await;
                    });
                }
            });
            Ok(0)
        });
        sim.run_for(SECOND);
        // All clients are in the backlog when the server next polls.
        sim.stall("server", 10 * SECOND);
        let _clients: Vec<_> = (0..100).map(|_| sim.connect("server:80").unwrap()).collect();
        sim.run_for(20 * SECOND);
        assert_eq!(sim.with(server, |_, accepted_count| *accepted_count), 100);
    });
}
