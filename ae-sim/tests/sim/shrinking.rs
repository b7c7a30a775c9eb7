//! A failing run is reduced to the faults that it needs.

use ae_core::simulation::should_inject_fault;

use crate::support::*;

/// Each replica holds a value in memory, and sends it to the other one every 100 ms. Only the first start has it,
/// so it is lost if both replicas are down together.
fn replicate_value_in_memory(sim: &mut Sim) {
    let replicas =
        [("192.0.2.1", [192, 0, 2, 2]), ("192.0.2.2", [192, 0, 2, 1])].map(|(name, peer_ip)| {
            let mut is_first_start = true;
            sim.host(name, move |el| {
                let socket =
                    el.bind_udp("0.0.0.0:7", |_, has_value: &mut bool, _, _, _| *has_value = true)?;
                el.create_time_event(MILLISECOND, move |el, has_value, _| {
                    if *has_value {
                        el.send_to(socket, std::net::SocketAddr::from((peer_ip, 7)), "value");
                    }
                    Rearm::Every(100 * MILLISECOND)
                });
                Ok(std::mem::take(&mut is_first_start))
            })
        });
    sim.run_with_faults(50 * SECOND, &Faults::all());
    let has_value = replicas.iter().any(|&replica| sim.with(replica, |_, has_value| *has_value));
    assert!(has_value, "the value is lost");
}

#[test]
fn failure_that_needs_two_faults_among_fifty_shrinks_to_at_most_three() {
    let mut failure_count = 0;
    for seed in 0..20 {
        let run = || check_one_seed(seed, replicate_value_in_memory);
        let Err(payload) = std::panic::catch_unwind(run) else { continue };
        let report = payload.downcast::<String>().unwrap();
        let fault_count: usize = get_word_after(&report, "fails with ").parse().unwrap();
        let original_count: usize = get_word_after(&report, " of its ").parse().unwrap();
        assert!((2..=3).contains(&fault_count) && original_count > 25, "{report}");
        assert_eq!(report.lines().position(str::is_empty), Some(1 + fault_count), "{report}");
        println!("seed {seed}: {fault_count} of {original_count}");
        failure_count += 1;
        if failure_count == 3 {
            return;
        }
    }
    panic!("expected 3 failing seeds, got {failure_count}");
}

fn check_one_seed(seed: u64, test: fn(&mut Sim)) {
    check(seed + 1, |sim| {
        if sim.seed() == seed {
            test(sim);
        }
    });
}

#[test]
fn failure_that_needs_no_fault_shrinks_to_none() {
    assert_fails_with(&["seed 0 fails with 0 of its", "AE_FAULTS=none"], || {
        check(1, |sim| {
            create_pair(sim);
            sim.run_with_faults(10 * SECOND, &Faults::all());
            panic!("always");
        });
    });
}

#[test]
fn shrinking_does_not_switch_to_another_failure() {
    assert_fails_with(&["fails with 2 of its", "two resets"], || {
        check(1, |sim| {
            create_pair(sim);
            sim.run_with_faults(10 * SECOND, &Faults::only([Fault::Reset]));
            assert!(sim.trace().matches("reset between").count() < 2, "two resets");
            panic!("another failure");
        });
    });
}

#[test]
fn fault_points_are_shrunk_too() {
    let report = assert_fails_with(&["fails with 1 of its", "fault point \"harmful\""], || {
        check(50, |sim| {
            sim.host("host", |el| {
                el.create_time_event(MILLISECOND, |_, (), _| {
                    _ = should_inject_fault("harmless");
                    assert!(!should_inject_fault("harmful"), "not handled");
                    Rearm::Every(100 * MILLISECOND)
                });
                Ok(())
            });
            sim.run_with_faults(10 * SECOND, &Faults::all());
        });
    });
    assert!(!report.contains("harmless"), "{report}");
}
