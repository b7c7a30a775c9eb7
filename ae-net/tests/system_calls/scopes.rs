//! Link-local IPv6 addresses, which work only with their scope id.

use std::net::{SocketAddr, SocketAddrV6, UdpSocket};

use ae_core::Flags;
use ae_net::system::Kernel;
use ae_net::{Address, Net};
use ae_testkit::on_backends;

use crate::namespace::{LINK_LOCAL_IPS, LOOPBACK_INDEX, enter_network_namespace};
use crate::{HOUR, State, create_echo_service, create_loop};

run_on!([epoll]:
    listen_and_connect_keep_the_scope,
    udp_reply_keeps_the_scope,
);

fn get_scoped_address(index: usize, port: u16) -> SocketAddr {
    SocketAddrV6::new(LINK_LOCAL_IPS[index], port, 0, LOOPBACK_INDEX).into()
}

fn create_kernel() -> Kernel {
    // The ports are ignored, so these two results are duplicates.
    Kernel::with_socket_addr_resolver(|_| {
        Ok(vec![get_scoped_address(0, 1), get_scoped_address(0, 2)])
    })
}

fn listen_and_connect_keep_the_scope() {
    if !enter_network_namespace(1500) {
        return;
    }
    for name in ["router.test:80", "[fe80::1%lo]:80"] {
        let mut el = create_loop();
        let echo = create_echo_service();
        el.use_system(create_kernel()).unwrap();
        let expected = Address::Tcp(get_scoped_address(0, 80));
        assert_eq!(el.listen(name, &echo).unwrap().addresses(), std::slice::from_ref(&expected));

        let client = echo.on_open(|_, state, _| state.is_done = true);
        let conn = el.connect(name, HOUR, &client).unwrap();
        State::default().run_until_done(&mut el, Flags::FULL_TURN);
        assert_eq!(el.peer_address(conn), Some(expected));
    }
}

fn udp_reply_keeps_the_scope() {
    if !enter_network_namespace(1500) {
        return;
    }
    for name in ["router.test:53", "[fe80::1%lo]:53", "[::]:53"] {
        let mut el = create_loop();
        el.use_system(create_kernel()).unwrap();
        let client = UdpSocket::bind(get_scoped_address(1, 0)).unwrap();
        let client_address = client.local_addr().unwrap();
        el.bind_udp(name, move |el, _, udp, bytes, peer| {
            assert_eq!(peer.address, client_address);
            // Two datagrams, so that they are sent as a batch.
            el.send_to(udp, peer, bytes);
            el.send_to(udp, peer, bytes);
            el.stop();
        })
        .unwrap();

        client.send_to(b"ping", get_scoped_address(0, 53)).unwrap();
        el.run(&mut State::default()).unwrap();
        for _ in 0..2 {
            assert_eq!(client.recv_from(&mut [0; 8]).unwrap(), (4, get_scoped_address(0, 53)));
        }
    }
}
