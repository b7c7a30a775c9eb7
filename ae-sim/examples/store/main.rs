//! An account that is replicated on two servers, a client that pays into it and retries, and their test.
//!
//! ```text
//! cargo run --release -p ae-sim --example store -- --bug     # fails, and prints how to replay that
//! cargo run --release -p ae-sim --example store              # passes
//! ```
//!
//! Only this file uses the simulator. The other `start` functions run unchanged on a real network.

mod account;
mod backup;
mod client;
mod primary;

use std::process::ExitCode;
use std::time::Duration;

use ae_sim::{Faults, Sim};

const SEED_COUNT: u64 = 100;

/// Checks that no payment is lost or counted twice, under any faults of the network and the primary.
fn check_payments(sim: &mut Sim, has_bug: bool) {
    sim.host("backup", backup::start);
    sim.host("primary", move |el| primary::start(el, has_bug));
    let mut rng = sim.rng();
    let client = sim.host("client", move |el| client::start(el, rng.fork()));

    let faults = Faults::all().exclude_host("client").exclude_host("backup");
    sim.run_with_faults(Duration::from_secs(60), &faults);

    // The client has checked each reply. With all faults repaired, it must also make progress.
    let payment_count = sim.with(client, |_, client| client.confirmed_account.payment_count);
    sim.run_until(client, |client| client.confirmed_account.payment_count > payment_count);
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let has_bug = match &arguments[..] {
        [] => false,
        [option] if option == "--bug" => true,
        _ => {
            eprintln!("usage: store [--bug]");
            return ExitCode::FAILURE;
        }
    };
    ae_sim::check(SEED_COUNT, |sim| check_payments(sim, has_bug));
    println!("every seed has passed");
    ExitCode::SUCCESS
}
