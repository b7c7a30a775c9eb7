//! An echo server for small messages that uses system calls directly.

use std::collections::HashMap;
use std::io::Read;
use std::net::TcpListener;
use std::os::fd::AsRawFd;

use anyhow::Result;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use socket2::Socket;

use crate::subjects::raw::wait_for_events;
use crate::workloads::programs::{Environment, ServerKind};

pub(super) fn run_server(_: ServerKind, environment: &Environment) -> Result<()> {
    let listener = Socket::from(TcpListener::bind(environment.address)?);
    listener.set_nonblocking(true)?;
    listener.set_tcp_nodelay(true)?;

    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    let register_socket = |socket: &Socket| {
        epoll.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, socket.as_raw_fd() as u64))
    };
    register_socket(&listener)?;

    let mut events = [EpollEvent::empty(); 1024];
    let mut buffer = [0; 4096];
    let mut clients = HashMap::<i32, Socket>::new();
    loop {
        let event_count = wait_for_events(&epoll, &mut events, EpollTimeout::NONE)?;
        for fd in events[..event_count].iter().map(|event| event.data() as i32) {
            let Some(socket) = clients.get_mut(&fd) else {
                while let Ok((client, _)) =
                    listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)
                {
                    register_socket(&client)?;
                    clients.insert(client.as_raw_fd(), client);
                }
                continue;
            };

            if let Ok(len @ 1..) = socket.read(&mut buffer) {
                socket.send(&buffer[..len])?;
            } else {
                clients.remove(&fd);
            }
        }
    }
}
