//! A connection's named timers. Each is running, with a deadline, or stopped.

use std::time::Duration;

use ae_core::Time;

/// The minimum and the maximum interval between two checks for delivery.
const MIN_DELIVERY_INTERVAL: Duration = Duration::from_millis(1);
const MAX_DELIVERY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Timer {
    /// The timeout of `connect`.
    Connect,
    /// The handshake timeout.
    Handshake,
    /// Probes a socket that is not watched, since nothing else detects a reset on it.
    ResetCheck,
    /// Probes a closing socket until the peer has received all of its output.
    DeliveryCheck,
    /// Probes a socket for progress, on behalf of the write timeout.
    ProgressCheck,
    /// Starts reading ahead once the peer has stalled.
    ReadAhead,
    /// The write timeout.
    Write,
    /// The message timeout.
    Message,
    /// The idle timeout.
    Idle,
    /// The close timeout.
    Close,
}

impl Timer {
    /// In the order in which they are handled when they expire together.
    pub(super) const ALL: [Self; 10] = [
        Self::Connect,
        Self::Handshake,
        Self::ResetCheck,
        Self::DeliveryCheck,
        Self::ProgressCheck,
        Self::ReadAhead,
        Self::Write,
        Self::Message,
        Self::Idle,
        Self::Close,
    ];

    fn bit(self) -> u16 {
        1 << self as u16
    }
}

/// It allocates only while a timer is running, so that an idle connection stays small.
#[derive(Debug, Default)]
pub(super) struct Timers(Option<Box<TimerTable>>);

#[derive(Debug)]
struct TimerTable {
    deadlines: [Time; Timer::ALL.len()],
    /// One bit for each running timer. Stopping a timer clears its bit, and so needs no clock.
    running: u16,
    /// One bit for each timer whose current run has been extended.
    extended: u16,
    /// The undelivered bytes at the last probe, plus those that have been written since.
    unconfirmed_len: u64,
    /// Zero before the first check.
    delivery_interval: Duration,
}

impl Timers {
    #[inline]
    pub(super) fn is_allocated(&self) -> bool {
        self.0.is_some()
    }

    fn table_mut(&mut self) -> &mut TimerTable {
        self.0.get_or_insert_with(|| {
            Box::new(TimerTable {
                deadlines: [Time::MAX; Timer::ALL.len()],
                running: 0,
                extended: 0,
                unconfirmed_len: 0,
                delivery_interval: Duration::ZERO,
            })
        })
    }

    /// Starts `timer`, unless it is running.
    #[inline]
    pub(super) fn start(&mut self, timer: Timer, now: Time, duration: Duration) {
        let table = self.table_mut();
        if table.running & timer.bit() == 0 {
            table.running |= timer.bit();
            table.extended &= !timer.bit();
            table.deadlines[timer as usize] = now + duration;
        }
    }

    /// Stops `timer`. If its condition still holds, the next update starts it again.
    #[inline]
    pub(super) fn stop(&mut self, timer: Timer) {
        if let Some(table) = &mut self.0 {
            table.running &= !timer.bit();
        }
    }

    /// Moves the deadline of a running `timer`, and returns `true`, unless that has been done once already.
    pub(super) fn extend_once(&mut self, timer: Timer, deadline: Time) -> bool {
        let table = self.table_mut();
        if table.extended & timer.bit() != 0 {
            return false;
        }
        table.extended |= timer.bit();
        table.deadlines[timer as usize] = deadline;
        true
    }

    pub(super) fn has_expired(&self, timer: Timer, now: Time) -> bool {
        self.0.as_ref().is_some_and(|table| {
            table.running & timer.bit() != 0 && table.deadlines[timer as usize] <= now
        })
    }

    /// Returns the earliest deadline, and frees the table if no timer is running.
    #[inline]
    pub(super) fn poll_deadline(&mut self) -> Option<Time> {
        let table = self.0.as_ref()?;
        let running = Timer::ALL.into_iter().filter(|timer| table.running & timer.bit() != 0);
        let deadline = running.map(|timer| table.deadlines[timer as usize]).min();
        if deadline.is_none() {
            self.0 = None;
        }
        deadline
    }

    pub(super) fn has_unconfirmed_output(&self) -> bool {
        self.0.as_ref().is_some_and(|table| table.unconfirmed_len > 0)
    }

    pub(super) fn record_write(&mut self, len: usize) {
        self.table_mut().unconfirmed_len += len as u64;
    }

    /// Records the result of a probe, and returns `true` if the peer has received bytes since the last one.
    pub(super) fn record_undelivered(&mut self, undelivered_len: u32) -> bool {
        let table = self.table_mut();
        let has_progressed = u64::from(undelivered_len) != table.unconfirmed_len;
        table.unconfirmed_len = undelivered_len.into();
        has_progressed
    }

    /// The interval until the next check for delivery, or `None` before the first check.
    pub(super) fn delivery_interval(&self) -> Option<Duration> {
        Some(self.0.as_ref()?.delivery_interval).filter(|interval| !interval.is_zero())
    }

    pub(super) fn back_off_delivery_check(&mut self) {
        let interval = &mut self.table_mut().delivery_interval;
        *interval = (*interval + *interval / 4).clamp(MIN_DELIVERY_INTERVAL, MAX_DELIVERY_INTERVAL);
    }

    pub(super) fn reset_delivery_check(&mut self) {
        self.stop(Timer::DeliveryCheck);
        if let Some(table) = &mut self.0 {
            table.delivery_interval = Duration::ZERO;
        }
    }
}
