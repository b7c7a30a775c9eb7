//! Hosts that record their events, and assertions on failing runs.

pub(crate) use std::cell::Cell;
pub(crate) use std::collections::BTreeSet;
pub(crate) use std::io::{self, ErrorKind, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
pub(crate) use std::rc::Rc;
pub(crate) use std::time::Duration;

pub(crate) use ae_core::{EventLoop, Rearm};
pub(crate) use ae_net::{Conn, Net, Reason, Service};
pub(crate) use ae_sim::{Fault, Faults, Host, Sim, check};

pub(crate) const MICROSECOND: Duration = Duration::from_micros(1);
pub(crate) const MILLISECOND: Duration = Duration::from_millis(1);
pub(crate) const SECOND: Duration = Duration::from_secs(1);
pub(crate) const HOUR: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(crate) struct EventLog {
    pub(crate) reads: Vec<Vec<u8>>,
    pub(crate) opened_conns: Vec<Conn>,
    /// Each reason, with the whole seconds since the run began.
    pub(crate) closes: Vec<(String, u64)>,
}

/// For tests that assert exact times.
pub(crate) fn create_sim_without_latency(seed: u64) -> Sim {
    let mut sim = Sim::new(seed);
    sim.set_wake_latency(Duration::ZERO..=Duration::ZERO);
    sim
}

fn create_logging_service(is_echo: bool) -> Service<EventLog> {
    Service::<EventLog>::new(move |el, log, conn, input| {
        log.reads.push(input.to_vec());
        if is_echo {
            el.send(conn, input);
        }
        input.len()
    })
    .on_open(|_, log, conn| log.opened_conns.push(conn))
    .on_close(|el, log, _, reason| {
        log.closes.push((describe_reason(&reason), el.now().as_nanos() / 1_000_000_000));
    })
}

pub(crate) fn describe_reason(reason: &Reason) -> String {
    match reason {
        Reason::Error(error) => format!("{:?}", error.kind()),
        other => format!("{other:?}"),
    }
}

pub(crate) fn create_echo_service() -> Service<EventLog> {
    create_logging_service(true)
}

pub(crate) fn create_sink_service() -> Service<EventLog> {
    create_logging_service(false)
}

/// Adds the host `server`, which listens on port 7.
pub(crate) fn add_server(sim: &mut Sim, service: Service<EventLog>) -> Host<EventLog> {
    sim.host("server", move |el| el.listen(":7", &service).map(|_| EventLog::default()))
}

pub(crate) fn add_idle_host(sim: &mut Sim, name: &str) -> Host<EventLog> {
    sim.host(name, |_| Ok(EventLog::default()))
}

pub(crate) fn connect_from(sim: &mut Sim, host: Host<EventLog>, address: &str) -> Conn {
    sim.with(host, |el, _| el.connect(address, HOUR, &create_sink_service()).unwrap())
}

/// Returns a client, its open connection and the echo server, a second into the run.
pub(crate) fn create_pair(sim: &mut Sim) -> (Host<EventLog>, Conn, Host<EventLog>) {
    let server = add_server(sim, create_echo_service());
    let client = add_idle_host(sim, "client");
    let conn = connect_from(sim, client, "server:7");
    sim.run_for(SECOND);
    (client, conn, server)
}

pub(crate) fn send_from(sim: &mut Sim, host: Host<EventLog>, conn: Conn, bytes: impl AsRef<[u8]>) {
    assert!(sim.with(host, |el, _| el.send(conn, bytes)));
}

pub(crate) fn get_received(sim: &mut Sim, host: Host<EventLog>) -> Vec<u8> {
    sim.with(host, |_, log| log.reads.concat())
}

pub(crate) fn wait_for_close(sim: &mut Sim, host: Host<EventLog>) -> (String, u64) {
    sim.run_until(host, |log| !log.closes.is_empty());
    sim.with(host, |_, log| log.closes.remove(0))
}

pub(crate) fn generate_payload(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    ae_sim::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

/// Returns the distinct results of `run` for the seeds below `seed_count`.
pub(crate) fn collect_outcomes<T: Ord>(
    seed_count: u64,
    mut run: impl FnMut(&mut Sim) -> T,
) -> BTreeSet<T> {
    (0..seed_count).map(|seed| run(&mut Sim::new(seed))).collect()
}

#[track_caller]
pub(crate) fn assert_fails_with<R>(expected_parts: &[&str], body: impl FnOnce() -> R) -> String {
    let payload = catch_unwind(AssertUnwindSafe(body)).err().expect("expected a panic");
    let message = match payload.downcast::<String>() {
        Ok(message) => *message,
        Err(payload) => payload.downcast_ref::<&str>().unwrap().to_string(),
    };
    for part in expected_parts {
        assert!(message.contains(part), "expected {part:?} in: {message}");
    }
    message
}

/// Returns the word that follows `label` in `text`.
#[track_caller]
pub(crate) fn get_word_after<'a>(text: &'a str, label: &str) -> &'a str {
    text.split_once(label).expect(text).1.split([' ', ':', '\n']).next().unwrap()
}

/// Runs the ignored test `name` in a new process. Returns whether it has passed, and its standard error.
pub(crate) fn run_ignored_test(name: &str, variables: &[(&str, &str)]) -> (bool, String) {
    let mut command = ae_testkit::create_test_binary_command();
    command.args(["--exact", name, "--ignored", "--nocapture"]);
    let output = command.env_remove("AE_SEED").envs(variables.iter().copied()).output().unwrap();
    (output.status.success(), String::from_utf8(output.stderr).unwrap())
}
