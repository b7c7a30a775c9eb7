//! Runs each seed of a test in a process of its own.
//!
//! A fork of the test process would inherit the locks and counters of other tests. So the executable is started
//! again for this test alone, once for each core. When it reaches the same call it becomes a server, which forks
//! for each run. Requests and results are lines of JSON on a socket that is its standard input.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::num::NonZero;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe, Location};
use std::process::{self, Child, Command, Stdio};
use std::sync::Mutex;
use std::{env, thread};

use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, dup2_stderr, dup2_stdin, dup2_stdout, fork};

use super::run::{RunRequest, RunResult, run_on_new_thread};
use super::selection::{Selection, get_test_arguments};
use super::verdict::{Coverage, Problem, check_seed, create_report};
use crate::process::lock;
use crate::sim::Sim;

/// Marks a process as a server, and names the call that it is to serve.
const CALL_VARIABLE: &str = "AE_SIM_ISOLATED_CALL";

/// A run's output is truncated to its last bytes.
const MAX_OUTPUT_LEN: usize = 1 << 20;

/// As [`check`](crate::check), but runs each seed in a new process, and as many at once as there are cores.
///
/// So no static carries over from one run to the next, and code replays that depends on one, such as
/// `tokio::select!`. A run that aborts or calls `exit` is reported as a failure. What `test` changes is not
/// visible to the caller, and the code of the test before this call runs again for each core.
///
/// ```
/// use std::sync::atomic::{AtomicU32, Ordering};
///
/// static START_COUNT: AtomicU32 = AtomicU32::new(0);
///
/// ae_sim::check_isolated(100, |sim| {
///     let host = sim.host("app", |_| Ok(START_COUNT.fetch_add(1, Ordering::Relaxed)));
///     sim.with(host, |_, earlier_starts| assert_eq!(*earlier_starts, 0));
/// });
/// ```
///
/// # Panics
/// As [`check`](crate::check), or the executable cannot be started again. It must be called on the thread of a
/// test, or on the main thread.
#[track_caller]
pub fn check_isolated(seed_count: u64, test: impl Fn(&mut Sim)) {
    let call_id = identify_call(Location::caller());
    if let Some(served_call_id) = env::var_os(CALL_VARIABLE) {
        if served_call_id == call_id.as_str() {
            serve_requests(&test).expect("cannot serve the runs of check_isolated");
            process::exit(0);
        }
        return;
    }

    let selection = Selection::from_environment(seed_count);
    let core_count = thread::available_parallelism().map_or(1, NonZero::get);
    let start_server = |_| Server::start(&call_id).expect("cannot start this executable again");
    let mut servers: Vec<Server> =
        selection.seeds.clone().take(core_count).map(start_server).collect();
    let search = Mutex::new(Search {
        seeds: selection.seeds.clone(),
        coverage: Coverage::default(),
        problems: BTreeMap::new(),
    });
    thread::scope(|scope| {
        for server in &mut servers {
            scope.spawn(|| check_seeds(server, &selection, &search));
        }
    });

    let mut search = lock(&search);
    if let Some((seed, problem)) = search.problems.pop_first() {
        let mut runner = |request: &RunRequest| servers[0].run(request);
        panic!("{}", create_report(&mut runner, &selection, seed, *problem));
    }
    search.coverage.assert_complete(&selection);
}

/// Returns a name for this call that is the same when the test runs again.
fn identify_call(location: &'static Location<'static>) -> String {
    thread_local! {
        static CALL_COUNTS: RefCell<BTreeMap<&'static Location<'static>, u32>> = RefCell::default();
    }
    CALL_COUNTS.with_borrow_mut(|counts| {
        let count = counts.entry(location).or_default();
        *count += 1;
        format!("{location}#{count}")
    })
}

struct Search {
    seeds: std::ops::RangeInclusive<u64>,
    coverage: Coverage,
    problems: BTreeMap<u64, Box<Problem>>,
}

