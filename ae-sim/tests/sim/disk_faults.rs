//! I/O errors, failed syncs, a full disk and a slow disk.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use crate::disk::{add_host_with_disk, sync_path};
use crate::support::*;

fn get_errno<T>(result: io::Result<T>) -> Option<i32> {
    result.err()?.raw_os_error()
}

#[test]
fn io_errors_fail_reads_writes_and_directory_changes_without_effect() {
    let mut sim = Sim::new(0);
    let (host, directory) = add_host_with_disk(&mut sim);
    let path = directory.join("log");
    fs::write(&path, "1").unwrap();
    let file = File::options().read(true).write(true).open(&path).unwrap();
    sim.fail_disk("db", 1.0);
    sim.with(host, |_, _| {
        assert_eq!(get_errno(file.read_at(&mut [0], 0)), Some(libc::EIO));
        assert_eq!(get_errno(file.write_at(b"2", 0)), Some(libc::EIO));
        assert_eq!(get_errno(fs::remove_file(&path)), Some(libc::EIO));
    });
    sim.repair_disk("db");
    assert_eq!(sim.with(host, |_, _| fs::read_to_string(&path)).unwrap(), "1");
    assert!(sim.trace().contains("db fails to write \"log\" with EIO"));
}

#[test]
fn sync_that_is_retried_after_a_failure_does_not_save_the_data() {
    for is_rewritten in [false, true] {
        let outcomes = collect_outcomes(30, |sim| {
            let (host, directory) = add_host_with_disk(sim);
            let path = directory.join("log");
            fs::write(&path, "1").unwrap();
            let file = File::options().write(true).open(&path).unwrap();
            sim.fail_syncs("db");
            sim.with(host, |_, _| {
                file.write_all_at(b"2", 0).unwrap();
                assert_eq!(get_errno(file.sync_all()), Some(libc::EIO));
            });
            sim.repair_disk("db");
            sim.with(host, |_, _| {
                if is_rewritten {
                    file.write_all_at(b"2", 0).unwrap();
                }
                file.sync_all().unwrap();
                assert_eq!(fs::read_to_string(&path).unwrap(), "2");
            });
            sim.crash("db");
            fs::read_to_string(&path).unwrap()
        });
        assert_eq!(String::from_iter(outcomes), if is_rewritten { "2" } else { "12" });
    }
}

#[test]
fn full_disk_allows_overwrites_and_a_short_append() {
    let mut sim = Sim::new(0);
    let (host, directory) = add_host_with_disk(&mut sim);
    let file = File::create(directory.join("log")).unwrap();
    file.write_all_at(&[0; 4000], 0).unwrap();
    sim.fill_disk("db");
    sim.with(host, |_, _| {
        assert_eq!(file.write_at(&[1; 100], 0).unwrap(), 100);
        assert_eq!(file.write_at(&[1; 100], 4000).unwrap(), 96);
        assert_eq!(get_errno(file.write_at(&[1; 4], 4096)), Some(libc::ENOSPC));
        assert_eq!(get_errno(File::create(directory.join("new"))), Some(libc::ENOSPC));
        fs::remove_file(directory.join("log")).unwrap();
    });
}

#[test]
fn slow_sync_delays_replies_from_a_callback_but_not_beside_a_job() {
    for (is_job, expected_seconds) in [(false, 10), (true, 0)] {
        let mut sim = Sim::new(0);
        let directory = sim.create_disk("server");
        let service = Service::new(move |el, _: &mut EventLog, conn, input| {
            let directory = directory.clone();
            if is_job {
                el.spawn_blocking(move || sync_path(&directory), |_, _, _| {});
            } else {
                sync_path(&directory).unwrap();
            }
            el.send(conn, input);
            input.len()
        });
        add_server(&mut sim, service);
        sim.set_disk_latency("server", 10 * SECOND..=10 * SECOND);
        let mut client = sim.connect("server:7").unwrap();
        client.write_all(b"?").unwrap();
        client.read_exact(&mut [0]).unwrap();
        assert_eq!(sim.elapsed().as_secs(), expected_seconds);
    }
}

#[test]
fn process_that_fails_after_a_disk_error_is_restarted_until_it_starts() {
    let mut sim = Sim::new(0);
    let directory = sim.create_disk("db");
    sim.fail_syncs("db");
    let host = sim.host("db", move |_| sync_path(&directory));
    sim.run_for(5 * SECOND / 2);
    assert!(!sim.is_running("db"));
    assert_eq!(sim.trace().matches("db exits after a disk error").count(), 3);
    sim.repair_disk("db");
    sim.run_for(SECOND);
    assert!(sim.is_running("db"));
    sim.with(host, |el, ()| el.call_after(SECOND, |_, ()| panic!("unrelated")));
    assert_fails_with(&["\"db\" panicked: unrelated"], || sim.run_for(HOUR));
}

#[test]
fn random_faults_include_every_disk_fault_and_repair_it() {
    let traces = collect_outcomes(10, |sim| {
        let (host, directory) = add_host_with_disk(sim);
        sim.run_with_faults(30 * SECOND, &Faults::all());
        sim.with(host, |_, _| {
            fs::write(directory.join("log"), "1").and_then(|()| sync_path(&directory))
        })
        .unwrap();
        sim.trace()
    });
    let traces = String::from_iter(traces);
    for expected in ["I/O errors", "failing syncs", "full disk", "disk latency"] {
        assert!(traces.contains(expected), "{expected}");
    }
}
