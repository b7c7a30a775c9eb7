//! Starts a server process, runs a load generator against it, and measures its CPU time.

use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use tempfile::TempDir;

use super::clients::{ClientGroup, LoadResult, run_redis_benchmark, run_wrk};
use super::environment::{Environment, create_nginx_command, find_unused_address};
use crate::machine::{Core, pin_thread};
use crate::sample::{Sample, create_skip_error};
use crate::workloads::scale::Scale;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum ServerKind {
    Echo,
    /// An echo server with two worker threads.
    EchoOnWorkers,
    TlsEcho,
    Kv,
    TlsKv,
    Relay,
    /// Responds to every HTTP request with `LARGE_FILE`.
    File,
    /// An HTTP server that uses hyper.
    Http,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum LoadGenerator {
    /// Each client connects, sends 64 bytes, reads the echo, and closes.
    ShortConnections,
    /// The clients keep their connections open between requests.
    Echo {
        message_len: usize,
    },
    RedisBenchmark,
    Wrk {
        file_name: &'static str,
    },
}

/// The servers that a subject implements, and how to start them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Program {
    pub(crate) server_kinds: &'static [ServerKind],
    pub(crate) launcher: Launcher,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Launcher {
    /// The benchmark executes itself with `--serve`, and the child process calls this function.
    BuiltIn(fn(ServerKind, &Environment) -> Result<()>),
    /// The function returns the command that starts an external server.
    External(fn(ServerKind, &Environment) -> Result<Command>),
}

/// The child process's entry point for [`Launcher::BuiltIn`]. `find_program` takes a subject's name.
pub(crate) fn run_server(
    arguments: &[String],
    find_program: impl Fn(&str) -> Option<Program>,
) -> Result<()> {
    let [subject_name, server_kind, directory, address, upstream] = arguments else {
        bail!("--serve expects 5 arguments, got {}", arguments.len())
    };
    let Some(Program { launcher: Launcher::BuiltIn(entry_point), .. }) = find_program(subject_name)
    else {
        bail!("subject {subject_name} has no built-in server")
    };

    let environment = Environment {
        directory: directory.into(),
        address: address.parse()?,
        upstream: upstream.parse()?,
    };
    let server_kind = ServerKind::from_str(server_kind, true).map_err(|error| anyhow!(error))?;
    entry_point(server_kind, &environment)
}

/// A child process that is killed on drop.
#[derive(Debug)]
struct ServerProcess(Child);

impl ServerProcess {
    /// Spawns `command`, and waits until `environment.address` accepts connections.
    fn spawn(mut command: Command, environment: &Environment) -> Result<Self> {
        let name = command.get_program().to_string_lossy().into_owned();
        command.current_dir(&environment.directory).stdout(Stdio::null());
        let Ok(child) = command.spawn() else {
            let reason = format!("cannot start {name}; ci/bench-peers provides it");
            return Err(create_skip_error(reason));
        };
        let mut process = Self(child);

        let address = environment.address;
        for _ in 0..20_000 {
            if TcpStream::connect(address).is_ok() {
                return Ok(process);
            }
            ensure!(process.0.try_wait()?.is_none(), "{name} exited before listening on {address}");
            thread::sleep(Duration::from_millis(1));
        }
        bail!("timed out waiting for {name} to listen on {address}")
    }

    /// Waits 10 ms for pending work to complete, and returns the total CPU time of the server's threads.
    fn read_cpu_time(&self) -> Result<Duration> {
        thread::sleep(Duration::from_millis(10));

        let mut cpu_time = Duration::ZERO;
        for entry in fs::read_dir(format!("/proc/{}/task", self.0.id()))? {
            let schedstat = fs::read_to_string(entry?.path().join("schedstat"))?;
            let nanos = schedstat.split(' ').next().context("schedstat is empty")?.parse()?;
            cpu_time += Duration::from_nanos(nanos);
        }
        Ok(cpu_time)
    }

    /// Measures the server's CPU time per request while `generate_load` runs.
    fn measure_load(&self, generate_load: impl FnOnce() -> Result<LoadResult>) -> Result<Sample> {
        let start_cpu_time = self.read_cpu_time()?;
        let LoadResult { request_count, latency_p99 } = generate_load()?;
        let cpu_time = self.read_cpu_time()? - start_cpu_time;
        Ok(Sample { latency_p99, ..Sample::from_elapsed(request_count, cpu_time) })
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        if self.0.kill().is_ok() {
            _ = self.0.wait();
        }
    }
}

/// Runs `body` on a thread that is pinned to `core`. Processes that `body` spawns inherit the affinity.
fn run_on_core<T: Send>(core: Core, body: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let pinned_thread = scope.spawn(|| {
            pin_thread(core);
            body()
        });
        pinned_thread.join().map_err(|_| anyhow!("the pinned thread panicked"))?
    })
}

