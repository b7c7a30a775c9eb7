//! The adapter for mio, with the fd as the token.

use std::os::fd::RawFd;
use std::time::Duration;

use anyhow::Result;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use crate::workloads::files::{FileLoop, FileLoopFamily, Progress, ReadHandler};

pub(super) struct Mio;

impl FileLoopFamily for Mio {
    const IS_EDGE_TRIGGERED: bool = true;
    type Loop<H: ReadHandler> = FileAdapter<H>;
}

pub(super) struct FileAdapter<H> {
    poll: Poll,
    events: Events,
    progress: Progress<H>,
}

impl<H: ReadHandler> FileAdapter<H> {
    /// Returns `true` if the handler requests a stop.
    #[inline]
    fn poll(&mut self, timeout: Option<Duration>) -> Result<bool> {
        match self.poll.poll(&mut self.events, timeout) {
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => return Ok(false),
            result => result?,
        }

        let mut should_stop = false;
        for fd in self.events.iter().map(|event| event.token().0 as RawFd) {
            should_stop = self.progress.on_readable(fd);
            if H::IS_ONE_SHOT {
                self.poll.registry().deregister(&mut SourceFd(&fd))?;
            }
        }
        Ok(should_stop)
    }
}

impl<H: ReadHandler> FileLoop<H> for FileAdapter<H> {
    fn new(progress: Progress<H>, _: usize) -> Result<Self> {
        Ok(Self { poll: Poll::new()?, events: Events::with_capacity(1024), progress })
    }

    fn with_progress<R>(&mut self, callback: impl FnOnce(&mut Progress<H>) -> R) -> R {
        callback(&mut self.progress)
    }

    fn register_fd(&mut self, fd: RawFd) -> Result<()> {
        let token = Token(fd as usize);
        Ok(self.poll.registry().register(&mut SourceFd(&fd), token, Interest::READABLE)?)
    }

    fn set_write_interest(&mut self, fd: RawFd, is_enabled: bool) -> Result<()> {
        let interest =
            if is_enabled { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
        Ok(self.poll.registry().reregister(&mut SourceFd(&fd), Token(fd as usize), interest)?)
    }

    fn run(&mut self) -> Result<()> {
        while !self.poll(None)? {}
        Ok(())
    }

    fn run_iteration(&mut self) -> Result<()> {
        self.poll(Some(Duration::ZERO))?;
        Ok(())
    }
}
