//! Faults that are sampled from the seed.

use ae_core::simulation::{require_reachable, should_inject_fault};

use crate::support::*;

#[test]
fn random_faults_cover_every_kind_and_are_all_repaired() {
    let mut traces = String::new();
    for seed in 0..30 {
        let mut sim = Sim::new(seed);
        let (client, ..) = create_pair(&mut sim);
        add_idle_host(&mut sim, "partitioned");
        sim.partition("partitioned", "server");
        sim.run_with_faults(60 * SECOND, &Faults::all().exclude_host("client"));
        assert_eq!(sim.elapsed(), 61 * SECOND);
        traces += &sim.trace();
        let conn = connect_from(&mut sim, client, "server:7");
        send_from(&mut sim, client, conn, "?");
        sim.run_for(30 * MILLISECOND);
        assert_eq!(get_received(&mut sim, client), b"?");
    }
    let kinds = [
        "between client and",
        "one way",
        "delay of",
        "loss of",
        "reset between",
        "server crashes",
        "stalls",
        "server is killed",
        "clock set back",
        "clock set forward",
        "partition of [server, client] from",
        "DNS failure",
    ];
    for kind in kinds {
        assert!(traces.contains(kind), "{kind}");
    }
    for unexpected in [
        "client crashes",
        "client stalls",
        "client is killed",
        "client has its clock",
        "repair between partitioned and server",
        "repair between server and partitioned",
    ] {
        assert!(!traces.contains(unexpected), "{unexpected}");
    }
}

#[test]
fn only_requested_kinds_are_injected() {
    let mut sim = Sim::new(0);
    sim.run_with_faults(SECOND, &Faults::all());
    add_idle_host(&mut sim, "single");
    sim.run_with_faults(SECOND, &Faults::only([]));
    sim.run_with_faults(
        10 * SECOND,
        &Faults::only([Fault::Stall]).every(100 * MILLISECOND).lasting(MILLISECOND),
    );
    let trace = sim.trace();
    assert!((70..130).contains(&trace.lines().count()), "{trace}");
    assert!(trace.lines().skip(1).all(|line| line.ends_with("single stalls for 1ms")), "{trace}");
}

#[test]
fn most_link_faults_target_hosts_that_communicate() {
    let mut sim = Sim::new(0);
    create_pair(&mut sim);
    for number in 0..30 {
        add_idle_host(&mut sim, &format!("idle-{number}"));
    }
    sim.run_with_faults(100 * SECOND, &Faults::only([Fault::Reset]));
    let trace = sim.trace();
    let resets = || trace.lines().filter(|line| line.contains("reset between"));
    assert!(resets().filter(|line| !line.contains("idle")).count() * 2 > resets().count());
}

#[test]
fn isolation_partitions_one_host_from_all_others() {
    let mut sim = Sim::new(0);
    for name in ["a", "b", "c"] {
        add_idle_host(&mut sim, name);
    }
    sim.run_with_faults(3 * SECOND, &Faults::only([Fault::Isolate]));
    let trace = sim.trace();
    let group = get_word_after(&trace, "partition of ");
    assert!(["[a]", "[b]", "[c]"].contains(&group), "{trace}");
    assert!(trace.contains(&format!("repair of the partition of {group}")), "{trace}");
}

#[test]
fn single_host_gets_only_faults_that_need_no_peer() {
    for seed in 0..8 {
        let mut sim = Sim::new(seed);
        add_idle_host(&mut sim, "single");
        let faults =
            Faults::only([Fault::FailLookUps, Fault::Reset, Fault::Crash]).exclude_host("single");
        sim.run_with_faults(10 * SECOND, &faults);
        assert!(sim.trace().contains("DNS failure"), "{}", sim.trace());
    }
}

#[test]
fn explicit_dns_failure_is_not_repaired_by_random_faults() {
    let mut sim = Sim::new(0);
    add_server(&mut sim, create_echo_service());
    sim.fail_look_ups("server");
    sim.run_with_faults(10 * SECOND, &Faults::only([Fault::FailLookUps]));
    assert_eq!(sim.connect("server:7").unwrap_err().kind(), ErrorKind::Other);
}

#[test]
fn fault_point_fires_only_during_random_faults_and_not_on_excluded_hosts() {
    let outcomes = collect_outcomes(20, |sim| {
        let hosts = ["faulty", "excluded"].map(|name| {
            sim.host(name, |el| {
                el.create_time_event(MILLISECOND, |_, fire_count, _| {
                    *fire_count += u32::from(should_inject_fault("drop"));
                    Rearm::Every(10 * MILLISECOND)
                });
                Ok(0)
            })
        });
        let take_counts =
            |sim: &mut Sim| hosts.map(|host| sim.with(host, |_, count| std::mem::take(count)));
        sim.run_with_faults(SECOND, &Faults::all().except([Fault::FaultPoint]));
        assert_eq!(take_counts(sim), [0, 0]);
        sim.run_with_faults(
            5 * SECOND,
            &Faults::only([Fault::FaultPoint]).exclude_host("excluded"),
        );
        let [fire_count, excluded_count] = take_counts(sim);
        assert_eq!(excluded_count, 0);
        assert_eq!(
            sim.trace().matches("faulty injects the fault \"drop\"").count(),
            fire_count as usize
        );
        sim.run_for(SECOND);
        assert_eq!(take_counts(sim), [0, 0]);
        fire_count > 0
    });
    assert_eq!(outcomes, [false, true].into());
}

#[test]
fn explicit_fault_point_fires_in_callbacks_and_jobs_but_not_outside_hosts() {
    let mut sim = Sim::new(0);
    sim.set_fault_point("always", 1.0);
    let host = sim.host("host", |el| {
        el.spawn_blocking(
            || should_inject_fault("always"),
            |_, results: &mut Vec<bool>, result| {
                results.push(result.unwrap());
            },
        );
        Ok(vec![should_inject_fault("always"), should_inject_fault("other")])
    });
    sim.run_for(SECOND);
    assert_eq!(sim.with(host, |_, results| results.clone()), [true, false, true]);
    assert!(!should_inject_fault("always"));
}

#[test]
fn check_fails_unless_some_seed_reaches_each_required_state() {
    let run = |sim: &mut Sim| {
        let seed = sim.seed();
        sim.host("host", move |_| {
            require_reachable("seed 5", seed == 5);
            Ok(())
        });
    };
    check(6, run);
    assert_fails_with(&["none of the 5 seeds reaches", "seed 5"], || check(5, run));
    assert_fails_with(&["[\"dead code\"]"], || check(1, |sim| sim.require_reachable("dead code")));
}
