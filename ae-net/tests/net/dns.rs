//! Host name resolution in `connect` and `listen`.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Condvar, Mutex, mpsc};

use ae_net::system::Kernel;

use crate::support::*;

on_every_backend!(
    connect_succeeds_with_either_address_family_first,
    unresponsive_address_delays_connect_by_250_ms,
    connect_error_lists_error_of_each_address,
    resolve_error_includes_host_name,
    lookup_can_outlive_its_connection,
    listener_binds_every_resolved_address,
    listen_skips_non_local_address_but_fails_on_address_in_use,
    connect_rejects_address_without_host,
    abandoned_lookups_delay_neither_jobs_nor_other_names,
    active_lookups_are_limited_and_do_not_delay_jobs,
    lookup_continues_while_any_connect_waits_for_it,
    abandoned_lookup_delays_neither_shutdown_nor_drop,
    abandoned_lookup_does_not_delay_dropping_workers,
    resolver_panic_fails_only_its_connect,
    virtual_time_does_not_jump_during_a_lookup,
    forked_child_does_not_wait_for_the_lookup_of_its_parent,
);

const LOCALHOST_V4: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const LOCALHOST_V6: IpAddr = IpAddr::V6(Ipv6Addr::LOCALHOST);

fn create_fixture_with_resolver(
    resolver: impl Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync + 'static,
) -> Fixture {
    let mut fixture = Fixture::new();
    fixture.el.use_system(Kernel::with_resolver(resolver)).unwrap();
    fixture
}

fn get_connect_error(fixture: &mut Fixture, address: &str) -> String {
    fixture.el.connect(address, HOUR, &create_echo_service()).unwrap();
    fixture.run_until(|fixture| !fixture.state.close_reasons.is_empty());
    fixture.state.close_reasons[0].to_string()
}

/// Returns a socket and a port of 127.0.0.1 that refuses connections while that socket is open.
fn reserve_closed_port() -> (TcpStream, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    listener.accept().unwrap();
    (client, listener.local_addr().unwrap().port())
}

fn connect_succeeds_with_either_address_family_first() {
    for hosts in [[LOCALHOST_V6, LOCALHOST_V4], [LOCALHOST_V4, LOCALHOST_V6]] {
        let mut fixture = create_fixture_with_resolver(move |_| Ok(hosts.into()));
        let address = fixture.listen(&create_echo_service());
        let name = format!("db.test:{}", address.port());
        let conn = fixture.el.connect(name, HOUR, &create_sink_service()).unwrap();
        fixture.el.send(conn, "early");
        fixture.run_until(|fixture| fixture.state.counter == 5);
        assert_eq!(fixture.el.peer_address(conn), Some(Address::Tcp(address)));
    }
}

fn unresponsive_address_delays_connect_by_250_ms() {
    // Only Linux assigns all of 127/8 to loopback, and drops a SYN when the backlog is full.
    if cfg!(not(target_os = "linux")) {
        return;
    }
    let unresponsive_ip = IpAddr::from([127, 0, 0, 2]);
    let mut fixture =
        create_fixture_with_resolver(move |_| Ok(vec![unresponsive_ip, LOCALHOST_V4]));
    let server_address = fixture.listen(&create_echo_service());
    let full_listener =
        Socket::from(TcpListener::bind((unresponsive_ip, server_address.port())).unwrap());

    full_listener.listen(0).unwrap();
    let _pending_client = TcpStream::connect((unresponsive_ip, server_address.port())).unwrap();
    let name = format!("db.test:{}", server_address.port());
    let conn = fixture.el.connect(name, HOUR, &create_sink_service()).unwrap();
    fixture.run_until(|fixture| fixture.el.running_jobs() == 0);
    fixture.advance_time(249 * MILLISECOND);
    assert_eq!(fixture.state.opened_conns, []);

    fixture.advance_time(2 * MILLISECOND);
    fixture.run_until(|fixture| fixture.state.opened_conns.contains(&conn));
    assert_eq!(fixture.el.peer_address(conn), Some(Address::Tcp(server_address)));
    fixture.assert_idle();
}

fn connect_error_lists_error_of_each_address() {
    let (_client, port) = reserve_closed_port();
    let message = get_connect_error(
        &mut create_fixture_with_resolver(|_| Ok(vec![LOCALHOST_V6, LOCALHOST_V4])),
        &format!("db.test:{port}"),
    );

    for expected in
        ["db.test", &format!("[::1]:{port}: "), &format!("127.0.0.1:{port}: Connection refused")]
    {
        assert!(message.contains(expected), "{message}");
    }
}

