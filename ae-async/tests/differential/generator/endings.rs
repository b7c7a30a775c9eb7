//! The last phase of a scenario, which decides what is expected of it.

use std::time::Duration;

use super::{Generator, LARGE_LEN, LARGE_SEND_BUFFER_SIZE, SMALL_LEN};
use crate::checkpoint::Checkpoint;
use crate::difference::Difference;
use crate::outcome::StreamEnd;
use crate::payload::UNREACHABLE_OFFSET;
use crate::scenario::{Api, Delivery, Expected, PeerStep, Step};

/// Exceeds the peer's receive buffer, and fits in the program's large send buffer.
const SEND_BUFFERED_LEN: usize = 60_000;

/// Used only where the expected result is the same whenever it expires.
const SHORT_CLOSE_TIMEOUT: Duration = Duration::from_millis(50);

/// Longer than any run.
const LONG_GRACE_PERIOD: Duration = Duration::from_secs(3600);

impl Generator {
    pub(super) fn add_ending(&mut self) -> Expected {
        match self.rng.u32(..20) {
            0..=2 => self.end_with_output("close", true),
            3..=5 => self.end_before_peer_reads(),
            6..=7 => self.end_after_peer_half_close(),
            8 => self.end_after_program_half_close(),
            9..=10 => self.end_with_peer_reset(),
            11 => self.end_with_peer_close(),
            12..=13 => self.end_with_interrupted_write(),
            14 => self.end_with_write_after_timeout(),
            15..=16 => self.end_with_unread_input(),
            17 => self.end_during_download(),
            _ => self.end_after_shutdown(),
        }
    }

    /// Expects the same of both runtimes, with all output so far delivered.
    fn expect_delivery(&self, ending: &'static str) -> Expected {
        Expected {
            ending,
            differences: Vec::new(),
            tokio_delivery: Delivery::Exactly(self.output_len),
            ae_delivery: Delivery::Exactly(self.output_len),
            end_unless_reset: None,
            writes_after_cancellation: false,
            flushes_after_failure: false,
            is_writing_at_exit: false,
        }
    }

    fn set_short_close_timeout(&mut self, expected: &mut Expected) {
        self.setup.close_timeout = Some(SHORT_CLOSE_TIMEOUT);
        expected.differences.push(Difference::ConfiguredLimits);
    }

    fn create_last_write_step(&mut self) -> Step {
        if self.sample_one_in(3) {
            self.is_flushed = true;
            Step::CloseWrite { api: self.sample_api() }
        } else {
            self.create_optional_flush()
        }
    }

    /// What the peer sees of a stream that is closed without a reset.
    fn get_graceful_end(&self, has_close_write: bool) -> StreamEnd {
        match self.setup.tls {
            None => StreamEnd::Eof,
            Some(_) if has_close_write => StreamEnd::CloseNotify,
            Some(_) => StreamEnd::EofWithoutCloseNotify,
        }
    }

    /// Runs `steps`, and then drops the stream directly or by cancelling its task.
    fn add_drop_after(&mut self, steps: Vec<Step>) {
        if self.sample_one_in(3) {
            self.add_task(steps);
            self.program.push(Step::CancelTask);
        } else {
            self.program.extend(steps);
            self.program.push(Step::Drop);
        }
    }

    /// Runs `steps`, and leaves the stream open at exit: returned by the program, or in a task.
    fn add_exit_after(&mut self, steps: Vec<Step>) {
        if self.rng.bool() {
            self.add_task(steps);
        } else {
            self.program.extend(steps);
        }
    }

    fn add_task(&mut self, mut steps: Vec<Step>) {
        let checkpoint = self.create_checkpoint();
        steps.push(Step::Signal(checkpoint));
        self.program.extend([Step::Spawn(steps), Step::Wait(checkpoint)]);
    }

    fn add_peer_read_to_end(&mut self) {
        let is_slow = self.sample_one_in(3);
        self.peer.push(PeerStep::ReadToEnd { is_slow });
    }

    /// Keeps the loop running until the peer's steps so far are complete.
    fn keep_loop_running(&mut self) {
        self.is_flushed = false;
        self.wait_for_peer();
    }

    /// The program's exit must not depend on the peer closing its socket.
    fn keep_peer_open_sometimes(&mut self) {
        if self.sample_one_in(4) {
            self.peer.push(PeerStep::Wait(Checkpoint::Exited));
        }
    }

