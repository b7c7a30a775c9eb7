//! Injects one sampled fault, and ends it.
//!
//! A fault has its own random generator, and its target does not depend on the state that other faults have left.
//! So it stays the same fault when shrinking removes those others.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::time::Duration;

use ae_core::Time;
use fastrand::Rng;
use rustc_hash::FxBuildHasher;

use super::config::Fault;
use crate::disk::{CrashKind, CrashTrigger, DiskFaults};
use crate::process::lock;
use crate::random::RngExt;
use crate::sim::Sim;
use crate::trace::HostId;

/// A crash in a disk call waits for up to this many calls, and for up to this long.
const MAX_CALLS_BEFORE_CRASH: u64 = 64;
const MAX_CRASH_DELAY: Duration = Duration::from_secs(2);
const CRASH_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// What is left to do for a fault.
pub(super) enum Action {
    RepairLink(String, String),
    RepairGroup(Vec<String>),
    RepairDns(String),
    RepairDisk(String),
    RewindClock(String, Duration),
    AdvanceClock(String, Duration),
    AwaitCrash(PendingCrash),
    Restart(HostId),
}

/// A crash that is set to happen in a disk call.
pub(super) struct PendingCrash {
    host: HostId,
    kind: CrashKind,
    /// If the host has not made that call by then, it crashes without it.
    deadline: Time,
    downtime: Duration,
}

pub(super) struct Injector<'a> {
    pub(super) sim: &'a mut Sim,
    /// When every fault must have ended.
    pub(super) end: Time,
    /// The hosts whose process and clock may fail.
    process_hosts: Vec<HostId>,
    /// Those of them that have a disk.
    disk_hosts: Vec<HostId>,
    /// The hosts that this injector has crashed.
    crashed_hosts: BTreeSet<HostId>,
    /// The hosts for which a `PendingCrash` exists.
    armed_hosts: BTreeSet<HostId>,
}

impl<'a> Injector<'a> {
    pub(super) fn new(sim: &'a mut Sim, excluded_hosts: &[HostId], end: Time) -> Self {
        let engine = &sim.engine;
        let process_hosts: Vec<HostId> = (0..engine.host_count())
            .filter(|&host| engine.is_running(host) && !excluded_hosts.contains(&host))
            .collect();
        let has_disk = |host: &HostId| engine.get_machine(*host).disk.get().is_some();
        let disk_hosts = process_hosts.iter().copied().filter(has_disk).collect();
        Self {
            sim,
            end,
            process_hosts,
            disk_hosts,
            crashed_hosts: BTreeSet::new(),
            armed_hosts: BTreeSet::new(),
        }
    }

    /// Returns `true` if the simulation has a target for a fault of this `kind`.
    pub(super) fn can_schedule(&self, kind: Fault) -> bool {
        let host_count = self.sim.engine.host_count();
        match kind {
            Fault::FailLookUps => host_count >= 1,
            Fault::Partition | Fault::PartitionOneWay | Fault::Isolate => host_count >= 2,
            Fault::Slow | Fault::Lose | Fault::Reset => host_count >= 2,
            Fault::PartitionGroup => host_count >= 3,
            Fault::Crash | Fault::Kill | Fault::Stall | Fault::ClockJump => {
                !self.process_hosts.is_empty()
            }
            Fault::DiskError | Fault::SyncFailure | Fault::DiskFull | Fault::SlowDisk => {
                !self.disk_hosts.is_empty()
            }
            Fault::FaultPoint => false,
        }
    }

    fn get_name(&self, host: HostId) -> String {
        self.sim.engine.get_machine(host).name.clone()
    }

