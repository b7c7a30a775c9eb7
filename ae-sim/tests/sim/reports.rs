//! Failures name their cause, and traces can be read.

use crate::support::*;

#[test]
fn invalid_names_and_numbers_are_reported() {
    type InvalidCall = fn(&mut Sim);
    let cases: [(&str, InvalidCall); 20] = [
        ("\"db\" has no disk", |sim| sim.fill_disk("db")),
        ("the group [db] is not partitioned", |sim| sim.repair_group(&["db"])),
        ("got NaN", |sim| sim.set_clock_drift("db", f64::NAN)),
        ("no simulated host is named \"bd\"; there are [db]", |sim| sim.partition("db", "bd")),
        ("no simulated host is named \"bd\"", |sim| sim.crash("bd")),
        ("no simulated host is named \"bd\"", |sim| {
            sim.run_with_faults(SECOND, &Faults::all().exclude_host("bd"))
        }),
        ("a host named \"DB\" already exists", |sim| _ = add_idle_host(sim, "DB")),
        ("the host \"db\" already has the address 10.0.0.1", |sim| {
            _ = add_idle_host(sim, "10.0.0.1")
        }),
        ("a host name such as \"db-1\", got \"my db\"", |sim| _ = add_idle_host(sim, "my db")),
        ("got \"\"", |sim| _ = add_idle_host(sim, "")),
        ("cannot have the address 127.0.0.1", |sim| _ = add_idle_host(sim, "127.0.0.1")),
        ("the host \"test\" has no program", |sim| sim.restart("test")),
        ("expected a probability from 0 to 1, got 30", |sim| {
            sim.set_packet_loss("db", "test", 30.0)
        }),
        ("the range 2s..=1s is empty", |sim| sim.set_delay(2 * SECOND..=SECOND)),
        ("can never end", |sim| sim.run_for(Duration::MAX)),
        ("got \"db.\"", |sim| _ = add_idle_host(sim, "db.")),
        ("a partition between db and db needs two hosts", |sim| sim.partition("db", "db")),
        ("there is no signal 0", |sim| sim.signal("db", 0)),
        ("use Sim::stall", |sim| sim.signal("db", libc::SIGSTOP)),
        ("belongs to another simulation", |sim| {
            sim.with(add_idle_host(&mut Sim::new(9), "db"), |_, _| {})
        }),
    ];
    for (part, invalid_call) in cases {
        let mut sim = Sim::new(9);
        add_idle_host(&mut sim, "db");
        assert_fails_with(&[part, "seed 9"], || invalid_call(&mut sim));
    }
    Sim::new(0).run_for(9 * 365 * 24 * HOUR);
    assert_fails_with(&["at least 1 seed"], || check(0, |_| {}));
}

#[test]
fn wait_that_cannot_end_is_reported() {
    let mut sim = Sim::new(0);
    let idle_host = add_idle_host(&mut sim, "idle");
    assert_fails_with(&["\"idle\" can never end"], || sim.run_until(idle_host, |_| false));
    let error = sim.listen(":80").unwrap().accept().unwrap_err();
    assert!(error.to_string().contains("accept can never end"), "{error}");

    sim.with(idle_host, |el, _| el.create_time_event(SECOND, |_, _, _| Rearm::Every(SECOND)));
    sim.set_wait_timeout(60 * SECOND);
    assert_fails_with(&["\"idle\" has not ended within 60s"], || {
        sim.run_until(idle_host, |_| false)
    });
    sim.crash("idle");
    assert_fails_with(&["\"idle\", which is not running,"], || sim.run_until(idle_host, |_| false));
}

#[test]
fn host_that_never_sleeps_or_nests_a_run_is_reported() {
    let mut sim = Sim::new(0);
    sim.host("busy", |el| {
        Ok(_ = el.create_time_event(SECOND, |_, _, _| Rearm::After(Duration::ZERO)))
    });
    assert_fails_with(&["\"busy\" never sleeps"], || sim.run_for(HOUR));
    assert_fails_with(&["\"nested\" failed", "wait in a simulated loop"], || {
        Sim::new(0).host("nested", |el| Ok(el.run(&mut ())?))
    });
}

#[test]
fn panic_or_failed_start_names_the_host_time_and_seed() {
    let mut sim = create_sim_without_latency(57);
    sim.host(
        "db",
        |el| Ok(_ = el.call_after(1500 * MILLISECOND, |_, ()| panic!("injected panic"))),
    );
    let message = assert_fails_with(&[], || sim.run_for(HOUR));
    assert_eq!(message, "at 1.500000s with seed 57, the host \"db\" panicked: injected panic");
    assert_fails_with(&["\"web\" failed", "listen on 192.0.2.1:80"], || {
        sim.host("web", |el| {
            el.listen("192.0.2.1:80", &create_echo_service()).map(|_| EventLog::default())
        })
    });
}

#[test]
fn check_stops_at_the_first_failing_seed_and_prints_a_replay_command() {
    let mut seeds = BTreeSet::new();
    let replay = "AE_SEED=23 cargo test -p ae-sim -- --exact reports::check_stops_at";
    assert_fails_with(
        &["seed 23 fails: injected failure", "server accepts #1 from client", replay],
        || {
            check(100, |sim| {
                create_pair(sim);
                seeds.insert(sim.seed());
                assert!(sim.seed() < 23, "injected failure");
            });
        },
    );
    assert_eq!(seeds, (0..=23).collect());
}