    /// Under TLS, the FIN may come without a `close_notify`.
    fn add_peer_half_close(&mut self) {
        if self.setup.tls.is_some() && !self.sample_one_in(3) {
            self.peer.push(PeerStep::SendCloseNotify);
        }
        self.peer.push(PeerStep::SendFin);
    }

    /// Has the peer write, and returns reads to the input's end, which may truncate a message.
    fn create_last_reads(&mut self, max_len: usize) -> Vec<Step> {
        let mut reads = Vec::new();
        if !self.sample_one_in(5) {
            let start = self.input_len;
            reads = self.create_reads(max_len);
            if self.rng.bool() {
                self.input_len = self.rng.usize(start..self.input_len);
            }
            self.add_peer_write();
        }
        reads.push(Step::ReadToEnd {
            api: self.sample_api(),
            buffer_len: self.sample_len(LARGE_LEN),
        });
        reads
    }

    /// The program writes and closes. The peer reads everything, perhaps after a stall.
    fn end_with_output(&mut self, ending: &'static str, may_exit_while_open: bool) -> Expected {
        let mut steps =
            if self.sample_one_in(8) { Vec::new() } else { self.create_writes(LARGE_LEN) };
        steps.push(self.create_last_write_step());
        let checkpoint = self.create_checkpoint();
        if self.rng.bool() {
            self.peer.push(PeerStep::Wait(checkpoint));
            steps = vec![Step::SignalIfBlocked { checkpoint, steps }];
        }
        let is_open_at_exit = may_exit_while_open && self.sample_one_in(3);
        if is_open_at_exit {
            self.add_exit_after(steps);
        } else {
            self.add_drop_after(steps);
        }
        self.program.push(Step::Signal(checkpoint));
        self.add_peer_read_to_end();
        if !is_open_at_exit && self.rng.bool() {
            self.keep_loop_running();
        }
        self.keep_peer_open_sometimes();
        self.expect_delivery(ending)
    }

    /// The peer reads only after the loop has been dropped, so the kernel must have everything.
    fn end_before_peer_reads(&mut self) -> Expected {
        self.synchronize();
        let exceeds_window = self.setup.send_buffer_size == Some(LARGE_SEND_BUFFER_SIZE);
        let mut steps =
            self.create_writes(if exceeds_window { SEND_BUFFERED_LEN } else { SMALL_LEN });
        steps.push(self.create_last_write_step());
        if self.is_flushed && self.sample_one_in(4) {
            steps.push(Step::Shutdown { grace_period: Duration::ZERO });
        }
        if self.rng.bool() {
            self.add_exit_after(steps);
        } else {
            self.add_drop_after(steps);
        }
        self.peer.push(PeerStep::Wait(Checkpoint::Exited));
        self.add_peer_read_to_end();
        let mut expected = self.expect_delivery("exit before the peer reads");
        if exceeds_window {
            self.set_short_close_timeout(&mut expected);
        }
        expected
    }

    fn end_after_peer_half_close(&mut self) -> Expected {
        let reads = self.create_last_reads(LARGE_LEN);
        self.add_peer_half_close();
        self.program.extend(reads);
        self.end_with_output("peer half-closes", true)
    }

    fn end_after_program_half_close(&mut self) -> Expected {
        let writes = self.create_writes(LARGE_LEN);
        self.program.extend(writes);
        // tokio-rustls has no write half that closes when it is dropped.
        if self.setup.tls.is_none() && self.rng.bool() {
            self.program.push(Step::DropWriteHalf);
        } else {
            let api = self.sample_api();
            self.program.push(Step::CloseWrite { api });
            self.is_flushed = true;
        }
        self.add_peer_read_to_end();
        self.wait_for_peer();
        let reads = self.create_last_reads(LARGE_LEN);
        self.add_peer_half_close();
        self.program.extend(reads);
        self.expect_delivery("program half-closes")
    }

