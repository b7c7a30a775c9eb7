//! The workloads on echo clients and a server in a simulated network.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::scale::Scale;
use crate::sample::{Sample, measure_time};

pub(crate) const LINK_DELAY: RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_millis(5);

/// The length of a request, and of its echo.
pub(crate) const MESSAGE_LEN: usize = 64;

pub(crate) trait Simulator {
    /// Sets up and runs `job`, and returns the number of correct replies.
    fn run(job: &SimulationJob) -> Result<usize>;
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SimulationJob {
    pub(crate) client_count: usize,
    pub(crate) requests_per_client: usize,
    /// The time that a client waits between a reply and its next request.
    pub(crate) think_time: Duration,
}

pub(crate) fn create_request(request_index: usize) -> [u8; MESSAGE_LEN] {
    [request_index as u8; _]
}

impl SimulationJob {
    pub(super) fn new(think_time: Duration, scale: Scale) -> Self {
        let request_count = if think_time.is_zero() { 20_000 } else { 200 };
        let requests_per_client = scale.count_passes(request_count);
        Self { client_count: scale.size, requests_per_client, think_time }
    }

    pub(crate) fn sample<S: Simulator>(&self) -> Result<Sample> {
        let request_count = self.client_count * self.requests_per_client;
        let mut correct_count = 0;
        let elapsed = measure_time(|| {
            correct_count = S::run(self)?;
            Ok(())
        })?;

        ensure!(
            correct_count == request_count,
            "{correct_count} of {request_count} replies were correct"
        );
        Ok(Sample::from_elapsed(request_count, elapsed))
    }
}