fn resolve_error_includes_host_name() {
    let message = get_connect_error(
        &mut create_fixture_with_resolver(|_| Err(io::Error::other("no such host"))),
        "db.test:1",
    );

    assert!(message.contains("db.test") && message.contains("no such host"), "{message}");

    let message =
        get_connect_error(&mut create_fixture_with_resolver(|_| Ok(Vec::new())), "db.test:1");
    assert!(message.contains("db.test"), "{message}");
}

fn lookup_can_outlive_its_connection() {
    let (address_sender, address_receiver) = mpsc::channel();
    let address_receiver = Mutex::new(address_receiver);
    let mut fixture = create_fixture_with_resolver(move |_| {
        Ok(vec![address_receiver.lock().unwrap().recv().unwrap()])
    });
    let name = format!("db.test:{}", fixture.listen(&create_echo_service()).port());

    fixture.el.connect(&name, SECOND, &create_echo_service()).unwrap();
    let aborted_conn = fixture.el.connect(&name, HOUR, &create_echo_service()).unwrap();
    fixture.run_iteration();
    fixture.el.abort(aborted_conn);
    assert_eq!(fixture.wait_for_close_reason(), "Aborted");

    fixture.advance_time(2 * SECOND);
    assert_eq!(fixture.wait_for_close_reason(), "ConnectTimeout");
    address_sender.send(LOCALHOST_V4).unwrap();
    fixture.run_until(|fixture| fixture.el.running_jobs() == 0);
    fixture.assert_idle();
    assert_eq!((fixture.el.counters().opened, fixture.el.counters().open), (2, 0));
}

fn listener_binds_every_resolved_address() {
    let has_v6 = TcpListener::bind((LOCALHOST_V6, 0)).is_ok();
    let hosts = if has_v6 { &[LOCALHOST_V4, LOCALHOST_V6][..] } else { &[LOCALHOST_V4] };
    for address in ["here.test:0", ":0"] {
        let mut fixture =
            create_fixture_with_resolver(|_| Ok(vec![LOCALHOST_V4, LOCALHOST_V6, LOCALHOST_V4]));
        let listener = fixture.el.listen(address, &create_echo_service()).unwrap();
        let port = to_socket_addr(listener.address()).port();
        assert!(listener.addresses().len() >= hosts.len());
        assert!(listener.addresses().iter().all(|address| to_socket_addr(address).port() == port));
        for &host in hosts {
            fixture.assert_echoes(connect_peer((host, port).into()));
        }
        assert!(fixture.el.close_listener(&listener));
        assert!(hosts.iter().all(|&host| TcpStream::connect((host, port)).is_err()));
    }
}

fn listen_skips_non_local_address_but_fails_on_address_in_use() {
    let mut fixture =
        create_fixture_with_resolver(|_| Ok(vec![[192, 0, 2, 1].into(), LOCALHOST_V4]));
    let listener = fixture.el.listen("here.test:0", &create_echo_service()).unwrap();
    let bound_ips: Vec<_> =
        listener.addresses().iter().map(|address| to_socket_addr(address).ip()).collect();

    assert_eq!(bound_ips, [LOCALHOST_V4]);
    let same_port_address = format!("here.test:{}", to_socket_addr(listener.address()).port());
    let error = create_fixture_with_resolver(|_| Ok(vec![LOCALHOST_V4, LOCALHOST_V6]))
        .el
        .listen(same_port_address, &create_echo_service())
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AddrInUse);
}

fn connect_rejects_address_without_host() {
    let error = create_fixture_with_resolver(|_| Ok(vec![LOCALHOST_V4]))
        .el
        .connect(":1", HOUR, &create_echo_service())
        .unwrap_err();
    assert!(error.to_string().contains("names no host"), "{error}");
}

const MAX_ACTIVE_LOOKUPS: usize = 32;

/// Resolves every name to 127.0.0.1. Names that start with `slow` block until `release` is called.
#[derive(Clone, Default)]
struct BlockingResolver(Arc<(Mutex<ResolverState>, Condvar)>);

#[derive(Default)]
struct ResolverState {
    requested_hosts: Vec<String>,
    is_released: bool,
}

impl BlockingResolver {
    fn create_kernel(&self) -> Kernel {
        let shared = Arc::clone(&self.0);
        Kernel::with_resolver(move |host| {
            let (state, released) = &*shared;
            let mut state = state.lock().unwrap();
            state.requested_hosts.push(host.to_owned());
            while host.starts_with("slow") && !state.is_released {
                state = released.wait(state).unwrap();
            }
            Ok(vec![LOCALHOST_V4])
        })
    }

