//! Settings take effect, and those that cannot apply are rejected.

use std::os::unix::fs::PermissionsExt;

use ae_net::system::Kernel;
use ae_net::{Settings, WorkersBuilder};

use crate::support::*;

on_every_backend!(
    replacing_settings_preserves_callbacks,
    system_is_replaced_only_while_the_loop_has_no_socket,
    tcp_connections_enable_nodelay_and_keep_alive,
    workers_reject_service_with_listener_settings,
    workers_builder_applies_listener_settings,
);

fn replacing_settings_preserves_callbacks() {
    let mut fixture = Fixture::new();
    let service = create_sink_service().on_drained(|_, state, _| state.counter += 1);
    let (conn, _peer) = fixture.open_pair(&service.settings(Settings::default()));
    fixture.el.send(conn, "x");
    fixture.run_iterations(3);
    assert_eq!(fixture.state.counter, 1);
}

fn system_is_replaced_only_while_the_loop_has_no_socket() {
    let open_functions: [fn(&mut Fixture); 3] = [
        |fixture| _ = fixture.listen(&create_echo_service()),
        |fixture| _ = fixture.el.adopt(UnixStream::pair().unwrap().0, &create_echo_service()),
        |fixture| _ = fixture.el.bind_udp("127.0.0.1:0", |_, _, _, _, _| {}),
    ];

    for open_socket in open_functions {
        let mut fixture = Fixture::new();
        fixture.el.use_system(Kernel::default().smallest_batch(None)).unwrap();
        assert!(!fixture.el.batches_calls());
        open_socket(&mut fixture);
        let error = fixture.el.use_system(Kernel::default()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ResourceBusy);
    }
}

fn tcp_connections_enable_nodelay_and_keep_alive() {
    for kind in TCP_KINDS {
        let mut fixture = Fixture::new();
        let (conn, _peer) =
            fixture.open_connection(kind, &create_echo_service().keep_alive(30 * SECOND));
        let socket = fixture.el.socket(conn).unwrap();
        let socket = SockRef::from(&socket);
        assert!(socket.tcp_nodelay().unwrap() && socket.keepalive().unwrap());
        #[cfg(not(any(target_os = "openbsd", target_os = "solaris")))]
        assert_eq!(socket.tcp_keepalive_interval().unwrap(), 10 * SECOND);
    }
}

fn start_workers(
    builder: WorkersBuilder,
    configure: fn(TestService) -> TestService,
) -> std::io::Result<WorkerPool> {
    builder.start(1, move |_, _| Ok((TestState::default(), [configure(create_echo_service())])))
}

type WorkerPool = ae_net::Workers<TestState, TestBackend>;

fn workers_reject_service_with_listener_settings() {
    let try_start =
        |configure| start_workers(WorkersBuilder::new().listen("127.0.0.1:0"), configure).map(drop);
    for result in
        [try_start(|service| service.max_connections(1)), try_start(|service| service.backlog(1))]
    {
        assert!(result.unwrap_err().to_string().contains("on the WorkersBuilder"));
    }
    try_start(|service| service.source_address(([127, 0, 0, 1], 0))).unwrap();
}

fn workers_builder_applies_listener_settings() {
    let path = std::env::temp_dir().join(format!("ae-net-{}.sock", std::process::id()));
    let builder = WorkersBuilder::new().listen(&path).backlog(5).path_mode(0o600);
    let _workers = start_workers(builder, |service| service).unwrap();

    assert_eq!(std::fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    if cfg!(not(any(target_os = "illumos", target_os = "solaris"))) {
        let start_with_reuse_port = |address: &str| {
            start_workers(WorkersBuilder::new().listen(address).reuse_port(true), |service| service)
        };
        let first_workers = start_with_reuse_port("127.0.0.1:0").unwrap();
        drop(start_with_reuse_port(&first_workers.address().to_string()).unwrap());
    }
}
