//! Opens a socket at each of the addresses that a host name resolves to.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::system::{Address, End, Socket, System};

/// The number of attempts to find a port that is free at every address.
const MAX_ATTEMPTS: usize = 8;

/// Opens a socket at one address.
type BindFn<'a> = &'a dyn Fn(&mut dyn System, &Address) -> io::Result<Socket>;

/// Calls `bind` for each address of `requested`, and returns the sockets with their local addresses. With port 0
/// they all get the same port. A name is resolved on this thread.
pub(super) fn bind_all(
    system: &mut dyn System,
    requested: &Address,
    bind: BindFn<'_>,
) -> io::Result<Vec<(Socket, Address)>> {
    let Address::Name(host, port) = requested else {
        let socket = bind(system, requested)?;
        return Ok(vec![pair_with_address(system, socket)?]);
    };
    let hosts = match host.as_str() {
        "" => vec![(Ipv4Addr::UNSPECIFIED, 0).into(), (Ipv6Addr::UNSPECIFIED, 0).into()],
        _ => get_distinct_addresses(&system.resolve_host(host)()?, *port)?,
    };
    let mut attempt_count = 0;
    loop {
        attempt_count += 1;
        match bind_each(system, &hosts, *port, bind) {
            Err(error)
                if error.kind() == ErrorKind::AddrInUse
                    && *port == 0
                    && attempt_count < MAX_ATTEMPTS => {}
            result => return result,
        }
    }
}

/// Closes `socket` if it has no local address.
pub(super) fn pair_with_address(
    system: &mut dyn System,
    socket: Socket,
) -> io::Result<(Socket, Address)> {
    match system.address(socket, End::Local) {
        Ok(address) => Ok((socket, address)),
        Err(error) => {
            system.close(socket);
            Err(error)
        }
    }
}

fn bind_each(
    system: &mut dyn System,
    hosts: &[SocketAddr],
    mut port: u16,
    bind: BindFn<'_>,
) -> io::Result<Vec<(Socket, Address)>> {
    let mut bound = Vec::new();
    let mut unavailable_error = None;
    for mut host in hosts.iter().copied() {
        host.set_port(port);
        let requested = Address::Tcp(host);
        let result = bind(system, &requested).and_then(|socket| pair_with_address(system, socket));
        match result.map_err(|error| requested.add_error_context("bind", error)) {
            Ok((socket, address)) => {
                if let Address::Tcp(local) = address {
                    port = local.port();
                }
                bound.push((socket, address));
            }
            // A machine may lack an entire address family, or some of a name's addresses.
            Err(error) if is_address_unavailable(&error) => unavailable_error = Some(error),
            Err(error) => {
                for (socket, _) in bound {
                    system.close(socket);
                }
                return Err(error);
            }
        }
    }
    match unavailable_error {
        Some(error) if bound.is_empty() => Err(error),
        _ => Ok(bound),
    }
}

fn is_address_unavailable(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::AddrNotAvailable | ErrorKind::Unsupported)
}

/// Returns a lookup's `results` with `port` and without duplicates. An empty result is an error.
pub(super) fn get_distinct_addresses(
    results: &[SocketAddr],
    port: u16,
) -> io::Result<Vec<SocketAddr>> {
    let mut addresses = Vec::new();
    for mut address in results.iter().copied() {
        address.set_port(port);
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    if addresses.is_empty() {
        return Err(io::Error::new(ErrorKind::NotFound, "the host name resolves to no address"));
    }
    Ok(addresses)
}

#[test]
fn only_an_ephemeral_port_is_retried() {
    use ErrorKind::{AddrInUse, PermissionDenied};
    for (port, kind, expected_count) in
        [(0, AddrInUse, MAX_ATTEMPTS), (80, AddrInUse, 1), (0, PermissionDenied, 1)]
    {
        let count = std::cell::Cell::new(0);
        let failing_bind = |_: &mut dyn System, _: &Address| {
            count.set(count.get() + 1);
            Err(kind.into())
        };
        let mut kernel = crate::system::Kernel::default();
        bind_all(&mut kernel, &Address::Name(String::new(), port), &failing_bind).unwrap_err();
        assert_eq!(count.get(), expected_count);
    }
}
