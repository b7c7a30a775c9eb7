//! The adapter for ae-sim. With its default settings, it segments streams, sends ACKs and records a trace.

use std::time::Duration;

use ae_core::EventLoop;
use ae_net::{Net, Service};
use ae_sim::Sim;
use anyhow::Result;

use crate::subjects::subject::{Category, Subject};
use crate::workloads::simulations::{
    LINK_DELAY, MESSAGE_LEN, SimulationJob, Simulator, create_request,
};

pub(super) fn create_subject() -> Subject {
    Subject {
        simulations: Ok(SimulationJob::sample::<AeSim>),
        ..Subject::unsupported(
            "ae-sim",
            Category::Ae,
            "a simulator runs only the simulation workloads",
        )
    }
}

struct AeSim;

#[derive(Default)]
struct ReplyCounts {
    total: usize,
    correct: usize,
}

fn start_server(el: &mut EventLoop<()>) -> std::io::Result<()> {
    let service = Service::new(|el, (), conn, input| {
        let Some(message) = input.first_chunk::<MESSAGE_LEN>() else { return 0 };
        el.send(conn, message);
        message.len()
    });
    el.listen(":7", &service)?;
    Ok(())
}

fn start_client(
    el: &mut EventLoop<ReplyCounts>,
    job: SimulationJob,
) -> std::io::Result<ReplyCounts> {
    let service = Service::<ReplyCounts>::new(move |el, counts, conn, input| {
        let Some(reply) = input.first_chunk::<MESSAGE_LEN>() else { return 0 };
        counts.correct += usize::from(*reply == create_request(counts.total));
        counts.total += 1;

        let next_index = counts.total;
        if next_index == job.requests_per_client {
            el.close(conn);
        } else if job.think_time.is_zero() {
            el.send(conn, create_request(next_index));
        } else {
            el.call_after(job.think_time, move |el, _| {
                el.send(conn, create_request(next_index));
            });
        }
        reply.len()
    });

    let conn = el.connect("server:7", Duration::from_secs(10), &service)?;
    el.send(conn, create_request(0));
    Ok(ReplyCounts::default())
}

impl Simulator for AeSim {
    fn run(&job: &SimulationJob) -> Result<usize> {
        let mut sim = Sim::new(1);
        sim.set_delay(LINK_DELAY);
        sim.host("server", start_server);
        let add_client =
            |index: usize| sim.host(&format!("client-{index}"), move |el| start_client(el, job));
        let clients: Vec<_> = (0..job.client_count).map(add_client).collect();

        let mut correct_count = 0;
        for client in clients {
            sim.run_until(client, |counts| counts.total == job.requests_per_client);
            correct_count += sim.with(client, |_, counts| counts.correct);
        }
        Ok(correct_count)
    }
}
