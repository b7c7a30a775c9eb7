//! A minimal loop on epoll and a timerfd, with an inlined handler. It measures the kernel's cost, which
//! is the lower bound for the other subjects.

use std::os::fd::RawFd;
use std::time::Duration;

use anyhow::Result;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::sample::create_skip_error;
use crate::subjects::subject::{Category, Subject};
use crate::workloads::files::{FileLoop, FileLoopFamily, Progress, ReadHandler, borrow_fd};
use crate::workloads::servers::{ServerJob, UnbufferedServer};
use crate::workloads::timers::{TimerLoop, TimerOptions};

pub(super) fn create_subject() -> Subject {
    const SINGLE_TIMER: &str = "only one timer, a timerfd";
    Subject {
        timers: Ok(|job| {
            if job.measures_lateness() {
                job.sample::<TimerAdapter>()
            } else {
                Err(create_skip_error(SINGLE_TIMER))
            }
        }),
        heartbeat: Err(SINGLE_TIMER),
        fan_out: Ok(ServerJob::sample::<UnbufferedServer<Raw>>),
        ..Subject::with_file_events::<Raw>("raw", Category::Raw)
    }
}

/// Treats `EINTR` as zero events. The kernel interrupts `epoll_wait` when it tears down the io_uring
/// instance of an earlier sample.
#[inline]
pub(super) fn wait_for_events(
    epoll: &Epoll,
    events: &mut [EpollEvent],
    timeout: EpollTimeout,
) -> nix::Result<usize> {
    match epoll.wait(events, timeout) {
        Err(nix::Error::EINTR) => Ok(0),
        result => result,
    }
}

struct Raw;

impl FileLoopFamily for Raw {
    type Loop<H: ReadHandler> = FileAdapter<H>;
}

struct FileAdapter<H> {
    epoll: Epoll,
    events: Vec<EpollEvent>,
    progress: Progress<H>,
    timeout: EpollTimeout,
}

impl<H: ReadHandler> FileAdapter<H> {
    /// Returns `true` if the handler requests a stop.
    #[inline]
    fn poll(&mut self, timeout: EpollTimeout) -> Result<bool> {
        let event_count = wait_for_events(&self.epoll, &mut self.events, timeout)?;
        let mut should_stop = false;
        for fd in self.events[..event_count].iter().map(|event| event.data() as RawFd) {
            should_stop = self.progress.on_readable(fd);
            if H::IS_ONE_SHOT {
                self.epoll.delete(borrow_fd(fd))?;
            }
        }
        Ok(should_stop)
    }
}

impl<H: ReadHandler> FileLoop<H> for FileAdapter<H> {
    fn new(progress: Progress<H>, set_size: usize) -> Result<Self> {
        let events = vec![EpollEvent::empty(); set_size.min(1024)];
        Ok(Self {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            events,
            progress,
            timeout: EpollTimeout::NONE,
        })
    }

    fn with_progress<R>(&mut self, callback: impl FnOnce(&mut Progress<H>) -> R) -> R {
        callback(&mut self.progress)
    }

    fn register_fd(&mut self, fd: RawFd) -> Result<()> {
        Ok(self.epoll.add(borrow_fd(fd), EpollEvent::new(EpollFlags::EPOLLIN, fd as u64))?)
    }

    fn set_write_interest(&mut self, fd: RawFd, is_enabled: bool) -> Result<()> {
        let flags = if is_enabled {
            EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT
        } else {
            EpollFlags::EPOLLIN
        };
        Ok(self.epoll.modify(borrow_fd(fd), &mut EpollEvent::new(flags, fd as u64))?)
    }

    fn run(&mut self) -> Result<()> {
        while !self.poll(self.timeout)? {}
        Ok(())
    }

    #[inline]
    fn run_iteration(&mut self) -> Result<()> {
        self.poll(EpollTimeout::ZERO)?;
        Ok(())
    }

    fn enable_busy_poll(&mut self) {
        self.timeout = EpollTimeout::ZERO;
    }
}

struct TimerAdapter {
    epoll: Epoll,
    timerfd: TimerFd,
    fired_count: usize,
}

impl TimerLoop for TimerAdapter {
    type Delay = Expiration;

    fn new(_: TimerOptions) -> Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let timerfd = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        epoll.add(&timerfd, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?;
        Ok(Self { epoll, timerfd, fired_count: 0 })
    }

    fn convert_delay(delay: Duration) -> Expiration {
        Expiration::OneShot(delay.into())
    }

    fn start_timer<const READS_CLOCK: bool>(&mut self, _: usize, delay: Expiration) {
        self.timerfd
            .set(delay, TimerSetTimeFlags::empty())
            .expect("timerfd_settime accepts the delay");
    }

    fn cancel_timer(&mut self, _: usize) {
        self.timerfd.unset().expect("timerfd_settime disarms the timer");
    }

    fn run_iteration(&mut self, may_block: bool) -> Result<usize> {
        let timeout = if may_block { EpollTimeout::NONE } else { EpollTimeout::ZERO };
        self.fired_count += wait_for_events(&self.epoll, &mut [EpollEvent::empty()], timeout)?;
        Ok(self.fired_count)
    }
}
