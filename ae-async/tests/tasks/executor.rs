//! Spawning, waking and cancelling tasks.

use std::sync::mpsc;

use crate::support::*;

#[test]
fn tasks_and_callbacks_start_each_other_and_share_state() {
    let mut el = create_loop::<Vec<&str>>();
    let mut log = Vec::new();
    el.call_after(SECOND, |el, log| {
        log.push("timer");
        el.spawn(|task| async move {
            let not_send = Rc::new("task");
            yield_now().await;
            task.with(|el, log| {
                log.push(*not_send);
                el.call_after(SECOND, |el, log| {
                    log.push("its timer");
                    el.stop();
                })
            });
        });
    });
    el.run(&mut log).unwrap();
    assert_eq!(log, ["timer", "task", "its timer"]);
}

#[test]
fn join_handle_returns_output_through_await_or_try_take() {
    let sum = block_on(async {
        let finished_task = spawn(async { 1 });
        let sleeping_task = spawn(async {
            sleep(HOUR).await;
            2
        });
        sleep(SECOND).await;
        assert!(finished_task.has_ended() && !sleeping_task.has_ended());
        finished_task.cancel();
        finished_task.await.unwrap() + sleeping_task.await.unwrap()
    });
    assert_eq!(sum, 3);

    let mut el = create_loop();
    let mut handle = el.spawn(|_| async { "done" });
    assert!(handle.try_take().is_none());
    run_iteration(&mut el, &mut ());
    drop(el);
    assert_eq!(handle.try_take().unwrap().unwrap(), "done");
    assert!(handle.try_take().is_none());
}

#[test]
fn cancelled_future_can_access_loop_in_its_drop() {
    let mut el = create_loop::<u32>();
    let mut drop_count = 0;
    let spawn_sleeper = |el: &mut EventLoop<u32>| {
        el.spawn(|task| {
            let guard = OnDrop(move || task.with(|_, drop_count| *drop_count += 1));
            async move {
                let _guard = guard;
                sleep(HOUR).await;
            }
        })
    };
    let mut waiting_task = spawn_sleeper(&mut el);
    let _uncancelled_task = spawn_sleeper(&mut el);
    run_iteration(&mut el, &mut drop_count);

    let unpolled_task = spawn_sleeper(&mut el);
    waiting_task.cancel();
    unpolled_task.cancel();
    drop(unpolled_task);
    run_iteration(&mut el, &mut drop_count);
    assert!(waiting_task.try_take().unwrap().unwrap_err().is_cancelled());
    assert_eq!((drop_count, el.metrics().timers), (2, 1));
    el.cancel_tasks(&mut drop_count);
    assert_eq!((drop_count, el.metrics().timers), (3, 0));
}

#[test]
fn task_can_cancel_itself() {
    block_on(async {
        let handle = Rc::new(std::cell::OnceCell::<ae_async::JoinHandle<()>>::new());
        let shared_handle = handle.clone();
        handle.get_or_init(|| {
            spawn(async move {
                shared_handle.get().unwrap().cancel();
                yield_now().await;
                unreachable!()
            })
        });
        sleep(SECOND).await;
        assert!(handle.get().unwrap().has_ended() && Rc::strong_count(&handle) == 1);
    });
}

#[test]
fn dropping_loop_drops_its_tasks() {
    let mut el = create_loop();
    let had_loop = Rc::new(Cell::new(None));
    let shared_had_loop = had_loop.clone();
    let mut handle = el.spawn(|task| async move {
        let _guard = OnDrop(|| shared_had_loop.set(Some(task.try_with(|_, ()| ()).is_ok())));
        sleep(HOUR).await;
    });
    run_iteration(&mut el, &mut ());
    drop(el);
    assert_eq!(had_loop.get(), Some(false));
    assert!(handle.try_take().unwrap().unwrap_err().is_cancelled());
}

#[test]
fn job_blocked_on_task_does_not_deadlock_loop_drop() {
    let mut el = create_loop();
    let (sender, receiver) = mpsc::channel::<()>();
    let (result_sender, result_receiver) = mpsc::channel();
    el.spawn_blocking(move || result_sender.send(receiver.recv()), |_, (), _| {});
    el.spawn(|_| async move {
        let _sender = sender;
        pending::<()>().await;
    });
    drop(el);
    assert!(result_receiver.try_recv().unwrap().is_err());
}

