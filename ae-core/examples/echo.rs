//! A TCP echo server, with partial writes and back-pressure.
//!
//! `cargo run --release -p ae-core --example echo -- 127.0.0.1:7000`

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::ExitCode;
use std::time::Duration;

use ae_core::signal::{SIGINT, SIGTERM};
use ae_core::{EventLoop, FileEvent, Mask, Rearm};

const READ_BUFFER_SIZE: usize = 64 * 1024;
const MAX_ACCEPTS_PER_EVENT: usize = 256;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// The state that is passed to every callback. All clients share one read buffer.
struct Server {
    read_buffer: Vec<u8>,
}

/// The bytes that have been read from a client and not yet written back to it.
type PendingOutput = Vec<u8>;

fn main() -> ExitCode {
    let address = std::env::args().nth(1).unwrap_or_else(|| "127.0.0.1:7000".into());
    match run_server(&address) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("cannot serve on {address}: {error}");
            ExitCode::FAILURE
        }
    }
}

pub(crate) fn run_server(address: &str) -> io::Result<()> {
    let mut el = EventLoop::<Server>::unbounded()?;
    for signal in [SIGINT, SIGTERM] {
        el.watch_signal(signal, |el, _, _| el.stop())?;
    }

    let listener = TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    println!("echoing with {} on {}", el.api_name(), listener.local_addr()?);
    el.create_file_event(listener, Mask::READABLE, on_listener_event)?;

    let mut server = Server { read_buffer: vec![0; READ_BUFFER_SIZE] };
    el.run(&mut server)?;
    Ok(())
}

fn on_listener_event(
    el: &mut EventLoop<Server>,
    _: &mut Server,
    event: FileEvent<'_, TcpListener>,
) {
    let listener_id = event.id;

    // Accept in batches, so that a burst of connections does not overflow the backlog.
    for accept_result in event.io.incoming().take(MAX_ACCEPTS_PER_EVENT) {
        match accept_result.and_then(|socket| add_client(el, socket)) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            Err(_) => {
                // The process has probably reached its fd limit. The listener stays readable, so pause
                // it to avoid a busy loop.
                el.delete_file_event(listener_id, Mask::READABLE);
                break;
            }
        }
    }

    // If the listener is paused, resume it after the backoff.
    if el.get_file_events(listener_id).is_empty() {
        el.create_time_event(ACCEPT_BACKOFF, move |el, _, _| {
            _ = el.set_file_events(listener_id, Mask::READABLE);
            Rearm::NoMore
        });
    }
}

fn add_client(el: &mut EventLoop<Server>, socket: TcpStream) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    socket.set_nodelay(true)?;
    el.create_file_event_with(socket, PendingOutput::new(), Mask::READABLE, on_client_event)?;
    Ok(())
}

fn on_client_event(
    el: &mut EventLoop<Server>,
    server: &mut Server,
    event: FileEvent<'_, TcpStream, PendingOutput>,
) {
    let result = match event.watch_error() {
        Some(error) => Err(error),
        None => echo_bytes(event.io, event.data, &mut server.read_buffer),
    };

    match result {
        Ok(()) => {
            // Back-pressure: stop reading while output is pending, so that a client that never reads
            // cannot make it grow.
            let interest = if event.data.is_empty() { Mask::READABLE } else { Mask::WRITABLE };
            _ = el.set_file_events(event.id, interest);
        }
        Err(error) if error.kind() == ErrorKind::WouldBlock => {}
        Err(_) => {
            el.close_file(event.id);
        }
    }
}

/// Writes `pending_output` to `socket`, or reads new input and writes that if there is none. The bytes that
/// could not be written are left in `pending_output`.
fn echo_bytes(
    mut socket: &TcpStream,
    pending_output: &mut PendingOutput,
    read_buffer: &mut [u8],
) -> io::Result<()> {
    let output = if pending_output.is_empty() {
        let read_len = socket.read(read_buffer)?;
        if read_len == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        &read_buffer[..read_len]
    } else {
        pending_output.as_slice()
    };

    let written_len = match socket.write(output) {
        Ok(len) => len,
        Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
        Err(error) => return Err(error),
    };
    *pending_output = output[written_len..].to_vec();
    Ok(())
}