    /// The peer replies and resets. The reply is readable, also after a write has failed.
    fn end_with_peer_reset(&mut self) -> Expected {
        self.synchronize();
        let mut expected = self.expect_delivery("peer resets");
        let variant = self.rng.u32(..4);
        if variant == 0 {
            let checkpoint = self.create_checkpoint();
            let steps = vec![Step::WriteAll { api: self.sample_api(), until: UNREACHABLE_OFFSET }];
            self.program.push(Step::SignalIfBlocked { checkpoint, steps });
            self.program.push(Step::Signal(checkpoint));
            self.peer.push(PeerStep::Wait(checkpoint));
        }
        let reads = self.create_last_reads(SMALL_LEN);
        self.peer.push(PeerStep::Reset);
        if variant >= 2 {
            self.wait_for_peer();
        }
        if variant == 3 {
            let writes = self.create_writes(SMALL_LEN);
            let flush = self.create_optional_flush();
            self.program.extend(writes);
            self.program.push(flush);
            expected.differences.push(Difference::CoalescedWrites);
            expected.flushes_after_failure = self.is_flushed;
        }
        self.program.extend(reads);
        expected
    }

    /// The peer replies and closes. One write succeeds and provokes a reset, which loses no input.
    fn end_with_peer_close(&mut self) -> Expected {
        self.synchronize();
        let expected = self.expect_delivery("peer closes");
        let reads = self.create_last_reads(SMALL_LEN);
        self.add_peer_half_close();
        self.peer.push(PeerStep::Close);
        self.wait_for_peer();
        let until = self.output_len + self.sample_len(SMALL_LEN);
        let write = Step::WriteAll { api: self.sample_api(), until };
        let flush = self.create_optional_flush();
        self.program.extend([write, flush, Step::Sleep]);
        self.program.extend(reads);
        expected
    }

    /// A write that cannot complete, since the peer is stalled, is partial or is cancelled.
    fn end_with_interrupted_write(&mut self) -> Expected {
        self.synchronize();
        let received_len = self.output_len;
        let mut expected = self.expect_delivery("interrupted write");
        expected.differences.push(Difference::InterruptedWrite);
        expected.ae_delivery = Delivery::AllWritten;
        if self.rng.bool() {
            let writes = self.create_writes(SMALL_LEN);
            let flush = self.create_optional_flush();
            self.program.extend(writes);
            self.program.push(flush);
        }
        // Flushed bytes fit in the peer's empty window, so they arrive before any reset.
        let flushed_len = if self.is_flushed { self.output_len } else { received_len };
        expected.tokio_delivery = match self.setup.tls {
            None => Delivery::AllWritten,
            // tokio-rustls drops the records that it has buffered.
            Some(_) => Delivery::AtLeast(self.output_len),
        };

        let write = Step::WriteAll { api: self.sample_api(), until: UNREACHABLE_OFFSET };
        let variant = self.rng.u32(..6);
        match variant {
            0 => {
                let len = UNREACHABLE_OFFSET - self.output_len;
                let api = self.sample_trait_api();
                self.program.extend([Step::WriteOnce { api, len }, Step::Drop]);
            }
            1 => {
                let timeout = Step::Timeout { step: Box::new(write), must_expire: true };
                self.program.extend([timeout, Step::Drop]);
            }
            _ => {
                // The task polls the write before the program sees the checkpoint.
                let checkpoint = self.create_checkpoint();
                self.program.push(Step::Spawn(vec![Step::Signal(checkpoint), write]));
                self.program.push(Step::Wait(checkpoint));
                if self.rng.bool() {
                    self.program.push(Step::Sleep);
                }
            }
        }
        if variant == 2 {
            // A blocked write must not make the stream read ahead.
            self.peer.push(PeerStep::WriteUntilBlocked);
            self.keep_loop_running();
            expected.tokio_delivery = Delivery::AtLeast(received_len);
            expected.end_unless_reset = Some(self.get_graceful_end(false));
        }
        if matches!(variant, 2 | 3) {
            self.program.push(Step::CancelTask);
        }

        let is_open_at_exit = variant >= 4;
        if is_open_at_exit || self.sample_one_in(4) {
            if self.sample_one_in(3) {
                self.program.push(Step::Shutdown { grace_period: Duration::ZERO });
            }
            self.peer.push(PeerStep::Wait(Checkpoint::Exited));
            self.add_peer_read_to_end();
            expected.ending = "interrupted write at exit";
            expected.ae_delivery = Delivery::AtLeast(flushed_len);
            if is_open_at_exit {
                self.set_short_close_timeout(&mut expected);
                expected.is_writing_at_exit = true;
            }
        } else {
            self.wait_for_program();
            self.add_peer_read_to_end();
            self.keep_loop_running();
        }
        expected
    }

