//! A forked child must not affect the sockets or the io_uring instance of its parent.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;

use ae_net::Net;
use ae_net::system::Kernel;
use ae_testkit::on_backends;
use socket2::SockRef;

use crate::{create_echo_service, create_loop, run_iterations};

run_on!([epoll]:
    forked_child_does_not_share_ring_with_parent,
    dropping_loop_in_forked_child_resets_no_connection,
);

fn forked_child_does_not_share_ring_with_parent() {
    let mut el = create_loop();
    el.use_system(Kernel::default().smallest_batch(1)).unwrap();
    // This creates the ring.
    el.batches_calls();

    // SAFETY: the test runs in a separate process, whose only other thread waits for this one.
    let child_pid = unsafe { libc::fork() };
    let is_child = child_pid == 0;
    let (socket, mut peer) = UnixStream::pair().unwrap();
    el.adopt(socket, &create_echo_service()).unwrap();
    for round in 0..2000 {
        let request = [round as u8, u8::from(is_child)];
        peer.write_all(&request).unwrap();
        while el.counters().bytes_sent <= 2 * round {
            run_iterations(&mut el, 1);
        }

        let mut reply = [0; 2];
        peer.read_exact(&mut reply).unwrap();
        assert_eq!(reply, request);
    }

    if is_child {
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(42) };
    }
    let mut status = -1;
    // SAFETY: `status` outlives the call.
    unsafe { libc::waitpid(child_pid, &mut status, 0) };
    assert_eq!(libc::WEXITSTATUS(status), 42);
}

fn dropping_loop_in_forked_child_resets_no_connection() {
    let mut el = create_loop();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let conn = el.adopt(socket.try_clone().unwrap(), &create_echo_service()).unwrap();
    let _pending_reply = el.owe_reply(conn);

    // SAFETY: the test runs in a separate process, whose only other thread waits for this one.
    unsafe {
        let child_pid = libc::fork();
        if child_pid == 0 {
            drop(el);
            libc::_exit(0);
        }
        libc::waitpid(child_pid, std::ptr::null_mut(), 0);
    }
    assert_eq!(SockRef::from(&socket).linger().unwrap(), None);
}
