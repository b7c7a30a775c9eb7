//! A minimal loop on epoll that submits its reads and writes to io_uring in batches. It is the lower
//! bound for batched system calls.

use std::net::TcpStream;
use std::os::fd::AsRawFd;

use anyhow::{Result, ensure};
use io_uring::squeue::Entry;
use io_uring::types::Fd;
use io_uring::{IoUring, opcode};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use super::raw::wait_for_events;
use super::subject::{Category, Subject};
use crate::sample::create_skip_error;
use crate::workloads::servers::{READ_BUFFER_LEN, Server, ServerJob, ServerScenario};

const BATCH_SIZE: usize = 32;
const ONLY_ECHO: &str = "the adapter supports only the echo workloads";

pub(super) fn create_subject() -> Subject {
    Subject {
        echo: Ok(|job| match job.scenario {
            ServerScenario::Echo { .. } => ServerJob::sample::<BatchedServer>(job),
            _ => Err(create_skip_error(ONLY_ECHO)),
        }),
        ..Subject::unsupported("raw-batched", Category::Raw, ONLY_ECHO)
    }
}

struct BatchedServer {
    epoll: Epoll,
    ring: IoUring,
    events: Vec<EpollEvent>,
    buffers: Vec<Vec<u8>>,
    _sockets: Vec<TcpStream>,
}

/// Submits `entries`, which are non-blocking operations, and returns the byte count of each.
///
/// # Safety
/// The buffers that `entries` point to must outlive this call.
unsafe fn submit_batch(
    ring: &mut IoUring,
    entries: impl Iterator<Item = Entry>,
) -> Result<[u32; BATCH_SIZE]> {
    let mut byte_counts = [0; BATCH_SIZE];
    let mut queue = ring.submission();
    for (entry, index) in entries.zip(0..) {
        // SAFETY: the operation completes before this function returns, so its buffer outlives it.
        unsafe { queue.push(&entry.user_data(index)) }?;
    }
    let entry_count = queue.len();
    drop(queue);

    ring.submit_and_wait(entry_count)?;
    for completion in ring.completion() {
        byte_counts[completion.user_data() as usize] = completion.result().try_into()?;
    }
    Ok(byte_counts)
}

impl Server for BatchedServer {
    fn new(sockets: &mut Vec<TcpStream>) -> Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for socket in sockets.iter() {
            epoll.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, socket.as_raw_fd() as u64))?;
        }
        Ok(Self {
            epoll,
            ring: IoUring::new(BATCH_SIZE as u32).map_err(create_skip_error)?,
            events: vec![EpollEvent::empty(); 1024],
            buffers: vec![vec![0; READ_BUFFER_LEN]; BATCH_SIZE],
            _sockets: std::mem::take(sockets),
        })
    }

    fn echo_bytes(&mut self, mut remaining_len: usize) -> Result<()> {
        while remaining_len > 0 {
            let event_count = wait_for_events(&self.epoll, &mut self.events, EpollTimeout::NONE)?;
            for events in self.events[..event_count].chunks(BATCH_SIZE) {
                let fds = events.iter().map(|event| Fd(event.data() as i32));
                let reads = fds.clone().zip(&mut self.buffers).map(|(fd, buffer)| {
                    let read = opcode::Recv::new(fd, buffer.as_mut_ptr(), READ_BUFFER_LEN as u32);
                    read.flags(libc::MSG_DONTWAIT).build()
                });
                // SAFETY: `self.buffers` outlives the call.
                let read_lens = unsafe { submit_batch(&mut self.ring, reads) }?;

                let writes = fds.zip(&self.buffers).zip(read_lens).map(|((fd, buffer), len)| {
                    opcode::Send::new(fd, buffer.as_ptr(), len).flags(libc::MSG_DONTWAIT).build()
                });
                // SAFETY: `self.buffers` outlives the call.
                let write_lens = unsafe { submit_batch(&mut self.ring, writes) }?;
                ensure!(write_lens == read_lens, "a write was partial");

                remaining_len -= read_lens.iter().sum::<u32>() as usize;
            }
        }
        Ok(())
    }

    fn broadcast_messages(&mut self, _: &[&[u8]]) -> Result<()> {
        Err(create_skip_error(ONLY_ECHO))
    }
}
