//! The scripted peer: blocking calls on std's sockets, and rustls without an adapter.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustls::{ClientConnection, ServerConnection};
use socket2::{Domain, SockRef, Socket, Type};

use crate::outcome::Log;
use crate::payload::INPUT;
use crate::runtime::{Context, LISTEN_ADDRESS};
use crate::scenario::{PeerStep, Setup};
use crate::tls;

const PROMPT_CHUNK_LEN: usize = 16 << 10;
const SLOW_CHUNK_LEN: usize = 3001;
const SLOW_PAUSE: Duration = Duration::from_micros(100);

/// How long a socket must stay full to end `WriteUntilBlocked`. Ending early only checks less.
const BLOCKED_TIMEOUT: Duration = Duration::from_millis(80);

pub(crate) fn create_listener() -> io::Result<TcpListener> {
    let socket = create_socket()?;
    socket.bind(&LISTEN_ADDRESS.parse::<SocketAddr>().unwrap().into())?;
    socket.listen(1)?;
    Ok(socket.into())
}

pub(crate) fn connect_to(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = create_socket()?;
    socket.connect(&address.into())?;
    Ok(socket.into())
}

fn create_socket() -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    // Small buffers give back-pressure after little data.
    socket.set_recv_buffer_size(16 << 10)?;
    socket.set_send_buffer_size(32 << 10)?;
    // With loopback's 64 KiB segments, such a window would reopen only on TCP's persist timer.
    socket.set_tcp_mss(4096)?;
    socket.set_tcp_nodelay(true)?;
    Ok(socket)
}

pub(crate) fn run_peer(context: &Context, mut socket: TcpStream) -> io::Result<()> {
    let session = complete_handshake(context.scenario.setup, &mut socket)?;
    let mut peer = Some(Peer { socket, session, log: context.log.clone() });
    for &step in &context.scenario.peer {
        context.log.lock().current_step = format!("{step:?}");
        match step {
            PeerStep::Signal(checkpoint) => context.checkpoints.signal(checkpoint),
            PeerStep::Wait(checkpoint) => context.checkpoints.block_until(checkpoint),
            PeerStep::Close => peer = None,
            PeerStep::Reset => {
                let peer = peer.take().expect("the socket is open");
                SockRef::from(&peer.socket).set_linger(Some(Duration::ZERO))?;
            }
            _ => {
                if let Err(error) = peer.as_mut().expect("the socket is open").run_io_step(step) {
                    context.log.lock().record_write_failure(&error);
                }
            }
        }
    }
    context.log.lock().current_step = "exit".to_owned();
    Ok(())
}

fn complete_handshake(
    setup: Setup,
    socket: &mut TcpStream,
) -> io::Result<Option<rustls::Connection>> {
    let Some(configs) = setup.tls.map(tls::get_configs) else { return Ok(None) };
    let mut session: rustls::Connection = if setup.is_server {
        ClientConnection::new(Arc::clone(&configs.client), tls::get_server_name()).unwrap().into()
    } else {
        ServerConnection::new(Arc::clone(&configs.server)).unwrap().into()
    };
    // `complete_io` may read on after the handshake, and so consume the end of the stream.
    loop {
        send_records(&mut session, socket)?;
        if !session.is_handshaking() {
            return Ok(Some(session));
        }
        if session.read_tls(socket)? == 0 {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "EOF in the peer's handshake"));
        }
        session.process_new_packets().map_err(io::Error::other)?;
    }
}

fn send_records(session: &mut rustls::Connection, socket: &mut TcpStream) -> io::Result<()> {
    while session.wants_write() {
        session.write_tls(socket)?;
    }
    Ok(())
}

struct Peer {
    socket: TcpStream,
    session: Option<rustls::Connection>,
    log: Log,
}

impl Peer {
    /// Returns the errors of writes. Those of reads are logged as the end of the stream.
    fn run_io_step(&mut self, step: PeerStep) -> io::Result<()> {
        match step {
            PeerStep::Read { until, is_slow } => self.read_until(until, is_slow),
            PeerStep::ReadToEnd { is_slow } => self.read_until(usize::MAX, is_slow),
            PeerStep::Write { until, is_slow } => self.write_until(until, is_slow)?,
            PeerStep::WriteUntilBlocked => {
                self.socket.set_write_timeout(Some(BLOCKED_TIMEOUT))?;
                if let Err(error) = self.write_until(INPUT.len(), false)
                    && error.kind() != ErrorKind::WouldBlock
                {
                    return Err(error);
                }
            }
            PeerStep::SendCloseNotify => {
                let session = self.session.as_mut().expect("close_notify needs TLS");
                session.send_close_notify();
                send_records(session, &mut self.socket)?;
            }
            PeerStep::SendFin => self.socket.shutdown(Shutdown::Write)?,
            _ => unreachable!("expected an I/O step, got {step:?}"),
        }
        Ok(())
    }

    fn read_until(&mut self, until: usize, is_slow: bool) {
        let is_tls = self.session.is_some();
        let mut buffer = vec![0; get_chunk_len(is_slow)];
        loop {
            let max_len = buffer.len().min(until - self.log.lock().received.len());
            if max_len == 0 {
                return;
            }
            match self.read(&mut buffer[..max_len]) {
                Ok(0) => return self.log.lock().record_read_end(Ok(()), is_tls),
                Ok(len) => self.log.lock().received.extend_from_slice(&buffer[..len]),
                Err(error) => return self.log.lock().record_read_end(Err(error), is_tls),
            }
            if is_slow {
                thread::sleep(SLOW_PAUSE);
            }
        }
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(session) = &mut self.session else { return self.socket.read(buffer) };
        loop {
            match session.reader().read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result,
            }
            session.read_tls(&mut self.socket)?;
            session.process_new_packets().map_err(io::Error::other)?;
        }
    }

    fn write_until(&mut self, until: usize, is_slow: bool) -> io::Result<()> {
        let offset = self.log.lock().written_len;
        for chunk in INPUT[offset..until].chunks(get_chunk_len(is_slow)) {
            if is_slow {
                thread::sleep(SLOW_PAUSE);
            }
            match &mut self.session {
                None => self.socket.write_all(chunk)?,
                Some(session) => {
                    session.writer().write_all(chunk)?;
                    send_records(session, &mut self.socket)?;
                }
            }
            self.log.lock().written_len += chunk.len();
        }
        Ok(())
    }
}

fn get_chunk_len(is_slow: bool) -> usize {
    if is_slow { SLOW_CHUNK_LEN } else { PROMPT_CHUNK_LEN }
}
