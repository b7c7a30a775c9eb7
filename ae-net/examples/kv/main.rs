//! A small server for the Redis protocol: PING, ECHO, GET, SET with EX or PX, DEL, INCR, SUBSCRIBE
//! and PUBLISH.
//!
//! ```text
//! cargo run --release -p ae-net --example kv -- 127.0.0.1:7379
//! ```
//!
//! Built with `--features tls`, it takes `--cert FILE --key FILE` after the address.

mod commands;
mod resp;
#[cfg(feature = "tls")]
mod tls;

use std::process::ExitCode;
use std::time::Duration;
use std::{env, io};

use ae_core::EventLoop;
use ae_core::signal::{SIGINT, SIGTERM};
use ae_net::{Conn, Input, Listener, Net, Reason, Service};
use commands::Database;
use resp::ParseError;

type Loop = EventLoop<Database>;

const SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_secs(1);

const USAGE: &str = "usage: kv ADDRESS, and with the feature tls [--cert FILE --key FILE]";

/// Executes the first command in `input`, and returns its length, or 0 if it is incomplete.
fn on_data(el: &mut Loop, database: &mut Database, conn: Conn, input: &Input<'_>) -> usize {
    match resp::parse_command(input) {
        Ok((words, command_len)) => {
            if let [name, arguments @ ..] = &words[..]
                && let Err(error) = commands::execute_command(el, database, conn, name, arguments)
            {
                el.send(conn, format!("-ERR {error}\r\n"));
            }
            command_len
        }
        Err(ParseError::Incomplete) => 0,
        Err(ParseError::Malformed(error)) => {
            el.send(conn, format!("-ERR protocol error: {error}\r\n"));
            el.close(conn);
            input.len()
        }
    }
}

fn on_close(el: &mut Loop, database: &mut Database, conn: Conn, reason: Reason) {
    if let Reason::InputLimit(_) | Reason::OutputLimit(_) = reason {
        eprintln!("kv: closed a client: {reason}");
    }
    commands::remove_subscriber(el, database, conn);
}

pub(crate) fn service() -> Service<Database> {
    Service::new(on_data).on_close(on_close).input_limit(resp::MAX_COMMAND_LEN)
}

/// Listens at `address`, and shuts down gracefully on SIGINT or SIGTERM. Simulation tests call this too.
pub(crate) fn start_server(
    el: &mut Loop,
    address: &str,
    service: &Service<Database>,
) -> io::Result<Listener> {
    for signal in [SIGINT, SIGTERM] {
        el.watch_signal(signal, |el, _, _| el.shutdown(SHUTDOWN_GRACE_PERIOD))?;
    }
    el.listen(address, service)
}

fn run() -> io::Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let (address, service) = match arguments[..] {
        [address] => (address, service()),
        #[cfg(feature = "tls")]
        [address, "--cert", chain_path, "--key", key_path]
        | [address, "--key", key_path, "--cert", chain_path] => {
            let tls_config = tls::load_server_config(chain_path, key_path)?;
            (address, service().tls(tls_config))
        }
        _ => return Err(io::Error::other(USAGE)),
    };

    let mut el = Loop::unbounded()?;
    let listener = start_server(&mut el, address, &service)?;
    println!("listening on {}", listener.address());

    el.run(&mut Database::default())?;
    Ok(())
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("kv: {error}");
            ExitCode::FAILURE
        }
    }
}
