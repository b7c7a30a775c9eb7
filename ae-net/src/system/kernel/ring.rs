//! Submits many reads or writes with one `io_uring_enter` call.
//!
//! Every operation is non-blocking, so all are complete when that call returns. The kernel never retains a buffer, and
//! nothing needs to be cancelled. Batching saves a sixth of the time of an echo with 50 clients on an EPYC Zen 3/4,
//! and up to a tenth for a TLS server on a Zen 5, whose system calls are cheaper.

use std::os::fd::RawFd;
use std::{io, mem, process};

use io_uring::squeue::Entry;
use io_uring::types::Fd;
use io_uring::{IoUring, opcode};

use super::syscalls::get_send_flags;
use crate::system::requests::{ReadRequest, WriteRequest};

/// A larger batch would gain little, and its input would leave the CPU cache before it is dispatched.
const MAX_BATCH_SIZE: usize = 32;

const GET_EVENTS: u32 = io_uring::EnterFlags::GETEVENTS.bits();

#[derive(Default)]
pub(super) enum Ring {
    #[default]
    Uninitialized,
    /// With the id of the process that created it, since a forked child would share its queues.
    Ready(Box<IoUring>, u32),
    /// The kernel has rejected the setup or a submission.
    Unavailable,
}

impl Ring {
    pub(super) fn batch_size(&mut self) -> usize {
        if let Self::Uninitialized = self {
            // `Send` and `Recv` have no feature flag. Fast poll is slightly newer, so it implies them.
            *self = match IoUring::new(MAX_BATCH_SIZE as u32) {
                Ok(ring) if ring.params().is_feature_fast_poll() => {
                    Self::Ready(Box::new(ring), process::id())
                }
                _ => Self::Unavailable,
            };
        }
        if let Self::Ready(..) = self { MAX_BATCH_SIZE } else { 1 }
    }

    /// Performs the reads in a prefix of `batch`, and returns the length of that prefix.
    pub(super) fn read_batch(&mut self, batch: &mut [ReadRequest]) -> usize {
        let create_entry = |_, request: &mut ReadRequest| {
            let fd = Fd(request.socket.0 as RawFd);
            let pointer =
                request.buffer.spare_capacity_mut()[..request.max_len].as_mut_ptr().cast();
            opcode::Recv::new(fd, pointer, request.max_len as u32).flags(libc::MSG_DONTWAIT).build()
        };
        let complete_request = |request: &mut ReadRequest, result: io::Result<usize>| {
            if let Ok(count) = result {
                // SAFETY: the kernel has initialised `count` bytes of the spare capacity.
                unsafe { request.buffer.set_len(request.buffer.len() + count) };
            }
            request.result = result;
        };
        // SAFETY: each entry points into the buffer of its request.
        unsafe { self.submit_batch(batch, create_entry, complete_request) }
    }

    /// Performs the writes in a prefix of `batch`, and returns the length of that prefix.
    pub(super) fn write_batch(&mut self, batch: &mut [WriteRequest<'_>]) -> usize {
        // SAFETY: all-zero bytes are a valid `msghdr`, with no address and no slices.
        let mut messages: [libc::msghdr; MAX_BATCH_SIZE] = unsafe { mem::zeroed() };
        let messages = messages.as_mut_ptr();
        let create_entry = |index: usize, request: &mut WriteRequest<'_>| {
            let fd = Fd(request.socket.0 as RawFd);
            let flags = libc::MSG_DONTWAIT | get_send_flags(request.has_more);
            if let [slice] = request.io_slices() {
                let len = slice.len().try_into().unwrap_or(u32::MAX);
                return opcode::Send::new(fd, slice.as_ptr(), len).flags(flags).build();
            }

            // SAFETY: `submit_batch` passes each `index` once, and only those below `MAX_BATCH_SIZE`.
            let message = unsafe { &mut *messages.add(index) };
            message.msg_iov = request.io_slices().as_ptr().cast_mut().cast();
            message.msg_iovlen = request.io_slices().len() as _;
            opcode::SendMsg::new(fd, message).flags(flags as u32).build()
        };
        // SAFETY: each entry points to the slices of its request, and to a message that outlives the call.
        unsafe { self.submit_batch(batch, create_entry, |request, result| request.result = result) }
    }

    /// Submits and completes up to `MAX_BATCH_SIZE` of the first `requests`, and returns their number. That is
    /// lower only if the kernel rejects the submission.
    ///
    /// # Safety
    /// The memory that each entry points to must be valid until this returns.
    unsafe fn submit_batch<T>(
        &mut self,
        requests: &mut [T],
        mut create_entry: impl FnMut(usize, &mut T) -> Entry,
        mut complete_request: impl FnMut(&mut T, io::Result<usize>),
    ) -> usize {
        if matches!(self, Self::Ready(_, process_id) if *process_id != process::id()) {
            *self = Self::Uninitialized;
        }
        let Self::Ready(ring, _) = self else { return 0 };

        let count = requests.len().min(MAX_BATCH_SIZE);
        let mut queue = ring.submission();
        for (index, request) in requests[..count].iter_mut().enumerate() {
            let entry = create_entry(index, request).user_data(index as u64);
            // SAFETY: before this method returns, each entry either completes or is dropped unread with the ring.
            unsafe { queue.push(&entry) }.expect("the submission queue is empty between batches");
        }
        drop(queue);
        while ring.submit().is_err_and(|error| error.kind() == io::ErrorKind::Interrupted) {}

        let submitted_count = count - ring.submission().len();
        while ring.completion().len() < submitted_count {
            // No known kernel completes these entries late, but returning would free buffers that it still uses.
            // SAFETY: this submits nothing, and passes no argument pointer.
            _ = unsafe {
                ring.submitter().enter::<()>(0, submitted_count as u32, GET_EVENTS, None)
            };
        }

        for completion in ring.completion() {
            let result = usize::try_from(completion.result())
                .map_err(|_| io::Error::from_raw_os_error(-completion.result()));
            complete_request(&mut requests[completion.user_data() as usize], result);
        }
        if submitted_count < count {
            *self = Self::Unavailable;
        }
        submitted_count
    }
}
