//! Faults of one host that a test requests by name: of its process, its clock and its disk.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::disk::{CrashKind, CrashTrigger, Disk, DiskFaults};
use crate::process::lock;
use crate::sim::Sim;
use crate::trace::HostId;

/// The signals that do nothing to a process which does not watch them.
const IGNORED_SIGNALS: [i32; 5] =
    [libc::SIGCHLD, libc::SIGCONT, libc::SIGPIPE, libc::SIGURG, libc::SIGWINCH];

const STOP_SIGNALS: [i32; 4] = [libc::SIGSTOP, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];

/// On Linux.
const MAX_SIGNAL: i32 = 64;

/// At this rate backwards, a clock would stand still.
const MAX_DRIFT_PPM: f64 = 1e6;

impl Sim {
    /// Finds the host `name`, and adds what it does to the trace and to the list of faults.
    #[track_caller]
    fn begin_host_fault(&mut self, name: &str, action: &str) -> HostId {
        let host = self.engine.find_host(name);
        self.engine.record_event(host, action);
        self.log_fault(format!("{name} {action}"));
        host
    }

    /// Cuts the power of the host `name`. Its peers receive nothing, and get a reset if they send after a
    /// restart. Its disk loses or tears what was not synced.
    #[track_caller]
    #[doc(alias = "power_failure")]
    pub fn crash(&mut self, name: &str) {
        let host = self.engine.find_host(name);
        self.log_fault(format!("{name} crashes"));
        self.engine.crash(host, CrashKind::PowerFailure);
    }

    /// Kills the process of the host `name`, as `SIGKILL` does. Its kernel closes its sockets, and keeps what it
    /// has written in the page cache.
    #[track_caller]
    pub fn kill(&mut self, name: &str) {
        let host = self.engine.find_host(name);
        self.log_fault(format!("{name} is killed"));
        self.engine.crash(host, CrashKind::Kill);
    }

    /// Lets `call_count` more writes and syncs on the disk of the host `name` complete, and
    /// [crashes](Self::crash) the host in the next one, in the middle of its callback or job.
    #[track_caller]
    pub fn crash_after_disk_calls(&mut self, name: &str, call_count: u64) {
        let trigger = CrashTrigger { kind: CrashKind::PowerFailure, remaining_calls: call_count };
        let action = format!("is to crash after {call_count} disk calls");
        self.change_disk(name, &action, |disk| disk.crash_trigger = Some(trigger));
    }

    /// Starts a new process on the host `name`. If one is still running, the host [crashes](Self::crash) first.
    #[track_caller]
    pub fn restart(&mut self, name: &str) {
        let host = self.engine.find_host(name);
        self.engine.get_process(host);
        if self.engine.is_running(host) {
            self.crash(name);
        }
        self.log_fault(format!("{name} restarts"));
        self.engine.start(host);
    }

    /// Sends `signal` to the process of the host `name`. A signal that it does not watch [kills](Self::kill) it,
    /// if it would kill a real process.
    #[track_caller]
    pub fn signal(&mut self, name: &str, signal: i32) {
        if !(1..=MAX_SIGNAL).contains(&signal) {
            self.engine.fail(&format!("there is no signal {signal}"));
        }
        let host = self.begin_host_fault(name, &format!("receives signal {signal}"));
        self.engine.get_process(host);
        let is_handled =
            self.engine.deliver_signal(host, signal) || IGNORED_SIGNALS.contains(&signal);
        if is_handled || !self.engine.is_running(host) {
            return;
        }
        if STOP_SIGNALS.contains(&signal) {
            self.engine
                .fail(&format!("signal {signal} would stop {name:?}; use Sim::stall for that"));
        }
        self.engine.crash(host, CrashKind::Kill);
    }

    /// Suspends the process of the host `name` for `duration`. Its kernel continues until its buffers are full.
    #[track_caller]
    #[doc(alias = "pause")]
    pub fn stall(&mut self, name: &str, duration: Duration) {
        let host = self.begin_host_fault(name, &format!("stalls for {duration:?}"));
        self.engine.get_process(host);
        self.engine.stall(host, duration);
    }

    /// Sets the wall clock of the host `name` forward by `duration`. Its monotonic clock and timers are not
    /// affected.
    #[track_caller]
    pub fn advance_clock(&mut self, name: &str, duration: Duration) {
        let host =
            self.begin_host_fault(name, &format!("has its clock set forward by {duration:?}"));
        lock(&self.engine.get_machine(host).clock).jump(duration.as_nanos() as i128);
    }