#[test]
fn stale_wakes_do_not_affect_later_tasks_or_loops() {
    let mut el = create_loop();
    let stale_waker = el.block_on(&mut (), |_| get_task_waker()).unwrap();
    stale_waker.wake_by_ref();
    let next_task = el.spawn(|_| sleep(HOUR));
    for _ in 0..3 {
        stale_waker.wake_by_ref();
        run_iteration(&mut el, &mut ());
    }
    assert!(!next_task.has_ended());
    drop(el);

    // The next loop reuses the dropped loop's index on this thread.
    let mut el = create_loop::<u32>();
    let mut poll_count = 0;
    el.spawn(|task| {
        poll_fn(move |_| {
            task.with(|_, poll_count| {
                *poll_count += 1;
                Poll::<()>::Pending
            })
        })
    });
    run_iteration(&mut el, &mut poll_count);
    stale_waker.wake_by_ref();
    std::thread::spawn(|| stale_waker.wake()).join().unwrap();
    run_iteration(&mut el, &mut poll_count);
    assert_eq!(poll_count, 1);
}

#[test]
fn wakes_from_threads_are_never_lost() {
    const ROUND_COUNT: u32 = 2000;
    let (request_sender, mut request_receiver) = tokio::sync::mpsc::channel(1);
    let (reply_sender, reply_receiver) = mpsc::channel();
    let thread = std::thread::spawn(move || {
        for round in 0..ROUND_COUNT {
            request_sender.blocking_send(round).unwrap();
            assert_eq!(reply_receiver.recv(), Ok(round));
        }
    });
    let round_count = ae_async::run(async move {
        let mut round_count = 0;
        while let Some(round) = request_receiver.recv().await {
            reply_sender.send(round).unwrap();
            round_count += 1;
        }
        round_count
    });
    thread.join().unwrap();
    assert_eq!(round_count, ROUND_COUNT);
}

#[test]
fn any_callback_can_wake_task() {
    type Callback = Box<dyn FnOnce()>;
    let schedulers: [fn(&mut EventLoop<()>, Callback); 3] = [
        |el, wake| _ = el.call_after(SECOND, |_, _| wake()),
        |el, wake| el.defer(|_, _| wake()),
        |el, wake| el.defer_to(ae_core::Stage::Output, |_, _| wake()),
    ];
    for schedule in schedulers {
        let result = create_loop().block_on(&mut (), |task| async move {
            let (sender, receiver) = tokio::sync::oneshot::channel();
            task.with(|el, _| schedule(el, Box::new(|| sender.send("woken").unwrap())));
            receiver.await
        });
        assert_eq!(result.unwrap(), Ok("woken"));
    }
}

#[test]
fn task_can_nest_iteration_or_another_loop() {
    let mut el = create_loop::<Vec<&str>>();
    let mut log = Vec::new();
    el.block_on(&mut log, |task| async move {
        let other_task = spawn(async move { task.with(|_, log| log.push("other task")) });
        task.with(|el, log| {
            el.defer(|_, log| log.push("nested iteration"));
            run_iteration(el, log);
        });
        let inner_result = block_on(async move {
            sleep(HOUR).await;
            task.try_with(|_, _| ())
        });
        assert!(inner_result.is_err());
        task.with(|_, log| log.push("after the inner loop"));
        other_task.await.unwrap();
    })
    .unwrap();
    assert_eq!(log, ["nested iteration", "after the inner loop", "other task"]);
}

#[test]
fn running_task_stays_valid_when_task_table_shrinks() {
    block_on(async {
        for _ in 0..2 {
            let tasks: Vec<_> = (0..10_000)
                .map(|index| {
                    spawn(async move {
                        sleep(if index == 5000 { HOUR } else { SECOND }).await;
                        get_task_waker().await
                    })
                })
                .collect();

            let mut stale_wakers = Vec::new();
            let mut running_task = None;
            for (index, task) in tasks.into_iter().enumerate() {
                if index == 5000 {
                    running_task = Some(task);
                } else {
                    stale_wakers.push(task.await.unwrap());
                }
            }

            yield_now().await;
            for waker in stale_wakers {
                waker.wake();
            }
            assert!(running_task.unwrap().await.is_ok());
        }
    });
}
