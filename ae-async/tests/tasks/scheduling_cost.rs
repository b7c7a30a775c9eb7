//! Futures that are pending, and tasks that have finished, cost nothing.

use std::pin::Pin;

use futures_lite::AsyncRead;

use crate::support::*;

async fn open_streams(count: usize) -> io::Result<(Vec<Stream>, Vec<Stream>)> {
    let listener = ae_async::listen("127.0.0.1:0")?;
    let mut clients = Vec::new();
    let mut servers = Vec::new();
    for _ in 0..count {
        clients.push(ae_async::connect(listener.address()).await?);
        servers.push(listener.accept().await?);
    }
    Ok((clients, servers))
}

/// Returns the index of the first stream whose read completes. It fails if the task spins.
async fn select_readable(streams: &mut [Stream]) -> usize {
    let mut poll_count = 0;
    poll_fn(|cx| {
        poll_count += 1;
        assert!(poll_count < 20, "the task is woken although all streams are idle");
        for (index, stream) in streams.iter_mut().enumerate() {
            if Pin::new(stream).poll_read(cx, &mut [0]).is_ready() {
                return Poll::Ready(index);
            }
        }
        Poll::Pending
    })
    .await
}

#[test]
fn select_over_1100_idle_streams_sleeps_until_last_is_readable() {
    run_on_host(&mut Sim::new(0), "host", |_| async {
        let (mut clients, mut servers) = open_streams(1100).await?;
        let mut last_client = clients.pop().unwrap();
        spawn(async move {
            sleep(SECOND).await;
            last_client.write_all(b"x").await
        });
        assert_eq!(select_readable(&mut servers).await, 1099);
        Ok(())
    });
}

#[test]
fn timeout_fires_around_select_over_as_many_streams_as_fairness_budget() {
    run_on_host(&mut Sim::new(0), "host", |_| async {
        let (_clients, mut servers) = open_streams(1024).await?;
        // A new poll starts with the whole budget.
        sleep(SECOND).await;
        let start = ae_async::now();
        assert!(timeout(SECOND, select_readable(&mut servers)).await.is_err());
        assert_eq!((ae_async::now() - start).as_secs(), 1);
        Ok(())
    });
}

/// Runs batches of 16 short tasks, and returns the number of allocations after a warm-up.
fn count_batch_allocations(el: &mut EventLoop<()>) -> u64 {
    let mut run_batches = || {
        for _ in 0..20 {
            for _ in 0..16 {
                el.spawn(|_| yield_now());
            }
            for _ in 0..3 {
                run_iteration(el, &mut ());
            }
        }
    };
    run_batches();
    allocation_counter::measure(run_batches).count_total
}

/// Shrinking the task table after every batch scans all of it, and reallocates its queues.
#[test]
fn batch_cost_is_unchanged_after_peak_whose_last_task_is_still_running() {
    let mut el = create_loop();
    let baseline_count = count_batch_allocations(&mut el);

    for _ in 0..100_000 {
        el.spawn(|_| yield_now());
    }
    el.spawn(|_| pending::<()>());
    for _ in 0..3 {
        run_iteration(&mut el, &mut ());
    }
    let count = count_batch_allocations(&mut el);
    assert!(count <= baseline_count, "{count} allocations, and {baseline_count} before the peak");
}
