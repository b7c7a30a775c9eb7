//! The list of workloads.

use std::time::Duration;

use super::datagrams::DatagramScenario;
use super::files::FileScenario;
use super::posts::PostMethod;
#[cfg(feature = "peers")]
use super::programs::{LARGE_FILE, LoadGenerator, SMALL_FILE, ServerKind};
use super::servers::{BusyPolling, ServerScenario};
use super::streams::Protocol;
use super::tasks::{TaskScenario, WriteMode};
use super::timers::{DelayDistribution, TimerScenario};
use super::workload::{Scenario, Workload};

const fn define_timers(name: &'static str, scenario: TimerScenario) -> Workload {
    Workload::new(name, &[1000, 1_000_000], Scenario::Timers(scenario))
}

const fn define_posts(name: &'static str, method: PostMethod, thread_count: usize) -> Workload {
    Workload::new(name, &[1_000_000], Scenario::Posts { method, thread_count })
}

const fn define_files(
    name: &'static str,
    sizes: &'static [usize],
    scenario: FileScenario,
) -> Workload {
    Workload::new(name, sizes, Scenario::Files(scenario))
}

const fn define_echo(name: &'static str, message_len: usize, pipeline_depth: usize) -> Workload {
    let scenario = ServerScenario::Echo { message_len, pipeline_depth };
    Workload::new(name, &[50, 1000], Scenario::Server(scenario))
}

const fn define_round_trip(
    name: &'static str,
    message_len: usize,
    busy_polling: BusyPolling,
) -> Workload {
    let scenario = ServerScenario::RoundTrip { message_len, busy_polling };
    Workload::new(name, &[1], Scenario::Server(scenario))
}

const fn define_tasks(
    name: &'static str,
    sizes: &'static [usize],
    scenario: TaskScenario,
) -> Workload {
    Workload::new(name, sizes, Scenario::Tasks(scenario)).with_baseline("ae-async")
}

const fn define_task_echo(
    name: &'static str,
    pipeline_depth: usize,
    write_mode: WriteMode,
) -> Workload {
    define_tasks(name, &[50, 1000], TaskScenario::Echo { pipeline_depth, write_mode })
}

const fn define_streams(
    name: &'static str,
    sizes: &'static [usize],
    protocol: Protocol,
) -> Workload {
    Workload::new(name, sizes, Scenario::Streams(protocol)).with_baseline("ae-async")
}

const fn define_datagrams(name: &'static str, scenario: DatagramScenario) -> Workload {
    Workload::new(name, &[32], Scenario::Datagrams(scenario)).with_baseline("ae-net")
}

#[cfg(feature = "peers")]
const fn define_program(
    name: &'static str,
    sizes: &'static [usize],
    server_kind: ServerKind,
    load_generator: LoadGenerator,
) -> Workload {
    let scenario = Scenario::Program(server_kind, load_generator);
    Workload::new(name, sizes, scenario).opt_in().with_baseline("ae-net")
}

const fn define_simulation(name: &'static str, think_time: Duration) -> Workload {
    Workload::new(name, &[4], Scenario::Simulation { think_time }).with_baseline("ae-sim")
}

