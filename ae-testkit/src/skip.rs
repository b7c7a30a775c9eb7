//! Skips the tests of a backend that is unavailable on this machine, and logs each skip.

use std::env;
use std::io::{self, ErrorKind, Write};

use crate::test_backend::create_backend;

/// If this variable is 1, a test that would be skipped fails.
const NO_SKIP_VARIABLE: &str = "AE_TEST_NO_SKIP";

/// Returns `true` if `test_name` cannot run because `backend` is forbidden or unsupported on this
/// machine.
///
/// # Panics
/// Panics if the test cannot run and `AE_TEST_NO_SKIP` is 1.
pub fn should_skip_test(test_name: &str, backend: &str) -> bool {
    if backend != "uring" {
        return false;
    }
    let Err(error) = create_backend(backend, 0) else { return false };
    if !matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::Unsupported) {
        return false;
    }

    let is_skip_forbidden = env::var_os(NO_SKIP_VARIABLE).is_some_and(|value| value == "1");
    assert!(
        !is_skip_forbidden,
        "{NO_SKIP_VARIABLE} forbids skipping {test_name} on {backend}: {error}"
    );

    // The test harness captures `eprintln!` and discards the output of a passing test.
    let message = format!("skipped {test_name} on {backend}: {error}\n");
    io::stderr().write_all(message.as_bytes()).expect("stderr is writable");
    true
}
