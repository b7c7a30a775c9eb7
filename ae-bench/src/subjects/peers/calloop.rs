//! The adapters for calloop.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use calloop::channel::{Event, Sender, channel};
use calloop::generic::Generic;
use calloop::timer::{TimeoutAction, Timer};
use calloop::{Dispatcher, EventLoop, Interest, LoopHandle, Mode, PostAction, RegistrationToken};

use crate::workloads::files::{FileLoop, FileLoopFamily, Progress, ReadHandler, borrow_fd};
use crate::workloads::heartbeat::{RepeatMode, RepeatingTimerLoop, record_firing};
use crate::workloads::posts::{MessageCounter, PostLoop};
use crate::workloads::timers::{TimerLoop, TimerOptions};

pub(super) struct Calloop;

impl FileLoopFamily for Calloop {
    type Loop<H: ReadHandler> = FileAdapter<H>;
}

struct State<H> {
    progress: Progress<H>,
    should_stop: bool,
}

type Source<H> = (Dispatcher<'static, Generic<BorrowedFd<'static>>, State<H>>, RegistrationToken);

pub(super) struct FileAdapter<H> {
    el: EventLoop<'static, State<H>>,
    state: State<H>,
    sources: Vec<Option<Source<H>>>,
}

impl<H: ReadHandler> FileLoop<H> for FileAdapter<H> {
    fn new(progress: Progress<H>, set_size: usize) -> Result<Self> {
        Ok(Self {
            el: EventLoop::try_new()?,
            state: State { progress, should_stop: false },
            sources: vec![None; set_size],
        })
    }

    fn with_progress<R>(&mut self, callback: impl FnOnce(&mut Progress<H>) -> R) -> R {
        callback(&mut self.state.progress)
    }

    fn register_fd(&mut self, fd: RawFd) -> Result<()> {
        let source = Dispatcher::new(
            Generic::new(borrow_fd(fd), Interest::READ, Mode::Level),
            |_, fd, state: &mut State<H>| {
                state.should_stop = state.progress.on_readable(fd.as_raw_fd());
                Ok(if H::IS_ONE_SHOT { PostAction::Remove } else { PostAction::Continue })
            },
        );
        let token = self.el.handle().register_dispatcher(source.clone())?;
        self.sources[fd as usize] = if H::IS_ONE_SHOT { None } else { Some((source, token)) };
        Ok(())
    }

    fn set_write_interest(&mut self, fd: RawFd, is_enabled: bool) -> Result<()> {
        let (source, token) = self.sources[fd as usize].as_ref().expect("fd is registered");
        source.as_source_mut().interest = if is_enabled { Interest::BOTH } else { Interest::READ };
        Ok(self.el.handle().update(token)?)
    }

    fn run(&mut self) -> Result<()> {
        self.state.should_stop = false;
        while !self.state.should_stop {
            self.el.dispatch(None, &mut self.state)?;
        }
        Ok(())
    }

    fn run_iteration(&mut self) -> Result<()> {
        Ok(self.el.dispatch(Duration::ZERO, &mut self.state)?)
    }
}

pub(super) struct TimerAdapter {
    el: EventLoop<'static, usize>,
    handle: LoopHandle<'static, usize>,
    fired_count: usize,
    cached_time: Instant,
    tokens: Vec<Option<RegistrationToken>>,
}

impl TimerAdapter {
    fn insert_timer(&mut self, index: usize, source: Timer, captured: impl Copy + 'static) {
        let token = self.handle.insert_source(source, move |_, (), fired_count| {
            std::hint::black_box(captured);
            *fired_count += 1;
            TimeoutAction::Drop
        });
        self.tokens[index] = token.ok();
    }
}

impl TimerLoop for TimerAdapter {
    const MAX_TIMER_COUNT: usize = 10_000;
    const START_WITH_LARGE_CLOSURE: Option<fn(&mut Self, usize, Duration)> =
        Some(|adapter, index, delay| {
            let source = Timer::from_deadline(adapter.cached_time + delay);
            adapter.insert_timer(index, source, [index as u64; 8]);
        });
    type Delay = Duration;

    fn new(options: TimerOptions) -> Result<Self> {
        let el = EventLoop::try_new()?;
        Ok(Self {
            handle: el.handle(),
            el,
            fired_count: 0,
            cached_time: Instant::now(),
            tokens: vec![None; options.capacity],
        })
    }

    fn convert_delay(delay: Duration) -> Duration {
        delay
    }

    fn start_timer<const READS_CLOCK: bool>(&mut self, index: usize, delay: Duration) {
        let source = if READS_CLOCK {
            Timer::from_duration(delay)
        } else {
            Timer::from_deadline(self.cached_time + delay)
        };
        self.insert_timer(index, source, index);
    }

    fn cancel_timer(&mut self, index: usize) {
        self.handle.remove(self.tokens[index].expect("the timer has been started"));
    }

    fn with_cached_clock(&mut self, body: impl FnOnce(&mut Self)) {
        self.cached_time = Instant::now();
        body(self);
    }

    fn run_iteration(&mut self, may_block: bool) -> Result<usize> {
        let timeout = if may_block { None } else { Some(Duration::ZERO) };
        self.el.dispatch(timeout, &mut self.fired_count)?;
        Ok(self.fired_count)
    }
}

impl RepeatingTimerLoop for TimerAdapter {
    fn start_repeating_timer(&mut self, index: usize, initial_delay: Duration, period: Duration) {
        let token = self.handle.insert_source(
            Timer::from_duration(initial_delay),
            move |deadline, (), _| {
                record_firing(index, RepeatMode::FixedRate);
                TimeoutAction::ToInstant(deadline + period)
            },
        );
        self.tokens[index] = token.ok();
    }
}

pub(super) struct PostAdapter {
    el: EventLoop<'static, MessageCounter>,
    sender: Sender<u64>,
}

impl PostLoop for PostAdapter {
    fn new() -> Result<Self> {
        let el = EventLoop::<MessageCounter>::try_new()?;
        let (sender, receiver) = channel();
        let signal = el.get_signal();
        let insert_result = el.handle().insert_source(receiver, move |event, (), counter| {
            if let Event::Msg(message) = event
                && counter.record_message(message)
            {
                signal.stop();
            }
        });
        insert_result.map_err(|error| anyhow!("{error}"))?;
        Ok(Self { el, sender })
    }

    fn create_sender(&mut self) -> impl FnMut(u64) + Send + 'static {
        let sender = self.sender.clone();
        move |message| sender.send(message).expect("the loop is running")
    }

    fn run(&mut self, counter: &mut MessageCounter) -> Result<()> {
        Ok(self.el.run(None, counter, |_| {})?)
    }
}
