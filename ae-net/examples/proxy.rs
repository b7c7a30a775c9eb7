//! A TCP proxy. The relay applies back-pressure in each direction, and forwards a half-close.
//!
//! ```text
//! cargo run --release -p ae-net --example proxy -- 127.0.0.1:7380 localhost:7379
//! ```

use std::process::ExitCode;
use std::time::Duration;
use std::{env, io};

use ae_core::{ApiBackend, EventLoop};
use ae_net::{Address, Net, Service, ToAddress};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);

/// Returns a service that relays each client to a new connection to `upstream_address`.
pub(crate) fn proxy<B: ApiBackend>(upstream_address: Address) -> Service<(), B> {
    // The relay consumes all input, so the data callback never receives any.
    let relay_service = Service::new(|_, (), _, _| 0).idle_timeout(IDLE_TIMEOUT);

    relay_service.clone().on_open(move |el, (), client| {
        match el.connect(&upstream_address, CONNECT_TIMEOUT, &relay_service) {
            Ok(upstream) => {
                el.relay(client, upstream);
            }
            Err(error) => {
                eprintln!("proxy: {error}");
                el.abort(client);
            }
        }
    })
}

fn run() -> io::Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [listen_address, upstream_address] = arguments.as_slice() else {
        return Err(io::Error::other("usage: proxy LISTEN_ADDRESS UPSTREAM_ADDRESS"));
    };

    let mut el = EventLoop::unbounded()?;
    let service = proxy(upstream_address.to_address()?);
    let listener = el.listen(listen_address, &service)?;
    println!("listening on {}", listener.address());

    el.run(&mut ())?;
    Ok(())
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("proxy: {error}");
            ExitCode::FAILURE
        }
    }
}
