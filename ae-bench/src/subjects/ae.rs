//! The adapters for ae-core, generic over the backend.

use std::hint::black_box;
use std::marker::PhantomData;
use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;

use ae_core::{ApiBackend, EventLoop, FileId, Flags, Mask, Rearm, Sender, TimerId};
use anyhow::Result;

use crate::sample::{Sample, create_skip_error};
use crate::subjects::subject::{Category, Subject};
use crate::workloads::files::{FileLoop, FileLoopFamily, Progress, ReadHandler, borrow_fd};
use crate::workloads::heartbeat::{HeartbeatJob, RepeatMode, RepeatingTimerLoop, record_firing};
use crate::workloads::posts::{MessageCounter, PostJob, PostLoop, PostMethod};
use crate::workloads::timers::{TimerJob, TimerLoop, TimerOptions};

pub(super) fn create_subject<B: ApiBackend>() -> Subject {
    Subject {
        timers: Ok(TimerJob::sample::<TimerAdapter<B>>),
        heartbeat: Ok(HeartbeatJob::sample::<TimerAdapter<B>>),
        posts: Ok(sample_posts::<B>),
        ..Subject::with_file_events::<Ae<B>>(format!("ae-{}", B::NAME).leak(), Category::Ae)
    }
}

pub(super) const BUSY_POLL_DURATION: Duration = Duration::from_micros(200);
pub(super) const NO_WAIT: Flags = Flags::FULL_TURN.union(Flags::DONT_WAIT);

/// Skips the subject if the system does not permit backend `B`.
fn create_loop<S, B: ApiBackend>() -> Result<EventLoop<S, B>> {
    EventLoop::with_backend(usize::MAX).map_err(create_skip_error)
}

struct Ae<B>(PhantomData<B>);

impl<B: ApiBackend> FileLoopFamily for Ae<B> {
    type Loop<H: ReadHandler> = FileAdapter<H, B>;
}

struct FileAdapter<H, B: ApiBackend> {
    el: EventLoop<Progress<H>, B>,
    progress: Progress<H>,
    ids: Vec<Option<FileId<BorrowedFd<'static>>>>,
}

impl<H: ReadHandler, B: ApiBackend> FileLoop<H> for FileAdapter<H, B> {
    fn new(progress: Progress<H>, set_size: usize) -> Result<Self> {
        Ok(Self { el: create_loop()?, progress, ids: vec![None; set_size] })
    }

    fn with_progress<R>(&mut self, callback: impl FnOnce(&mut Progress<H>) -> R) -> R {
        callback(&mut self.progress)
    }

    fn register_fd(&mut self, fd: RawFd) -> Result<()> {
        let id = self.el.create_file_event(borrow_fd(fd), Mask::READABLE, |el, progress, event| {
            if progress.on_readable(event.id.fd()) {
                el.stop();
            }
            if H::IS_ONE_SHOT {
                el.close_file(event.id);
            }
        });
        // On systems other than Linux, select rejects high fds.
        self.ids[fd as usize] = Some(id.map_err(create_skip_error)?);
        Ok(())
    }

    #[inline]
    fn set_write_interest(&mut self, fd: RawFd, is_enabled: bool) -> Result<()> {
        let id = self.ids[fd as usize].expect("fd is registered");
        let mask = if is_enabled { Mask::BOTH } else { Mask::READABLE };
        Ok(self.el.set_file_events(id, mask)?)
    }

    fn run(&mut self) -> Result<()> {
        Ok(self.el.run(&mut self.progress)?)
    }

    #[inline]
    fn run_iteration(&mut self) -> Result<()> {
        self.el.process_events(&mut self.progress, NO_WAIT)?;
        Ok(())
    }

    fn enable_busy_poll(&mut self) {
        self.el.set_busy_poll(BUSY_POLL_DURATION);
    }
}

struct TimerAdapter<B: ApiBackend> {
    el: EventLoop<usize, B>,
    fired_count: usize,
    ids: Vec<Option<TimerId>>,
}

/// Returns a timer handler that holds `captured`, as an application's handler holds a connection id.
#[inline]
fn create_counting_handler<B: ApiBackend, C: Copy>(
    captured: C,
) -> impl FnMut(&mut EventLoop<usize, B>, &mut usize, TimerId) -> Rearm {
    move |_, fired_count, _| {
        black_box(captured);
        *fired_count += 1;
        Rearm::NoMore
    }
}