fn run_exchange(message: &str) -> Sim {
    let mut sim = create_sim_without_latency(0);
    sim.set_delay(MILLISECOND..=MILLISECOND);
    add_server(&mut sim, create_sink_service());
    let mut stream = sim.connect("server:7").unwrap();
    stream.write_all(message.as_bytes()).unwrap();
    sim.run_for(SECOND);
    drop(stream);
    sim.note(message);
    sim.run_for(SECOND);
    sim
}

#[test]
fn trace_has_a_line_for_each_event() {
    let expected = r#"
   0.000000s  server starts
   0.000000s  server listens on 0.0.0.0:7
   0.000000s  server listens on [::]:7
   0.000000s  test connects to server:7 as #1
   0.002000s  test sends "\n" to server on #1
   0.003000s  server accepts #1 from test
   0.003001s  server reads "\n" from test on #1
   1.002000s  test sends FIN to server on #1
   1.002000s  -- \n
   1.003000s  server reads EOF from test on #1
   1.003000s  server sends FIN to test on #1
"#;
    let mut sim = run_exchange("\n");
    assert_eq!(sim.trace(), expected[1..]);
    sim.keep_events(1);
    sim.note("last");
    assert_eq!(sim.trace().trim_start(), "(11 earlier events)\n   2.002000s  -- last\n");
}

#[test]
fn diagram_has_an_arrow_for_each_arrival_and_escapes_text() {
    let sim = run_exchange("<script>&");
    let svg = render_diagram(&sim);
    assert!(svg.contains("&lt;script&gt;&amp;") && !svg.contains("<script"));
    let arrivals = sim
        .trace()
        .lines()
        .filter(|line| line.contains(" reads ") || line.contains(" accepts "))
        .count();
    assert_eq!(svg.matches("class='arrow'").count(), arrivals);
    assert!(
        sim.write_diagram("/no/such/directory.svg")
            .unwrap_err()
            .to_string()
            .contains("/no/such/directory.svg")
    );
}

#[test]
fn trace_shows_datagrams_long_payloads_and_cancelled_connects() {
    let mut sim = Sim::new(0);
    let socket = sim.bind_udp(":53").unwrap();
    let client = add_idle_host(&mut sim, "client");
    socket.send_to(&[b'x'; 100], "test:53").unwrap();
    socket.receive().unwrap();
    socket.send_to(b"?", "client:9").unwrap();
    sim.partition("client", "test");
    let conn = connect_from(&mut sim, client, "test:7");
    sim.run_for(SECOND);
    sim.with(client, |el, _| el.abort(conn));
    sim.run_for(SECOND);
    let long = format!("test reads datagram #1 \"{}\"... (100 bytes) from", "x".repeat(48));
    for line in [
        &long,
        "client does not receive datagram #2 from test",
        "client cancels the connect to test",
    ] {
        assert!(sim.trace().contains(line), "{}", sim.trace());
    }
    assert_eq!(render_diagram(&sim).matches("class='arrow'").count(), 1);
}

#[test]
fn diagram_has_an_arrow_for_a_reset() {
    let mut sim = Sim::new(0);
    add_idle_host(&mut sim, "closed");
    sim.connect("closed:7").unwrap_err();
    let (trace, svg) = (sim.trace(), render_diagram(&sim));
    assert!(trace.contains("closed resets #1") && trace.contains("test loses #1"), "{trace}");
    assert_eq!(svg.matches("class='arrow'").count(), 1);
}

#[test]
fn diagram_has_a_column_for_each_host_and_repeats_the_names() {
    let mut sim = Sim::new(0);
    add_idle_host(&mut sim, "a");
    add_idle_host(&mut sim, "b");
    for _ in 0..39 {
        sim.note("n".repeat(100));
    }
    let svg = render_diagram(&sim);
    for part in [
        "width='926' height='900'",
        "<line class='lifeline' x1='390' y1='26' x2='390' y2='900'/>",
        "<text class='host' x='382' y='20'>b<",
        "<text class='local' x='402' y='64'>starts<",
        "<text class='host' x='122' y='840'>a<",
        "<text class='global' x='122' y='864'>n",
    ] {
        assert!(svg.contains(part), "no {part} in {svg}");
    }
}

fn render_diagram(sim: &Sim) -> String {
    let name = format!("{}-{:x}.svg", std::process::id(), sim.fingerprint());
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    sim.write_diagram(&path).unwrap();
    let svg = std::fs::read_to_string(&path).unwrap();
    std::fs::remove_file(path).unwrap();
    svg
}

#[test]
fn assertion_in_with_is_reported_as_the_tests_own() {
    let mut sim = Sim::new(0);
    let host = add_idle_host(&mut sim, "db");
    let message =
        assert_fails_with(&[], || sim.with(host, |_, log| assert_eq!(log.reads.len(), 1)));
    assert!(message.starts_with("assertion `left == right` failed"), "{message}");
    assert!(sim.is_running("db"));
}

#[test]
fn report_begins_with_faults_that_are_older_than_its_events() {
    let report = assert_fails_with(&[], || {
        check(1, |sim| {
            create_pair(sim);
            sim.partition("client", "server");
            for index in 0..20_000 {
                sim.note(index);
            }
            panic!("late failure");
        });
    });
    let expected = "seed 0 fails after these faults:\n   1.000000s  partition between client and server\n\nlate failure";
    assert!(report.starts_with(expected), "{report}");
}
