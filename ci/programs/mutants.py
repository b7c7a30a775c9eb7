"""Runs the tests against the mutants that cargo-mutants lists, and prints those that survive.

Usage: mutants.py WORK_DIRECTORY < LIST.json

A separate build for each of 3,600 mutants would take most of a day. Instead, one copy of the source in
WORK_DIRECTORY contains all of them: each function's body is repeated for each of its mutants, and AE_MUTANT selects
one at run time. A mutant runs only against the tests that enter its function. A caught mutant is skipped until that
function changes. The mutants listed in ci/mutants-explained.txt are skipped too.
"""

import contextlib
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

WORK_DIRECTORY: Path = Path(sys.argv[1])
SOURCE_COPY: Path = WORK_DIRECTORY / "tree"
CAUGHT_LOG: Path = WORK_DIRECTORY / "caught"

# Matches from the start of a function's first line to the brace of its body. Group 1 matches if it is `const`.
SIGNATURE: re.Pattern[str] = re.compile(r"(?ms)^ *((?:pub\S* )?const )?[\w() \"]*fn .*?(?={\n)")
# These backends run the same tests on the same code as the others.
EXCLUDED_TESTS: re.Pattern[str] = re.compile(r"::(uring|\w+_model\w*)$")
# A mutant survives once its highest-priority tests have passed for this long in total.
TIME_BUDGET_SECONDS: float = 20

WORKSPACE_OPTIONS: tuple[str, ...] = (
    "--workspace",
    "--exclude=ae-bench",
    "--features=ae-net/tls,ae-net/uring,hyper,tokio",
)

# Appended to each mutated crate. It uses libc, because some tests count Rust's allocations and system calls. Its fast
# path makes no call, or an unoptimised build would spend most of its time here. Racing threads store the same values.
SELECTOR_SOURCE: str = """
pub(crate) fn get_active_mutant(function_id: usize) -> i32 {
    unsafe extern "C" {
        fn getenv(name: *const u8) -> *const u8;
        fn atoi(text: *const u8) -> i32;
        fn dprintf(fd: i32, format: *const u8, ...) -> i32;
    }
    static mut MUTANT: i32 = -1;
    static mut ENTERED: [bool; 1 << 16] = [false; 1 << 16];
    unsafe {
        if !ENTERED[function_id] {
            let read_variable = |name: &str| getenv(name.as_ptr()).as_ref().map(|text| atoi(text));
            MUTANT = read_variable("AE_MUTANT\\0").unwrap_or(-1);
            if let Some(log_fd) = read_variable("AE_ENTERED_FD\\0") {
                dprintf(log_fd, "%zu\\n\\0".as_ptr(), function_id);
            }
            ENTERED[function_id] = true;
        }
        MUTANT
    }
}
"""

# Maps a file and the offset of a function's body in it to the id that the function passes to `get_active_mutant`.
FunctionIds = dict[tuple[str, int], int]


@dataclass(eq=False)
class Mutant:
    number: int
    name: str
    # Contains no line number, so that it is stable across changes elsewhere in the file.
    label: str
    package: str
    file: str
    # The offsets of the function's body, including its braces. Outside a function, those of the replaced text.
    start: int
    end: int
    # The mutated source for that range.
    text: str
    # True for a constant, a `const fn`, or a function whose body determines its return type.
    needs_separate_build: bool

    def compute_key(self) -> str:
        return hashlib.sha1(f"{self.label}{self.text}".encode()).hexdigest()


@dataclass(eq=False)
class Test:
    executable: str
    package_directory: Path
    name: str
    duration_seconds: float = 0
    # A test may use files at fixed paths, so it never runs concurrently with itself.
    lock: threading.Lock = field(default_factory=threading.Lock)


# The number of mutants caught so far, by mutated file and test name.
catch_counts: Counter[tuple[str, str]] = Counter()