    /// Returns one fixture on virtual time and one on the real clock, each with its own resolver.
    fn create_fixtures() -> [(Fixture, Self); 2] {
        [Fixture::new(), Fixture::with_real_clock()].map(|mut fixture| {
            let resolver = Self::default();
            fixture.el.use_system(resolver.create_kernel()).unwrap();
            (fixture, resolver)
        })
    }

    fn get_requested_hosts(&self) -> Vec<String> {
        self.0.0.lock().unwrap().requested_hosts.clone()
    }

    fn wait_for_requests(&self, request_count: usize) {
        while self.get_requested_hosts().len() < request_count {
            std::thread::yield_now();
        }
    }

    fn release(&self) {
        self.0.0.lock().unwrap().is_released = true;
        self.0.1.notify_all();
    }
}

fn assert_job_completes(fixture: &mut Fixture) {
    fixture.el.spawn_blocking(|| 7, |_, state, result| state.counter = result.unwrap());
    fixture.run_until(|fixture| fixture.state.counter == 7);
}

fn abandoned_lookups_delay_neither_jobs_nor_other_names() {
    for (mut fixture, resolver) in BlockingResolver::create_fixtures() {
        let port = fixture.listen(&create_echo_service()).port();
        for index in 0..100 {
            let name = format!("slow-{index}.test:{port}");
            fixture.el.connect(name, Duration::ZERO, &create_echo_service()).unwrap();
            resolver.wait_for_requests(index + 1);
            assert_eq!(fixture.wait_for_close_reason(), "ConnectTimeout");
        }
        assert_job_completes(&mut fixture);

        let conn =
            fixture.el.connect(format!("db.test:{port}"), HOUR, &create_sink_service()).unwrap();
        fixture.run_until(|fixture| fixture.state.opened_conns.contains(&conn));
        resolver.release();
    }
}

fn active_lookups_are_limited_and_do_not_delay_jobs() {
    let [_, (mut fixture, resolver)] = BlockingResolver::create_fixtures();
    let port = fixture.listen(&create_echo_service()).port();
    for index in 0..MAX_ACTIVE_LOOKUPS {
        fixture
            .el
            .connect(format!("slow-{index}.test:{port}"), HOUR, &create_sink_service())
            .unwrap();
    }

    resolver.wait_for_requests(MAX_ACTIVE_LOOKUPS);
    let aborted_conn =
        fixture.el.connect(format!("aborted.test:{port}"), HOUR, &create_sink_service()).unwrap();
    let queued_conn =
        fixture.el.connect(format!("queued.test:{port}"), HOUR, &create_sink_service()).unwrap();
    assert_job_completes(&mut fixture);

    fixture.el.abort(aborted_conn);
    assert_eq!(fixture.wait_for_close_reason(), "Aborted");
    assert_eq!(resolver.get_requested_hosts().len(), MAX_ACTIVE_LOOKUPS);

    resolver.release();
    fixture.run_until(|fixture| fixture.state.opened_conns.contains(&queued_conn));
    assert_eq!(resolver.get_requested_hosts()[MAX_ACTIVE_LOOKUPS..], ["queued.test"]);
}

fn lookup_continues_while_any_connect_waits_for_it() {
    for (mut fixture, resolver) in BlockingResolver::create_fixtures() {
        let name = format!("slow.test:{}", fixture.listen(&create_echo_service()).port());
        let aborted_conn = fixture.el.connect(&name, HOUR, &create_sink_service()).unwrap();
        let remaining_conn = fixture.el.connect(&name, HOUR, &create_sink_service()).unwrap();
        fixture.el.abort(aborted_conn);
        assert_eq!(fixture.wait_for_close_reason(), "Aborted");
        resolver.release();
        fixture.run_until(|fixture| fixture.state.opened_conns.contains(&remaining_conn));
        assert_eq!(resolver.get_requested_hosts(), ["slow.test"]);
    }
}

fn abandoned_lookup_delays_neither_shutdown_nor_drop() {
    // The resolver is never released, so this also checks that the process exits.
    for (mut fixture, resolver) in BlockingResolver::create_fixtures() {
        let conn = fixture.el.connect("slow-1.test:1", HOUR, &create_echo_service()).unwrap();
        resolver.wait_for_requests(1);
        fixture.el.abort(conn);
        fixture.el.shutdown(HOUR);
        fixture.el.run(&mut fixture.state).unwrap();
        assert_eq!(fixture.wait_for_close_reason(), "Aborted");

        fixture.el.connect("slow-2.test:1", HOUR, &create_echo_service()).unwrap();
        resolver.wait_for_requests(2);
        drop(fixture);
    }
}