/// Every workload, in the order of the report.
pub static WORKLOADS: &[Workload] = &[
    define_timers(
        "timer-cancel",
        TimerScenario::Cancel { reads_clock: false, has_large_closure: false },
    ),
    define_timers("timer-reset", TimerScenario::Reset { reads_clock: false }),
    define_timers("timer-fire", TimerScenario::Fire(DelayDistribution::Uniform)),
    // One sample takes longer than the timers' period.
    Workload {
        min_round_count: 1,
        ..Workload::new("timer-heartbeat", &[1000, 10_000, 100_000, 1_000_000], Scenario::Heartbeat)
    },
    define_timers(
        "timer-cancel-clock",
        TimerScenario::Cancel { reads_clock: true, has_large_closure: false },
    ),
    define_timers("timer-reset-clock", TimerScenario::Reset { reads_clock: true }),
    define_timers(
        "timer-cancel-64",
        TimerScenario::Cancel { reads_clock: false, has_large_closure: true },
    )
    .opt_in(),
    define_timers("timer-fire-equal", TimerScenario::Fire(DelayDistribution::Equal)).opt_in(),
    define_timers("timer-fire-bimodal", TimerScenario::Fire(DelayDistribution::Bimodal)).opt_in(),
    define_timers("timer-queue", TimerScenario::Queue).opt_in(),
    Workload::new("timer-turn", &[1, 1_000_000], Scenario::Timers(TimerScenario::Iteration)),
    Workload::new("timer-lateness", &[250], Scenario::Timers(TimerScenario::Lateness)),
    define_posts("post", PostMethod::Closure, 1),
    define_posts("post-channel", PostMethod::Channel, 1).opt_in(),
    define_posts("post-4-threads", PostMethod::Closure, 4).opt_in(),
    define_files("short-watch", &[1000], FileScenario::ShortWatch).with_baseline("ae-uring"),
    define_files("dispatch", &[1, 100, 1000, 8000], FileScenario::Dispatch { fd_stride: 0 }),
    define_files("dispatch-sparse", &[100], FileScenario::Dispatch { fd_stride: 150 }).opt_in(),
    define_files("idle-turn", &[8000], FileScenario::IdleIteration),
    define_files("chain", &[100, 1000, 8000], FileScenario::Chain),
    define_files("toggle", &[1000], FileScenario::Toggle),
    define_files("create-drop", &[1], FileScenario::CreateDrop).opt_in(),
    define_round_trip("round-trip", 64, BusyPolling::Server),
    define_round_trip("round-trip-sleeping", 64, BusyPolling::Disabled),
    define_round_trip("round-trip-busy-client", 64, BusyPolling::ServerAndClient).opt_in(),
    define_round_trip("round-trip-1m", 1 << 20, BusyPolling::Disabled).opt_in(),
    Workload { sizes: &[1, 50, 1000], ..define_echo("echo", 64, 1) },
    define_echo("echo-16k", 16 << 10, 1),
    define_echo("echo-pipelined", 64, 16),
    Workload::new("fan-out", &[1000], Scenario::Server(ServerScenario::FanOut))
        .with_baseline("ae-net"),
    Workload {
        unit: "bytes",
        ..Workload::new("idle-memory", &[8000], Scenario::Server(ServerScenario::IdleMemory))
    }
    .with_baseline("ae-net"),
    define_datagrams("datagram-receive", DatagramScenario::Receive),
    define_datagrams("datagram-send", DatagramScenario::Send { receiver_count: 1, uses_gro: true }),
    define_datagrams(
        "datagram-send-plain",
        DatagramScenario::Send { receiver_count: 1, uses_gro: false },
    )
    .opt_in(),
    define_datagrams(
        "datagram-send-scattered",
        DatagramScenario::Send { receiver_count: 32, uses_gro: false },
    )
    .opt_in(),
    define_tasks("task-spawn", &[1000], TaskScenario::Spawn),
    define_tasks("task-wake", &[1, 1000], TaskScenario::Wake { has_timeout: false }),
    define_tasks("task-timeout", &[1, 1000], TaskScenario::Wake { has_timeout: true }),
    define_task_echo("echo-async-same-thread", 1, WriteMode::Single).opt_in(),
    define_task_echo("replies-async", 16, WriteMode::PerMessage),
    define_task_echo("replies-async-buffered", 16, WriteMode::PerMessageBuffered),
    Workload {
        unit: "bytes",
        ..Workload::new("idle-memory-async", &[8000], Scenario::IdleTaskMemory)
    }
    .with_baseline("ae-async"),
    define_streams("echo-async", &[1, 50, 1000, 2000], Protocol::ECHO),
    define_streams("upload", &[1], Protocol::UPLOAD),
    define_streams("request-256k", &[8], Protocol::LARGE_REQUEST),
    define_streams("download", &[1], Protocol::DOWNLOAD),
    define_streams("reply-1m", &[4], Protocol::LARGE_REPLY),
    define_streams("event-stream", &[20], Protocol::EVENT_STREAM),
    define_streams("blocking-job", &[1, 50], Protocol::BLOCKING_JOB),
    #[cfg(feature = "peers")]
    define_program("churn", &[1, 50], ServerKind::Echo, LoadGenerator::ShortConnections),
    #[cfg(feature = "peers")]
    define_program(
        "churn-workers",
        &[50],
        ServerKind::EchoOnWorkers,
        LoadGenerator::ShortConnections,
    ),
    #[cfg(feature = "peers")]
    define_program("tls-echo", &[50], ServerKind::TlsEcho, LoadGenerator::Echo { message_len: 64 }),
    #[cfg(feature = "peers")]
    define_program(
        "tls-echo-16k",
        &[50],
        ServerKind::TlsEcho,
        LoadGenerator::Echo { message_len: 16 << 10 },
    ),
    #[cfg(feature = "peers")]
    define_program("tls-handshake", &[50], ServerKind::TlsEcho, LoadGenerator::ShortConnections),
    #[cfg(feature = "peers")]
    define_program("kv", &[50], ServerKind::Kv, LoadGenerator::RedisBenchmark),
    #[cfg(feature = "peers")]
    define_program("kv-tls", &[50], ServerKind::TlsKv, LoadGenerator::RedisBenchmark),
    #[cfg(feature = "peers")]
    define_program("relay", &[50], ServerKind::Relay, LoadGenerator::Wrk { file_name: LARGE_FILE }),
    #[cfg(feature = "peers")]
    define_program(
        "relay-small",
        &[50],
        ServerKind::Relay,
        LoadGenerator::Wrk { file_name: SMALL_FILE },
    ),
    #[cfg(feature = "peers")]
    define_program(
        "send-file",
        &[50],
        ServerKind::File,
        LoadGenerator::Wrk { file_name: LARGE_FILE },
    ),
    #[cfg(feature = "peers")]
    define_program(
        "hyper",
        &[50, 1000],
        ServerKind::Http,
        LoadGenerator::Wrk { file_name: SMALL_FILE },
    )
    .with_baseline("ae-async"),
    define_simulation("simulate", Duration::ZERO),
    define_simulation("simulate-sparse", Duration::from_secs(1)),
];