def parse_mutant(number: int, entry: dict) -> Mutant:
    source: str = Path(entry["file"]).read_text()
    lines: list[str] = source.splitlines(keepends=True)

    def get_offset(position: dict) -> int:
        return sum(map(len, lines[: position["line"] - 1])) + position["column"] - 1

    span_start: int = get_offset(entry["span"]["start"])
    span_end: int = get_offset(entry["span"]["end"])
    start: int = span_start
    end: int = span_end
    needs_separate_build: bool = True
    if function := entry["function"]:
        function_start: int = get_offset(function["span"]["start"])
        signature = SIGNATURE.search(source, source.rfind("\n", 0, function_start))
        assert signature, f"no function signature found for {entry['name']}"
        start = signature.end()
        end = get_offset(function["span"]["end"])
        needs_separate_build = bool(signature[1]) or "impl " in function["return_type"]

    line_start: int = source.rfind("\n", 0, span_start) + 1
    mutated_line: str = source[line_start:span_start] + entry["replacement"] + source[span_end:].split("\n")[0]
    description: str = mutated_line.strip() if entry["genre"].endswith("Operator") else entry["name"].split(": ", 1)[1]

    return Mutant(
        number=number,
        name=entry["name"],
        label=f"{entry['file']}: {description}",
        package=entry["package"],
        file=entry["file"],
        start=start,
        end=end,
        text=f"{source[start:span_start]} {entry['replacement']} {source[span_end:end]}",
        needs_separate_build=needs_separate_build,
    )


def write_source_copy(mutated_files: dict[str, str]) -> None:
    """Writes only the files whose content differs, so that Cargo does not rebuild the others."""
    for name in subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], text=True).splitlines():
        content: bytes = mutated_files[name].encode() if name in mutated_files else Path(name).read_bytes()
        destination: Path = SOURCE_COPY / name
        if not destination.exists() or destination.read_bytes() != content:
            destination.parent.mkdir(parents=True, exist_ok=True)
            destination.write_bytes(content)


def inject_mutants(mutants: list[Mutant], function_ids: FunctionIds) -> dict[tuple[str, int], Mutant]:
    """Writes a source copy that contains all of `mutants`. Returns the mutant at each file and line that has one."""
    mutants_by_file: dict[str, dict[tuple[int, int], list[Mutant]]] = defaultdict(lambda: defaultdict(list))
    for mutant in mutants:
        mutants_by_file[mutant.file][mutant.start, mutant.end].append(mutant)

    mutated_files: dict[str, str] = {}
    mutants_by_line: dict[tuple[str, int], Mutant] = {}
    for file, mutants_by_body in mutants_by_file.items():
        source: str = Path(file).read_text()
        text: str = ""
        source_offset: int = 0
        for (start, end), body_mutants in sorted(mutants_by_body.items()):
            text += f"{source[source_offset:start]}{{ match crate::get_active_mutant({function_ids[file, start]}) {{\n"
            for mutant in body_mutants:
                first_line: int = text.count("\n") + 1
                for line_offset in range(mutant.text.count("\n") + 1):
                    mutants_by_line[file, first_line + line_offset] = mutant
                text += f"{mutant.number} => {mutant.text}\n"
            text += f"_ => {source[start:end]} }} }}"
            source_offset = end
        mutated_files[file] = text + source[source_offset:]

    for crate_root in {f"{file.split('/src/')[0]}/src/lib.rs" for file in mutants_by_file}:
        root_source: str = mutated_files.get(crate_root) or Path(crate_root).read_text()
        mutated_files[crate_root] = (
            f"#![allow(warnings, arithmetic_overflow, unconditional_panic)] {root_source}{SELECTOR_SOURCE}"
        )

    write_source_copy(mutated_files)
    return mutants_by_line


