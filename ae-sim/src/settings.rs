//! How a simulation behaves when there is no fault.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime};

use crate::process::lock;
use crate::sim::Sim;

/// Linux's minimum size of a socket's buffer.
const MIN_BUFFER_SIZE: usize = 4096;

impl Sim {
    /// Sets the `timeout`, in simulated time, of each [`run_until`](Self::run_until) and each blocking socket
    /// call. The default is one hour.
    pub fn set_wait_timeout(&mut self, timeout: Duration) {
        self.engine.settings.borrow_mut().wait_timeout = timeout;
    }

    /// Sets the delay of a packet between two hosts. The default is 0.1 to 5 ms, and the minimum is 1 µs.
    #[track_caller]
    #[doc(alias = "set_latency")]
    pub fn set_delay(&mut self, delay: RangeInclusive<Duration>) {
        let delay = self.require_nonempty(delay);
        self.engine.network.borrow_mut().links.default_delay = delay;
    }

    /// Sets how long a sleeping loop takes to wake for a packet, a timer or a message. Events that arrive
    /// meanwhile are handled in the same iteration. The default is 5 to 250 µs.
    #[track_caller]
    pub fn set_wake_latency(&mut self, latency: RangeInclusive<Duration>) {
        let latency = self.require_nonempty(latency);
        self.engine.settings.borrow_mut().wake_latency = latency;
    }

    /// Sets how long a blocking job or a DNS lookup takes, besides its disk calls and sleeps. The default is
    /// 0.05 to 5 ms.
    #[track_caller]
    pub fn set_job_time(&mut self, duration: RangeInclusive<Duration>) {
        let duration = self.require_nonempty(duration);
        self.engine.settings.borrow_mut().job_time = duration;
    }

    /// Sets the sizes in bytes of the send and receive buffers of later connections. The default is 16 to
    /// 512 KiB, and the minimum is 4 KiB.
    #[track_caller]
    pub fn set_buffers(&mut self, sizes: RangeInclusive<usize>) {
        let clamp = |size: usize| size.clamp(MIN_BUFFER_SIZE, i32::MAX as usize) as u64;
        let (min_size, max_size) = self.require_nonempty(sizes).into_inner();
        self.engine.network.borrow_mut().buffer_sizes = clamp(min_size)..=clamp(max_size);
    }

    /// Sets the true date and time at the start of the run, which the hosts' wall clocks approximate. The default
    /// is 2027-01-01 00:00 UTC. A certificate must be valid then.
    #[track_caller]
    pub fn set_start_time(&mut self, time: SystemTime) {
        match time.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(start_time) => lock(&self.engine.environment.clock_settings).start_time = start_time,
            Err(_) => self.engine.fail(&format!("the start time {time:?} is before 1970")),
        }
    }

    /// Sets the limit on how far each host's wall clock starts ahead of or behind the true time. The default is
    /// 100 ms.
    pub fn set_clock_skew(&mut self, max_skew: Duration) {
        lock(&self.engine.environment.clock_settings).max_skew = max_skew;
    }

    #[track_caller]
    pub(crate) fn require_nonempty<T: PartialOrd + fmt::Debug>(
        &self,
        range: RangeInclusive<T>,
    ) -> RangeInclusive<T> {
        if range.is_empty() {
            self.engine.fail(&format!("the range {range:?} is empty"));
        }
        range
    }

    #[track_caller]
    pub(crate) fn require_probability(&self, probability: f64) {
        if !(0.0..=1.0).contains(&probability) {
            self.engine.fail(&format!("expected a probability from 0 to 1, got {probability}"));
        }
    }
}