    /// As [`advance_clock`](Self::advance_clock), but backward.
    #[track_caller]
    pub fn rewind_clock(&mut self, name: &str, duration: Duration) {
        let host = self.begin_host_fault(name, &format!("has its clock set back by {duration:?}"));
        lock(&self.engine.get_machine(host).clock).jump(-(duration.as_nanos() as i128));
    }

    /// Makes the wall clock of the host `name` gain `drift_ppm` microseconds in each second, or lose them if that
    /// is negative. By default each host has a drift of up to 50 ppm.
    #[track_caller]
    pub fn set_clock_drift(&mut self, name: &str, drift_ppm: f64) {
        if !(-MAX_DRIFT_PPM..=MAX_DRIFT_PPM).contains(&drift_ppm) {
            self.engine
                .fail(&format!("expected a drift of at most 1,000,000 ppm, got {drift_ppm}"));
        }
        let host = self.begin_host_fault(name, &format!("has a clock drift of {drift_ppm} ppm"));
        lock(&self.engine.get_machine(host).clock).set_drift(drift_ppm, self.engine.now());
    }

    #[track_caller]
    fn change_disk(&mut self, name: &str, action: &str, change: impl FnOnce(&mut Disk)) {
        let machine = self.engine.get_machine(self.engine.find_host(name));
        let Some(disk) = machine.disk.get() else {
            self.engine.fail(&format!("the host {name:?} has no disk; see Sim::create_disk"));
        };
        self.begin_host_fault(name, action);
        change(&mut lock(disk));
    }

    /// Makes each read, write and change of a directory on the disk of the host `name` fail with `EIO`, with
    /// `probability`.
    ///
    /// Within 30 seconds of an injected disk error, a process that panics, fails to start or stops its loop does not fail the
    /// run. It is restarted a second later, as by a supervisor.
    #[track_caller]
    pub fn fail_disk(&mut self, name: &str, probability: f64) {
        self.require_probability(probability);
        let action = format!("has I/O errors in {:.1}% of its disk calls", probability * 100.0);
        self.change_disk(name, &action, |disk| disk.faults.error_probability = probability);
    }

    /// Makes each sync on the disk of the host `name` fail with `EIO`. As on Linux, the data stays readable, but
    /// a later sync that succeeds does not make it durable.
    #[track_caller]
    #[doc(alias("fsync", "fsyncgate"))]
    pub fn fail_syncs(&mut self, name: &str) {
        self.change_disk(name, "has failing syncs", |disk| disk.faults.fails_syncs = true);
    }

    /// Makes each call that needs space on the disk of the host `name` fail with `ENOSPC`. A write first fills
    /// the file's last block of 4 KiB, so it can be short.
    #[track_caller]
    #[doc(alias = "ENOSPC")]
    pub fn fill_disk(&mut self, name: &str) {
        self.change_disk(name, "has a full disk", |disk| disk.faults.is_full = true);
    }

    /// Sets the `latency` of each write and sync on the disk of the host `name`. By default a sync takes 0.1 to
    /// 10 ms, and any other call 2 to 50 µs.
    #[track_caller]
    #[doc(alias = "slow_disk")]
    pub fn set_disk_latency(&mut self, name: &str, latency: RangeInclusive<Duration>) {
        let latency = self.require_nonempty(latency);
        let action = format!("has a disk latency of {latency:?}");
        self.change_disk(name, &action, |disk| disk.faults.latency = Some(latency));
    }

    /// Ends the errors, the lack of space and the latency that have been set for the disk of the host `name`.
    #[track_caller]
    pub fn repair_disk(&mut self, name: &str) {
        self.change_disk(name, "has its disk repaired", |disk| disk.faults = DiskFaults::default());
    }

    /// Makes [`ae_core::simulation::should_inject_fault`] return `true` for the point `name` with `probability`,
    /// on every host. [`run_with_faults`](Self::run_with_faults) then leaves that point as it is.
    #[track_caller]
    pub fn set_fault_point(&mut self, name: &str, probability: f64) {
        self.require_probability(probability);
        self.log_fault(format!("fault point {name:?} with a probability of {probability}"));
        lock(&self.engine.environment.marks).explicit_points.insert(name.into(), probability);
    }
}
