//! Decides whether a subject's outcome agrees with tokio's.

use crate::difference::Difference;
use crate::outcome::{Outcome, StreamEnd};
use crate::payload::{INPUT, OUTPUT};
use crate::scenario::{Delivery, Scenario};

/// The limit on what a peer may write beyond what the program has read: the fixed socket buffers hold
/// 192 KiB, and the remainder is for one buffer of the stream and the input that a drop discards.
const MAX_UNREAD_LEN: usize = 1 << 20;

pub(crate) struct Violation {
    /// Has no lengths or offsets, so that failures can be counted by it.
    pub(crate) kind: String,
    pub(crate) details: String,
}

pub(crate) fn find_violations(
    scenario: &Scenario,
    reference: &Outcome,
    subject: &Outcome,
    is_ae: bool,
) -> Vec<Violation> {
    let mut oracle = Oracle { scenario, is_ae: false, violations: Vec::new() };
    oracle.check_outcome(reference);
    if !oracle.violations.is_empty() {
        for violation in &mut oracle.violations {
            violation.kind.insert_str(0, "in the reference run: ");
        }
        return oracle.violations;
    }
    oracle.is_ae = is_ae;
    oracle.check_outcome(subject);
    if !subject.is_hung {
        oracle.compare_input(reference, subject);
        oracle.compare_write_failures(reference, subject);
        oracle.compare_peer_ends(reference, subject);
    }
    oracle.violations
}

struct Oracle<'a> {
    scenario: &'a Scenario,
    is_ae: bool,
    violations: Vec<Violation>,
}

impl Oracle<'_> {
    fn expects(&self, difference: Difference) -> bool {
        self.is_ae && self.scenario.expected.differences.contains(&difference)
    }

    fn report(&mut self, kind: &str, details: String) {
        self.violations.push(Violation { kind: kind.to_owned(), details });
    }

    fn check_end(&mut self, name: &str, expected: Option<StreamEnd>, actual: Option<StreamEnd>) {
        if actual != expected {
            self.report(&format!("{name}: expected {expected:?}, got {actual:?}"), String::new());
        }
    }

    /// Checks the properties that need no reference run.
    fn check_outcome(&mut self, outcome: &Outcome) {
        let Outcome { program, peer, is_hung } = outcome;
        for (kind, details) in program.errors.iter().chain(&peer.errors) {
            self.report(kind, details.clone());
        }
        self.check_prefix("corrupt input", &program.received, &INPUT);
        self.check_prefix("corrupt output", &peer.received, &OUTPUT);
        if *is_hung {
            return self.report("hang", String::new());
        }
        self.check_delivery(outcome);

        let unread_len = peer.written_len.saturating_sub(program.received.len());
        if self.scenario.setup.send_buffer_size.is_some() && unread_len > MAX_UNREAD_LEN {
            self.report("no back-pressure on the peer", format!("{unread_len} bytes unread"));
        }
        if program.has_idle_read_failed != self.expects(Difference::ShutdownEndsIdleReads) {
            self.report("wrong result of an idle read", String::new());
        }
    }

    fn check_prefix(&mut self, kind: &str, received: &[u8], payload: &[u8]) {
        if !payload.starts_with(received) {
            let offset = received.iter().zip(payload).take_while(|(a, b)| a == b).count();
            self.report(kind, format!("first mismatch at offset {offset}"));
        }
    }

    /// Where tokio delivers an exact length, ae's is the same, so it delivers no less.
    fn check_delivery(&mut self, outcome: &Outcome) {
        let expected = &self.scenario.expected;
        let delivery = if self.is_ae { expected.ae_delivery } else { expected.tokio_delivery };
        let len = outcome.peer.received.len();
        let is_delivered = match delivery {
            Delivery::Exactly(expected_len) => len == expected_len,
            Delivery::AllWritten => len >= outcome.program.written_len,
            Delivery::AtLeast(min_len) => len >= min_len,
        };
        if !is_delivered {
            self.report("lost output", format!("expected {delivery:?}, got {len} bytes"));
        }
    }

    /// Every scenario determines the program's input.
    fn compare_input(&mut self, reference: &Outcome, subject: &Outcome) {
        let expected_len = reference.program.received.len();
        let len = subject.program.received.len();
        if len != expected_len {
            self.report("wrong input length", format!("expected {expected_len}, got {len}"));
        }
        self.check_end("program's end", reference.program.read_end, subject.program.read_end);
    }

    fn compare_write_failures(&mut self, reference: &Outcome, subject: &Outcome) {
        self.check_end(
            "peer's write failure",
            reference.peer.write_failure,
            subject.peer.write_failure,
        );

        let expected = &self.scenario.expected;
        let failure = subject.program.write_failure;
        if self.expects(Difference::InterruptedWrite) && expected.writes_after_cancellation {
            if failure.is_none() {
                self.report("a write succeeded after a cancelled write_all", String::new());
            }
            return;
        }
        if self.expects(Difference::ConfiguredLimits) && expected.is_writing_at_exit {
            return;
        }
        // The read that follows reports the failure instead, which `compare_input` checks.
        let may_succeed =
            self.expects(Difference::CoalescedWrites) && !expected.flushes_after_failure;
        if failure.is_some() || !may_succeed {
            self.check_end("program's write failure", reference.program.write_failure, failure);
        }
    }

    fn compare_peer_ends(&mut self, reference: &Outcome, subject: &Outcome) {
        let graceful_end = self.scenario.expected.end_unless_reset;
        let end = subject.peer.read_end;
        let expected_end = if self.expects(Difference::InterruptedWrite) {
            Some(StreamEnd::Reset)
        } else if self.expects(Difference::OutputBeforeReset) {
            graceful_end
        } else if graceful_end.is_some() {
            // tokio's reset races with its FIN, so two of its runs may differ.
            if end == Some(StreamEnd::Reset) { end } else { graceful_end }
        } else {
            reference.peer.read_end
        };
        self.check_end("peer's end", expected_end, end);
    }
}
