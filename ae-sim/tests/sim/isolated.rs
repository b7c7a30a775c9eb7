//! `check_isolated`.

use std::sync::atomic::{AtomicU32, Ordering};

use ae_sim::check_isolated;

use crate::support::*;

#[test]
fn each_run_has_fresh_statics_also_in_a_second_call() {
    static RUN_COUNT: AtomicU32 = AtomicU32::new(0);
    for seed_count in [20, 3] {
        check_isolated(seed_count, |sim| {
            create_pair(sim);
            assert_eq!(RUN_COUNT.fetch_add(1, Ordering::Relaxed), 0);
        });
    }
    assert_eq!(RUN_COUNT.load(Ordering::Relaxed), 0);
}

#[test]
fn lowest_failing_seed_is_shrunk_and_reported() {
    let expected_parts =
        ["seed 7 fails with 1 of its", "server crashes", "restarted", "AE_SEED=7 AE_FAULTS="];
    assert_fails_with(&expected_parts, || {
        check_isolated(100, |sim| {
            let (_, _, server) = create_pair(sim);
            sim.run_with_faults(20 * SECOND, &Faults::only([Fault::Crash]).exclude_host("client"));
            let is_restarted = sim.with(server, |_, log| log.opened_conns.is_empty());
            assert!(sim.seed() < 7 || !is_restarted, "restarted");
        });
    });
}

#[test]
fn abort_is_reported_with_the_output() {
    assert_fails_with(&["seed 2 fails: its process was ended by SIGKILL", "out of memory"], || {
        check_isolated(5, |sim| {
            if sim.seed() == 2 {
                eprintln!("out of memory");
                // SAFETY: it takes no pointer.
                unsafe { libc::raise(libc::SIGKILL) };
            }
        });
    });
}

#[test]
fn required_states_are_combined_across_processes() {
    assert_fails_with(&["required states: [\"never\"]"], || {
        check_isolated(10, |sim| {
            let seed = sim.seed();
            sim.host("host", move |_| {
                ae_core::simulation::require_reachable("once", seed == 9);
                ae_core::simulation::require_reachable("never", false);
                Ok(())
            });
        });
    });
}
