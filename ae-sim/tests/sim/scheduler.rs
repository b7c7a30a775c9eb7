//! Wake-up latency, and the order and overlap of jobs.

use std::sync::{Arc, Mutex};

use crate::support::*;

#[test]
fn timers_that_are_close_together_may_or_may_not_share_an_iteration() {
    let outcomes = collect_outcomes(50, |sim| {
        let host = sim.host("host", |el| {
            for delay in [MILLISECOND, MILLISECOND + 50 * MICROSECOND] {
                let deadline = el.now() + delay;
                el.call_after(delay, move |el, times: &mut Vec<_>| {
                    assert!(el.now() >= deadline);
                    times.push(el.now());
                });
            }
            Ok(Vec::new())
        });
        sim.run_for(SECOND);
        sim.with(host, |_, times| times[0] == times[1])
    });
    assert_eq!(outcomes, [false, true].into());
}

#[test]
fn jobs_start_only_in_orders_that_the_pool_can_produce() {
    let orders = collect_outcomes(200, |sim| {
        let order = Arc::new(Mutex::new(Vec::new()));
        let host = add_idle_host(sim, "host");
        sim.with(host, |el, _| {
            el.set_job_threads(2);
            for index in 0..4 {
                let order = Arc::clone(&order);
                el.spawn_blocking(move || order.lock().unwrap().push(index), |_, _, _| {});
            }
        });
        sim.run_for(SECOND);
        order.lock().unwrap().clone()
    });
    // Job `index` gets a thread only after `index - 1` others have finished. That leaves 2 * 2 * 2 orders.
    for order in &orders {
        assert!(
            order.iter().enumerate().all(|(position, &index)| index <= position + 1),
            "{order:?}"
        );
    }
    assert_eq!(orders.len(), 8);
}

#[cfg(has_hooks)]
mod blocking {
    use std::sync::atomic::{AtomicU32, Ordering};
    use std::sync::mpsc;
    use std::thread;
    use std::time::Instant;

    use super::*;

    /// Runs `job` twice at once, and returns the value that they have shared.
    fn run_two_jobs<T: Default + Send + Sync + 'static>(sim: &mut Sim, job: fn(&T)) -> Arc<T> {
        let value = Arc::new(T::default());
        let host = sim.host("host", |_| Ok(0));
        sim.with(host, |el, _| {
            for value in [Arc::clone(&value), Arc::clone(&value)] {
                el.spawn_blocking(
                    move || job(&value),
                    |_, count, result| *count += result.map_or(0, |()| 1),
                );
            }
        });
        sim.run_until(host, |&completed_count| completed_count == 2);
        value
    }

    #[test]
    fn overlapping_jobs_can_lose_an_update() {
        let outcomes = collect_outcomes(30, |sim| {
            let increment = |counter: &AtomicU32| {
                let value = counter.load(Ordering::SeqCst);
                thread::sleep(MILLISECOND);
                counter.store(value + 1, Ordering::SeqCst);
            };
            run_two_jobs(sim, increment).load(Ordering::SeqCst)
        });
        assert_eq!(outcomes, [1, 2].into());
    }

    #[test]
    fn job_waits_for_a_mutex_that_a_suspended_job_holds() {
        let outcomes = collect_outcomes(30, |sim| {
            let increment = |counter: &Mutex<u32>| {
                let mut guard = counter.lock().unwrap();
                let value = *guard;
                thread::sleep(10 * MILLISECOND);
                *guard = value + 1;
            };
            *run_two_jobs(sim, increment).lock().unwrap()
        });
        assert_eq!(outcomes, [2].into());
    }

    #[test]
    fn job_waits_for_a_pthread_mutex_that_a_suspended_job_holds() {
        struct CMutex(std::cell::UnsafeCell<libc::pthread_mutex_t>);
        // SAFETY: a mutex is made to be shared.
        unsafe impl Sync for CMutex {}
        impl Default for CMutex {
            fn default() -> Self {
                Self(libc::PTHREAD_MUTEX_INITIALIZER.into())
            }
        }

        let mut sim = Sim::new(0);
        run_two_jobs(&mut sim, |mutex: &CMutex| {
            // SAFETY: the mutex is initialized, and does not move.
            assert_eq!(unsafe { libc::pthread_mutex_lock(mutex.0.get()) }, 0);
            thread::sleep(SECOND);
            // SAFETY: this thread holds it.
            assert_eq!(unsafe { libc::pthread_mutex_unlock(mutex.0.get()) }, 0);
        });
        assert_eq!(sim.elapsed().as_secs(), 2);
    }

    #[test]
    fn loop_that_blocks_on_a_job_is_stalled_until_the_job_responds() {
        let mut sim = Sim::new(0);
        let (client, conn, server) = create_pair(&mut sim);
        sim.with(server, |el, _| {
            let (sender, receiver) = mpsc::channel();
            let job = move || {
                thread::sleep(10 * SECOND);
                sender.send(())
            };
            el.spawn_blocking(job, |_, _, _| {});
            let start = Instant::now();
            assert!(receiver.recv_timeout(SECOND).is_err());
            assert_eq!(start.elapsed(), SECOND);
            receiver.recv().unwrap();
        });
        send_from(&mut sim, client, conn, "request");
        sim.run_until(client, |log| !log.reads.is_empty());
        assert_eq!(sim.elapsed().as_secs(), 11);
    }

    #[test]
    fn long_running_job_receives_from_its_loop_and_ends_with_its_process() {
        let mut sim = Sim::new(0);
        let sum = Arc::new(AtomicU32::new(0));
        let host_sum = Arc::clone(&sum);
        let host = sim.host("host", move |el| {
            let (sender, receiver) = mpsc::channel();
            let sum = Arc::clone(&host_sum);
            let job = move || {
                for value in receiver {
                    sum.fetch_add(value, Ordering::SeqCst);
                }
            };
            el.spawn_blocking(job, |_, _, _| {});
            Ok(sender)
        });
        for round in 1..=3 {
            sim.run_for(SECOND);
            sim.with(host, |_, sender| sender.send(10).unwrap());
            sim.run_for(SECOND);
            assert_eq!(sum.load(Ordering::SeqCst), round * 10);
            sim.restart("host");
        }
        sim.run_for(SECOND);
        drop(sim);
        assert_eq!(Arc::strong_count(&sum), 1);
    }

    #[test]
    fn stall_suspends_jobs_too() {
        let mut sim = Sim::new(0);
        let host = sim.host("host", |el| {
            let start = Instant::now();
            let job = move || {
                thread::sleep(SECOND);
                start.elapsed()
            };
            el.spawn_blocking(job, |_, elapsed, result| *elapsed = result.unwrap());
            Ok(Duration::ZERO)
        });
        sim.run_for(SECOND / 2);
        sim.stall("host", HOUR);
        sim.run_for(2 * HOUR);
        assert_eq!(sim.with(host, |_, elapsed| *elapsed), HOUR + SECOND / 2);
    }
}
