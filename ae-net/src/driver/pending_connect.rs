//! The connect attempts of an outbound connection, as in RFC 8305 (Happy Eyeballs). The addresses are tried in
//! alternating families. The next attempt begins when the previous one has failed or after `ATTEMPT_DELAY`, and the
//! first socket that connects is used.

use std::collections::VecDeque;
use std::fmt::Write;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use ae_core::{Mask, Time, TimerId};

use super::bind::get_distinct_addresses;
use super::reactor::{Reactor, TimerEvent};
use super::sockets::Sockets;
use super::table::Slot;
use crate::system::{Address, ConnectStatus, Options, ResolveResult, Setting, Socket, Target};

/// The delay that RFC 8305 recommends between two attempts.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// The delay before a connect to a Unix socket with a full backlog is repeated.
const RETRY_DELAY: Duration = Duration::from_millis(10);

pub(super) struct PendingConnect {
    destination: Address,
    options: Options,
    /// The slot of the connection.
    slot: Slot,
    untried: VecDeque<SocketAddr>,
    attempts: Vec<(Socket, Address)>,
    /// Each with the address that failed, or with `None` for the DNS lookup.
    failures: Vec<(Option<Address>, io::Error)>,
    /// When the next attempt may begin.
    next_attempt_time: Option<Time>,
    timer: Option<TimerId>,
}

impl PendingConnect {
    pub(super) fn new(destination: Address, options: Options, slot: Slot) -> Self {
        Self {
            destination,
            options,
            slot,
            untried: VecDeque::new(),
            attempts: Vec::new(),
            failures: Vec::new(),
            next_attempt_time: None,
            timer: None,
        }
    }

    pub(super) fn destination(&self) -> &Address {
        &self.destination
    }

    /// The sockets of the attempts in progress.
    pub(super) fn sockets(&self) -> impl Iterator<Item = Socket> {
        self.attempts.iter().map(|&(socket, _)| socket)
    }

    pub(super) fn add_lookup_result(&mut self, result: &ResolveResult) {
        let Address::Name(_, port) = self.destination else { return };
        let addresses = match result {
            Ok(addresses) => get_distinct_addresses(addresses, port),
            Err(error) => Err(io::Error::new(error.kind(), error.to_string())),
        };
        match addresses {
            Ok(addresses) => self.untried.extend(interleave_families(&addresses)),
            Err(error) => self.failures.push((None, error)),
        }
    }

    pub(super) fn start_attempt(
        &mut self,
        address: Address,
        sockets: &mut Sockets,
        reactor: &mut dyn Reactor,
    ) -> io::Result<()> {
        let socket = sockets.system.open(&address, &self.options)?;
        // A Unix socket has no such option, and needs none.
        _ = sockets.system.set(socket, Setting::KeepAlive(self.options.keep_alive));
        // Registered at once, so that `connect` itself fails if the loop rejects the fd.
        let target = Target::Connection(self.slot);
        if let Err(error) = sockets.set_interest(reactor, socket, Mask::WRITABLE, target) {
            sockets.close(reactor, socket);
            return Err(error);
        }
        self.attempts.push((socket, address));
        Ok(())
    }

