//! The propagation of task panics, and the panics of calls in the wrong context.

use crate::support::*;

#[test]
fn panic_is_returned_by_join_handle() {
    let error =
        block_on(async { spawn(async { panic!("out of {}", "memory") }).await.unwrap_err() });
    assert_eq!(error.to_string(), "the task panicked: out of memory");
    assert!(!error.is_cancelled() && error.into_panic().is_some());
    assert_panics("in the main task", || block_on(async { panic!("in the main task") }));
}

#[test]
fn detached_task_panic_unwinds_from_loop_which_can_run_again() {
    let mut el = create_loop::<u32>();
    let mut count = 0;
    el.spawn(|_| async { panic!("first") });
    let handle = el.spawn(|_| async { panic!("second") });
    el.spawn(|_| async { OnDrop(|| panic!("in the output's drop")) });
    el.spawn(|task| async move {
        loop {
            task.with(|_, count| *count += 1);
            yield_now().await;
        }
    });
    assert_panics("first", || el.run(&mut count));
    assert_panics("in the output's drop", || el.run(&mut count));
    run_iteration(&mut el, &mut count);
    drop(handle);
    assert_panics("second", || el.run(&mut count));

    el.on_task_panic(|_, count, error| {
        if error.to_string().ends_with("third") {
            *count += 100;
        }
    });
    el.spawn(|_| async { panic!("third") });
    run_iteration(&mut el, &mut count);
    assert_eq!(count, 105);
}

#[test]
fn run_resumes_detached_task_panic_after_main_has_finished() {
    let has_finished = Rc::new(Cell::new(false));
    let shared_has_finished = has_finished.clone();
    assert_panics("detached", || {
        ae_async::run(async move {
            spawn(async { panic!("detached") });
            sleep(MILLISECOND).await;
            shared_has_finished.set(true);
        })
    });
    assert!(has_finished.get());
}

#[test]
fn call_in_invalid_context_fails_with_its_cause() {
    let call_inside_with = |body: fn(Task, &mut EventLoop<()>)| {
        move || {
            create_loop().block_on(&mut (), |task| async move { task.with(|el, _| body(task, el)) })
        }
    };
    assert_panics("not inside `with`", call_inside_with(|task, _| task.with(|_, _| ())));
    assert_panics("in a callback, use `el.spawn`", call_inside_with(|_, _| _ = spawn(async {})));
    assert_panics(
        "cannot call `block_on`",
        call_inside_with(|_, el| _ = el.block_on(&mut (), |_| async {})),
    );
    assert_panics("cannot call `cancel_tasks`", call_inside_with(|_, el| el.cancel_tasks(&mut ())));

    let mut task_loop = create_loop();
    let task = task_loop.block_on(&mut (), |task| async move { task }).unwrap();
    assert!(task.try_with(|_, _| ()).is_err());
    assert!(block_on(async move { task.try_with(|_, _| ()) }).is_err());
}
