//! Prints how the simulator's cost for one event grows with the number of hosts or connections, and how much faster
//! `check_isolated` is than `check`. Run it with `cargo bench -p ae-bench --bench sim_scaling`.

use std::io;
use std::time::{Duration, Instant};

use ae_core::{EventLoop, Rearm};
use ae_net::{Net, Service};
use ae_sim::{Faults, Sim};

const SECOND: Duration = Duration::from_secs(1);
const SAMPLE_COUNT: usize = 5;

/// Each sample has about this many events, whatever the size.
const EVENT_COUNT: usize = 20_000;

/// Sets up a simulation of a size, and returns the real time and the number of its measured events.
type Scenario = fn(usize) -> (Duration, usize);

fn create_echo_service() -> Service<usize> {
    Service::new(|el, _, conn, input| {
        el.send(conn, input);
        input.len()
    })
}

fn start_echo_server(el: &mut EventLoop<usize>) -> io::Result<usize> {
    el.listen(":7", &create_echo_service())?;
    el.listen("@echo", &create_echo_service())?;
    Ok(0)
}

fn measure_time(body: impl FnOnce()) -> Duration {
    let start = Instant::now();
    body();
    start.elapsed()
}

/// Returns a simulation in which a client has `connection_count` connections, and the time that opening them took.
fn open_connections(address: &str, connection_count: usize) -> (Sim, Duration) {
    let mut sim = Sim::new(0);
    let server = sim.host("10.0.0.1", start_echo_server);
    let client = if address.starts_with('@') { server } else { sim.host("client", |_| Ok(0)) };
    let service = create_echo_service().on_open(|_, open_count, _| *open_count += 1);
    let elapsed = measure_time(|| {
        for _ in 0..connection_count {
            sim.with(client, |el, _| el.connect(address, 60 * SECOND, &service))
                .expect("the address is valid");
            sim.run_for(SECOND / 10_000);
        }
        sim.run_until(client, |&open_count| open_count == connection_count);
    });
    (sim, elapsed)
}

fn measure_tcp_connects(connection_count: usize) -> (Duration, usize) {
    (open_connections("10.0.0.1:7", connection_count).1, connection_count)
}

fn measure_unix_connects(connection_count: usize) -> (Duration, usize) {
    (open_connections("@echo", connection_count).1, connection_count)
}

fn measure_mass_reset(connection_count: usize) -> (Duration, usize) {
    let (mut sim, _) = open_connections("10.0.0.1:7", connection_count);
    sim.run_for(SECOND);
    let elapsed = measure_time(|| {
        sim.reset("client", "10.0.0.1");
        sim.run_for(SECOND);
    });
    (elapsed, connection_count)
}

fn measure_jobs(host_count: usize) -> (Duration, usize) {
    const JOB_COUNT: usize = 2000;
    fn spawn_job(el: &mut EventLoop<usize>) {
        el.spawn_blocking(
            || (),
            |el, job_count, _| {
                *job_count += 1;
                spawn_job(el);
            },
        );
    }

    let mut sim = Sim::new(0);
    let hosts: Vec<_> =
        (0..host_count).map(|index| sim.host(&format!("host-{index}"), |_| Ok(0))).collect();
    sim.with(hosts[0], |el, _| spawn_job(el));
    (measure_time(|| sim.run_until(hosts[0], |&job_count| job_count == JOB_COUNT)), JOB_COUNT)
}

/// Adds hosts that each send a request to one server every 100 ms.
fn add_clients(sim: &mut Sim, client_count: usize) {
    sim.host("10.0.0.1", start_echo_server);
    for index in 0..client_count {
        sim.host(&format!("client-{index}"), |el| {
            let conn =
                el.connect("10.0.0.1:7", 60 * SECOND, &Service::new(|_, _, _, input| input.len()))?;
            el.create_time_event(SECOND / 10, move |el, (), _| {
                el.send(conn, "request");
                Rearm::Every(SECOND / 10)
            });
            Ok(())
        });
    }
}

fn measure_requests(host_count: usize) -> (Duration, usize) {
    let mut sim = Sim::new(0);
    add_clients(&mut sim, host_count);
    sim.run_for(SECOND);
    let round_count = EVENT_COUNT / host_count;
    (measure_time(|| sim.run_for(SECOND / 10 * round_count as u32)), round_count * host_count)
}

/// Returns the least cost of an event, in nanoseconds.
fn measure_cost(scenario: Scenario, size: usize) -> f64 {
    let sample = |_| {
        let mut total_time = Duration::ZERO;
        let mut total_count = 0;
        while total_count < EVENT_COUNT / 4 {
            let (elapsed, event_count) = scenario(size);
            total_time += elapsed;
            total_count += event_count;
        }
        total_time.as_nanos() as f64 / total_count as f64
    };
    (0..SAMPLE_COUNT).map(sample).fold(f64::INFINITY, f64::min)
}

fn run_cluster(sim: &mut Sim) {
    add_clients(sim, 20);
    sim.run_with_faults(60 * SECOND, &Faults::all().exclude_host("10.0.0.1"));
}

fn main() {
    // First, since its child processes run all that precedes it.
    let isolated_time = measure_time(|| ae_sim::check_isolated(200, run_cluster));
    let in_process_time = measure_time(|| ae_sim::check(200, run_cluster));
    let speedup = in_process_time.as_secs_f64() / isolated_time.as_secs_f64();
    println!(
        "200 seeds: check {in_process_time:.2?}, check_isolated {isolated_time:.2?}, ratio {speedup:.2}"
    );

    let scenarios: [(&str, Scenario, usize); 5] = [
        ("request, by hosts", measure_requests, 5),
        ("blocking job, by hosts", measure_jobs, 5),
        ("TCP connect, by connections", measure_tcp_connects, 40),
        ("Unix connect, by connections", measure_unix_connects, 40),
        ("reset, by connections", measure_mass_reset, 200),
    ];
    for (name, scenario, min_size) in scenarios {
        let columns = [min_size, min_size * 10, min_size * 100]
            .map(|size| format!("{size}: {:.0} ns", measure_cost(scenario, size)));
        println!("{name}: {}", columns.join(", "));
    }
}
