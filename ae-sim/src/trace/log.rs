//! The latest events, and a hash of all events.

use std::collections::VecDeque;
use std::hash::{Hash, Hasher};

use ae_core::Time;
use rustc_hash::FxHasher;

use super::event::{Event, HostId, Record, Seconds, TextId, Traffic, escape_control_characters};

const DEFAULT_CAPACITY: usize = 10_000;

pub(crate) struct Trace {
    pub(super) host_names: Vec<String>,
    pub(super) records: VecDeque<Record>,
    /// The latest `capacity` texts, which include those of all `records`.
    texts: VecDeque<String>,
    first_text_id: TextId,
    /// It includes the records that have been evicted.
    record_count: usize,
    capacity: usize,
    hasher: FxHasher,
}

impl Trace {
    pub(crate) fn new() -> Self {
        Self {
            host_names: Vec::new(),
            records: VecDeque::new(),
            texts: VecDeque::new(),
            first_text_id: 0,
            record_count: 0,
            capacity: DEFAULT_CAPACITY,
            hasher: FxHasher::default(),
        }
    }

    pub(crate) fn add_host(&mut self, name: &str) {
        self.host_names.push(name.into());
    }

    pub(crate) fn set_capacity(&mut self, capacity: usize) {
        self.capacity = capacity.max(1);
    }

    pub(crate) fn fingerprint(&self) -> u64 {
        self.hasher.finish()
    }

    /// An iteration of a loop changes only the fingerprint.
    pub(crate) fn record_iteration(&mut self, time: Time, host: HostId) {
        (time, host).hash(&mut self.hasher);
    }

    pub(crate) fn record_text(&mut self, time: Time, host: Option<HostId>, text: String) {
        text.hash(&mut self.hasher);
        self.push(time, host, Event::Text(self.first_text_id + self.texts.len()));
        self.texts.push_back(text);
        while self.texts.len() > self.capacity {
            self.texts.pop_front();
            self.first_text_id += 1;
        }
    }

    #[inline(always)]
    pub(crate) fn record_traffic(
        &mut self,
        time: Time,
        host: HostId,
        traffic: Traffic,
        payload: &[u8],
    ) {
        (traffic.kind, traffic.number).hash(&mut self.hasher);
        self.hasher.write(payload);
        self.push(time, Some(host), Event::Traffic(traffic, payload.into()));
    }

    #[inline(always)]
    fn push(&mut self, time: Time, host: Option<HostId>, event: Event) {
        (time, host.unwrap_or(HostId::MAX)).hash(&mut self.hasher);
        while self.records.len() >= self.capacity {
            self.records.pop_front();
        }
        self.record_count += 1;
        let fingerprint = self.fingerprint();
        self.records.push_back(Record { time, host, event, fingerprint });
    }

    pub(super) fn describe_event(&self, event: &Event) -> String {
        match event {
            Event::Text(id) => escape_control_characters(&self.texts[id - self.first_text_id]),
            Event::Traffic(traffic, payload) => traffic.describe(payload, &self.host_names),
        }
    }

    pub(crate) fn record_count(&self) -> usize {
        self.record_count
    }

    /// Returns the fingerprint after, and the line of, each of the last `max_count` events.
    pub(crate) fn format_lines(&self, max_count: usize) -> impl Iterator<Item = (u64, String)> {
        let first_index = self.records.len().saturating_sub(max_count);
        self.records.range(first_index..).map(|record| {
            let host_name = record.host.map_or("--", |host| &self.host_names[host]);
            let description = self.describe_event(&record.event);
            let line = format!("{:>12}  {host_name} {description}\n", Seconds(record.time));
            (record.fingerprint, line)
        })
    }

    /// Returns a line for each of the last `max_count` events, after one that counts the earlier events.
    pub(crate) fn format_text(&self, max_count: usize) -> String {
        let mut text = String::new();
        let earlier_count = self.record_count - self.records.len().min(max_count);
        if earlier_count > 0 {
            text = format!("{:>12}  ({earlier_count} earlier events)\n", "");
        }
        text.extend(self.format_lines(max_count).map(|(_, line)| line));
        text
    }
}
