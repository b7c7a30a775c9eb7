//! Phases that leave both directions open, and in which the receiver reads all that was written.

use super::{Generator, LARGE_LEN, SMALL_LEN};
use crate::scenario::{PeerStep, Step};

impl Generator {
    pub(super) fn add_transfer(&mut self) {
        match self.rng.u32(..10) {
            0..=2 => self.add_output(),
            3 => self.add_write_timeout(),
            4..=5 => self.add_input(),
            6..=7 => self.add_read_timeout(),
            8 => self.add_duplex(),
            _ => self.program.push(Step::Split),
        }
    }

    fn add_output(&mut self) {
        let mut steps = self.create_writes(LARGE_LEN);
        steps.push(self.create_optional_flush());
        if self.sample_one_in(3) {
            let checkpoint = self.create_checkpoint();
            self.peer.push(PeerStep::Wait(checkpoint));
            self.program.push(Step::SignalIfBlocked { checkpoint, steps });
            self.program.push(Step::Signal(checkpoint));
        } else {
            self.program.extend(steps);
        }
        self.add_peer_read();
        if self.rng.bool() {
            self.wait_for_peer();
        }
    }

    /// A write and a flush may time out on a stalled peer. Both are repeated once it resumes.
    fn add_write_timeout(&mut self) {
        self.output_len += self.sample_len(LARGE_LEN);
        let write = Step::WriteAll { api: self.sample_trait_api(), until: self.output_len };
        let flush = self.create_flush();
        for step in [&write, &flush] {
            self.program.push(Step::Timeout { step: Box::new(step.clone()), must_expire: false });
        }
        self.wait_for_program();
        self.program.extend([write, flush]);
        self.add_peer_read();
    }

    fn add_input(&mut self) {
        if self.sample_one_in(4) {
            // Input accumulates meanwhile.
            self.program.push(Step::Sleep);
        }
        let reads = self.create_reads(LARGE_LEN);
        self.program.extend(reads);
        self.add_peer_write();
    }

    /// A read times out with a part of its bytes, or none. The next read must lose nothing.
    fn add_read_timeout(&mut self) {
        self.synchronize();
        let start = self.input_len;
        let read = self.create_read(LARGE_LEN);
        let part_len = self.rng.usize(..(self.input_len - start).min(SMALL_LEN));
        self.peer.push(PeerStep::Write { until: start + part_len, is_slow: false });
        self.wait_for_peer();
        self.program.push(Step::Timeout { step: Box::new(read.clone()), must_expire: true });
        self.wait_for_program();
        let next_read = if self.rng.bool() {
            read
        } else {
            Step::Read { api: self.sample_api(), until: self.input_len, buffer_len: 5000 }
        };
        self.program.push(next_read);
        self.add_peer_write();
    }

    /// The peer does one direction at a time, so a blocked half must not stop the other.
    fn add_duplex(&mut self) {
        let reads = self.create_reads(LARGE_LEN);
        let mut writes = self.create_writes(LARGE_LEN);
        writes.push(self.create_optional_flush());
        self.program.push(Step::Duplex { reads, writes });
        if self.rng.bool() {
            self.add_peer_write();
            self.add_peer_read();
        } else {
            self.add_peer_read();
            self.add_peer_write();
        }
    }
}