    /// Injects a fault of this `kind`, unless its target has such a fault already. Returns the next action for it,
    /// and its delay.
    pub(super) fn inject(
        &mut self,
        kind: Fault,
        duration: Duration,
        rng: &mut Rng,
    ) -> Option<(Duration, Action)> {
        let action = match kind {
            Fault::Crash => return self.inject_crash(CrashKind::PowerFailure, duration, rng),
            Fault::Kill => return self.inject_crash(CrashKind::Kill, duration, rng),
            Fault::Stall => {
                let host = rng.choice(&self.process_hosts).copied()?;
                if self.sim.engine.is_running(host) {
                    self.sim.stall(&self.get_name(host), duration);
                }
                return None;
            }
            Fault::ClockJump => self.inject_clock_jump(rng)?,
            Fault::DiskError | Fault::SyncFailure | Fault::DiskFull | Fault::SlowDisk => {
                self.inject_disk_fault(kind, duration, rng)?
            }
            Fault::Isolate => {
                let (host, _) = self.sample_pair(rng);
                self.inject_group_partition(vec![host])
            }
            Fault::PartitionGroup => {
                let mut hosts: Vec<HostId> = (0..self.sim.engine.host_count()).collect();
                rng.shuffle(&mut hosts);
                hosts.truncate(rng.usize(2..hosts.len()));
                hosts.sort_unstable();
                self.inject_group_partition(hosts)
            }
            Fault::FailLookUps => {
                let (host, _) = self.sample_pair(rng);
                if self.sim.engine.network.borrow().lock_dns().failing_hosts.contains(&host) {
                    return None;
                }
                self.sim.fail_look_ups(&self.get_name(host));
                Action::RepairDns(self.get_name(host))
            }
            Fault::Partition
            | Fault::PartitionOneWay
            | Fault::Slow
            | Fault::Lose
            | Fault::Reset => self.inject_link_fault(kind, rng)?,
            Fault::FaultPoint => return None,
        };
        Some((duration, action))
    }

    /// Returns two hosts. Mostly they are two that communicate, since among many hosts few pairs do.
    fn sample_pair(&self, rng: &mut Rng) -> (HostId, HostId) {
        let host_count = self.sim.engine.host_count();
        let first = rng.usize(..host_count);
        let any_pair = (first, (first + rng.choice(1..host_count).unwrap_or(0)) % host_count);
        let salt = rng.u64(..);
        if rng.one_in(8) {
            return any_pair;
        }
        // The pair with the lowest hash stays the same when other pairs are added or missing.
        let get_rank =
            |pair: &&(HostId, HostId)| Rng::with_seed(FxBuildHasher.hash_one((salt, pair))).u64(..);
        let network = self.sim.engine.network.borrow();
        network.links.used_pairs.iter().min_by_key(get_rank).copied().unwrap_or(any_pair)
    }

    fn inject_link_fault(&mut self, kind: Fault, rng: &mut Rng) -> Option<Action> {
        let (first_host, second_host) = self.sample_pair(rng);
        let first = self.get_name(first_host);
        let second = self.get_name(second_host);
        if kind == Fault::Reset {
            self.sim.reset(&first, &second);
            return None;
        }
        let is_faulty =
            |link| self.sim.engine.network.borrow().links.faulty_links.contains_key(&link);
        if is_faulty((first_host, second_host)) || is_faulty((second_host, first_host)) {
            return None;
        }
        match kind {
            Fault::PartitionOneWay => self.sim.partition_one_way(&first, &second),
            Fault::Slow => {
                let max_delay = Duration::from_millis(rng.sample_log_uniform(10..=2000));
                self.sim.slow(&first, &second, max_delay / 10..=max_delay);
            }
            Fault::Lose => self.sim.set_packet_loss(&first, &second, sample_probability(rng)),
            _ => self.sim.partition(&first, &second),
        }
        Some(Action::RepairLink(first, second))
    }

    fn inject_group_partition(&mut self, hosts: Vec<HostId>) -> Action {
        let names: Vec<String> = hosts.into_iter().map(|host| self.get_name(host)).collect();
        self.sim.partition_group(&names.iter().map(String::as_str).collect::<Vec<_>>());
        Action::RepairGroup(names)
    }

    fn inject_clock_jump(&mut self, rng: &mut Rng) -> Option<Action> {
        let name = self.get_name(*rng.choice(&self.process_hosts)?);
        let offset = Duration::from_millis(rng.sample_log_uniform(10..=60_000));
        if rng.bool() {
            self.sim.advance_clock(&name, offset);
            Some(Action::RewindClock(name, offset))
        } else {
            self.sim.rewind_clock(&name, offset);
            Some(Action::AdvanceClock(name, offset))
        }
    }

    fn inject_disk_fault(
        &mut self,
        kind: Fault,
        duration: Duration,
        rng: &mut Rng,
    ) -> Option<Action> {
        let machine = self.sim.engine.get_machine(*rng.choice(&self.disk_hosts)?);
        if lock(machine.disk.get()?).faults != DiskFaults::default() {
            return None;
        }
        let name = &machine.name;
        match kind {
            Fault::DiskError => self.sim.fail_disk(name, sample_probability(rng)),
            Fault::SyncFailure => self.sim.fail_syncs(name),
            Fault::DiskFull => self.sim.fill_disk(name),
            _ => {
                let max_latency = Duration::from_millis(rng.sample_log_uniform(10..=2000));
                self.sim.set_disk_latency(name, max_latency / 10..=max_latency);
            }
        }
        lock(machine.disk.get()?).faults.end_time = Some(self.sim.engine.now() + duration);
        Some(Action::RepairDisk(name.clone()))
    }

