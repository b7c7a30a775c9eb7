//! A host is an ordinary loop.

use crate::support::*;

#[test]
fn timers_of_all_hosts_fire_exactly_on_one_clock() {
    let mut sim = create_sim_without_latency(0);
    let start_ticker = |el: &mut EventLoop<Vec<u64>>| {
        el.create_time_event(HOUR, |el, times, _| {
            times.push(el.now().as_nanos());
            Rearm::Every(HOUR)
        });
        Ok(Vec::new())
    };
    let first = sim.host("first", start_ticker);
    sim.run_for(HOUR / 2);
    let second = sim.host("second", start_ticker);
    sim.run_for(HOUR + HOUR / 2);
    let to_half_hours =
        |times: &mut Vec<u64>| times.iter().map(|&time| time as f64 / 1800e9).collect::<Vec<_>>();
    assert_eq!(
        [first, second].map(|host| sim.with(host, |_, times| to_half_hours(times))),
        [vec![2.0, 4.0], vec![3.0]]
    );
}

#[test]
fn hooks_and_callbacks_run_in_the_order_of_a_real_loop() {
    fn start(el: &mut EventLoop<String>) -> io::Result<String> {
        el.set_before_sleep(|_, log| log.push('b'));
        el.set_after_sleep(|_, log| log.push('a'));
        el.defer(|_, log| log.push('d'));
        el.stop();
        el.call_after(MILLISECOND, |el, log| {
            log.push('t');
            el.handle().post(|_, log: &mut String| log.push('p')).unwrap();
            el.handle().stop();
        });
        Ok(String::new())
    }
    let mut el = EventLoop::unbounded().unwrap();
    el.use_virtual_time(ae_core::Advance::WhenIdle);
    let mut real = start(&mut el).unwrap();
    let mut sim = Sim::new(0);
    el.run(&mut real).unwrap();
    let host = sim.host("host", start);
    sim.run_for(SECOND);
    assert_eq!(sim.with(host, |_, log| log.clone()), real);
    assert_eq!((real.as_str(), sim.is_running("host")), ("bdatbap", false));
}

#[test]
fn final_output_is_sent_before_a_host_exits() {
    check(50, |sim| {
        let (client, conn, server) = create_pair(sim);
        sim.with(client, |el, _| {
            el.send(conn, generate_payload(4000));
            el.stop();
        });
        sim.run_for(SECOND);
        assert!(get_received(sim, server) == generate_payload(4000) && !sim.is_running("client"));
    });
}

fn get_job_order(seed: u64, threads: usize) -> Vec<u8> {
    let mut sim = Sim::new(seed);
    let host = sim.host("host", move |el| {
        el.set_job_threads(threads);
        for number in 0..5 {
            el.spawn_blocking(
                move || number,
                |_, done: &mut Vec<u8>, result| done.push(result.unwrap()),
            );
        }
        Ok(Vec::new())
    });
    sim.run_until(host, |done| done.len() == 5);
    sim.with(host, |_, done| done.clone())
}

#[test]
fn jobs_complete_in_any_order_unless_there_is_one_thread() {
    assert!((0..20).map(|seed| get_job_order(seed, 8)).collect::<BTreeSet<_>>().len() > 10);
    assert!((0..20).all(|seed| get_job_order(seed, 1) == [0, 1, 2, 3, 4]));
}

#[test]
fn exit_finishes_queued_jobs_and_a_crash_does_not() {
    for is_crash in [false, true] {
        let mut sim = Sim::new(0);
        let (sender, receiver) = std::sync::mpsc::channel();
        let host = add_idle_host(&mut sim, "host");
        sim.with(host, |el, _| {
            el.set_job_threads(1);
            el.spawn_blocking(|| {}, |_, _, _| unreachable!());
            el.spawn_blocking(move || sender.send(()), |_, _, _| unreachable!());
            el.stop();
        });
        if is_crash {
            sim.crash("host");
        }
        sim.run_for(SECOND);
        assert_eq!(receiver.try_recv().is_err(), is_crash);
    }
}

