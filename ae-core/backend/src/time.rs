//! Points on the monotonic clock, and poll timeouts.

use std::ops::{Add, AddAssign, Sub};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};

use crate::TimeoutOverrun;

/// The clock that `std::time::Instant` uses, so that a timer is never early when measured with it.
#[cfg(target_vendor = "apple")]
const CLOCK: ClockId = ClockId::from_raw(libc::CLOCK_UPTIME_RAW);
#[cfg(not(target_vendor = "apple"))]
const CLOCK: ClockId = ClockId::CLOCK_MONOTONIC;

const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// A point on the monotonic clock, in nanoseconds.
///
/// Unlike `Instant`, it is a single `u64`, and its arithmetic saturates instead of panicking.
///
/// ```
/// # use ae_backend::Time;
/// use std::time::Duration;
///
/// let start = Time::now();
/// assert_eq!((start + Duration::from_secs(2)) - start, Duration::from_secs(2));
/// assert_eq!(start + Duration::MAX, Time::MAX);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(u64);

impl Time {
    /// The maximum time, 584 years after the clock's epoch. A deadline at this time never expires.
    pub const MAX: Self = Self(u64::MAX);

    /// Reads the system clock. In a callback, prefer `EventLoop::now`, which supports virtual time.
    #[inline]
    #[must_use]
    pub fn now() -> Self {
        let now = clock_gettime(CLOCK).expect("clock_gettime supports the monotonic clock");
        Self(now.tv_sec() as u64 * NANOS_PER_SECOND + now.tv_nsec() as u64)
    }

    /// Returns the time that is `nanos` nanoseconds after the clock's epoch.
    #[inline]
    #[must_use]
    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    /// Returns the nanoseconds since the clock's epoch, which is usually the system's boot time.
    #[inline]
    #[must_use]
    pub const fn as_nanos(self) -> u64 {
        self.0
    }
}

/// The `Instant` of the clock's epoch. `Instant` is opaque, so this is estimated by reading both clocks
/// several times. The error is a few nanoseconds, in the direction that never makes a deadline early.
static EPOCH: LazyLock<Instant> = LazyLock::new(|| {
    let estimate_epoch = || Instant::now() - Duration::from_nanos(Time::now().0);
    (0..4).fold(estimate_epoch(), |latest, _| latest.max(estimate_epoch()))
});

/// ```
/// # use ae_backend::Time;
/// let instant = std::time::Instant::now();
/// assert_eq!(instant, Time::from(instant).into());
/// ```
impl From<Instant> for Time {
    fn from(instant: Instant) -> Self {
        Self(0) + instant.saturating_duration_since(*EPOCH)
    }
}

impl From<Time> for Instant {
    fn from(time: Time) -> Self {
        *EPOCH + Duration::from_nanos(time.0)
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, delay: Duration) -> Self {
        Self(u64::try_from(u128::from(self.0) + delay.as_nanos()).unwrap_or(u64::MAX))
    }
}

impl AddAssign<Duration> for Time {
    #[inline]
    fn add_assign(&mut self, delay: Duration) {
        *self = *self + delay;
    }
}

/// Returns the time elapsed since `earlier`, or zero if `earlier` is later than `self`.
impl Sub for Time {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// The timeout of a poll.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// Do not block.
    No,
    /// Block until this deadline, which may have expired.
    Until(Time),
    /// Block indefinitely.
    Forever,
}

impl Wait {
    /// The maximum timeout that every kernel accepts.
    #[doc(alias = "MAX_TIMEOUT")]
    pub const LONGEST_TIMEOUT: Duration = Duration::from_hours(24);

    /// Returns the timeout for one system call, or `None` to block indefinitely. Repeat the system call
    /// until [`is_over`](Self::is_over) returns `true`.
    ///
    /// Kernels overrun a timeout in proportion to its length. A long timeout is therefore shortened,
    /// and subsequent shorter calls meet the deadline precisely.
    #[inline]
    #[must_use]
    pub fn next_timeout(self) -> Option<Duration> {
        self.next_timeout_for(TimeoutOverrun::NATIVE)
    }

    /// As [`next_timeout`](Self::next_timeout), for a kernel with the given `overrun`.
    ///
    /// ```
    /// # use ae_backend::{Time, TimeoutOverrun, Wait};
    /// use std::time::Duration;
    ///
    /// let wait = Wait::Until(Time::now() + Duration::from_millis(800));
    /// let timeout = wait.next_timeout_for(TimeoutOverrun::FREEBSD).unwrap();
    /// assert!(timeout <= Duration::from_millis(700));
    /// ```
    #[inline]
    #[must_use]
    pub fn next_timeout_for(self, overrun: TimeoutOverrun) -> Option<Duration> {
        match self {
            Self::No => Some(Duration::ZERO),
            Self::Forever => None,
            Self::Until(deadline) => {
                let timeout = overrun.shorten_timeout(deadline - Time::now());
                Some(timeout.min(Self::LONGEST_TIMEOUT))
            }
        }
    }

    /// Returns `true` if the wait has expired, so that a poll may return without events.
    #[doc(alias = "is_expired")]
    #[inline]
    #[must_use]
    pub fn is_over(self) -> bool {
        match self {
            Self::No => true,
            Self::Until(deadline) => Time::now() >= deadline,
            Self::Forever => false,
        }
    }
}
