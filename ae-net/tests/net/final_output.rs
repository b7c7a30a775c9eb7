//! Output reaches the peer when the loop stops, and when `Workers` is dropped.

use std::sync::mpsc;
use std::thread;

use ae_net::Workers;

use crate::support::*;

on_every_backend!(
    dropping_workers_delivers_queued_output,
    dropping_workers_preserves_output_that_the_kernel_has_accepted,
);

#[cfg(feature = "tls")]
on_every_backend!(run_writes_all_tls_output_that_the_socket_accepts);

#[cfg(feature = "tls")]
fn run_writes_all_tls_output_that_the_socket_accepts() {
    // Several batches of records, which together fit in the socket's buffer.
    const LEN: usize = 200_000;
    let mut fixture = Fixture::new();
    let (conn, mut peer) = fixture.open_tls(create_line_service(|el, _, conn, _| {
        el.send(conn, generate_payload(LEN));
        el.close(conn);
        el.stop();
    }));

    set_fixed_buffer_sizes(&fixture.el.socket(conn).unwrap());
    set_fixed_buffer_sizes(&peer.sock);
    peer.write_all(b"request\n").unwrap();
    peer.flush().unwrap();
    fixture.el.run(&mut fixture.state).unwrap();
    drop(fixture);

    peer.sock.set_blocking();
    let mut received = Vec::new();
    let result = peer.read_to_end(&mut received).map_err(|error| error.kind());
    assert_eq!((received.len(), result), (LEN, Ok(LEN)));
    assert!(received == generate_payload(LEN));
}

fn assert_receives_payload(mut client: TcpStream, len: usize) {
    let mut received = Vec::new();
    let result = client.read_to_end(&mut received).map_err(|error| error.kind());
    assert_eq!((received.len(), result), (len, Ok(len)));
    assert!(received == generate_payload(len));
}

fn dropping_workers_delivers_queued_output() {
    let (shutdown_sender, shutdown_receiver) = mpsc::channel();
    let workers = Workers::start("127.0.0.1:0", 1, move |el: &mut Loop, _| {
        let shutdown_sender = shutdown_sender.clone();
        el.when_shutting_down(move |_, _| _ = shutdown_sender.send(()));
        let service = create_echo_service()
            .on_open(|el, _, conn| _ = el.send(conn, generate_payload(LARGE_PAYLOAD_LEN)));
        Ok((TestState::default(), service))
    })
    .unwrap();
    let client = TcpStream::connect(to_socket_addr(workers.address())).unwrap();
    client.peek(&mut [0]).unwrap();

    let reader = thread::spawn(move || {
        // Most of the output is still queued when the drop begins.
        _ = shutdown_receiver.recv_timeout(SECOND);
        assert_receives_payload(client, LARGE_PAYLOAD_LEN);
    });
    drop(workers);
    reader.join().unwrap();
}

fn dropping_workers_preserves_output_that_the_kernel_has_accepted() {
    // More than the client's receive buffer, and less than the server's send buffer.
    const LEN: usize = 100_000;
    let (sent_sender, sent_receiver) = mpsc::channel();
    let workers = Workers::start("127.0.0.1:0", 1, move |_: &mut Loop, _| {
        let sent_sender = sent_sender.clone();
        let service =
            create_echo_service().close_timeout(100 * MILLISECOND).on_open(move |el, _, conn| {
                set_fixed_buffer_sizes(&el.socket(conn).unwrap());
                el.send(conn, generate_payload(LEN));
                let sent_sender = sent_sender.clone();
                el.when_sent(conn, move |_, _, is_sent| _ = sent_sender.send(is_sent));
            });
        // With this callback, the connection is still open when the worker stops.
        Ok((TestState::default(), service.on_shutdown(|_, _, _| {})))
    })
    .unwrap();
    let client = Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();

    client.set_recv_buffer_size(16 << 10).unwrap();
    client.connect(&to_socket_addr(workers.address()).into()).unwrap();
    assert_eq!(sent_receiver.recv(), Ok(true));

    drop(workers);
    assert_receives_payload(client.into(), LEN);
}
