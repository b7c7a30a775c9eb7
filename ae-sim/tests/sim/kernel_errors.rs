//! Each scenario runs on the kernel and in a host, and must have the same results.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use ae_net::{Address, ToAddress};

use crate::support::*;

type Results = Vec<String>;
type Loop = EventLoop<Results>;

#[track_caller]
fn assert_same_results(expected: &[&str], scenario: fn(&mut Loop, &mut Results, &Path)) {
    let directory = tempfile::tempdir().unwrap();
    let mut el = EventLoop::unbounded().unwrap();
    let mut results = Results::new();
    scenario(&mut el, &mut results, directory.path());
    el.run_until(&mut results, |_, results| results.len() >= expected.len()).unwrap();
    assert_eq!(results, expected, "on the kernel");
    drop(el);

    let mut sim = Sim::new(0);
    let host = sim.host("host", |_| Ok(Results::new()));
    sim.with(host, |el, results| scenario(el, results, directory.path()));
    sim.run_for(10 * SECOND);
    assert_eq!(sim.with(host, |_, results| results.clone()), expected, "in the simulator");
}

fn create_service() -> Service<Results> {
    Service::new(|_, _, _, input| input.len())
}

fn describe_result<T>(result: io::Result<T>) -> String {
    result.map_or_else(|error| format!("{:?}", error.kind()), |_| "Ok".into())
}

fn to_socket_addr(address: &Address) -> SocketAddr {
    let Address::Tcp(address) = address else { panic!("expected an IP address, got {address}") };
    *address
}

fn listen_on_loopback(el: &mut Loop, service: &Service<Results>) -> SocketAddr {
    to_socket_addr(el.listen("127.0.0.1:0", service).unwrap().address())
}

/// Records the result of a connect, whether it is immediate or not.
fn record_connect(
    el: &mut Loop,
    results: &mut Results,
    address: impl ToAddress,
    service: Service<Results>,
) {
    let service = service
        .on_open(|_, results, _| results.push("Connected".into()))
        .on_close(|_, results, _, reason| results.push(describe_reason(&reason)));
    if let Err(error) = el.connect(address, SECOND, &service) {
        results.push(format!("{:?}", error.kind()));
    }
}

#[test]
fn port_of_an_outbound_connection_cannot_be_bound() {
    assert_same_results(&["AddrInUse", "AddrInUse", "Ok"], |el, _, _| {
        let other_server = listen_on_loopback(el, &create_service());
        let server = create_service().on_open(move |el, results, conn| {
            let client_address = to_socket_addr(&el.peer_address(conn).unwrap());
            results.push(describe_result(el.listen(client_address, &create_service())));
            record_connect(
                el,
                results,
                other_server,
                create_service().source_address(client_address),
            );
            results.push(describe_result(el.bind_udp(client_address, |_, _, _, _, _| {})));
        });
        let address = listen_on_loopback(el, &server);
        // A bound source keeps the kernel from sharing the port with other tests' connections.
        el.connect(address, SECOND, &create_service().source_address((Ipv4Addr::LOCALHOST, 0)))
            .unwrap();
    });
}

#[test]
fn port_of_a_listener_cannot_be_a_source() {
    assert_same_results(&["AddrInUse"], |el, results, _| {
        let source = listen_on_loopback(el, &create_service());
        let destination = listen_on_loopback(el, &create_service());
        record_connect(el, results, destination, create_service().source_address(source));
    });
}

fn has_ipv6() -> bool {
    std::net::UdpSocket::bind("[::1]:0").is_ok()
}

#[test]
fn ipv4_mapped_address_reaches_an_ipv4_listener() {
    if !has_ipv6() {
        return;
    }
    assert_same_results(&["InvalidInput", "::ffff:127.0.0.1"], |el, results, _| {
        results.push(describe_result(el.listen("[::ffff:127.0.0.1]:0", &create_service())));
        let port = listen_on_loopback(el, &create_service()).port();
        let client = create_service().on_open(|el, results, conn| {
            results.push(to_socket_addr(&el.peer_address(conn).unwrap()).ip().to_string());
        });
        el.connect(format!("[::ffff:127.0.0.1]:{port}"), SECOND, &client).unwrap();
    });
}

