//! Runs the client against a runtime's server, and measures the server's CPU time.

use std::net::TcpStream;
use std::rc::Rc;
use std::thread;
use std::time::Instant;

use anyhow::{Result, anyhow};

use super::client::Client;
use super::protocol::{Coverage, Handler, Protocol};
use super::server::{ByteStream, Server};
use crate::machine::{Core, pin_thread, read_process_cpu_time, read_thread_cpu_time};
use crate::sample::{Sample, create_skip_error};
use crate::workloads::scale::Scale;
use crate::workloads::servers::create_connections;
use crate::workloads::tasks::Runtime;

/// With many connections, the first and last rounds would dominate a shorter run.
const MIN_ROUND_COUNT: usize = 4;

/// A runtime whose streams implement [`ByteStream`].
pub(crate) trait StreamRuntime: Runtime {
    type Stream: ByteStream;
    const HAS_THREAD_POOL: bool = true;

    /// Spawns `serve_connection` for each of `sockets`, which are non-blocking and have `TCP_NODELAY` set.
    fn spawn_connections<F: Future<Output = ()> + 'static>(
        &mut self,
        sockets: Vec<TcpStream>,
        serve_connection: impl Fn(Self::Stream) -> F + 'static,
    ) -> Result<()>;
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct StreamJob {
    pub(in crate::workloads) protocol: Protocol,
    pub(in crate::workloads) scale: Scale,
}

impl StreamJob {
    pub(crate) fn sample<R: StreamRuntime>(&self) -> Result<Sample> {
        if self.protocol.handler == Handler::BlockingChecksum && !R::HAS_THREAD_POOL {
            return Err(create_skip_error("no thread pool by default"));
        }

        let mut runtime = R::new()?;
        let (server_sockets, client_sockets) = create_connections(self.scale.size)?;
        let mut client = Client::new(self.protocol, client_sockets)?;
        let reply_payload = client.reply_payload().to_vec();
        let server = Rc::new(Server::new(self.protocol, reply_payload, self.scale.size));
        let shared_server = Rc::clone(&server);
        runtime.spawn_connections(server_sockets, move |stream| {
            Rc::clone(&shared_server).serve_connection(stream)
        })?;

        let min_round_count = if self.scale.is_smoke_test { 1 } else { MIN_ROUND_COUNT };
        let round_count = self.scale.count_passes(self.protocol.request_count).max(min_round_count);
        let mut measure_rounds = |round_count: usize, coverage: Coverage| {
            self.measure_rounds(&mut runtime, &server, &mut client, round_count, coverage)
        };

        // The warm-up grows the buffers and the TCP windows, and starts the pool's threads.
        measure_rounds(round_count.div_ceil(4), Coverage::Full)?;
        let sample = measure_rounds(round_count, Coverage::Sampled)?;

        // Dropping a monoio runtime leaks the sockets of its pending tasks, so the tasks exit first.
        client.disconnect();
        runtime.run(server.wait_until_closed())?;
        Ok(sample)
    }

    fn measure_rounds(
        &self,
        runtime: &mut impl Runtime,
        server: &Rc<Server>,
        client: &mut Client,
        round_count: usize,
        coverage: Coverage,
    ) -> Result<Sample> {
        let request_count = round_count * self.scale.size;
        server.expect_requests(request_count, coverage);
        let start_time = Instant::now();
        let start_cpu_time = read_process_cpu_time()?;

        let client_result = thread::scope(|scope| {
            let client_thread = scope.spawn(|| {
                pin_thread(Core::LoadGenerator);
                if let Err(error) = client.run_rounds(round_count, coverage) {
                    // Without the disconnect, the server would wait forever for the remaining requests.
                    client.disconnect();
                    return Err(error);
                }
                read_thread_cpu_time()
            });
            runtime.run(Rc::clone(server).wait_for_replies())?;
            client_thread.join().map_err(|_| anyhow!("the client thread panicked"))?
        });

        let client_cpu_time = match (client_result, server.take_error()) {
            (result, None) => result?,
            (Ok(_), Some(error)) => return Err(error.into()),
            (Err(client_error), Some(error)) => {
                return Err(client_error.context(format!("a server task exited with: {error}")));
            }
        };

        // The process CPU clock includes the runtime's pool threads, unlike the thread CPU clock.
        let server_cpu_time =
            (read_process_cpu_time()? - start_cpu_time).saturating_sub(client_cpu_time);
        Ok(Sample {
            cpu_utilization: Some(server_cpu_time.div_duration_f64(start_time.elapsed())),
            ..Sample::from_elapsed(self.protocol.count_operations(request_count), server_cpu_time)
        })
    }
}
