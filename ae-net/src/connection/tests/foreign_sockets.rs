//! Safe code can construct any `Socket`, so the `Kernel` must reject those that it has not issued.

use std::fmt::Debug;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use super::fixture::open_null_file;
use crate::system::{
    AckStatus, Datagrams, End, Kernel, ReadBuffer, ReadRequest, Role, Setting, Socket, System,
    WriteRequest,
};

/// The same on every supported system.
const EBADF: i32 = 9;

/// A connected socket that the test owns, with input pending.
struct ForeignSocket {
    local: UnixStream,
    peer: UnixStream,
}

impl ForeignSocket {
    fn new() -> Self {
        let (local, mut peer) = UnixStream::pair().unwrap();
        local.set_nonblocking(true).unwrap();
        peer.set_nonblocking(true).unwrap();
        peer.write_all(b"input").unwrap();
        Self { local, peer }
    }

    fn to_socket(&self) -> Socket {
        Socket(self.local.as_raw_fd().try_into().unwrap())
    }

    /// Asserts that the socket has not been read, written, shut down or closed.
    fn assert_unchanged(mut self) {
        let mut bytes = [0; 16];
        assert_eq!(self.peer.read(&mut bytes).unwrap_err().kind(), ErrorKind::WouldBlock);
        let len = self.local.read(&mut bytes).unwrap();
        assert_eq!(&bytes[..len], b"input");
    }
}

#[track_caller]
fn assert_ebadf(result: io::Result<impl Debug>) {
    assert_eq!(result.unwrap_err().raw_os_error(), Some(EBADF));
}

#[test]
fn kernel_rejects_a_socket_that_it_has_not_issued() {
    let foreign = ForeignSocket::new();
    let mut kernel = Kernel::default();
    for socket in [foreign.to_socket(), Socket(u32::MAX)] {
        assert_ebadf(kernel.read(socket, &mut ReadBuffer::new(&mut [0; 16], 0)));
        assert_ebadf(kernel.write(socket, &[IoSlice::new(b"output")], false));
        assert_ebadf(kernel.send_file(socket, &open_null_file().file, 0, 1).unwrap());
        assert_ebadf(kernel.receive_from(socket, &mut Datagrams::default()));
        assert_ebadf(kernel.accept(socket));
        assert_ebadf(kernel.connect(socket));
        assert_ebadf(kernel.detach(socket));
        assert_ebadf(kernel.shutdown_write(socket));
        assert_ebadf(kernel.set(socket, Setting::DiscardInput));
        assert_ebadf(kernel.address(socket, End::Local));
        assert_eq!(kernel.probe(socket).error.unwrap().raw_os_error(), Some(EBADF));
        assert_eq!(kernel.get_ack_status(socket), AckStatus::Complete);
        assert!(kernel.fd(socket).is_none());
        kernel.close(socket);
    }
    drop(kernel);
    foreign.assert_unchanged();
}

/// With the feature `uring`, a batch passes the numbers of its sockets to the ring as fds.
#[test]
fn kernel_rejects_a_foreign_socket_in_a_batch() {
    let foreign = ForeignSocket::new();
    let mut kernel = Kernel::default().smallest_batch(1);
    assert!(kernel.batch_size() >= 1);

    let mut reads = [ReadRequest::new(foreign.to_socket(), Vec::with_capacity(16), 16)];
    kernel.read_batch(&mut reads);
    let [read] = reads;
    assert_ebadf(read.result);

    let mut writes = [WriteRequest::new(foreign.to_socket())];
    writes[0].io_slices.push(IoSlice::new(b"output"));
    kernel.write_batch(&mut writes);
    let [write] = writes;
    assert_ebadf(write.result);
    foreign.assert_unchanged();
}

#[test]
fn kernel_splices_neither_from_nor_to_a_foreign_socket() {
    use crate::system::Spliced::{ReadFailed, WriteFailed};

    let foreign = ForeignSocket::new();
    let mut kernel = Kernel::default();
    let (local, mut peer) = UnixStream::pair().unwrap();
    peer.write_all(b"relayed").unwrap();
    let issued = kernel.adopt(local.into(), Role::Connection).unwrap();

    let results =
        (kernel.splice(foreign.to_socket(), issued), kernel.splice(issued, foreign.to_socket()));
    match results {
        (Some(ReadFailed(read_error)), Some(WriteFailed(write_error))) => {
            assert_eq!(read_error.raw_os_error(), Some(EBADF));
            assert_eq!(write_error.raw_os_error(), Some(EBADF));
        }
        (None, None) if !cfg!(target_os = "linux") => {}
        _ => panic!("expected ReadFailed and WriteFailed, got {results:?}"),
    }
    foreign.assert_unchanged();
}
