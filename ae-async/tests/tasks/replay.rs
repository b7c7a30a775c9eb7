//! Code that uses the wall clock, hash order and `select!` replays in a fresh process.

use std::collections::{BTreeSet, HashMap};

use ae_async::Hyper;
use http_body_util::Full;
use hyper::service::service_fn;
use hyper::{Response, server};

use crate::support::*;

/// Returns a body that depends on the order of a `HashMap`, and on the random choices of `select!`.
async fn create_body(uses_select: bool) -> String {
    let map: HashMap<char, ()> = ('a'..='z').map(|letter| (letter, ())).collect();
    let mut body = String::from_iter(map.keys());
    for _ in 0..if uses_select { 32 } else { 0 } {
        body.push(tokio::select! {
            () = async {} => '0',
            () = async {} => '1',
        });
    }
    body
}

fn fetch_response(sim: &mut Sim, uses_select: bool) {
    sim.host("server", move |el| {
        let service = ae_async::service(move |_, stream| async move {
            let respond = move |_| async move {
                io::Result::Ok(Response::new(Full::<ae_net::Bytes>::from(
                    create_body(uses_select).await,
                )))
            };
            server::conn::http1::Builder::new()
                .timer(Hyper)
                .serve_connection(stream, service_fn(respond))
                .await
        });
        el.listen(":80", &service).map(drop)
    });
    sim.run_for(12 * HOUR + 30 * SECOND);
    let mut client = sim.connect("server:80").unwrap();
    client.write_all(b"GET / HTTP/1.1\r\nconnection: close\r\n\r\n").unwrap();
    let response = io::read_to_string(client).unwrap();
    assert!(response.contains("date: Fri, 01 Jan 2027 12:00:"), "{response}");
    sim.note(format!("response {response}"));
}

#[test]
#[ignore = "run by date_header_and_hash_map_replay_in_a_fresh_process"]
fn in_process_scenario() {
    ae_sim::check(4, |sim| fetch_response(sim, false));
}

#[test]
#[ignore = "run by select_replays_in_a_fresh_process"]
fn isolated_scenario() {
    ae_sim::check_isolated(20, |sim| fetch_response(sim, true));
}

/// Runs the ignored test `name` in a new process, and returns its standard error.
fn run_scenario(name: &str, seeds: &str) -> String {
    let mut command = ae_testkit::create_test_binary_command();
    command.args(["--exact", &format!("replay::{name}"), "--ignored", "--nocapture"]);
    let output = command.env("AE_SEED", seeds).output().unwrap();
    let trace = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{trace}");
    trace
}

fn assert_replays(name: &str) {
    run_scenario(name, "0..20");
    let traces = ["3", "3", "4"].map(|seed| run_scenario(name, seed));
    assert_eq!(traces[0], traces[1]);
    let bodies = BTreeSet::from_iter(traces.iter().map(|trace| {
        let line = trace.lines().find(|line| line.contains("-- response")).unwrap();
        line.rsplit("\\n").next().unwrap()
    }));
    assert_eq!(bodies.len(), 2);
}

#[test]
fn date_header_and_hash_map_replay_in_a_fresh_process() {
    assert_replays("in_process_scenario");
}

#[test]
fn select_replays_in_a_fresh_process() {
    assert_replays("isolated_scenario");
}
