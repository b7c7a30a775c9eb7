//! Timers and a before-sleep hook: a log that is written in batches, and a watchdog timer.
//!
//! `cargo run -p ae-core --example timers`

use std::time::Duration;

use ae_core::{EventLoop, Rearm};

const TICK_INTERVAL: Duration = Duration::from_millis(100);
const WATCHDOG_TIMEOUT: Duration = Duration::from_millis(250);

fn main() -> ae_core::Result<()> {
    let mut el = EventLoop::<Vec<String>>::unbounded()?;
    let start_time = el.now();

    // Callbacks only append to the log. The hook flushes it once per iteration.
    el.set_before_sleep(move |el, log| {
        for line in log.drain(..) {
            let elapsed = el.now() - start_time;
            println!("{:>4} ms  {line}", elapsed.as_millis());
        }
    });

    let watchdog = el.create_time_event(WATCHDOG_TIMEOUT, |el, log, _| {
        log.push("the ticks have stopped".into());
        // Deferred, so that the hook prints the line before the loop stops.
        el.defer(|el, _| el.stop());
        Rearm::NoMore
    });

    let mut tick_count = 0;
    el.create_time_event(TICK_INTERVAL, move |el, log, _| {
        tick_count += 1;
        log.push(format!("tick {tick_count}"));
        el.reset_time_event(watchdog, WATCHDOG_TIMEOUT);
        if tick_count < 5 { Rearm::Every(TICK_INTERVAL) } else { Rearm::NoMore }
    });

    let mut log = Vec::new();
    el.run(&mut log)
}
