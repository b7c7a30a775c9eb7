//! The adapter for turmoil. Its default tick of 1 ms is the longest that link delays of 1 to 5 ms allow.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use turmoil::net::{TcpListener, TcpStream};

use crate::workloads::simulations::{
    LINK_DELAY, MESSAGE_LEN, SimulationJob, Simulator, create_request,
};

pub(super) struct Turmoil;

async fn run_server() -> turmoil::Result {
    let listener = TcpListener::bind("0.0.0.0:7").await?;
    loop {
        let (mut stream, _) = listener.accept().await?;
        tokio::task::spawn_local(async move {
            let mut message = [0; MESSAGE_LEN];
            while stream.read_exact(&mut message).await.is_ok() {
                if stream.write_all(&message).await.is_err() {
                    break;
                }
            }
        });
    }
}

async fn run_client(job: SimulationJob, correct_count: Rc<Cell<usize>>) -> turmoil::Result {
    let mut stream = TcpStream::connect("server:7").await?;
    let mut reply = [0; MESSAGE_LEN];
    for request_index in 0..job.requests_per_client {
        if request_index > 0 && !job.think_time.is_zero() {
            tokio::time::sleep(job.think_time).await;
        }
        stream.write_all(&create_request(request_index)).await?;
        stream.read_exact(&mut reply).await?;
        correct_count.update(|count| count + usize::from(reply == create_request(request_index)));
    }
    Ok(())
}

impl Simulator for Turmoil {
    fn run(job: &SimulationJob) -> Result<usize> {
        let mut sim = turmoil::Builder::new()
            .rng_seed(1)
            .simulation_duration(Duration::from_secs(3600))
            .min_message_latency(*LINK_DELAY.start())
            .max_message_latency(*LINK_DELAY.end())
            .tcp_capacity(job.client_count.max(64))
            .build();

        let correct_count = Rc::new(Cell::new(0));
        sim.host("server", run_server);
        for index in 0..job.client_count {
            sim.client(format!("client-{index}"), run_client(*job, Rc::clone(&correct_count)));
        }
        sim.run().map_err(|error| anyhow!("{error}"))?;
        Ok(correct_count.get())
    }
}
