//! std's clocks and entropy in a host.

use std::collections::HashSet;
use std::time::{Instant, SystemTime};

use crate::support::*;

/// 2027-01-01 00:00:00 UTC.
const START_SECONDS: f64 = 1_798_761_600.0;

/// Returns how far the wall clock of `host` is ahead of the true time, in seconds.
fn get_clock_offset(sim: &mut Sim, host: Host<EventLog>) -> f64 {
    let reading = sim.with(host, |_, _| SystemTime::UNIX_EPOCH.elapsed().unwrap());
    reading.as_secs_f64() - START_SECONDS - sim.elapsed().as_secs_f64()
}

#[test]
fn instant_follows_the_simulated_time_and_agrees_with_the_loop() {
    let mut sim = Sim::new(0);
    let host = sim.host("host", |_| Ok(Instant::now()));
    sim.run_for(HOUR);
    sim.with(host, |el, start| {
        assert_eq!(start.elapsed(), HOUR);
        assert_eq!(Instant::from(el.now()), Instant::now());
    });
}

#[test]
fn each_host_has_its_own_offset_and_drift() {
    let mut sim = Sim::new(0);
    let hosts = ["a", "b", "c"].map(|name| add_idle_host(&mut sim, name));
    let initial_offsets = hosts.map(|host| get_clock_offset(&mut sim, host));
    sim.run_for(1000 * SECOND);
    let drifts: Vec<f64> = (0..3)
        .map(|index| get_clock_offset(&mut sim, hosts[index]) - initial_offsets[index])
        .collect();
    assert!(initial_offsets.iter().all(|offset| offset.abs() <= 0.1), "{initial_offsets:?}");
    assert!(drifts.iter().all(|drift| drift.abs() <= 0.05), "{drifts:?}");
    assert!(
        (initial_offsets[0] - initial_offsets[1]).abs() > 0.001
            && (drifts[0] - drifts[1]).abs() > 0.001
    );
}

#[test]
fn jump_and_drift_move_only_the_wall_clock_and_survive_a_restart() {
    let mut sim = Sim::new(0);
    sim.set_clock_skew(Duration::ZERO);
    let host = add_idle_host(&mut sim, "host");
    sim.set_clock_drift("host", 0.0);
    sim.run_for(HOUR);
    let start = sim.with(host, |_, _| Instant::now());
    sim.advance_clock("host", 10 * SECOND);
    sim.rewind_clock("host", 13 * SECOND);
    sim.set_clock_drift("host", 10_000.0);
    sim.restart("host");
    sim.run_for(100 * SECOND);
    assert!((get_clock_offset(&mut sim, host) + 2.0).abs() < 1e-3);
    assert_eq!(sim.with(host, |_, _| start.elapsed()), 100 * SECOND);

    sim.set_start_time(SystemTime::UNIX_EPOCH);
    let mut seconds = 0;
    // SAFETY: `seconds` outlives the call.
    sim.with(host, |_, _| unsafe { libc::time(&mut seconds) });
    assert_eq!(seconds, 3698);
}

#[test]
fn timer_counts_from_the_end_of_a_blocking_call() {
    let mut sim = create_sim_without_latency(0);
    let host = sim.host("host", |el| {
        std::thread::sleep(HOUR);
        let start = Instant::now();
        el.call_after(SECOND, move |_, elapsed| *elapsed = start.elapsed());
        Ok(Duration::ZERO)
    });
    sim.run_for(2 * HOUR);
    assert_eq!(sim.with(host, |_, elapsed| *elapsed), SECOND);
}

#[test]
fn spinning_on_the_clock_ends() {
    let mut sim = Sim::new(0);
    let host = sim.host("host", |_| {
        let start = Instant::now();
        while start.elapsed() < MILLISECOND {}
        Ok(start.elapsed())
    });
    assert!(sim.with(host, |_, elapsed| *elapsed) < 2 * MILLISECOND);
}

fn sample_entropy() -> Vec<u8> {
    let mut bytes = Vec::from_iter(HashSet::<u8>::from_iter(0..=255));
    let mut buffer = [0u8; 8];
    std::fs::File::open("/dev/urandom").unwrap().read_exact(&mut buffer).unwrap();
    bytes.extend(buffer);
    getrandom::fill(&mut buffer).unwrap();
    bytes.extend(buffer);
    // SAFETY: `buffer` has that length.
    assert_eq!(unsafe { libc::syscall(libc::SYS_getrandom, buffer.as_mut_ptr(), 8, 0) }, 8);
    bytes.extend(buffer);
    bytes.push(fastrand::u8(..));
    bytes
}

#[test]
fn entropy_and_hash_order_follow_the_seed_in_callbacks_and_jobs() {
    let mut samples = Vec::new();
    check(4, |sim| {
        let host = sim.host("host", |el| {
            el.spawn_blocking(sample_entropy, |_, bytes: &mut Vec<u8>, result| {
                bytes.extend(result.unwrap())
            });
            Ok(sample_entropy())
        });
        sim.run_for(SECOND);
        samples.push(sim.with(host, |_, bytes| bytes.clone()));
    });
    assert_eq!(samples.len(), 8);
    assert!(samples.chunks(2).all(|runs| runs[0] == runs[1]));
    assert_eq!(BTreeSet::from_iter(samples.iter().map(|bytes| &bytes[..256])).len(), 4);
}

#[test]
fn other_threads_keep_the_real_clock_entropy_and_files_while_a_host_runs() {
    let (request_reader, mut request_writer) = io::pipe().unwrap();
    let (mut reply_reader, reply_writer) = io::pipe().unwrap();
    let real_start = Instant::now();
    let thread = std::thread::spawn(move || {
        (&request_reader).read_exact(&mut [0]).unwrap();
        assert!(Instant::now() >= real_start && real_start.elapsed() < HOUR);
        assert_ne!(sample_entropy(), sample_entropy());
        std::thread::spawn(|| std::net::TcpListener::bind("127.0.0.1:0").unwrap()).join().unwrap();
        drop(reply_writer);
    });
    let mut sim = Sim::new(0);
    let host = add_idle_host(&mut sim, "host");
    sim.create_disk("host");
    sim.run_for(100_000 * 24 * HOUR / 30);
    sim.with(host, |_, _| {
        request_writer.write_all(&[0]).unwrap();
        reply_reader.read_to_end(&mut Vec::new()).unwrap();
    });
    thread.join().unwrap();
    assert!(real_start.elapsed() < HOUR);
}
