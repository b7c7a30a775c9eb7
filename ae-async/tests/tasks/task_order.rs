//! Which orders of tasks the simulator produces.

use std::collections::BTreeSet;

use crate::support::*;

type Log = Vec<&'static str>;

fn collect_orders(start: fn(&mut EventLoop<Log>)) -> Vec<Log> {
    let run = |seed| {
        let mut sim = Sim::new(seed);
        let host = sim.host("host", move |el| {
            start(el);
            Ok(Log::new())
        });
        sim.run_for(HOUR);
        sim.with(host, |_, log| log.clone())
    };
    BTreeSet::from_iter((0..40).map(run)).into_iter().collect()
}

#[test]
fn tasks_that_are_woken_together_run_in_either_order() {
    let orders = collect_orders(|el| {
        for name in ["a", "b"] {
            el.spawn(|task| async move {
                sleep(SECOND).await;
                task.with(|_, log| log.push(name));
            });
        }
    });
    assert_eq!(orders, [["a", "b"], ["b", "a"]]);
}

#[test]
fn new_tasks_start_in_order_and_a_yield_lets_a_woken_task_run_first() {
    let orders = collect_orders(|el| {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        el.spawn(|task| async move {
            task.with(|_, log| log.push("receiver starts"));
            receiver.await.unwrap();
            task.with(|_, log| log.push("receives"));
        });
        el.spawn(|task| async move {
            task.with(|_, log| log.push("sender starts"));
            sender.send(()).unwrap();
            yield_now().await;
            task.with(|_, log| log.push("resumes"));
        });
    });
    assert_eq!(orders, [["receiver starts", "sender starts", "receives", "resumes"]]);
}
