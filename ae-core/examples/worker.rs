//! Runs blocking work on a thread and posts the result to the loop, whose timer keeps firing meanwhile.
//!
//! `cargo run -p ae-core --example worker`

use std::thread;
use std::time::Duration;

use ae_core::{EventLoop, Rearm};

const TICK_INTERVAL: Duration = Duration::from_millis(10);

fn is_prime(number: u32) -> bool {
    (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}

fn count_primes_below(limit: u32) -> usize {
    (2..limit).filter(|&number| is_prime(number)).count()
}

fn main() -> ae_core::Result<()> {
    let mut el = EventLoop::<u32>::unbounded()?;
    el.create_time_event(TICK_INTERVAL, |_, tick_count, _| {
        *tick_count += 1;
        Rearm::Every(TICK_INTERVAL)
    });

    let handle = el.handle();
    thread::spawn(move || {
        let prime_count = count_primes_below(1_000_000);
        // This fails only if the loop has been dropped, in which case the result is not needed.
        _ = handle.post(move |el, tick_count| {
            println!(
                "{prime_count} primes below a million; the loop ticked {tick_count} times meanwhile"
            );
            el.stop();
        });
    });

    let mut tick_count = 0;
    el.run(&mut tick_count)
}
