//! Hooks for clocks and sleeps.

use std::time::Duration;

use libc::{c_int, c_uint, c_void, clockid_t, time_t, timespec, timeval};

use crate::process::{Context, lock};

/// The time that `sched_yield` takes, so that a thread which spins on it lets the others progress.
const YIELD_TIME: Duration = Duration::from_micros(20);

/// Returns `None` for a clock that is not simulated, such as one of CPU time.
pub(super) fn read_clock(context: &Context<'_>, clock: clockid_t) -> Option<Duration> {
    match clock {
        libc::CLOCK_REALTIME | libc::CLOCK_REALTIME_COARSE | libc::CLOCK_TAI => {
            let machine = &context.process.machine;
            let settings = *lock(&machine.environment.clock_settings);
            Some(lock(&machine.clock).read(context.read_clock(), settings))
        }
        libc::CLOCK_MONOTONIC
        | libc::CLOCK_MONOTONIC_COARSE
        | libc::CLOCK_MONOTONIC_RAW
        | libc::CLOCK_BOOTTIME => Some(Duration::from_nanos(context.read_clock().as_nanos())),
        _ => None,
    }
}

/// Returns `None` for an invalid value, which libc then rejects.
pub(super) fn to_duration(time: &timespec) -> Option<Duration> {
    let nanos = u32::try_from(time.tv_nsec).ok().filter(|&nanos| nanos < 1_000_000_000)?;
    Some(Duration::new(time.tv_sec.try_into().ok()?, nanos))
}

fn sleep_for<T: Default>(context: &Context<'_>, duration: Duration) -> Option<T> {
    context.sleep(duration);
    Some(T::default())
}

define_hooks! {
    fn [clock_gettime](clock: clockid_t, result: *mut timespec) -> c_int = |context| {
        let time = read_clock(context, clock)?;
        *result.as_mut()? =
            timespec { tv_sec: time.as_secs() as time_t, tv_nsec: time.subsec_nanos().into() };
        Some(0)
    };

    fn [gettimeofday](result: *mut timeval, _zone: *mut c_void) -> c_int = |context| {
        let time = read_clock(context, libc::CLOCK_REALTIME)?;
        *result.as_mut()? =
            timeval { tv_sec: time.as_secs() as time_t, tv_usec: time.subsec_micros().into() };
        Some(0)
    };

    fn [time](result: *mut time_t) -> time_t = |context| {
        let seconds = read_clock(context, libc::CLOCK_REALTIME)?.as_secs() as time_t;
        if let Some(result) = result.as_mut() {
            *result = seconds;
        }
        Some(seconds)
    };

    fn [clock_nanosleep](
        clock: clockid_t, flags: c_int, time: *const timespec, _remainder: *mut timespec
    ) -> c_int = |context| {
        let now = read_clock(context, clock)?;
        let mut duration = to_duration(time.as_ref()?)?;
        if flags & libc::TIMER_ABSTIME != 0 {
            duration = duration.saturating_sub(now);
        }
        sleep_for(context, duration)
    };

    fn [nanosleep](duration: *const timespec, _remainder: *mut timespec) -> c_int =
        |context| sleep_for(context, to_duration(duration.as_ref()?)?);

    fn [usleep](micros: c_uint) -> c_int =
        |context| sleep_for(context, Duration::from_micros(micros.into()));

    fn [sleep](seconds: c_uint) -> c_uint =
        |context| sleep_for(context, Duration::from_secs(seconds.into()));

    fn [sched_yield]() -> c_int = |context| sleep_for(context, YIELD_TIME);
}
