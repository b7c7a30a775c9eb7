//! The workloads on messages from other threads.

use std::thread;

use anyhow::{Result, ensure};

use crate::machine::{Core, pin_thread};
use crate::sample::{Sample, measure_time};

/// Counts and sums the messages that the handler receives.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MessageCounter {
    sum: u64,
    remaining_count: usize,
}

impl MessageCounter {
    /// Returns `true` if `message` is the last expected message.
    #[inline]
    pub(crate) fn record_message(&mut self, message: u64) -> bool {
        self.sum += message;
        self.remaining_count -= 1;
        self.remaining_count == 0
    }
}

/// An event loop that receives `u64` messages from other threads.
pub(crate) trait PostLoop: Sized {
    fn new() -> Result<Self>;

    fn create_sender(&mut self) -> impl FnMut(u64) + Send + 'static;

    /// Runs until `counter` has recorded the last expected message.
    fn run(&mut self, counter: &mut MessageCounter) -> Result<()>;
}

/// The ae API that delivers the messages. The peers always use a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PostMethod {
    Closure,
    Channel,
}

#[derive(Debug)]
pub(crate) struct PostJob {
    pub(crate) method: PostMethod,
    pub(super) thread_count: usize,
    pub(super) messages_per_thread: usize,
}

impl PostJob {
    pub(crate) fn sample<L: PostLoop>(&self) -> Result<Sample> {
        let messages_per_thread = self.messages_per_thread as u64;
        let message_count = self.messages_per_thread * self.thread_count;
        let mut el = L::new()?;
        let mut counter = MessageCounter { sum: 0, remaining_count: message_count };

        let elapsed = measure_time(|| {
            thread::scope(|scope| {
                for _ in 0..self.thread_count {
                    let mut send_message = el.create_sender();
                    scope.spawn(move || {
                        pin_thread(Core::LoadGenerator);
                        for message in 0..messages_per_thread {
                            send_message(message);
                        }
                    });
                }
                el.run(&mut counter)
            })
        })?;

        let sum_per_thread = messages_per_thread * (messages_per_thread - 1) / 2;
        let expected_sum = sum_per_thread * self.thread_count as u64;
        ensure!(
            counter.sum == expected_sum,
            "the sum of the messages is {}, expected {expected_sum}",
            counter.sum
        );
        Ok(Sample::from_elapsed(message_count, elapsed))
    }
}
