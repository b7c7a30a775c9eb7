//! Operating system facilities: the fd limit, CPU affinity, CPU time and heap usage.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use ae_core::{EventLoop, Flags, Mask};
use anyhow::Result;
use nix::errno::Errno;
use nix::time::{ClockId, clock_gettime};

/// Raises the soft fd limit, and pins the calling thread to the event loop's core.
///
/// # Errors
/// `getrlimit` fails.
pub fn prepare_process() -> Result<()> {
    let mut limits = get_fd_limits()?;
    // macOS rejects a soft limit that equals its hard limit. If both attempts fail, a workload that
    // runs out of fds is reported as skipped.
    for soft_limit in [65_536, 10_240] {
        limits.rlim_cur = limits.rlim_max.min(soft_limit);
        // SAFETY: `limits` outlives the call.
        if unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limits) } == 0 {
            break;
        }
    }

    pin_thread(Core::EventLoop);
    Ok(())
}

/// Describes the processor and the cost of a poll that returns no events. The ratios between
/// subjects depend strongly on both.
///
/// # Errors
/// Creating or polling an event loop fails.
pub fn describe_machine() -> Result<String> {
    const POLL_COUNT: u32 = 20_000;
    let cpu_info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let get_field = |name: &str| {
        let field = cpu_info.lines().find_map(|line| line.strip_prefix(name)?.split_once(':'));
        field.map_or("unknown", |(_, value)| value.trim())
    };

    let mut el = EventLoop::<()>::unbounded()?;
    let (socket, _peer) = UnixStream::pair()?;
    el.create_file_event(socket, Mask::READABLE, |_, (), _| {})?;

    let start_time = Instant::now();
    for _ in 0..POLL_COUNT {
        el.process_events(&mut (), Flags::FILE_EVENTS | Flags::DONT_WAIT)?;
    }
    let poll_time = start_time.elapsed() / POLL_COUNT;

    let model = get_field("model name");
    let family = get_field("cpu family");
    Ok(format!("Processor: {model}, family {family}. An empty poll takes {poll_time:?}."))
}

pub(crate) fn get_fd_limits() -> Result<libc::rlimit> {
    let mut limits = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limits` outlives the call. nix has no wrapper on Solaris.
    Errno::result(unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limits) })?;
    Ok(limits)
}

/// A thread's CPU affinity. The event loop has a dedicated core, and load generators share the others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Core {
    EventLoop,
    LoadGenerator,
}

#[cfg(target_os = "linux")]
pub(crate) fn pin_thread(core: Core) {
    use std::sync::LazyLock;

    use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
    use nix::unistd::Pid;

    static ALLOWED_CPUS: LazyLock<Vec<usize>> = LazyLock::new(|| {
        let cpu_set = sched_getaffinity(Pid::from_raw(0)).expect("sched_getaffinity succeeds");
        (0..CpuSet::count()).filter(|&cpu| cpu_set.is_set(cpu) == Ok(true)).collect()
    });

    let (load_cpus, loop_cpus) = ALLOWED_CPUS.split_at(ALLOWED_CPUS.len() - 1);
    let cpus = if core == Core::EventLoop || load_cpus.is_empty() { loop_cpus } else { load_cpus };

    let mut cpu_set = CpuSet::new();
    for &cpu in cpus {
        cpu_set.set(cpu).expect("cpu is less than CpuSet::count()");
    }
    sched_setaffinity(Pid::from_raw(0), &cpu_set).expect("cpu_set contains only allowed CPUs");
}

/// On other systems, the scheduler chooses the core.
#[cfg(not(target_os = "linux"))]
pub(crate) fn pin_thread(_: Core) {}

pub(crate) fn read_thread_cpu_time() -> Result<Duration> {
    Ok(clock_gettime(ClockId::from_raw(libc::CLOCK_THREAD_CPUTIME_ID))?.into())
}

/// Returns the CPU time of all threads, including those that have exited.
pub(crate) fn read_process_cpu_time() -> Result<Duration> {
    Ok(clock_gettime(ClockId::from_raw(libc::CLOCK_PROCESS_CPUTIME_ID))?.into())
}

/// Returns the number of bytes that Rust and C code have allocated with malloc, including its overhead.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub(crate) fn read_heap_usage() -> Result<usize> {
    // SAFETY: `mallinfo2` has no parameters and returns a struct of integers.
    let heap = unsafe { libc::mallinfo2() };
    Ok(heap.uordblks + heap.hblkhd)
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub(crate) fn read_heap_usage() -> Result<usize> {
    Err(crate::sample::create_skip_error("measuring heap usage requires glibc"))
}
