//! Runs a test in a separate process, by re-executing the test binary with a filter for that test.

use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};

/// Holds the backend name. It is set only in the subprocess, which runs the test's body.
pub(crate) const BACKEND_VARIABLE: &str = "AE_TEST_BACKEND";

/// Names an emulator that must execute the test binary, such as `qemu-aarch64`.
const RUNNER_VARIABLE: &str = "AE_TEST_RUNNER";

/// Overrides [`DEFAULT_TIMEOUT_SECONDS`], for soak tests and for tools that expect hangs.
const TIMEOUT_VARIABLE: &str = "AE_TEST_HANG_SECONDS";

/// SIGALRM terminates a test after this timeout.
const DEFAULT_TIMEOUT_SECONDS: u32 = 120;

/// Printed by the subprocess after the test's body returns. A filter that matches no test also
/// exits with status 0.
const COMPLETION_MARKER: &str = "the isolated test has finished";

/// Runs `body` with `backend` in a new process. `module` is the test's `module_path!()`.
///
/// # Panics
/// Panics if the test fails, times out or does not run.
pub fn run_isolated(module: &str, backend: &str, body: fn()) {
    run_isolated_as(&format!("{module}::{backend}"), backend, body);
}

/// Like [`run_isolated`], for a test that is not named after its backend. `test_path` is the test's
/// full path, including the crate name.
///
/// # Panics
/// Panics if the test fails, times out or does not run.
pub fn run_isolated_as(test_path: &str, backend: &str, body: fn()) {
    if env::var_os(BACKEND_VARIABLE).is_some() {
        nix::unistd::alarm::set(get_timeout_seconds());
        // macOS rejects a higher soft limit, regardless of its hard limit.
        crate::set_fd_limit(10_240);
        body();
        println!("{COMPLETION_MARKER}");
        return;
    }

    let (_crate_name, test_name) =
        test_path.split_once("::").expect("test_path starts with a crate name and `::`");
    if crate::should_skip_test(test_name, backend) {
        return;
    }

    let output = create_test_binary_command()
        .args(["--exact", test_name, "--nocapture", "--test-threads=1"])
        .env(BACKEND_VARIABLE, backend)
        .stdin(Stdio::null())
        .output()
        .expect("the test binary can be executed");

    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && stdout.contains(COMPLETION_MARKER),
        "{}\n{stdout}\n{stderr}",
        output.status
    );
    eprint!("{stderr}");
}

fn get_timeout_seconds() -> u32 {
    match env::var(TIMEOUT_VARIABLE) {
        Ok(value) => value.parse().unwrap_or_else(|error| {
            panic!("{TIMEOUT_VARIABLE} must be a number of seconds, got {value:?}: {error}")
        }),
        Err(_) => DEFAULT_TIMEOUT_SECONDS,
    }
}

/// Creates a command that executes the current test binary, under the emulator if one is set.
pub fn create_test_binary_command() -> Command {
    create_command(get_test_binary_path())
}

/// Creates a command that executes the example `name`, under the emulator if one is set.
///
/// # Panics
/// Panics if Cargo has not built the example together with this test.
pub fn create_example_command(name: &str) -> Command {
    let example_path = get_test_binary_path()
        .ancestors()
        .map(|directory| directory.join("examples").join(name))
        .find(|path| path.is_file())
        .unwrap_or_else(|| panic!("example {name} not found; build it with --examples"));
    create_command(example_path)
}

fn get_test_binary_path() -> PathBuf {
    env::current_exe().expect("the path of the test binary is available")
}

fn create_command(binary_path: PathBuf) -> Command {
    match env::var_os(RUNNER_VARIABLE) {
        Some(runner) => {
            let mut command = Command::new(runner);
            command.arg(binary_path);
            command
        }
        None => Command::new(binary_path),
    }
}
