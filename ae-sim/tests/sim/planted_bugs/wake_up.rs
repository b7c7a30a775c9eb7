//! A server queues requests and schedules one deferred call for them. With the bug that call handles only one,
//! which shows only if two sockets are ready in the same iteration.

use super::{assert_is_found, assert_passes};
use crate::support::*;

#[derive(Default)]
struct Server {
    queue: Vec<Conn>,
    is_scheduled: bool,
}

fn run_server(sim: &mut Sim, has_bug: bool) {
    let service = Service::<Server>::new(move |el, server, conn, input| {
        server.queue.push(conn);
        if !std::mem::replace(&mut server.is_scheduled, true) {
            el.defer(move |el, server| {
                server.is_scheduled = false;
                let count = if has_bug { 1 } else { server.queue.len() };
                for conn in server.queue.drain(..count) {
                    el.send(conn, "!");
                }
            });
        }
        input.len()
    });
    sim.host("server", move |el| el.listen(":7", &service).map(|_| Server::default()));
    let mut clients = [(); 2].map(|()| sim.connect("server:7").unwrap());
    sim.run_for(SECOND);
    for client in &mut clients {
        client.write_all(b"?").unwrap();
    }
    for client in &mut clients {
        client.read_exact(&mut [0]).expect("a request has no reply");
    }
}

#[test]
fn lost_wake_up_is_found() {
    assert_is_found("a request has no reply", |sim| run_server(sim, true));
}

#[test]
fn fixed_server_passes() {
    assert_passes(|sim| run_server(sim, false));
}
