//! Destructors, panics, jobs and thread-locals when a process ends.

use std::fs::File;
use std::io::BufWriter;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex};

use crate::disk::add_host_with_disk;
use crate::support::*;

/// Its drop waits until a job has set the flag.
struct JobWaiter(Arc<(Mutex<bool>, Condvar)>);

impl Drop for JobWaiter {
    fn drop(&mut self) {
        let (is_done, condvar) = &*self.0;
        drop(condvar.wait_while(is_done.lock().unwrap(), |is_done| !*is_done));
    }
}

#[test]
fn destructor_can_wait_for_a_job_after_a_crash_and_at_the_end_of_the_run() {
    for seed in 0..10 {
        let mut sim = Sim::new(seed);
        let finished_count = Arc::new(Mutex::new(0));
        let host_count = Arc::clone(&finished_count);
        sim.host("host", move |el| {
            let flag = Arc::new((Mutex::new(false), Condvar::new()));
            let job_flag = Arc::clone(&flag);
            let finished_count = Arc::clone(&host_count);
            let job = move || {
                std::thread::sleep(SECOND);
                *finished_count.lock().unwrap() += 1;
                *job_flag.0.lock().unwrap() = true;
                job_flag.1.notify_all();
            };
            el.spawn_blocking(job, |_, _, _| {});
            Ok(JobWaiter(flag))
        });
        sim.restart("host");
        drop(sim);
        assert_eq!(*finished_count.lock().unwrap(), 2);
    }
}

#[test]
fn thread_local_of_a_job_does_not_survive_a_restart() {
    thread_local!(static JOB_COUNT: Cell<u32> = const { Cell::new(0) });
    let mut sim = Sim::new(0);
    let host = sim.host("host", |el| {
        el.spawn_blocking(|| JOB_COUNT.replace(1), |_, count, result| *count = result.ok());
        Ok(None)
    });
    for _ in 0..2 {
        sim.run_for(SECOND);
        assert_eq!(sim.with(host, |_, count| *count), Some(0));
        sim.restart("host");
    }
}

#[test]
fn panic_is_reported_although_the_host_crashes_while_it_unwinds() {
    let mut sim = Sim::new(0);
    let (host, directory) = add_host_with_disk(&mut sim);
    let mut writer = BufWriter::new(File::create(directory.join("log")).unwrap());
    sim.with(host, |el, _| {
        el.call_after(SECOND, move |_, _| {
            writer.write_all(b"buffered").unwrap();
            panic!("broken invariant");
        })
    });
    sim.crash_after_disk_calls("db", 0);
    assert_fails_with(&["panicked: broken invariant"], || sim.run_for(HOUR));
    assert!(sim.trace().contains("crashes in a disk call"));
}

#[test]
fn start_function_can_block_on_jobs_that_need_each_other() {
    let mut sim = Sim::new(0);
    let host = sim.host("host", |el| {
        let (first_sender, first_receiver) = std::sync::mpsc::channel();
        let (second_sender, second_receiver) = std::sync::mpsc::channel();
        el.spawn_blocking(move || second_sender.send(first_receiver.recv().unwrap()), |_, _, _| {});
        el.spawn_blocking(move || first_sender.send(7), |_, _, _| {});
        Ok(second_receiver.recv().unwrap())
    });
    assert_eq!(sim.with(host, |_, value| *value), 7);
}

#[test]
fn file_lock_waits_for_a_suspended_job() {
    let mut sim = Sim::new(0);
    let (host, directory) = add_host_with_disk(&mut sim);
    let is_locked = Arc::new(AtomicBool::new(false));
    sim.with(host, |el, _| {
        for _ in 0..2 {
            let path = directory.join("lock");
            let is_locked = Arc::clone(&is_locked);
            let job = move || {
                let file = File::create(path).unwrap();
                file.lock().unwrap();
                assert!(!is_locked.swap(true, Ordering::SeqCst));
                std::thread::sleep(SECOND);
                is_locked.store(false, Ordering::SeqCst);
            };
            el.spawn_blocking(job, |_, log, result| {
                log.reads.push(vec![result.map(|()| 1).unwrap()])
            });
        }
    });
    sim.run_until(host, |log| log.reads.len() == 2);
    assert_eq!(sim.elapsed().as_secs(), 2);
}

#[test]
fn destructor_that_unwraps_a_write_does_not_abort_a_crashed_process() {
    struct SyncOnDrop(File);
    impl Drop for SyncOnDrop {
        fn drop(&mut self) {
            self.0.write_all(b"late").unwrap();
            self.0.sync_all().unwrap();
        }
    }

    let mut sim = Sim::new(0);
    let (host, directory) = add_host_with_disk(&mut sim);
    let file = File::create(directory.join("log")).unwrap();
    sim.with(host, |el, _| {
        el.call_after(SECOND, move |_, _| SyncOnDrop(file).0.write_all(b"early").unwrap())
    });
    sim.crash_after_disk_calls("db", 0);
    sim.run_for(HOUR);
    assert!(!sim.is_running("db"));
    assert_eq!(std::fs::read(directory.join("log")).unwrap(), b"");
}

#[test]
fn retry_loop_in_a_callback_ends_with_its_fault_or_its_process() {
    check(40, |sim| {
        let path = sim.create_disk("db").join("log");
        let host = sim.host("db", move |el| {
            let path = path.clone();
            el.create_time_event(SECOND, move |_, write_count, _| {
                while File::create(&path).and_then(|file| file.sync_all()).is_err() {
                    std::thread::sleep(100 * MILLISECOND);
                }
                *write_count += 1;
                Rearm::Every(100 * MILLISECOND)
            });
            Ok(0)
        });
        sim.run_with_faults(
            10 * SECOND,
            &Faults::only([Fault::Crash, Fault::SyncFailure, Fault::DiskError]),
        );
        let write_count = sim.with(host, |_, write_count| *write_count);
        sim.run_until(host, |&count| count > write_count);
    });
}

#[test]
fn panic_long_after_a_disk_error_fails_the_run() {
    let mut sim = Sim::new(0);
    let (host, directory) = add_host_with_disk(&mut sim);
    sim.fill_disk("db");
    sim.with(host, |el, _| {
        File::create(directory.join("log")).unwrap_err();
        el.call_after(100 * SECOND, |_, _| panic!("unrelated"));
    });
    assert_fails_with(&["panicked: unrelated"], || sim.run_for(HOUR));
}
