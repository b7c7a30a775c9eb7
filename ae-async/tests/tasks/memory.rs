//! The allocations of tasks and streams.

use allocation_counter::measure;

use crate::support::*;

#[test]
fn spawn_allocates_once_and_wake_and_timeout_do_not_allocate() {
    let mut el = create_loop();
    let mut run_round = || {
        for _ in 0..100 {
            el.spawn(|_| async {
                for _ in 0..10 {
                    timeout(HOUR, yield_now()).await.unwrap();
                }
            });
        }
        for _ in 0..12 {
            run_iteration(&mut el, &mut ());
        }
    };
    run_round();
    let count = measure(run_round).count_total;
    assert!((100..120).contains(&count), "{count} allocations for 100 tasks");
}

#[test]
fn memory_is_freed_after_burst_of_tasks() {
    let mut el = create_loop();
    el.spawn(|_| pending::<()>());
    let allocations = measure(|| {
        for _ in 0..100_000 {
            el.spawn(|_| yield_now());
        }
        for _ in 0..3 {
            run_iteration(&mut el, &mut ());
        }
    });
    assert!(allocations.bytes_current < 10_000, "{allocations:?}");
}

#[test]
fn closed_streams_leak_no_memory() {
    let mut el = EventLoop::unbounded().unwrap();
    let mut run_connections = |connection_count: usize| {
        let test = async move {
            for index in 0..connection_count {
                let (mut client, mut server) = create_stream_pair().await?;
                client.write_all(b"hello\n").await?;
                read_line(&mut server).await?;
                if index % 2 == 0 {
                    client.abort();
                } else {
                    drop(client);
                }
                _ = read_to_end(server).await;
            }
            io::Result::Ok(())
        };
        el.block_on(&mut (), |_| test).unwrap().unwrap();
        while el.counters().open > 0 || el.metrics().timers > 0 {
            el.process_events(&mut (), Flags::FULL_TURN).unwrap();
        }
    };
    run_connections(20);
    let allocations = measure(|| run_connections(500));
    assert!(allocations.bytes_current < 2000, "{allocations:?}");
}

#[test]
fn small_remainder_does_not_retain_buffer_of_long_line() {
    run_in_simulation(|_| async {
        let (mut client, mut server) = create_stream_pair().await?;
        client.write_all(&[&[b'x'; 200_000][..], b"\nnext"].concat()).await?;
        sleep(SECOND).await;
        assert_eq!(read_line(&mut server).await?.len(), 200_001);
        let (reader, _writer) = server.split();
        let allocations = measure(|| drop(reader));
        assert!(allocations.bytes_current > -10_000, "{allocations:?}");
        Ok(())
    });
}