def run_cargo(*arguments: str) -> tuple[list[dict], list[dict]]:
    """Returns the artifacts that are executables, and the compiler errors."""
    command: list[str] = ["cargo", *arguments, "-q", "--locked", "--message-format=json"]
    process = subprocess.run(command, cwd=SOURCE_COPY, capture_output=True, text=True, check=False)
    records: list[dict] = [json.loads(line) for line in process.stdout.splitlines()]
    errors: list[dict] = [record["message"] for record in records if record.get("message", {}).get("level") == "error"]
    if process.returncode and not errors:
        sys.exit(process.stderr)
    return [record for record in records if record.get("executable")], errors


def inject_viable_mutants(mutants: list[Mutant], function_ids: FunctionIds) -> list[Mutant]:
    """Injects the mutants that compile, and returns them."""
    while True:
        mutants_by_line = inject_mutants(mutants, function_ids)
        _, errors = run_cargo("check", "--keep-going", *WORKSPACE_OPTIONS)
        if not errors:
            return mutants

        error_lines = [
            (span["file_name"], span["line_start"]) for error in errors for span in error["spans"] if span["is_primary"]
        ]
        unviable_mutants: set[Mutant] = {mutants_by_line[line] for line in error_lines if line in mutants_by_line}
        if not unviable_mutants:
            sys.exit(errors[0]["rendered"])
        mutants = [mutant for mutant in mutants if mutant not in unviable_mutants]


def list_tests(artifacts: list[dict]) -> list[Test]:
    tests: list[Test] = []
    for artifact in artifacts:
        if not artifact["profile"]["test"]:
            continue

        executable: str = artifact["executable"]
        package_directory: Path = Path(artifact["manifest_path"]).parent
        is_core: bool = package_directory.name == "ae-core"
        for name in re.findall(r"(.*): test", subprocess.check_output([executable, "--list"], text=True)):
            if not EXCLUDED_TESTS.search(name) and (is_core or not name.endswith("::select")):
                tests.append(Test(executable, package_directory, name))
    return tests


