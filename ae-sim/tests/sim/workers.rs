//! `Workers` in a host.

use std::io::{BufRead, BufReader};

use ae_core::signal::SIGTERM;
use ae_net::{Workers, WorkersBuilder};

use crate::support::*;

/// Each worker replies to a line with its index and its count of lines.
fn start_workers(builder: WorkersBuilder) -> io::Result<Workers<u32>> {
    builder.listen(":7").start(3, |_, index| {
        let service = Service::new(move |el, line_count, conn, input| {
            let Some(line) = input.line() else { return 0 };
            *line_count += 1;
            el.send(conn, format!("{index} {line_count}\n"));
            line.len()
        });
        Ok((0, [service]))
    })
}

fn send_request(mut stream: &ae_sim::Stream) -> io::Result<String> {
    stream.write_all(b"?\n")?;
    let mut reply = String::new();
    BufReader::new(stream).read_line(&mut reply)?;
    Ok(reply)
}

#[test]
fn workers_share_connections_and_crash_together() {
    check(20, |sim| {
        sim.host("server", |_| start_workers(WorkersBuilder::new()));
        for _ in 0..2 {
            let streams = [(); 3].map(|()| sim.connect("server:7").unwrap());
            let replies =
                BTreeSet::from_iter(streams.iter().map(|stream| send_request(stream).unwrap()));
            assert_eq!(replies, ["0 1\n", "1 1\n", "2 1\n"].map(String::from).into());
            sim.restart("server");
            for stream in &streams {
                assert_eq!(send_request(stream).unwrap_err().kind(), ErrorKind::ConnectionReset);
            }
        }
    });
}

#[test]
fn messages_between_workers_take_time_and_race() {
    let orders = collect_outcomes(30, |sim| {
        let host = sim.host("server", |_| Ok((start_workers(WorkersBuilder::new())?, Vec::new())));
        sim.run_for(SECOND);
        sim.with(host, |el, (workers, _)| {
            for (index, worker) in workers.handles().enumerate() {
                let main_loop = el.handle();
                let send_time = el.now();
                let reply = move |el: &mut EventLoop<u32>, _: &mut u32| {
                    assert!(el.now() > send_time);
                    main_loop.post(move |_, (_, order)| order.push(index)).ok().unwrap();
                };
                worker.post(reply).ok().unwrap();
            }
        });
        sim.run_until(host, |(_, order)| order.len() == 3);
        sim.with(host, |_, (_, order)| order.clone())
    });
    assert_eq!(orders.len(), 6);
}

#[test]
fn connection_limit_applies_across_workers() {
    let mut sim = Sim::new(0);
    sim.host("server", |_| start_workers(WorkersBuilder::new().max_connections(1)));
    let first = sim.connect("server:7").unwrap();
    send_request(&first).unwrap();
    let second = sim.connect("server:7").unwrap();
    sim.set_wait_timeout(10 * SECOND);
    assert_eq!(send_request(&second).unwrap_err().kind(), ErrorKind::TimedOut);
    drop(first);
    assert_eq!(send_request(&second).unwrap(), "1 1\n");
}

#[test]
fn stop_in_a_callback_blocks_until_the_workers_have_exited() {
    check(20, |sim| {
        sim.host("server", |el| {
            el.watch_signal(SIGTERM, |el, workers: &mut Option<Workers<u32>>, _| {
                let workers = workers.take().unwrap();
                let handle = workers.handles().next().unwrap().clone();
                workers.stop(5 * SECOND).unwrap();
                assert!(handle.post(|_, _| {}).is_err());
                el.stop();
            })?;
            start_workers(WorkersBuilder::new()).map(Some)
        });
        let stream = sim.connect("server:7").unwrap();
        send_request(&stream).unwrap();
        sim.signal("server", SIGTERM);
        assert_eq!(io::read_to_string(stream).unwrap(), "");
        sim.run_for(10 * SECOND);
        assert!(!sim.is_running("server"));
        assert_eq!(sim.connect("server:7").unwrap_err().kind(), ErrorKind::ConnectionRefused);
    });
}

#[test]
fn workers_shut_down_when_the_main_loop_stops() {
    let mut sim = Sim::new(0);
    let host = sim.host("server", |_| start_workers(WorkersBuilder::new()));
    let stream = sim.connect("server:7").unwrap();
    send_request(&stream).unwrap();
    sim.with(host, |el, _| el.stop());
    assert_eq!(io::read_to_string(stream).unwrap(), "");
    sim.run_for(HOUR);
    assert!(!sim.is_running("server"));
    sim.restart("server");
    assert_eq!(send_request(&sim.connect("server:7").unwrap()).unwrap(), "0 1\n");
}

#[test]
fn failed_setup_and_panic_of_a_worker_fail_the_run() {
    assert_fails_with(&["\"server\" failed: no configuration"], || {
        Sim::new(0).host("server", |_| {
            Workers::<()>::start(":7", 2, |_, index| match index {
                0 => Ok(((), Service::new(|_, _, _, _| 0))),
                _ => Err(io::Error::other("no configuration")),
            })
        })
    });
    let mut sim = Sim::new(0);
    let host = sim.host("server", |_| start_workers(WorkersBuilder::new()));
    sim.with(host, |_, workers| {
        workers.handles().next().unwrap().post(|_, _| panic!("in a worker")).is_ok()
    });
    assert_fails_with(&["\"server\" panicked: in a worker"], || sim.run_for(SECOND));
}

#[test]
fn workers_serve_again_after_random_faults() {
    check(30, |sim| {
        sim.host("server", |_| start_workers(WorkersBuilder::new()));
        sim.host("client", |el| {
            el.create_time_event(MILLISECOND, |el, _, _| {
                let service = create_sink_service().idle_timeout(SECOND);
                if let Ok(conn) = el.connect("10.0.0.1:7", SECOND, &service) {
                    el.send(conn, "?\n");
                }
                Rearm::Every(20 * MILLISECOND)
            });
            Ok(EventLog::default())
        });
        sim.run_with_faults(5 * SECOND, &Faults::all().every(100 * MILLISECOND));
        assert!(send_request(&sim.connect("server:7").unwrap()).unwrap().ends_with('\n'));
    });
}
