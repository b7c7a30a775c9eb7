//! Compiles each C file in `tests/c` against the header and the static library, and runs its cases.
//!
//! The library's backend is selected at compile time, so `ci/c-library` runs this once per backend.

use std::env;
use std::io::{self, Write};
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use ae_core::{ApiBackend, DefaultBackend};

/// The path of libae, and the system libraries that it needs. Cargo does not give a test the path of
/// its package's static library, so this builds a separate one.
static LINKER_ARGUMENTS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let target_directory = concat!(env!("CARGO_TARGET_TMPDIR"), "/libae");
    let build_output = run_command(
        Command::new(env!("CARGO"))
            .current_dir(env!("CARGO_MANIFEST_DIR"))
            .args(["rustc", "--quiet", "--color=never", "--crate-type=staticlib"])
            .args(["--target-dir", target_directory])
            .args(["--no-default-features", "--features", DefaultBackend::NAME])
            .args(["--", "--print=native-static-libs"]),
    );
    let system_libraries = build_output
        .lines()
        .find_map(|line| line.strip_prefix("note: native-static-libs:"))
        .expect("rustc prints a native-static-libs note");

    let mut arguments = vec![format!("{target_directory}/debug/libae.a")];
    arguments.extend(system_libraries.split_whitespace().map(String::from));
    arguments
});

/// Runs `command`, asserts that it succeeds, and returns its standard error.
fn run_command(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {}\n{stderr}", output.status);
    eprint!("{stderr}");
    stderr.into()
}

fn run_cases(file_stem: &str) {
    let executable = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("ae-ffi-{file_stem}"));
    run_command(
        Command::new(env::var_os("CC").unwrap_or("cc".into()))
            .current_dir(env!("CARGO_MANIFEST_DIR"))
            .args(["-Wall", "-Werror", "-g", "-pthread", "-Iinclude", "tests/c/check.c"])
            .arg(format!("tests/c/{file_stem}.c"))
            .args(&*LINKER_ARGUMENTS)
            .arg("-o")
            .arg(&executable),
    );

    let report = run_command(&mut Command::new(executable));
    for line in report.split_inclusive('\n').filter(|line| line.starts_with("skipped ")) {
        // The test harness would capture `eprint!`, and discard it if the test passes.
        io::stderr().write_all(line.as_bytes()).unwrap();
    }

    // Builds with different features write the library to the same path.
    let expected_backend = DefaultBackend::NAME;
    let summary = report.lines().last().unwrap_or_default();
    assert!(
        summary.starts_with(expected_backend),
        "expected a summary for backend {expected_backend}, got: {summary}"
    );
}

macro_rules! define_c_tests {
    ($($name:ident),+) => {$(
        #[test]
        fn $name() {
            run_cases(stringify!($name));
        }
    )+};
}

define_c_tests!(batches, callbacks, fields, files, interface, system_errors, threads, timers);
