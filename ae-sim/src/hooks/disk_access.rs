//! What all calls on a simulated disk share: finding out whether a call is one, its latency and its faults.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;
use std::{fs, io, thread};

use libc::{c_char, c_int};

use crate::disk::{CallKind, Disk};
use crate::process::{Context, Report, exit_with_message, lock};
use crate::random::RngExt;

/// One call in this many that the page cache serves lets other threads run. A sync always does.
const PREEMPT_ONE_IN: u32 = 4;
const PREEMPT_THRESHOLD: Duration = Duration::from_micros(100);

/// After this many failed calls, a dead process is taken to be in a retry loop.
const MAX_RETRIED_CALLS: u32 = 100;

/// A dead process that makes this many calls is retrying for ever.
const MAX_REJECTED_CALLS: u32 = 1_000_000;

pub(super) fn get_fd_path(fd: c_int) -> PathBuf {
    format!("/proc/self/fd/{fd}").into()
}

/// Returns the canonical form of `path`, relative to `directory_fd`, whose last component need not exist. It is
/// `None` if the simulation has no disk, or if the call will fail anyway.
///
/// # Safety
/// `path` must be null or a C string.
pub(super) unsafe fn resolve_path(
    context: &Context<'_>,
    directory_fd: c_int,
    path: *const c_char,
    follows_link: bool,
) -> Option<PathBuf> {
    context.process.machine.environment.scratch_directory.get()?;
    // SAFETY: see above.
    let path = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(path.as_ref()?) }.to_bytes()));
    let mut path = match directory_fd {
        libc::AT_FDCWD => Path::new(".").join(path),
        _ => get_fd_path(directory_fd).join(path),
    };
    // The limit is Linux's `MAXSYMLINKS`.
    for _ in 0..40 {
        let Some(name) = path.file_name() else { return path.canonicalize().ok() };
        let directory = path.parent()?.canonicalize().ok()?;
        path = directory.join(name);
        match fs::read_link(&path) {
            Ok(target) if follows_link => path = directory.join(target),
            _ => return Some(path),
        }
    }
    None
}

/// One call's access to its host's disk.
pub(super) struct DiskAccess<'a> {
    pub(super) context: &'a Context<'a>,
    /// The canonical path that the call is about.
    pub(super) path: PathBuf,
    disk: &'a Mutex<Disk>,
}

impl<'a> DiskAccess<'a> {
    /// Returns `None` unless `path` is on the host's disk.
    pub(super) fn for_path(context: &'a Context<'a>, path: PathBuf) -> Option<Self> {
        let machine = &context.process.machine;
        let scratch_directory = machine.environment.scratch_directory.get()?.path();
        let owner = path.strip_prefix(scratch_directory).ok()?.iter().next()?;
        match machine.disk.get() {
            Some(disk) if owner == machine.name.as_str() => Some(Self { context, path, disk }),
            _ => {
                context.report(Report::Unsupported(format!("uses the disk of the host {owner:?}")));
                None
            }
        }
    }

    pub(super) fn for_fd(context: &'a Context<'a>, fd: c_int) -> Option<Self> {
        context.process.machine.environment.scratch_directory.get()?;
        Self::for_path(context, fs::read_link(get_fd_path(fd)).ok()?)
    }

    /// The guard must not be held while the thread blocks or reports.
    pub(super) fn lock_disk(&self) -> MutexGuard<'a, Disk> {
        lock(self.disk)
    }

    pub(super) fn describe_path(&self) -> String {
        self.lock_disk().describe_path(&self.path)
    }

    /// Spends the call's latency. The call must take effect right after this, unless it fails.
    pub(super) fn begin_call(&self, kind: CallKind) -> io::Result<()> {
        let mut disk = self.lock_disk();
        disk.expire_faults(self.context.now());
        let latency = disk.sample_latency(kind);
        let is_preempted = latency >= PREEMPT_THRESHOLD || disk.rng.one_in(PREEMPT_ONE_IN);
        drop(disk);
        if is_preempted {
            self.context.sleep(latency);
        } else {
            self.context.advance_to(self.context.now() + latency);
        }

        if kind != CallKind::Read && !self.context.process.is_dead() {
            let crash = self.lock_disk().count_call();
            if let Some(crash) = crash {
                self.context.report(Report::Crash(crash));
            }
        }
        reject_if_dead(self.context)?;

        let mut disk = self.lock_disk();
        let probability = disk.faults.error_probability;
        let fails = kind != CallKind::Sync && probability > 0.0 && disk.rng.f64() < probability;
        drop(disk);
        if fails {
            let action = if kind == CallKind::Read { "read" } else { "write" };
            return Err(self.inject_error(libc::EIO, action));
        }
        Ok(())
    }

    /// Fails if the disk is full.
    pub(super) fn require_space(&self) -> io::Result<()> {
        let is_full = self.lock_disk().faults.is_full;
        if is_full { Err(self.inject_error(libc::ENOSPC, "write")) } else { Ok(()) }
    }

    pub(super) fn inject_error(&self, errno: i32, action: &str) -> io::Error {
        self.context.process.record_disk_error(self.context.now());
        let name = if errno == libc::ENOSPC { "ENOSPC" } else { "EIO" };
        self.record_event(format!("fails to {action} {} with {name}", self.describe_path()));
        io::Error::from_raw_os_error(errno)
    }

    pub(super) fn record_event(&self, text: String) {
        self.context.report(Report::Event(text));
    }

    /// Fails the run, since a crash could not undo what `action` writes.
    pub(super) fn reject_unsupported(&self, action: &str) {
        let message = format!(
            "{action} {}, whose writes the simulated disk cannot see",
            self.describe_path()
        );
        self.context.report(Report::Unsupported(message));
    }
}

/// Returns `true` if a call of a dead process is to succeed without an effect. An error would make a destructor
/// panic during unwinding, which aborts, or would keep a retry loop running.
pub(super) fn should_fake_success(context: &Context<'_>) -> bool {
    context.process.is_dead()
        && (thread::panicking() || context.rejected_call_count.get() > MAX_RETRIED_CALLS)
}

pub(super) fn reject_if_dead(context: &Context<'_>) -> io::Result<()> {
    if !context.process.is_dead() {
        return Ok(());
    }
    context.rejected_call_count.update(|count| count + 1);
    if context.rejected_call_count.get() > MAX_REJECTED_CALLS {
        exit_with_message(context, "retries a disk call for ever, although it fails with EIO");
    }
    Err(io::Error::from_raw_os_error(libc::EIO))
}