fn abandoned_lookup_does_not_delay_dropping_workers() {
    let resolver = BlockingResolver::default();
    let worker_resolver = resolver.clone();
    let workers = ae_net::Workers::start("127.0.0.1:0", 1, move |el: &mut Loop, _| {
        el.use_system(worker_resolver.create_kernel())?;
        el.connect("slow.test:1", HOUR, &create_echo_service())?;
        Ok((TestState::default(), create_echo_service()))
    });

    resolver.wait_for_requests(1);
    drop(workers.unwrap());
    assert_eq!(resolver.get_requested_hosts(), ["slow.test"]);
}

fn resolver_panic_fails_only_its_connect() {
    let mut fixture = create_fixture_with_resolver(|host| {
        assert!(host != "bad.test", "invalid zone file");
        Ok(vec![LOCALHOST_V4])
    });
    let port = fixture.listen(&create_echo_service()).port();

    // More than the limit, in case a panic leaves its lookup counted as active.
    for _ in 0..=MAX_ACTIVE_LOOKUPS {
        let message = get_connect_error(&mut fixture, &format!("bad.test:{port}"));
        assert!(message.contains("bad.test"), "{message}");
        assert!(message.contains("the resolver panicked: invalid zone file"), "{message}");
        fixture.state.close_reasons.clear();
    }

    let conn = fixture.el.connect(format!("db.test:{port}"), HOUR, &create_sink_service()).unwrap();
    fixture.run_until(|fixture| fixture.state.opened_conns.contains(&conn));
}

fn virtual_time_does_not_jump_during_a_lookup() {
    let mut fixture = create_fixture_with_resolver(|_| {
        std::thread::sleep(20 * MILLISECOND);
        Err(io::Error::other("no such host"))
    });

    fixture.el.use_virtual_time(Advance::WhenIdle);
    fixture.el.connect("db.test:1", SECOND, &create_echo_service()).unwrap();
    while fixture.state.close_reasons.is_empty() {
        fixture.el.process_events(&mut fixture.state, Flags::FULL_TURN).unwrap();
    }
    assert_eq!(fixture.wait_for_close_reason(), "Other");
}

fn forked_child_does_not_wait_for_the_lookup_of_its_parent() {
    let parent_id = std::process::id();
    let (started_sender, started_receiver) = mpsc::channel();
    let mut fixture = create_fixture_with_resolver(move |_| {
        if std::process::id() == parent_id {
            started_sender.send(()).unwrap();
            std::thread::sleep(HOUR);
        }
        Err(io::Error::other("no such host"))
    });

    fixture.el.set_job_runner(drop);
    fixture.el.connect("db.test:1", HOUR, &create_echo_service()).unwrap();
    started_receiver.recv().unwrap();
    // SAFETY: the test runs in its own process, whose other threads are blocked.
    let child_id = unsafe { libc::fork() };
    if child_id == 0 {
        // SAFETY: `alarm` has no preconditions. It terminates a child that hangs.
        unsafe { libc::alarm(120) };
        let message = get_connect_error(&mut fixture, "db.test:1");
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(i32::from(!message.contains("no such host"))) };
    }
    let mut status = -1;
    // SAFETY: `status` outlives the call.
    unsafe { libc::waitpid(child_id, &mut status, 0) };
    assert_eq!(status, 0);
}

#[test]
fn ipv6_scope_can_be_interface_name() {
    use ae_net::ToAddress;

    let name = if cfg!(any(target_os = "linux", target_os = "android")) { c"lo" } else { c"lo0" };
    // SAFETY: `name` is a C string.
    let index = unsafe { libc::if_nametoindex(name.as_ptr()) };
    let name = name.to_str().unwrap();
    let expected = format!("[fe80::1%{index}]:80").to_address().unwrap();
    assert_eq!(format!("[fe80::1%{name}]:80").to_address().unwrap(), expected);

    let error = "[fe80::1%missing0]:80".to_address().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().contains(r#"network interface "missing0""#), "{error}");

    for malformed in ["[fe80::1%]:80", "[fe80::1%lo]", "[fe80::1%lo]:65536", "[127.0.0.1%lo]:80"] {
        let error = malformed.to_address().unwrap_err();
        assert!(error.to_string().contains("is not an address"), "{error}");
    }
}
