//! ae-core and ae-net at the level of system calls: how many they make, and what happens when each fails.
#![cfg(all(target_os = "linux", target_env = "gnu", target_arch = "x86_64"))]

/// Runs each test on each of the listed backends.
macro_rules! run_on {
    ($backends:tt: $($test:ident),+ $(,)?) => {$(run_on!(@single $test $backends);)+};
    (@single $test:ident [$($backend:ident),+]) => {
        mod $test {
            super::on_backends!($test: $($backend),+);
        }
    };
}

mod accept_errors;
mod call_counts;
mod fault_injection;
mod fork;
mod heap;
mod interpose;
mod namespace;
mod scopes;
mod single_faults;
mod udp;

use std::fmt::Display;
use std::io::Write;
use std::mem;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ae_core::{EventLoop, Flags};
use ae_net::{Net, Service};
use ae_testkit::TestBackend;

type Loop = EventLoop<State, TestBackend>;

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Default)]
struct State {
    /// The event that the current step waits for has occurred.
    is_done: bool,
    /// Every error that was reported to the application.
    errors: Vec<String>,
    echoed_bytes: Vec<u8>,
}

impl State {
    /// Returns the value of `result`, or adds its error to `errors`.
    fn record_error<T>(&mut self, result: Result<T, impl Display>) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(error) => {
                self.errors.push(error.to_string());
                None
            }
        }
    }

    /// Only one system call fails in a run, so the second attempt must succeed.
    fn retry_once<T, E: Display>(&mut self, mut operation: impl FnMut() -> Result<T, E>) -> T {
        for _ in 0..2 {
            if let Some(value) = self.record_error(operation()) {
                return value;
            }
        }
        panic!("the operation failed twice: {:?}", self.errors);
    }

    fn run_until_done(&mut self, el: &mut Loop, flags: Flags) {
        while !mem::take(&mut self.is_done) {
            let result = el.process_events(self, flags);
            self.record_error(result);
        }
    }
}

/// Returns a socket that has one byte of pending input, and its peer.
fn create_readable_socket_pair() -> (UnixStream, UnixStream) {
    let (socket, mut peer) = UnixStream::pair().unwrap();
    peer.write_all(b"x").unwrap();
    (socket, peer)
}

fn create_loop() -> Loop {
    Loop::with_backend(usize::MAX).unwrap()
}

/// Returns an echo service that sets `is_done` when a connection closes.
fn create_echo_service() -> Service<State, TestBackend> {
    Service::<State, _>::new(|el, _, conn, input| {
        el.send(conn, input);
        input.len()
    })
    .on_close(|_, state, _, _| state.is_done = true)
}

/// Runs `count` iterations that do not block.
fn run_iterations(el: &mut Loop, count: usize) {
    for _ in 0..count {
        el.process_events(&mut State::default(), Flags::FULL_TURN | Flags::DONT_WAIT).unwrap();
    }
}
