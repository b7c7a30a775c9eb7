//! Sleeps, timeouts and intervals.

use ae_async::{interval, now, sleep_until, timeout_at};

use crate::support::*;

#[test]
fn sleep_counts_from_its_creation_in_virtual_time() {
    block_on(async {
        let start = now();
        let long_sleep = sleep(2 * HOUR);
        sleep(HOUR).await;
        long_sleep.await;
        assert_eq!(now() - start, 2 * HOUR);
        sleep_until(start).await;
        assert!(timeout(HOUR, sleep(Duration::MAX)).await.is_err());
        assert!(timeout(Duration::MAX, sleep(HOUR)).await.is_ok());
        assert_eq!(now() - start, 4 * HOUR);
    });
}

#[test]
fn timeout_deletes_its_timer_and_prefers_ready_future() {
    let mut el = create_loop();
    el.block_on(&mut (), |task| async move {
        assert_eq!(timeout(Duration::ZERO, async { 7 }).await, Ok(7));
        assert_eq!(timeout(HOUR, sleep(SECOND)).await, Ok(()));
        assert_eq!(task.with(|el, _| el.metrics().timers), 0);
        let error = timeout_at(now() + SECOND, sleep(HOUR)).await.unwrap_err();
        assert_eq!(error.to_string(), "the timeout has expired");
        assert_eq!(io::Error::from(error).kind(), ErrorKind::TimedOut);
        assert_eq!(task.with(|el, _| el.metrics().timers), 0);
    })
    .unwrap();
}

#[test]
fn sleep_completes_after_reset_and_move_to_another_task() {
    block_on(async {
        let start = now();
        let mut pending_sleep = sleep(HOUR);
        assert!(poll_once(&mut pending_sleep).await.is_none());
        pending_sleep.reset(start + SECOND);
        assert!(poll_once(&mut pending_sleep).await.is_none());
        spawn(pending_sleep).await.unwrap();
        assert_eq!(now() - start, SECOND);
    });
}

#[test]
fn interval_keeps_its_phase_and_skips_missed_ticks() {
    block_on(async {
        let start = now();
        let mut ticker = interval(10 * SECOND);
        let mut tick_seconds = Vec::new();
        for busy_seconds in [3, 35, 0, 0] {
            ticker.tick().await;
            tick_seconds.push((now() - start).as_secs());
            sleep(busy_seconds * SECOND).await;
        }
        assert_eq!(tick_seconds, [10, 20, 55, 60]);
    });
    assert_panics("cannot be zero", || interval(Duration::ZERO));
}

#[test]
fn sleep_panics_outside_its_loop_and_its_timer_is_deleted() {
    let mut el = create_loop();
    let start_sleep = |_| async {
        let mut pending_sleep = sleep(HOUR);
        poll_once(&mut pending_sleep).await;
        Some(pending_sleep)
    };
    let pending_sleep = el.block_on(&mut (), start_sleep).unwrap().unwrap();
    assert_eq!(el.metrics().timers, 1);
    std::thread::spawn(|| assert_panics("its ae event loop", || block_on(pending_sleep)))
        .join()
        .unwrap();
    run_iteration(&mut el, &mut ());
    assert_eq!(el.metrics().timers, 0);
    assert_panics("its ae event loop", || futures_lite::future::block_on(sleep(HOUR)));
}

#[test]
fn sleep_wakes_waker_of_combinator() {
    use futures_util::stream::{FuturesUnordered, StreamExt};
    block_on(async {
        let start = now();
        let sleeps = FuturesUnordered::from_iter([sleep(SECOND), sleep(2 * SECOND)]);
        assert_eq!(timeout(HOUR, sleeps.count()).await, Ok(2));
        assert_eq!(now() - start, 2 * SECOND);
    });
}