#[test]
fn post_from_the_test_wakes_its_host() {
    let mut sim = Sim::new(0);
    let host = sim.host("host", |_| Ok(0));
    let handle = sim.with(host, |el, _| el.handle());
    sim.run_for(SECOND);
    handle.post(|_, count| *count += 1).unwrap();
    sim.run_until(host, |&count| count == 1);
}

#[test]
fn captures_of_the_start_function_outlive_a_restart() {
    let mut sim = Sim::new(0);
    let start_count = Rc::new(Cell::new(0));
    let captured_count = start_count.clone();
    let host = sim.host("host", move |_| Ok(captured_count.replace(captured_count.get() + 1)));
    sim.restart("host");
    assert_eq!(sim.with(host, |_, start_count| *start_count), 1);
    drop(sim);
    assert_eq!(Rc::strong_count(&start_count), 1);
}

#[test]
fn long_chain_of_deferred_calls_does_not_fail_the_run() {
    fn step(el: &mut EventLoop<u32>, remaining_count: &mut u32) {
        *remaining_count -= 1;
        if *remaining_count > 0 {
            el.defer(step);
        }
    }
    let mut sim = Sim::new(0);
    let host = sim.host("host", |el| {
        el.defer(step);
        Ok(100_000)
    });
    sim.run_until(host, |&remaining_count| remaining_count == 0);
    assert!(sim.elapsed() < SECOND);
}

#[test]
fn real_file_is_polled_when_its_host_runs_an_iteration() {
    let mut sim = Sim::new(0);
    let (reader, mut writer) = io::pipe().unwrap();
    let host = sim.host("host", |_| Ok(false));
    writer.write_all(b"!").unwrap();
    sim.with(host, |el, _| {
        el.create_file_event(reader, ae_core::Mask::READABLE, |el, has_read, event| {
            *has_read = el.close_file(event.id)
        })
        .unwrap();
    });
    sim.run_until(host, |&has_read| has_read);
}

#[test]
fn post_from_another_host_takes_the_wake_latency() {
    let mut sim = Sim::new(0);
    sim.set_wake_latency(MILLISECOND..=MILLISECOND);
    let receiver = sim.host("receiver", |_| Ok(0));
    let handle = sim.with(receiver, |el, _| el.handle());
    let sender = add_idle_host(&mut sim, "sender");
    sim.with(sender, |el, _| {
        el.call_after(SECOND, move |_, _| handle.post(|el, at| *at = el.now().as_nanos()).unwrap())
    });
    sim.run_for(HOUR);
    assert_eq!(sim.with(receiver, |_, at| *at), 1_002_000_000);
}

#[test]
fn crash_may_fall_between_a_job_and_its_callback() {
    let did_job_run = |seed| {
        let mut sim = Sim::new(seed);
        let (sender, receiver) = std::sync::mpsc::channel();
        sim.set_job_time(HOUR..=HOUR);
        let host = add_idle_host(&mut sim, "host");
        sim.with(host, |el, _| {
            el.spawn_blocking(move || sender.send(()), |_, _, _| unreachable!())
        });
        sim.run_for(SECOND);
        sim.crash("host");
        receiver.try_recv().is_ok()
    };
    assert_eq!((0..20).map(did_job_run).collect::<BTreeSet<_>>().len(), 2);
}

#[test]
fn hosts_hold_no_real_fds() {
    ae_testkit::run_isolated_as(
        concat!(module_path!(), "::hosts_hold_no_real_fds"),
        "select",
        || {
            ae_testkit::set_fd_limit(64);
            let mut sim = Sim::new(0);
            let server = add_server(&mut sim, create_echo_service());
            for index in 0..2000 {
                let client = add_idle_host(&mut sim, &format!("client-{index}"));
                connect_from(&mut sim, client, "server:7");
            }
            sim.run_until(server, |log| log.opened_conns.len() == 2000);
        },
    );
}
