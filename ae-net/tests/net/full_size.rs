//! Tests that need redis-server, 1 GiB of disk or thousands of fds. `ci/net-check` runs each in its
//! own process.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread;

use ae_net::{Workers, WorkersBuilder};

use crate::send_file::create_temp_file;
use crate::support::*;
use crate::tls_support::*;

/// Sends `PING` over TLS to a redis-server that presents `identity`, using the name `host`. Returns
/// the reply, or the close reason if there is none.
fn ping_redis(identity: &Identity, host: &str) -> String {
    let unused_address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let port = unused_address.port().to_string();
    let pem_path = std::env::temp_dir().join(format!("ae-redis-{port}.pem"));

    std::fs::write(&pem_path, identity.key.serialize_pem() + &identity.certificate.pem()).unwrap();
    let process = Command::new("redis-server")
        .args(["--bind", "127.0.0.1", "--port", "0", "--tls-port", &port, "--save", ""])
        .args(["--tls-auth-clients", "no", "--tls-cert-file"])
        .args([pem_path.as_os_str(), "--tls-key-file".as_ref(), pem_path.as_os_str()])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut redis =
        ServerProcess { process, address: format!("127.0.0.1:{port}").parse().unwrap() };
    let mut log_lines = BufReader::new(redis.process.stdout.take().unwrap()).lines();
    assert!(log_lines.any(|line| line.unwrap().contains("Ready to accept")));
    std::fs::remove_file(pem_path).unwrap();

    let client_service = Service::new(|el, response: &mut String, _, input| {
        *response = String::from_utf8_lossy(input).into();
        el.stop();
        input.len()
    })
    .on_close(|el, response, _, reason| {
        *response = reason.to_string();
        el.stop();
    });
    let mut el = EventLoop::<String>::unbounded().unwrap();
    let mut response = String::new();
    let conn = el.connect(
        format!("{host}:{port}"),
        30 * SECOND,
        &client_service.tls(identity.create_client_config()),
    );
    el.send(conn.unwrap(), "PING\r\n");
    el.run(&mut response).unwrap();
    println!("{}", response.trim());
    response
}

#[test]
#[ignore = "needs redis-server"]
fn tls_client_verifies_redis_server() {
    assert_eq!(ping_redis(&Identity::new("localhost"), "localhost"), "+PONG\r\n");
    assert!(ping_redis(&Identity::new("other.test"), "localhost").contains("not valid for name"));
    assert!(
        ping_redis(&Identity::with_expiry_year("localhost", 2000), "localhost").contains("expired")
    );
}

#[test]
#[ignore = "writes 1 GiB, and measures the peak memory of its process"]
fn gibibyte_file_is_sent_to_slow_reader_in_bounded_memory() {
    let generate_block =
        |index: u64| [&index.to_le_bytes()[..], &generate_payload(MIB - 8)].concat();
    let file = create_temp_file(b"");
    let identity = Identity::new("localhost");

    for index in 0..1024 {
        file.write_all_at(&generate_block(index), index << 20).unwrap();
    }

    for config in [None, Some(Arc::new(identity.create_server_config()))] {
        let file = file.clone();
        let is_plain = config.is_none();
        let server = Workers::start("127.0.0.1:0", 1, move |_: &mut EventLoop<()>, _| {
            let file = file.clone();
            let service = Service::new(|_, (), _, _| 0).on_open(move |el, (), conn| {
                el.send_file(conn, file.clone(), ..);
                el.close(conn);
            });
            match &config {
                Some(config) => Ok(((), service.tls(config.clone()))),
                None => Ok(((), service)),
            }
        })
        .unwrap();
        let socket = TcpStream::connect(to_socket_addr(server.address())).unwrap();
        let mut peer: Box<dyn Read> = if is_plain {
            Box::new(socket)
        } else {
            Box::new(rustls::StreamOwned::new(
                create_client_session(identity.create_client_config()),
                socket,
            ))
        };
        let mut buffer = vec![0; MIB];

        for index in 0..1024 {
            peer.read_exact(&mut buffer).unwrap();
            assert!(buffer == generate_block(index), "MiB {index}");
            thread::sleep(if index == 0 { SECOND } else { 2 * MILLISECOND });
        }
        assert_eq!(peer.read(&mut buffer).unwrap(), 0);
    }

    // Only Linux has this file.
    if cfg!(not(target_os = "linux")) {
        return;
    }
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak_field = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let peak_kib: usize = peak_field.trim().trim_end_matches(" kB").parse().unwrap();
    println!("peak memory of server and reader together: {} MiB", peak_kib >> 10);
    assert!(peak_kib < 32 << 10);
}

#[test]
#[ignore = "needs 2,100 fds, and a backlog to match"]
fn two_thousand_clients_are_served_at_connection_limit_of_ten() {
    let run_clients = |address| {
        let peers: Vec<TcpStream> =
            (0..2000).map(|_| TcpStream::connect(address).unwrap()).collect();
        for mut peer in &peers {
            peer.write_all(b"ping\n").unwrap();
        }
        for peer in peers {
            peer.shutdown(Shutdown::Write).unwrap();
            assert_eq!(std::io::read_to_string(peer).unwrap(), "ping\n");
        }
    };
    let create_limit_checking_service = || {
        Service::<()>::new(|el, (), conn, input| {
            assert!(el.counters().open <= 10);
            el.send(conn, input);
            input.len()
        })
    };
    let builder = WorkersBuilder::new().listen("127.0.0.1:0").max_connections(10);
    let workers =
        builder.start(2, move |_, _| Ok(((), [create_limit_checking_service()]))).unwrap();
    run_clients(to_socket_addr(workers.address()));

    let mut el = EventLoop::unbounded().unwrap();
    let service = create_limit_checking_service().max_connections(10);
    let address = to_socket_addr(el.listen("127.0.0.1:0", &service).unwrap().address());
    el.spawn_blocking(
        move || run_clients(address),
        |el, (), result| {
            result.unwrap();
            el.stop();
        },
    );
    el.run(&mut ()).unwrap();
    assert_eq!((el.counters().opened, el.counters().closed_unclean), (2000, 0));
}
