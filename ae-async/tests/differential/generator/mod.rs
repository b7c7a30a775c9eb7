//! Generates a scenario from a seed: a few transfers, and then an ending.
//!
//! Each phase appends to the program and to the peer's script together, so that neither waits for
//! something that the other never does.

mod endings;
mod transfers;

use fastrand::Rng;

use crate::checkpoint::Checkpoint;
use crate::payload::find_line_end;
use crate::scenario::{Api, EntryPoint, PeerStep, Scenario, Setup, Step};
use crate::tls::TlsVersion;

/// Fits in an empty receive buffer on either side, so it arrives without a read.
const SMALL_LEN: usize = 2000;

/// Exceeds the socket buffers where they are fixed, and ae's own thresholds.
const LARGE_LEN: usize = 600_000;

const SMALL_SEND_BUFFER_SIZE: usize = 16 << 10;
const LARGE_SEND_BUFFER_SIZE: usize = 128 << 10;

pub(crate) fn generate_scenario(seed: u64) -> Scenario {
    let mut generator = Generator::new(seed);
    for _ in 0..generator.rng.usize(..5) {
        generator.add_transfer();
    }
    let expected = generator.add_ending();
    Scenario { setup: generator.setup, program: generator.program, peer: generator.peer, expected }
}

struct Generator {
    rng: Rng,
    setup: Setup,
    program: Vec<Step>,
    peer: Vec<PeerStep>,
    /// The payload offsets after the steps so far.
    input_len: usize,
    output_len: usize,
    /// Whether ae holds no output, so that the program may block its thread.
    is_flushed: bool,
    checkpoint_count: u32,
}

impl Generator {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let tls = rng
            .choice([
                None,
                None,
                None,
                Some(TlsVersion::V12),
                Some(TlsVersion::V13),
                Some(TlsVersion::V13),
            ])
            .unwrap();
        let (entry_point, send_buffer_size) = if rng.u32(..3) == 0 {
            (EntryPoint::Run, None)
        } else {
            let size = rng.choice([SMALL_SEND_BUFFER_SIZE, LARGE_SEND_BUFFER_SIZE]);
            (EntryPoint::BlockOn { has_before_sleep_hook: rng.u32(..3) == 0 }, size)
        };
        let setup = Setup {
            is_server: rng.bool(),
            tls,
            entry_point,
            send_buffer_size,
            close_timeout: None,
        };
        Self {
            rng,
            setup,
            program: Vec::new(),
            peer: vec![PeerStep::Wait(Checkpoint::Connected)],
            input_len: 0,
            output_len: 0,
            // The last flight of a handshake may still be queued.
            is_flushed: tls.is_none(),
            checkpoint_count: 0,
        }
    }

    fn sample_one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    fn sample_api(&mut self) -> Api {
        self.rng.choice([Api::Inherent, Api::Tokio, Api::FuturesIo]).unwrap()
    }

    fn sample_trait_api(&mut self) -> Api {
        self.rng.choice([Api::Tokio, Api::FuturesIo]).unwrap()
    }

    /// Samples from `1..=max_len`, with weight on each magnitude and on buffer boundaries.
    fn sample_len(&mut self, max_len: usize) -> usize {
        let len = match self.rng.u32(..6) {
            0 => self.rng.usize(1..=4),
            1 => self.rng.usize(1..=200),
            2 => self.rng.usize(1..=20_000),
            3 => (1 << self.rng.u32(12..=18)) + self.rng.usize(..3) - 1,
            4 => self.rng.usize(1..=max_len.div_ceil(4)),
            _ => self.rng.usize(1..=max_len),
        };
        len.min(max_len)
    }

    fn create_checkpoint(&mut self) -> Checkpoint {
        self.checkpoint_count += 1;
        Checkpoint::Numbered(self.checkpoint_count)
    }

    /// Makes the program's next step follow the peer's steps so far.
    fn wait_for_peer(&mut self) {
        let checkpoint = self.create_checkpoint();
        self.peer.push(PeerStep::Signal(checkpoint));
        // With the loop blocked, the peer can receive only what a flush has given to the kernel.
        if self.is_flushed && self.rng.bool() {
            self.program.push(Step::Block(checkpoint));
        } else {
            self.program.push(Step::Wait(checkpoint));
        }
    }

    /// Makes the peer's next step follow the program's steps so far.
    fn wait_for_program(&mut self) {
        let checkpoint = self.create_checkpoint();
        self.program.push(Step::Signal(checkpoint));
        self.peer.push(PeerStep::Wait(checkpoint));
    }

    /// Leaves no byte in flight in either direction.
    fn synchronize(&mut self) {
        self.wait_for_peer();
        self.wait_for_program();
        self.is_flushed = true;
    }

    /// Creates up to three writes of at most `max_len` bytes in all.
    fn create_writes(&mut self, max_len: usize) -> Vec<Step> {
        let count = self.rng.usize(1..=3);
        // Many tiny segments would fill a socket buffer with their overhead.
        let max_call_count = if max_len < LARGE_LEN { 4 } else { 100 };
        let mut steps = Vec::new();
        for _ in 0..count {
            let len = self.sample_len(max_len / count);
            let chunk_len = self.sample_len(len).max(len / max_call_count);
            self.output_len += len;
            let until = self.output_len;
            steps.push(match self.rng.u32(..4) {
                0 => Step::Write { api: self.sample_trait_api(), until, chunk_len },
                1 => Step::WriteVectored {
                    api: self.sample_trait_api(),
                    until,
                    slice_len: chunk_len,
                },
                _ => Step::WriteAll { api: self.sample_api(), until },
            });
        }
        self.is_flushed = false;
        steps
    }

    fn create_flush(&mut self) -> Step {
        self.is_flushed = true;
        Step::Flush { api: self.sample_api() }
    }

    /// Without a flush, ae must still send its output before the loop sleeps.
    fn create_optional_flush(&mut self) -> Step {
        if self.rng.bool() { self.create_flush() } else { Step::FlushOnTokio }
    }

    /// Creates a read of at most `max_len` bytes.
    fn create_read(&mut self, max_len: usize) -> Step {
        let api = self.sample_api();
        let line_end = find_line_end(self.input_len);
        if self.sample_one_in(3) && line_end - self.input_len <= max_len {
            self.input_len = line_end;
            return Step::ReadLine { api, until: line_end };
        }
        let len = self.sample_len(max_len);
        self.input_len += len;
        if self.rng.bool() {
            return Step::ReadExact { api, until: self.input_len };
        }
        let buffer_len = self.sample_len(LARGE_LEN).max(len / 100);
        Step::Read { api, until: self.input_len, buffer_len }
    }

    /// Creates up to four reads of at most `max_len` bytes in all.
    fn create_reads(&mut self, max_len: usize) -> Vec<Step> {
        let count = self.rng.usize(1..=4);
        (0..count).map(|_| self.create_read(max_len / count)).collect()
    }

    fn add_peer_read(&mut self) {
        let is_slow = self.sample_one_in(4);
        self.peer.push(PeerStep::Read { until: self.output_len, is_slow });
    }

    fn add_peer_write(&mut self) {
        let is_slow = self.sample_one_in(4);
        self.peer.push(PeerStep::Write { until: self.input_len, is_slow });
    }
}
