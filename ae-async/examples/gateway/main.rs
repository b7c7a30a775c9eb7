//! An HTTPS reverse proxy and file server. SIGHUP reloads its configuration, and SIGINT or SIGTERM shuts it down
//! gracefully.
//!
//! ```sh
//! printf '%s\n' 'tls cert.pem key.pem' 'proxy /api/ localhost:8080' 'files / public' >gateway.conf
//! cargo run --release -p ae-async --example gateway -- 127.0.0.1:8443 gateway.conf 1000
//! ```

mod access_log;
mod config;
mod files;
pub(crate) mod proxy;
mod response;
pub(crate) mod server;
pub(crate) mod state;

use std::io::{self, Write};
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use ae_core::EventLoop;
use ae_net::WorkersBuilder;

use proxy::ConnectionPool;
use state::{GRACE_PERIOD, Gateway};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

const WORKER_COUNT: usize = 2;

struct Arguments {
    address: SocketAddr,
    config_path: String,
    max_connections: NonZeroUsize,
}

fn parse_arguments() -> Result<Arguments, BoxError> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [address, config_path, max_connections] = &arguments[..] else {
        return Err("usage: gateway IP:PORT CONFIGURATION MAX_CONNECTIONS".into());
    };
    let address = address.parse().map_err(|_| format!("expected IP:PORT, got {address}"))?;
    let max_connections = max_connections
        .parse()
        .map_err(|error| format!("{max_connections} connections: {error}"))?;
    Ok(Arguments { address, config_path: config_path.clone(), max_connections })
}

fn print_log_line(line: String) {
    let timestamp = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    // `println!` would panic if stdout were a closed pipe.
    _ = writeln!(io::stdout(), "{timestamp:.3} {line}");
}

fn main() -> Result<(), BoxError> {
    let arguments = parse_arguments()?;

    // The main thread only handles signals. The workers serve the connections.
    let mut signal_loop = EventLoop::<()>::unbounded()?;
    let gateway = Gateway::load(&arguments.config_path, Arc::new(print_log_line))?;
    gateway.watch_signals(&mut signal_loop)?;

    let workers = WorkersBuilder::new()
        .listen(arguments.address)
        .max_connections(arguments.max_connections.get())
        .start(WORKER_COUNT, move |_, _| {
            let service = server::create_service(Arc::clone(&gateway));
            Ok((ConnectionPool::default(), [service]))
        })
        .map_err(|error| error.to_string())?;
    println!("listening on {}", workers.address());

    signal_loop.run(&mut ())?;
    workers.stop(GRACE_PERIOD)?;
    Ok(())
}
