//! The adapters for ae-net on the default backend, with its default limits.

use std::net::{SocketAddr, TcpStream};

use ae_core::EventLoop;
use ae_net::system::Kernel;
use ae_net::{Conn, Net, Service, Udp};
use anyhow::{Result, ensure};

use super::ae::{BUSY_POLL_DURATION, NO_WAIT};
use crate::sample::create_skip_error;
use crate::subjects::subject::{Category, Subject};
use crate::workloads::datagrams::{BurstBuffer, DatagramJob, DatagramLoop};
use crate::workloads::servers::{Server, ServerJob};

pub(super) fn create_subject<const IS_BATCHED: bool>(name: &'static str) -> Subject {
    let defaults =
        Subject::unsupported(name, Category::Ae, "ae-net only adds connections to ae-core");
    Subject {
        echo: Ok(ServerJob::sample::<ServerAdapter<IS_BATCHED>>),
        fan_out: Ok(ServerJob::sample::<ServerAdapter<IS_BATCHED>>),
        idle_memory: Ok(ServerJob::sample::<ServerAdapter<IS_BATCHED>>),
        datagrams: if IS_BATCHED {
            defaults.datagrams
        } else {
            Ok(DatagramJob::sample::<DatagramAdapter>)
        },
        ..defaults
    }
}

/// Enables or disables batched system calls on `el`, regardless of the features of this build.
pub(super) fn configure_batching<S: 'static>(
    el: &mut EventLoop<S>,
    is_batched: bool,
) -> Result<()> {
    if !is_batched {
        el.use_system(Kernel::default().smallest_batch(None))?;
    }
    if el.batches_calls() != is_batched {
        return Err(create_skip_error("io_uring is not available"));
    }
    Ok(())
}

pub(super) fn create_loop<S: 'static>(is_batched: bool) -> Result<EventLoop<S>> {
    let mut el = EventLoop::unbounded().map_err(create_skip_error)?;
    configure_batching(&mut el, is_batched)?;
    Ok(el)
}

/// The loop's state is the number of bytes that remain to be echoed.
struct ServerAdapter<const IS_BATCHED: bool> {
    el: EventLoop<usize>,
    connections: Vec<Conn>,
}

impl<const IS_BATCHED: bool> Server for ServerAdapter<IS_BATCHED> {
    fn new(sockets: &mut Vec<TcpStream>) -> Result<Self> {
        let echo_service = Service::<usize>::new(|el, remaining_len, conn, input| {
            el.send(conn, input);
            *remaining_len -= input.len();
            if *remaining_len == 0 {
                // `run` flushes the queued output before it returns.
                el.stop();
            }
            input.len()
        });

        let mut el = create_loop(IS_BATCHED)?;
        let mut connections = Vec::with_capacity(sockets.len());
        for socket in sockets.drain(..) {
            connections.push(el.adopt(socket, &echo_service)?);
        }
        el.process_events(&mut 0, NO_WAIT)?;
        Ok(Self { el, connections })
    }

    fn echo_bytes(&mut self, mut remaining_len: usize) -> Result<()> {
        self.el.run(&mut remaining_len)?;
        // Only workloads with one connection use messages that exceed the socket's send buffer.
        while self.el.unsent(self.connections[0]) > 0 {
            self.el.process_events(&mut 0, NO_WAIT)?;
        }
        Ok(())
    }

    fn broadcast_messages(&mut self, messages: &[&[u8]]) -> Result<()> {
        for message in messages {
            for &conn in &self.connections {
                ensure!(
                    self.el.send(conn, message),
                    "send failed because the connection is closed"
                );
            }
        }
        self.el.process_events(&mut 0, NO_WAIT)?;
        Ok(())
    }

    fn enable_busy_poll(&mut self) {
        self.el.set_busy_poll(BUSY_POLL_DURATION);
    }

    fn run_idle(&mut self, duration: std::time::Duration) -> Result<()> {
        self.el.create_time_event(duration, |el, _, _| {
            el.stop();
            ae_core::Rearm::NoMore
        });
        Ok(self.el.run(&mut 0)?)
    }
}

struct DatagramAdapter {
    el: EventLoop<BurstBuffer>,
    socket: Udp,
}

impl DatagramLoop for DatagramAdapter {
    fn bind() -> Result<(Self, SocketAddr)> {
        let mut el = create_loop::<BurstBuffer>(false)?;
        let socket = el.bind_udp("127.0.0.1:0", |el, burst_buffer, _, payload, _| {
            if burst_buffer.append_payload(payload) {
                el.stop();
            }
        })?;
        let address = el.udp_addresses(socket)[0];
        Ok((Self { el, socket }, address))
    }

    fn receive_burst(&mut self, burst_buffer: &mut BurstBuffer) -> Result<()> {
        Ok(self.el.run(burst_buffer)?)
    }

    fn send_burst(&mut self, datagrams: &[(&[u8], SocketAddr)]) -> Result<()> {
        for &(payload, destination) in datagrams {
            ensure!(
                self.el.send_to(self.socket, destination, payload),
                "send_to rejected a datagram"
            );
        }
        self.el.process_events(&mut BurstBuffer::default(), NO_WAIT)?;
        Ok(())
    }
}