#[derive(Debug)]
pub(crate) struct ProgramJob {
    server_kind: ServerKind,
    load_generator: LoadGenerator,
    scale: Scale,
    environment: Environment,
    _upstream: Option<ServerProcess>,
    _directory: TempDir,
}

impl ProgramJob {
    pub(crate) fn new(
        server_kind: ServerKind,
        load_generator: LoadGenerator,
        scale: Scale,
    ) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let environment = Environment::new(directory.path().into())?;
        let upstream = if server_kind == ServerKind::Relay {
            let spawn_nginx =
                || ServerProcess::spawn(create_nginx_command(&environment)?, &environment);
            Some(run_on_core(Core::LoadGenerator, spawn_nginx)?)
        } else {
            None
        };

        Ok(Self {
            server_kind,
            load_generator,
            scale,
            environment,
            _upstream: upstream,
            _directory: directory,
        })
    }

    pub(crate) fn sample(&self, subject_name: &str, program: Option<Program>) -> Result<Sample> {
        let launcher = match program {
            Some(program) if program.server_kinds.contains(&self.server_kind) => program.launcher,
            _ => return Err(create_skip_error("no server for this workload")),
        };

        let environment =
            Environment { address: find_unused_address()?, ..self.environment.clone() };
        let command = match launcher {
            Launcher::External(create_command) => create_command(self.server_kind, &environment)?,
            Launcher::BuiltIn(_) => self.create_serve_command(subject_name, &environment)?,
        };

        run_on_core(Core::EventLoop, || {
            if let LoadGenerator::ShortConnections | LoadGenerator::Echo { .. } =
                self.load_generator
            {
                enable_batch_scheduling()?;
            }
            let server = ServerProcess::spawn(command, &environment)?;
            self.measure_server(&server, &environment)
        })
    }

    /// Returns the command whose arguments [`run_server`] parses.
    fn create_serve_command(
        &self,
        subject_name: &str,
        environment: &Environment,
    ) -> Result<Command> {
        let server_kind =
            self.server_kind.to_possible_value().context("server_kind has no command-line name")?;
        let mut command = Command::new(env::current_exe()?);
        command.args(["--serve", subject_name, server_kind.get_name()]);
        command.arg(&environment.directory);
        command.args([environment.address.to_string(), environment.upstream.to_string()]);
        Ok(command)
    }

    fn measure_server(&self, server: &ServerProcess, environment: &Environment) -> Result<Sample> {
        let tls_config = match self.server_kind {
            ServerKind::TlsEcho => Some(environment.create_tls_client_config()?),
            _ => None,
        };
        let connect_clients =
            || ClientGroup::connect(environment, self.scale.size, tls_config.as_ref());

        match self.load_generator {
            LoadGenerator::ShortConnections => {
                let request_count = if tls_config.is_some() { 400 } else { 2000 };
                self.measure_passes(server, request_count, || connect_clients()?.run_echo_pass(64))
            }
            LoadGenerator::Echo { message_len } => {
                let mut clients = connect_clients()?;
                self.measure_passes(server, 5000, || clients.run_echo_pass(message_len))
            }
            LoadGenerator::RedisBenchmark => server.measure_load(|| {
                let uses_tls = self.server_kind == ServerKind::TlsKv;
                run_on_core(Core::LoadGenerator, || {
                    run_redis_benchmark(environment, self.scale, uses_tls)
                })
            }),
            LoadGenerator::Wrk { file_name } => server.measure_load(|| {
                run_on_core(Core::LoadGenerator, || run_wrk(environment, self.scale, file_name))
            }),
        }
    }

    /// Measures about `request_count` requests, after one warm-up pass. `run_pass` sends one request
    /// per client.
    fn measure_passes(
        &self,
        server: &ServerProcess,
        request_count: usize,
        mut run_pass: impl FnMut() -> Result<()>,
    ) -> Result<Sample> {
        run_pass()?;

        let pass_count = self.scale.count_passes(request_count);
        server.measure_load(|| {
            for _ in 0..pass_count {
                run_pass()?;
            }
            Ok(LoadResult { request_count: pass_count * self.scale.size, latency_p99: None })
        })
    }
}

/// Sets `SCHED_BATCH`, so that the calling thread and its child processes do not preempt each other on
/// wake-up. The clients and the server then alternate on one core, and the server's CPU time includes
/// no cross-core wake-ups.
fn enable_batch_scheduling() -> Result<()> {
    // SAFETY: a zeroed `sched_param` is valid, has the priority 0 that `SCHED_BATCH` requires, and
    // outlives the call.
    let status = unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed()) };
    nix::errno::Errno::result(status)?;
    Ok(())
}
