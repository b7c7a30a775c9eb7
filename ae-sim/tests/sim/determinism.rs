//! A seed determines its run.

use crate::support::*;

/// Returns all that a program could observe of its run.
fn describe_run(seed: u64, message: &'static str) -> (u64, String) {
    let mut sim = Sim::new(seed);
    let (client, conn, server) = create_pair(&mut sim);
    send_from(&mut sim, client, conn, message);
    sim.run_with_faults(10 * SECOND, &Faults::only([Fault::Slow, Fault::Partition]));
    let ids = sim.with(server, |el, log| {
        let timer = el.call_after(SECOND, |_, _| {});
        format!(
            "{timer:?} {:?} {:?} {:?}",
            log.opened_conns,
            el.peer_address(log.opened_conns[0]),
            el.now()
        )
    });
    (sim.fingerprint(), format!("{ids} {}\n{}", sim.rng().u64(..), sim.trace()))
}

#[test]
fn seed_gives_the_same_ids_ports_times_and_trace() {
    let first = describe_run(5, "hello");
    // Other loops of the process take no id from it.
    EventLoop::<()>::unbounded().unwrap().call_after(SECOND, |_, _| {});
    assert_eq!(first, std::thread::spawn(|| describe_run(5, "hello")).join().unwrap());
    assert_ne!(first.0, describe_run(5, "jello").0);
    assert_eq!(
        (0..100).map(|seed| describe_run(seed, "hello").0).collect::<BTreeSet<_>>().len(),
        100
    );
}

#[test]
fn id_is_stale_on_another_host_and_after_a_restart() {
    let mut sim = Sim::new(0);
    let hosts =
        ["one", "two"].map(|name| sim.host(name, |el| Ok(el.call_after(SECOND, |_, _| {}))));
    let old = sim.with(hosts[0], |_, timer| *timer);
    sim.restart("one");
    assert_eq!(hosts.map(|host| sim.with(host, |el, _| el.delete_time_event(old))), [false; 2]);
}

#[test]
fn state_that_outlives_a_run_is_reported_with_the_first_difference() {
    let expected_parts =
        ["not deterministic", "Both runs had", "Then one had", "client sends \"", "AE_SEED=0"];
    let mut run_count = 0;
    assert_fails_with(&expected_parts, || {
        check(10, |sim| {
            let (client, conn, _) = create_pair(sim);
            run_count += 1;
            send_from(sim, client, conn, run_count.to_string());
            sim.run_for(SECOND);
        });
    });
}

#[test]
fn lazy_initialization_in_the_first_run_is_not_reported() {
    let mut is_initialized = false;
    check(1, |sim| {
        if !std::mem::replace(&mut is_initialized, true) {
            sim.note("initializes");
        }
    });
    assert!(is_initialized);
}

#[test]
fn failure_with_the_same_trace_as_a_pass_has_a_warning() {
    let mut run_count = 0;
    assert_fails_with(&["seed 0 fails: odd run", "same trace, and only one failed"], || {
        check(1, |_| {
            run_count += 1;
            assert!(run_count % 2 == 0, "odd run");
        });
    });
}

#[test]
fn difference_outside_the_trace_text_is_reported() {
    for differs_in_time in [false, true] {
        let mut run_count = 0;
        assert_fails_with(&["not deterministic", "They differ in bytes past those shown"], || {
            check(1, |sim| {
                let (client, conn, _) = create_pair(sim);
                run_count += 1;
                let [time, byte] = if differs_in_time { [run_count, 1] } else { [1, run_count] };
                sim.with(client, |el, _| el.call_after(time * MILLISECOND, |_, _| {}));
                sim.run_for(SECOND);
                send_from(sim, client, conn, [&[b'x'; 100][..], &[byte as u8]].concat());
                sim.run_for(SECOND);
            });
        });
    }
}

#[test]
fn failure_that_does_not_repeat_has_a_warning() {
    let mut has_failed = false;
    assert_fails_with(&["seed 17 fails: once", "It also does not repeat"], || {
        check(100, |sim| {
            assert!(sim.seed() != 17 || std::mem::replace(&mut has_failed, true), "once");
            create_pair(sim);
        });
    });
}

#[test]
fn first_sixteen_seeds_and_then_every_sixteenth_run_twice() {
    let mut run_count = [0; 40];
    check(40, |sim| run_count[sim.seed() as usize] += 1);
    assert_eq!(run_count, std::array::from_fn(|seed| if seed <= 16 || seed == 32 { 2 } else { 1 }));
}

#[test]
fn first_difference_is_shown_if_its_events_were_retained() {
    for (differing_count, report) in
        [(0, "-- same\nThen one had"), (5, "within their first 8 events")]
    {
        let mut run_count = 0;
        assert_fails_with(&[report], || {
            check(1, |sim| {
                run_count += 1;
                sim.keep_events(3);
                for _ in 0..5 {
                    sim.note("same");
                }
                for _ in 0..=differing_count {
                    sim.note(run_count);
                }
            });
        });
    }
    let mut run_count = 0;
    assert_fails_with(&["Then one had"], || {
        check(1, |sim| {
            run_count += 1;
            sim.note(run_count);
        });
    });
}