    /// A trait's `write_all` is a loop that the stream cannot see, so a later write continues it.
    fn end_with_write_after_timeout(&mut self) -> Expected {
        self.synchronize();
        let mut expected = self.expect_delivery("write after a timeout");
        expected.tokio_delivery = Delivery::AllWritten;
        expected.ae_delivery = Delivery::AllWritten;
        let api = if self.rng.bool() { Api::Inherent } else { self.sample_trait_api() };
        if api == Api::Inherent {
            expected.differences.push(Difference::InterruptedWrite);
            expected.writes_after_cancellation = true;
        }
        let write = Step::WriteAll { api, until: UNREACHABLE_OFFSET };
        self.program.push(Step::Timeout { step: Box::new(write), must_expire: true });
        self.wait_for_program();
        let next_write = Step::WriteOnce { api: self.sample_trait_api(), len: 1 };
        let last_step = self.create_last_write_step();
        self.program.extend([next_write, last_step, Step::Drop]);
        self.add_peer_read_to_end();
        self.keep_loop_running();
        expected
    }

    fn end_with_unread_input(&mut self) -> Expected {
        self.synchronize();
        let received_len = self.output_len;
        self.input_len += self.sample_len(8 * SMALL_LEN);
        self.add_peer_write();
        self.wait_for_peer();

        let first_step_index = self.program.len();
        let mut expected = self.end_with_output("unread input", false);
        let has_close_write = contains_close_write(&self.program[first_step_index..]);
        expected.differences.push(Difference::OutputBeforeReset);
        expected.tokio_delivery = Delivery::AtLeast(received_len);
        expected.end_unless_reset = Some(self.get_graceful_end(has_close_write));
        expected
    }

    /// The program drops the stream while the peer writes indefinitely. That write must fail.
    fn end_during_download(&mut self) -> Expected {
        self.synchronize();
        let received_len = self.output_len;
        let exceeds_window = self.setup.send_buffer_size == Some(LARGE_SEND_BUFFER_SIZE);
        let mut steps = self.create_reads(SEND_BUFFERED_LEN);
        if exceeds_window || self.rng.bool() {
            steps.extend(self.create_writes(if exceeds_window {
                SEND_BUFFERED_LEN
            } else {
                SMALL_LEN
            }));
            steps.push(self.create_optional_flush());
        }
        self.add_drop_after(steps);
        self.peer.push(PeerStep::Write { until: UNREACHABLE_OFFSET, is_slow: false });
        self.add_peer_read_to_end();
        self.keep_loop_running();

        let mut expected = self.expect_delivery("drop during a download");
        expected.tokio_delivery = Delivery::AtLeast(received_len);
        if exceeds_window {
            // The peer is blocked in its write, so it never reads the remainder of the output.
            self.set_short_close_timeout(&mut expected);
            // The start of it fits in the peer's window, but a whole TLS record may not.
            let arrived_len = if self.setup.tls.is_none() { SMALL_LEN } else { 0 };
            expected.ae_delivery =
                Delivery::AtLeast(self.output_len.min(received_len + arrived_len));
        }
        expected
    }

    /// Input that arrived before a shutdown is readable, and the reply is delivered.
    fn end_after_shutdown(&mut self) -> Expected {
        self.synchronize();
        let is_idle = self.rng.bool();
        let mut reads = Vec::new();
        if is_idle {
            if self.rng.bool() {
                reads = self.create_reads(SMALL_LEN);
                self.add_peer_write();
            }
            if self.setup.is_server {
                // Through tokio's traits, a read is idle only once the input has been answered.
                self.output_len += 1;
                self.is_flushed = false;
                reads.push(Step::WriteAll { api: self.sample_api(), until: self.output_len });
            }
            reads.push(Step::ReadIdle { api: self.sample_api() });
        } else {
            reads = self.create_last_reads(SMALL_LEN);
            self.add_peer_half_close();
        }
        self.wait_for_peer();
        self.program.push(Step::Shutdown { grace_period: LONG_GRACE_PERIOD });
        if self.rng.bool() {
            self.program.push(Step::Sleep);
        }
        self.program.extend(reads);
        // The shutdown would wait for a stream that is open at exit.
        let mut expected = self.end_with_output("shutdown", false);
        if is_idle {
            expected.differences.push(Difference::ShutdownEndsIdleReads);
        }
        expected
    }
}

fn contains_close_write(steps: &[Step]) -> bool {
    steps.iter().any(|step| match step {
        Step::CloseWrite { .. } => true,
        Step::Spawn(steps) | Step::SignalIfBlocked { steps, .. } => contains_close_write(steps),
        _ => false,
    })
}
