//! Faults of the network that a test requests by name.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::network::Link;
use crate::sim::Sim;
use crate::trace::HostId;

impl Sim {
    fn record_network_fault(&mut self, description: String) {
        self.note(&description);
        self.log_fault(description);
    }

    /// Finds two hosts, which must differ, and records `description`.
    #[track_caller]
    fn begin_link_fault(&mut self, first: &str, second: &str, description: String) -> [HostId; 2] {
        let hosts = [self.engine.find_host(first), self.engine.find_host(second)];
        if hosts[0] == hosts[1] {
            self.engine.fail(&format!("a {description} needs two hosts"));
        }
        self.record_network_fault(description);
        hosts
    }

    fn change_link(&mut self, from: HostId, to: HostId, change: impl FnOnce(&mut Link)) {
        change(self.engine.network.borrow_mut().links.faulty_links.entry((from, to)).or_default());
    }

    fn change_both_links(&mut self, [first, second]: [HostId; 2], change: impl Fn(&mut Link)) {
        self.change_link(first, second, &change);
        self.change_link(second, first, &change);
    }

    /// Drops all packets between two hosts. Neither is notified: connections retransmit with exponential backoff,
    /// and eventually time out.
    #[track_caller]
    pub fn partition(&mut self, first: &str, second: &str) {
        let description = format!("partition between {first} and {second}");
        let hosts = self.begin_link_fault(first, second, description);
        self.change_both_links(hosts, |link| link.is_partitioned = true);
    }

    /// As [`partition`](Self::partition), in one direction.
    #[track_caller]
    pub fn partition_one_way(&mut self, from: &str, to: &str) {
        let description = format!("partition from {from} to {to}, one way");
        let [from, to] = self.begin_link_fault(from, to, description);
        self.change_link(from, to, |link| link.is_partitioned = true);
    }

    /// Drops all packets between the hosts of `group` and all others, until [`repair_group`](Self::repair_group).
    #[track_caller]
    #[doc(alias("split_brain", "isolate"))]
    pub fn partition_group(&mut self, group: &[&str]) {
        let hosts = self.find_group(group);
        self.record_network_fault(format!("partition of [{}] from all others", group.join(", ")));
        self.engine.network.borrow_mut().links.partitioned_groups.push(hosts);
    }

    /// Ends one [`partition_group`](Self::partition_group) of the same hosts.
    #[track_caller]
    pub fn repair_group(&mut self, group: &[&str]) {
        let hosts = self.find_group(group);
        let names = group.join(", ");
        let mut network = self.engine.network.borrow_mut();
        let groups = &mut network.links.partitioned_groups;
        let index = groups.iter().position(|group| *group == hosts);
        let was_partitioned = index.map(|index| groups.remove(index)).is_some();
        drop(network);
        if !was_partitioned {
            self.engine.fail(&format!("the group [{names}] is not partitioned"));
        }
        self.record_network_fault(format!("repair of the partition of [{names}]"));
    }

    #[track_caller]
    fn find_group(&self, group: &[&str]) -> BTreeSet<HostId> {
        let mut hosts = BTreeSet::new();
        for name in group {
            hosts.insert(self.engine.find_host(name));
        }
        hosts
    }

    /// Sets the `delay` of the packets between two hosts.
    #[track_caller]
    #[doc(alias = "set_link_delay")]
    pub fn slow(&mut self, first: &str, second: &str, delay: RangeInclusive<Duration>) {
        let delay = self.require_nonempty(delay);
        let description = format!("delay of {delay:?} between {first} and {second}");
        let hosts = self.begin_link_fault(first, second, description);
        self.change_both_links(hosts, |link| link.delay = Some(delay.clone()));
    }

    /// Drops each packet between two hosts with `probability`, and duplicates datagrams as often.
    #[track_caller]
    pub fn set_packet_loss(&mut self, first: &str, second: &str, probability: f64) {
        self.require_probability(probability);
        let description =
            format!("loss of {:.1}% between {first} and {second}", probability * 100.0);
        let hosts = self.begin_link_fault(first, second, description);
        self.change_both_links(hosts, |link| link.loss_probability = probability);
    }

    /// Ends the partitions, delay and packet loss that have been set for these two hosts.
    #[track_caller]
    pub fn repair(&mut self, first: &str, second: &str) {
        let description = format!("repair between {first} and {second}");
        let [first, second] = self.begin_link_fault(first, second, description);
        let faulty_links = &mut self.engine.network.borrow_mut().links.faulty_links;
        faulty_links.remove(&(first, second));
        faulty_links.remove(&(second, first));
    }

    /// Resets both endpoints of every connection between two hosts. Data in flight is lost.
    #[track_caller]
    pub fn reset(&mut self, first: &str, second: &str) {
        let description = format!("reset between {first} and {second}");
        let [first, second] = self.begin_link_fault(first, second, description);
        self.engine.network.borrow_mut().reset_between(first, second);
    }

    /// Makes every DNS lookup of the host `name` fail.
    #[track_caller]
    #[doc(alias = "fail_dns")]
    pub fn fail_look_ups(&mut self, name: &str) {
        let host = self.engine.find_host(name);
        self.record_network_fault(format!("DNS failure for {name}"));
        self.engine.network.borrow().lock_dns().failing_hosts.insert(host);
    }

    /// Ends [`fail_look_ups`](Self::fail_look_ups).
    #[track_caller]
    #[doc(alias = "repair_dns")]
    pub fn repair_look_ups(&mut self, name: &str) {
        let host = self.engine.find_host(name);
        self.record_network_fault(format!("repair of DNS for {name}"));
        self.engine.network.borrow().lock_dns().failing_hosts.remove(&host);
    }
}
