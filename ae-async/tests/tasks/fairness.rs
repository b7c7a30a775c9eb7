//! No task or future starves the loop, or the other tasks and futures.

use crate::support::*;

#[test]
fn no_task_starves_timers_or_other_tasks() {
    type CreateBusyFuture = fn() -> std::pin::Pin<Box<dyn Future<Output = ()>>>;
    fn spawn_recursively() {
        spawn(async { spawn_recursively() });
    }
    let busy_futures: [CreateBusyFuture; 6] = [
        || {
            Box::pin(poll_fn(|cx| {
                cx.waker().wake_by_ref();
                Poll::Pending
            }))
        },
        || {
            Box::pin(async {
                loop {
                    yield_now().await
                }
            })
        },
        || {
            Box::pin(async {
                loop {
                    sleep(Duration::ZERO).await
                }
            })
        },
        || {
            Box::pin(async {
                loop {
                    _ = timeout(Duration::ZERO, pending::<()>()).await
                }
            })
        },
        || {
            Box::pin(async {
                loop {
                    _ = ae_async::connect("no address").await
                }
            })
        },
        || Box::pin(async { spawn_recursively() }),
    ];
    for create_busy_future in busy_futures {
        let mut el = create_loop::<u32>();
        let mut round_count = 0;
        el.spawn(|_| create_busy_future());
        el.spawn(|task| async move {
            loop {
                task.with(|_, round_count| *round_count += 1);
                yield_now().await;
            }
        });
        for _ in 0..10 {
            run_iteration(&mut el, &mut round_count);
        }
        assert_eq!(round_count, 10);
    }
}

#[test]
fn future_that_is_always_ready_does_not_starve_its_sibling() {
    let always_ready = async {
        loop {
            sleep(Duration::ZERO).await;
        }
    };
    let sibling = async {
        sleep(Duration::ZERO).await;
        "completed"
    };
    assert_eq!(block_on(or(always_ready, sibling)), "completed");

    let always_yielding = async {
        loop {
            yield_now().await;
        }
    };
    assert!(block_on(timeout(Duration::ZERO, always_yielding)).is_err());
}

#[test]
fn iteration_polls_woken_tasks_and_at_most_128_more() {
    fn spawn_next(task: Task<u32>) {
        task.with(|_, poll_count| *poll_count += 1);
        spawn(async move { spawn_next(task) });
    }
    let mut el = create_loop::<u32>();
    let mut poll_count = 0;
    for _ in 0..3 {
        el.spawn(|task| async move { spawn_next(task) });
    }
    run_iteration(&mut el, &mut poll_count);
    assert_eq!(poll_count, 3 + 128);
}

#[test]
fn stream_that_is_always_ready_yields_to_loop() {
    let mut el = create_loop::<u32>();
    let mut read_count = 0;
    el.spawn(|task| async move {
        let (_, mut server) = create_stream_pair().await.unwrap();
        while server.read(&mut [0]).await.is_ok() {
            task.with(|_, read_count| *read_count += 1);
        }
    });
    while read_count < 10_000 {
        let initial_count = read_count;
        run_iteration(&mut el, &mut read_count);
        assert!(read_count - initial_count <= 1024);
    }
}

#[test]
fn race_of_ready_futures_yields_to_loop() {
    let mut el = create_loop();
    let count = Rc::new(Cell::new(0));
    let shared_count = count.clone();
    el.spawn(|_| async move {
        while shared_count.replace(shared_count.get() + 1) < 1_000_000 {
            or(sleep(Duration::ZERO), sleep(Duration::ZERO)).await;
        }
    });
    run_iteration(&mut el, &mut ());
    assert!((1000..20_000).contains(&count.get()), "{count:?}");
}