    /// Returns the socket that has connected, or why none will, once that is known.
    pub(super) fn advance(
        &mut self,
        sockets: &mut Sockets,
        reactor: &mut dyn Reactor,
    ) -> Option<io::Result<Socket>> {
        let now = reactor.now();
        let mut retry_time = None;
        let mut index = 0;
        loop {
            if let Some(&(socket, _)) = self.attempts.get(index) {
                match self.poll_attempt(socket, sockets, reactor) {
                    Ok(ConnectStatus::Connected) => return Some(Ok(self.attempts.remove(index).0)),
                    Ok(ConnectStatus::InProgress) => index += 1,
                    Ok(ConnectStatus::Retry) => {
                        retry_time = Some(now + RETRY_DELAY);
                        index += 1;
                    }
                    Err(error) => {
                        sockets.close(reactor, socket);
                        let (_, address) = self.attempts.remove(index);
                        self.failures.push((Some(address), error));
                        self.next_attempt_time = None;
                    }
                }
            } else if self.next_attempt_time.is_none_or(|time| time <= now)
                && let Some(address) = self.untried.pop_front()
            {
                match self.start_attempt(Address::Tcp(address), sockets, reactor) {
                    Ok(()) => self.next_attempt_time = Some(now + ATTEMPT_DELAY),
                    Err(error) => self.failures.push((Some(Address::Tcp(address)), error)),
                }
            } else {
                break;
            }
        }
        if self.attempts.is_empty() && !self.failures.is_empty() {
            return Some(Err(self.summarize_failures()));
        }
        let attempt_time = self.next_attempt_time.filter(|_| !self.untried.is_empty());
        if let Some(deadline) = retry_time.or(attempt_time) {
            let event = TimerEvent::ConnectAttempt(self.slot);
            self.timer = Some(reactor.set_timer(self.timer, deadline, event));
        }
        None
    }

    fn poll_attempt(
        &self,
        socket: Socket,
        sockets: &mut Sockets,
        reactor: &mut dyn Reactor,
    ) -> io::Result<ConnectStatus> {
        let status = sockets.system.connect(socket)?;
        // The kernel reports a socket that has not begun to connect as hung up.
        let interest = if status == ConnectStatus::Retry { Mask::NONE } else { Mask::WRITABLE };
        sockets.set_interest(reactor, socket, interest, Target::Connection(self.slot))?;
        Ok(status)
    }

    /// Abandons the attempts that are still in progress.
    pub(super) fn cancel(self, sockets: &mut Sockets, reactor: &mut dyn Reactor) {
        for socket in self.sockets() {
            // It may have connected just now, and its peer would interpret FIN as an empty stream.
            _ = sockets.system.set(socket, Setting::Abandoned);
            sockets.close(reactor, socket);
        }
        reactor.cancel_timer(self.timer);
    }

    /// For a name, the error lists the failure of each address. Its kind and errno are those of the last.
    fn summarize_failures(&mut self) -> io::Error {
        let (last_address, source) =
            self.failures.pop().expect("the caller has checked for a failure");
        let Address::Name(host, _) = &self.destination else { return source };
        let Some(last_address) = last_address else {
            return ae_core::Error::Os { action: format!("look up {host}"), source }.into();
        };
        let mut action = format!("connect to {}:", self.destination);
        for (address, error) in &self.failures {
            if let Some(address) = address {
                _ = write!(action, " {address}: {error};");
            }
        }
        _ = write!(action, " {last_address}");
        ae_core::Error::Os { action, source }.into()
    }
}

/// Alternates between the two families, starting with the resolver's first choice.
fn interleave_families(addresses: &[SocketAddr]) -> Vec<SocketAddr> {
    let mut counts = [0, 0];
    let mut ranked = Vec::new();
    for &address in addresses {
        let family = usize::from(address.is_ipv4() != addresses[0].is_ipv4());
        ranked.push((2 * counts[family] + family, address));
        counts[family] += 1;
    }
    ranked.sort_unstable();
    ranked.into_iter().map(|(_, address)| address).collect()
}

#[test]
fn address_families_alternate_starting_with_first_result() {
    let parse_addresses = |text: &str| -> Vec<SocketAddr> {
        text.split(' ').map(|ip| SocketAddr::new(ip.parse().unwrap(), 0)).collect()
    };
    let interleave = |text| interleave_families(&parse_addresses(text));
    assert_eq!(
        interleave("::1 ::2 ::3 10.0.0.1 10.0.0.2"),
        parse_addresses("::1 10.0.0.1 ::2 10.0.0.2 ::3")
    );
    assert_eq!(interleave("10.0.0.1 10.0.0.2 ::1"), parse_addresses("10.0.0.1 ::1 10.0.0.2"));
}