def run_test(test: Test, timeout_seconds: float, variable: str, value: int) -> bool:
    """Runs `test` with the environment variable `variable` set to `value`. Returns True if it passes.

    If `variable` ends in _FD, the test inherits the fd `value`.
    """
    with test.lock:
        process = subprocess.Popen(
            [test.executable, "--exact", test.name, "--test-threads=1"],
            cwd=test.package_directory,
            env=os.environ | {variable: str(value), "CARGO_PKG_NAME": test.package_directory.name},
            pass_fds=[value] if variable.endswith("_FD") else [],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        kill_timer = threading.Timer(timeout_seconds, process.kill)
        kill_timer.start()
        status: int = process.wait()
        kill_timer.cancel()

        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        return status == 0


def measure_coverage(test: Test) -> set[int]:
    """Runs `test` without a mutant and records its duration. Returns the ids of the functions that it entered."""
    with tempfile.TemporaryFile("a+") as log:
        start_time: float = time.monotonic()
        if not run_test(test, 600, "AE_ENTERED_FD", log.fileno()):
            print(f"excluded, because it fails without a mutant: {test.name}", flush=True)
            return set()

        test.duration_seconds = time.monotonic() - start_time
        log.seek(0)
        return set(map(int, log.read().split()))


def test_mutant(mutant: Mutant, tests: list[Test]) -> bool:
    """Returns True if one of `tests` catches `mutant`.

    Priority goes to fast tests, to those of the mutant's crate, and to those that caught other mutants in its file.
    """
    weights: dict[Test, int] = {}
    for test in tests:
        is_same_package: bool = test.package_directory.name == mutant.package
        weights[test] = 1 + 20 * (catch_counts[mutant.file, test.name] + is_same_package)

    total_seconds: float = 0
    for test in sorted(tests, key=lambda test: test.duration_seconds / weights[test]):
        if not run_test(test, 1.5 + 8 * test.duration_seconds, "AE_MUTANT", mutant.number):
            catch_counts[mutant.file, test.name] += 1
            with CAUGHT_LOG.open("a") as caught_log:
                print(mutant.compute_key(), mutant.name, "by", test.name, file=caught_log)
            return True

        total_seconds += test.duration_seconds
        if total_seconds > TIME_BUDGET_SECONDS:
            break

    print("survives:" if tests else "never runs:", f"{mutant.name}\n    {mutant.label}", flush=True)
    return False


def build_and_test_mutant(mutant: Mutant, durations_by_name: dict[str, float]) -> bool | None:
    """Builds `mutant` separately. Returns whether a test catches it, or None if it does not compile."""
    source: str = Path(mutant.file).read_text()
    write_source_copy({mutant.file: source[: mutant.start] + mutant.text + source[mutant.end :]})

    features: str = "tls,uring" if mutant.package == "ae-net" else ""
    artifacts, errors = run_cargo("test", "--no-run", f"--package={mutant.package}", f"--features={features}")
    if errors and not any(span["file_name"] == mutant.file for error in errors for span in error["spans"]):
        sys.exit(errors[0]["rendered"])

    tests: list[Test] = [test for test in list_tests(artifacts) if test.name in durations_by_name]
    for test in tests:
        test.duration_seconds = durations_by_name[test.name]
    return None if errors else test_mutant(mutant, tests)


def main() -> None:
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    CAUGHT_LOG.touch()
    caught_keys: set[str] = {line.split()[0] for line in CAUGHT_LOG.read_text().splitlines()}
    all_mutants: list[Mutant] = [parse_mutant(number, entry) for number, entry in enumerate(json.load(sys.stdin))]
    explained_labels: set[str] = set(Path("ci/mutants-explained.txt").read_text().splitlines())
    uncaught_mutants: list[Mutant] = [mutant for mutant in all_mutants if mutant.compute_key() not in caught_keys]
    mutants: list[Mutant] = [mutant for mutant in uncaught_mutants if mutant.label not in explained_labels]
    function_ids: FunctionIds = {(mutant.file, mutant.start): mutant.number for mutant in mutants}

    injectable_mutants: list[Mutant] = [mutant for mutant in mutants if not mutant.needs_separate_build]
    injected_mutants: list[Mutant] = inject_viable_mutants(injectable_mutants, function_ids)
    artifacts, errors = run_cargo("test", "--no-run", *WORKSPACE_OPTIONS)
    if errors:
        sys.exit(errors[0]["rendered"])

    tested_packages: set[str] = {mutant.package for mutant in all_mutants} | {"ae-net", "ae-async", "ae-sim"}
    tests: list[Test] = [test for test in list_tests(artifacts) if test.package_directory.name in tested_packages]
    print(f"{len(injected_mutants)} mutants, {len(tests)} tests", flush=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        coverage: list[set[int]] = list(pool.map(measure_coverage, tests))

    def test_injected_mutant(mutant: Mutant) -> bool:
        function_id: int = function_ids[mutant.file, mutant.start]
        covering_tests = [test for test, entered_ids in zip(tests, coverage) if function_id in entered_ids]
        return test_mutant(mutant, covering_tests)

    # More threads than cores, because a test that hangs is mostly blocked.
    with ThreadPoolExecutor(2 * os.cpu_count()) as pool:
        results: list[bool | None] = list(pool.map(test_injected_mutant, injected_mutants))

    durations_by_name: dict[str, float] = {test.name: test.duration_seconds for test in tests if test.duration_seconds}
    for mutant in mutants:
        if mutant.needs_separate_build:
            results.append(build_and_test_mutant(mutant, durations_by_name))

    caught_count: int = len(all_mutants) - len(uncaught_mutants) + results.count(True)
    explained_count: int = len(uncaught_mutants) - len(mutants)
    survivor_count: int = results.count(False)
    unviable_count: int = len(mutants) - results.count(True) - survivor_count
    print(
        f"{caught_count} caught, {explained_count} explained, {survivor_count} survive, {unviable_count} do not compile"
    )
    sys.exit(survivor_count > 0)


if __name__ == "__main__":
    main()