impl<B: ApiBackend> TimerLoop for TimerAdapter<B> {
    const START_WITH_LARGE_CLOSURE: Option<fn(&mut Self, usize, Duration)> =
        Some(|Self { el, ids, .. }, index, delay| {
            let deadline = el.now() + delay;
            let handler = create_counting_handler([index as u64; 8]);
            ids[index] = Some(el.create_time_event_at(deadline, handler));
        });
    type Delay = Duration;

    fn new(options: TimerOptions) -> Result<Self> {
        Ok(Self { el: create_loop()?, fired_count: 0, ids: vec![None; options.capacity] })
    }

    fn convert_delay(delay: Duration) -> Duration {
        delay
    }

    #[inline]
    fn start_timer<const READS_CLOCK: bool>(&mut self, index: usize, delay: Duration) {
        let id = if READS_CLOCK {
            self.el.create_time_event(delay, create_counting_handler(index))
        } else {
            self.el.create_time_event_at(self.el.now() + delay, create_counting_handler(index))
        };
        self.ids[index] = Some(id);
    }

    #[inline]
    fn cancel_timer(&mut self, index: usize) {
        let is_deleted = self.ids[index].is_some_and(|id| self.el.delete_time_event(id));
        assert!(is_deleted, "the timer to cancel is not pending");
    }

    #[inline]
    fn reset_timer<const READS_CLOCK: bool>(&mut self, index: usize, delay: Duration) {
        let is_reset = self.ids[index].is_some_and(|id| {
            if READS_CLOCK {
                self.el.reset_time_event(id, delay)
            } else {
                self.el.reset_time_event_at(id, self.el.now() + delay)
            }
        });
        assert!(is_reset, "the timer to reset is not pending");
    }

    #[inline]
    fn run_iteration(&mut self, may_block: bool) -> Result<usize> {
        if !may_block {
            // A non-blocking iteration does not compute the next deadline, but `TimerLoop` requires it.
            black_box(self.el.next_deadline());
        }
        let flags = if may_block { Flags::FULL_TURN } else { NO_WAIT };
        self.el.process_events(&mut self.fired_count, flags)?;
        Ok(self.fired_count)
    }
}

impl<B: ApiBackend> RepeatingTimerLoop for TimerAdapter<B> {
    const NEVER_FIRES_EARLY: bool = true;

    fn start_repeating_timer(&mut self, index: usize, initial_delay: Duration, period: Duration) {
        self.el.create_time_event(initial_delay, move |_, _, _| {
            record_firing(index, RepeatMode::FixedRate);
            Rearm::Every(period)
        });
    }
}

struct PostAdapter<B: ApiBackend, const USES_CHANNEL: bool> {
    el: EventLoop<MessageCounter, B>,
    channel: Sender<u64>,
}

#[inline]
fn on_message<B: ApiBackend>(
    el: &mut EventLoop<MessageCounter, B>,
    counter: &mut MessageCounter,
    message: u64,
) {
    if counter.record_message(message) {
        el.stop();
    }
}

impl<B: ApiBackend, const USES_CHANNEL: bool> PostLoop for PostAdapter<B, USES_CHANNEL> {
    fn new() -> Result<Self> {
        let mut el = create_loop()?;
        Ok(Self { channel: el.channel(on_message), el })
    }

    fn create_sender(&mut self) -> impl FnMut(u64) + Send + 'static {
        let handle = self.el.handle();
        let channel = self.channel.clone();
        move |message| {
            if USES_CHANNEL {
                channel.send(message).expect("the loop is running");
            } else {
                handle
                    .post(move |el, counter| on_message(el, counter, message))
                    .expect("the loop is running");
            }
        }
    }

    fn run(&mut self, counter: &mut MessageCounter) -> Result<()> {
        Ok(self.el.run(counter)?)
    }
}

fn sample_posts<B: ApiBackend>(job: &PostJob) -> Result<Sample> {
    match job.method {
        PostMethod::Closure => job.sample::<PostAdapter<B, false>>(),
        PostMethod::Channel => job.sample::<PostAdapter<B, true>>(),
    }
}