#[test]
fn ipv6_datagram_can_have_65527_bytes() {
    if !has_ipv6() {
        return;
    }
    assert_same_results(&["65527"], |el, _, _| {
        let record_len = |_: &mut Loop, results: &mut Results, _, bytes: &[u8], _| {
            results.push(bytes.len().to_string())
        };
        let socket = el.bind_udp("[::1]:0", record_len).unwrap();
        let address = el.udp_addresses(socket)[0];
        el.send_to(socket, address, vec![0; 65_528]);
        el.send_to(socket, address, vec![0; 65_527]);
    });
}

#[test]
fn unix_paths_are_resolved_in_the_file_system() {
    let expected = [
        "NotFound",
        "AddrInUse",
        "NotFound",
        "ConnectionRefused",
        "ConnectionRefused",
        "Connected",
    ];
    assert_same_results(&expected, |el, results, directory| {
        std::fs::create_dir_all(directory.join("child")).unwrap();
        std::fs::write(directory.join("file"), "").unwrap();
        results
            .push(describe_result(el.listen(directory.join("missing/socket"), &create_service())));
        record_connect(el, results, directory.join("missing"), create_service());
        record_connect(el, results, directory.join("file"), create_service());
        record_connect(el, results, format!("@{}", directory.display()), create_service());
        el.listen(directory.join("socket"), &create_service()).unwrap();
        results
            .push(describe_result(el.listen(directory.join("child/../socket"), &create_service())));
        record_connect(el, results, directory.join("child/../socket"), create_service());
    });
}

#[test]
fn connect_to_a_full_unix_backlog_is_retried_until_its_timeout() {
    assert_same_results(&["Connected", "Connected", "ConnectTimeout"], |el, results, directory| {
        let listener = el.listen(directory.join("socket"), &create_service().backlog(1)).unwrap();
        el.pause_listener(&listener);
        for _ in 0..3 {
            record_connect(el, results, directory.join("socket"), create_service());
        }
    });
}

#[test]
fn specific_listener_takes_precedence_over_a_wildcard() {
    let expected = ["AddrInUse", "specific", "specific", "specific", "specific"];
    assert_same_results(&expected, |el, results, _| {
        let create_named_service = |name: &'static str| {
            create_service()
                .reuse_port(true)
                .on_open(move |_, results, _| results.push(name.into()))
        };
        let address = listen_on_loopback(el, &create_named_service("specific"));
        let wildcard = SocketAddr::from((Ipv4Addr::UNSPECIFIED, address.port()));
        results.push(describe_result(el.listen(wildcard, &create_service())));
        el.listen(wildcard, &create_named_service("wildcard")).unwrap();
        for _ in 0..4 {
            el.connect(address, SECOND, &create_service()).unwrap();
        }
    });
}

fn describe_calls_after_close(mut stream: impl Read + Write) -> [String; 3] {
    [
        describe_result(stream.write(b"?")),
        describe_result(stream.read(&mut [0])),
        describe_result(stream.read(&mut [0])),
    ]
}

#[test]
fn unix_write_after_the_peer_has_closed_fails_at_once() {
    for unread_input in [&b""[..], b"unread"] {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        let listener = UnixListener::bind(&path).unwrap();
        let mut client = UnixStream::connect(&path).unwrap();
        client.write_all(unread_input).unwrap();
        drop(listener.accept().unwrap());
        // A child that another test has forked may hold the peer's fd for a moment.
        ae_core::wait(&client, ae_core::Mask::READABLE, None).unwrap();
        let expected = describe_calls_after_close(client);

        let mut sim = Sim::new(0);
        let listener = sim.listen(&path).unwrap();
        let mut client = sim.connect(&path).unwrap();
        client.write_all(unread_input).unwrap();
        sim.run_for(SECOND);
        listener.accept().unwrap().abort();
        assert_eq!(describe_calls_after_close(client), expected);
    }
}