/// Seeds are taken in order and each is finished, so the lowest one that fails is always found.
fn check_seeds(server: &mut Server, selection: &Selection, search: &Mutex<Search>) {
    loop {
        let mut guard = lock(search);
        let Some(seed) = guard.seeds.next().filter(|_| guard.problems.is_empty()) else { return };
        drop(guard);
        match check_seed(&mut |request| server.run(request), selection, seed) {
            Ok(states) => lock(search).coverage.add(states),
            Err(problem) => {
                lock(search).problems.insert(seed, problem);
            }
        }
    }
}

struct Server {
    child: Child,
    socket: BufReader<UnixStream>,
}

impl Server {
    fn start(call_id: &str) -> io::Result<Self> {
        let (socket, child_socket) = UnixStream::pair()?;
        let mut command = Command::new(env::current_exe()?);
        match get_test_arguments() {
            Some(arguments) => command.args(arguments),
            None => command.args(env::args_os().skip(1)),
        };
        command
            .env(CALL_VARIABLE, call_id)
            .stdin(OwnedFd::from(child_socket))
            .stdout(Stdio::null());
        Ok(Self { child: command.spawn()?, socket: BufReader::new(socket) })
    }

    fn run(&mut self, request: &RunRequest) -> RunResult {
        let result = write_message(self.socket.get_ref(), request)
            .and_then(|()| read_message(&mut self.socket));
        match result {
            Ok(Some(result)) => result,
            _ => panic!(
                "the test did not reach check_isolated when it was started again; call it on the test's own thread"
            ),
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // It is idle, or has exited already.
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

fn write_message(mut writer: impl Write, message: &impl serde::Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    writer.write_all(&line)
}

/// Returns `None` at EOF.
fn read_message<T: serde::de::DeserializeOwned>(
    reader: &mut impl BufRead,
) -> io::Result<Option<T>> {
    let mut line = String::new();
    if reader.read_line(&mut line)? == 0 {
        return Ok(None);
    }
    Ok(Some(serde_json::from_str(&line)?))
}

fn serve_requests(test: &dyn Fn(&mut Sim)) -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    dup2_stdin(std::fs::File::open("/dev/null")?)?;
    let mut reader = BufReader::new(&socket);
    while let Some(request) = read_message(&mut reader)? {
        write_message(&socket, &run_in_child(&request, test)?)?;
    }
    Ok(())
}

fn run_in_child(request: &RunRequest, test: &dyn Fn(&mut Sim)) -> io::Result<RunResult> {
    let (mut output_reader, output_writer) = io::pipe()?;
    let (result_reader, result_writer) = io::pipe()?;
    // SAFETY: this process runs one test, and the harness's thread is blocked until that ends, so no other thread
    // holds a lock that the child needs.
    let ForkResult::Parent { child } = (unsafe { fork() })? else {
        let run = || -> io::Result<()> {
            dup2_stdout(&output_writer)?;
            dup2_stderr(&output_writer)?;
            let result = run_on_new_thread(request, &mut |sim| test(sim));
            io::stdout().flush()?;
            // The parent reads the output to its EOF first.
            drop(output_writer);
            let null_device = std::fs::File::options().write(true).open("/dev/null")?;
            dup2_stdout(&null_device)?;
            dup2_stderr(&null_device)?;
            write_message(result_writer, &result)
        };
        let has_succeeded = matches!(panic::catch_unwind(AssertUnwindSafe(run)), Ok(Ok(())));
        // SAFETY: it takes no pointer. The child must not return into the server's code.
        unsafe { libc::_exit(i32::from(!has_succeeded)) }
    };

    drop(output_writer);
    drop(result_writer);
    let mut output = Vec::new();
    output_reader.read_to_end(&mut output)?;
    let output = String::from_utf8_lossy(&output[output.len().saturating_sub(MAX_OUTPUT_LEN)..]);
    let result = read_message(&mut BufReader::new(result_reader));
    let status = waitpid(child, None)?;
    match result {
        Ok(Some(result)) => Ok(RunResult { output: output.into(), ..result }),
        _ => {
            let cause = match status {
                nix::sys::wait::WaitStatus::Signaled(_, signal, _) => {
                    format!("was ended by {signal}")
                }
                _ => "exited".into(),
            };
            let failure =
                format!("its process {cause} before the end of the run, and printed:\n{output}");
            Ok(RunResult { failure: Some(failure), ..RunResult::default() })
        }
    }
}