    /// A crash at a random time would rarely fall between a write and its sync, so most wait for a disk call. That
    /// may be a call of the host's recovery from an earlier crash.
    fn inject_crash(
        &mut self,
        kind: CrashKind,
        downtime: Duration,
        rng: &mut Rng,
    ) -> Option<(Duration, Action)> {
        let host = rng.choice(&self.process_hosts).copied()?;
        let machine = self.sim.engine.get_machine(host);
        let action = format!("{} {}", machine.name, kind.describe());
        match machine.disk.get().filter(|_| !rng.one_in(4)) {
            Some(disk) => {
                let remaining_calls = rng.sample_log_uniform(1..=MAX_CALLS_BEFORE_CRASH) - 1;
                let delay = rng.sample_log_duration(Duration::from_millis(10)..=MAX_CRASH_DELAY);
                let mut disk = lock(disk);
                if disk.crash_trigger.is_some() || !self.armed_hosts.insert(host) {
                    return None;
                }
                disk.crash_trigger = Some(CrashTrigger { kind, remaining_calls });
                self.sim
                    .log_fault(format!("{action} after up to {remaining_calls} more disk calls"));
                let deadline = self.end.min(self.sim.engine.now() + delay);
                Some((
                    CRASH_POLL_INTERVAL,
                    Action::AwaitCrash(PendingCrash { host, kind, deadline, downtime }),
                ))
            }
            None if self.sim.engine.is_running(host) => {
                self.sim.log_fault(action);
                self.crashed_hosts.insert(host);
                self.sim.engine.crash(host, kind);
                Some((downtime, Action::Restart(host)))
            }
            None => None,
        }
    }

    /// Returns the next action for the same fault, and its delay.
    pub(super) fn perform(&mut self, action: Action) -> Option<(Duration, Action)> {
        match action {
            Action::RepairLink(first, second) => self.sim.repair(&first, &second),
            Action::RepairGroup(names) => {
                self.sim.repair_group(&names.iter().map(String::as_str).collect::<Vec<_>>());
            }
            Action::RepairDns(name) => self.sim.repair_look_ups(&name),
            Action::RepairDisk(name) => self.sim.repair_disk(&name),
            Action::RewindClock(name, offset) => self.sim.rewind_clock(&name, offset),
            Action::AdvanceClock(name, offset) => self.sim.advance_clock(&name, offset),
            Action::AwaitCrash(crash) => return self.poll_crash(crash),
            Action::Restart(host) => {
                if self.crashed_hosts.remove(&host) && !self.sim.engine.is_running(host) {
                    self.sim.engine.start(host);
                }
            }
        }
        None
    }

    fn poll_crash(&mut self, crash: PendingCrash) -> Option<(Duration, Action)> {
        let engine = &self.sim.engine;
        let machine = engine.get_machine(crash.host);
        let mut disk = lock(machine.disk.get()?);
        if disk.crash_trigger.is_some() && engine.now() < crash.deadline {
            return Some((CRASH_POLL_INTERVAL, Action::AwaitCrash(crash)));
        }
        let has_fired = disk.crash_trigger.take().is_none();
        drop(disk);
        self.armed_hosts.remove(&crash.host);
        if !has_fired {
            if !engine.is_running(crash.host) {
                return None;
            }
            engine.crash(crash.host, crash.kind);
        }
        self.crashed_hosts.insert(crash.host);
        Some((crash.downtime, Action::Restart(crash.host)))
    }

    /// Does not leave the restart after a disk error to its timer.
    pub(super) fn restart_exited_hosts(&mut self) {
        for &host in &self.disk_hosts {
            if self.sim.engine.is_restart_scheduled(host) && !self.sim.engine.is_running(host) {
                self.sim.engine.start(host);
            }
        }
    }
}

/// Returns 1 to 50%.
fn sample_probability(rng: &mut Rng) -> f64 {
    rng.sample_log_uniform(1..=50) as f64 / 100.0
}
