//! The list of subjects that need the `peers` feature.

use super::{ae_c, calloop, compio, libev, libevent, libuv, mio, monoio, smol, tokio, turmoil};
use crate::subjects::subject::{Category, Subject};
use crate::workloads::datagrams::DatagramJob;
use crate::workloads::heartbeat::HeartbeatJob;
use crate::workloads::posts::PostJob;
use crate::workloads::servers::ServerJob;
use crate::workloads::simulations::SimulationJob;
use crate::workloads::streams::StreamJob;
use crate::workloads::tasks::{Runtime, TaskJob};
use crate::workloads::timers::TimerJob;

fn create_runtime_subject<R: Runtime>(name: &'static str) -> Subject {
    let reason = "the adapter measures only the speed of tasks";
    Subject {
        tasks: Ok(TaskJob::sample::<R>),
        streams: Err("no adapter for the stream workloads"),
        idle_task_memory: Err(reason),
        ..Subject::unsupported(name, Category::Peer, reason)
    }
}

pub(crate) fn create_subjects() -> Vec<Subject> {
    vec![
        Subject {
            timers: Ok(TimerJob::sample::<ae_c::TimerAdapter<ae_c::LibAe>>),
            heartbeat: Ok(HeartbeatJob::sample::<ae_c::TimerAdapter<ae_c::LibAe>>),
            ..Subject::with_file_events::<ae_c::AeC<ae_c::LibAe>>("ae-c", Category::Ae)
        },
        Subject {
            timers: Ok(TimerJob::sample::<ae_c::TimerAdapter<ae_c::RedisAe>>),
            heartbeat: Ok(HeartbeatJob::sample::<ae_c::TimerAdapter<ae_c::RedisAe>>),
            ..Subject::with_file_events::<ae_c::AeC<ae_c::RedisAe>>("redis-ae", Category::Peer)
        },
        Subject {
            timers: Ok(TimerJob::sample::<libev::TimerAdapter>),
            heartbeat: Ok(HeartbeatJob::sample::<libev::TimerAdapter>),
            ..Subject::with_file_events::<libev::Libev>("libev", Category::Peer)
        },
        Subject {
            timers: Ok(TimerJob::sample::<libevent::TimerAdapter>),
            heartbeat: Ok(HeartbeatJob::sample::<libevent::TimerAdapter>),
            fan_out: Ok(ServerJob::sample::<libevent::ServerAdapter>),
            idle_memory: Ok(ServerJob::sample::<libevent::ServerAdapter>),
            ..Subject::with_file_events::<libevent::Libevent>("libevent", Category::Peer)
        },
        Subject {
            timers: Ok(TimerJob::sample::<libuv::TimerAdapter>),
            heartbeat: Ok(HeartbeatJob::sample::<libuv::TimerAdapter>),
            fan_out: Ok(ServerJob::sample::<libuv::ServerAdapter>),
            idle_memory: Ok(ServerJob::sample::<libuv::ServerAdapter>),
            ..Subject::with_file_events::<libuv::Libuv>("libuv", Category::Peer)
        },
        Subject::with_file_events::<mio::Mio>("mio", Category::Peer),
        Subject {
            timers: Ok(TimerJob::sample::<calloop::TimerAdapter>),
            heartbeat: Ok(HeartbeatJob::sample::<calloop::TimerAdapter>),
            posts: Ok(PostJob::sample::<calloop::PostAdapter>),
            ..Subject::with_file_events::<calloop::Calloop>("calloop", Category::Peer)
        },
        Subject {
            timers: Ok(TimerJob::sample::<tokio::TimerAdapter>),
            heartbeat: Ok(HeartbeatJob::sample::<tokio::HeartbeatAdapter>),
            posts: Ok(PostJob::sample::<tokio::PostAdapter>),
            fan_out: Ok(ServerJob::sample::<tokio::ServerAdapter>),
            idle_memory: Ok(ServerJob::sample::<tokio::ServerAdapter>),
            tasks: Ok(TaskJob::sample::<tokio::RuntimeAdapter>),
            streams: Ok(StreamJob::sample::<tokio::RuntimeAdapter>),
            datagrams: Ok(DatagramJob::sample::<tokio::DatagramAdapter>),
            idle_task_memory: Ok(ServerJob::sample::<tokio::ServerAdapter>),
            ..Subject::with_file_events::<tokio::Tokio>("tokio", Category::Peer)
        },
        create_runtime_subject::<smol::Smol>("smol"),
        Subject {
            echo: Ok(TaskJob::sample_server_job::<monoio::Monoio>),
            streams: Ok(StreamJob::sample::<monoio::Monoio>),
            ..create_runtime_subject::<monoio::Monoio>("monoio")
        },
        Subject {
            streams: Ok(StreamJob::sample::<compio::Compio>),
            ..create_runtime_subject::<compio::Compio>("compio")
        },
        Subject {
            simulations: Ok(SimulationJob::sample::<turmoil::Turmoil>),
            ..Subject::unsupported(
                "turmoil",
                Category::Peer,
                "a simulator runs only the simulation workloads",
            )
        },
    ]
}
