//! A host's disk: real files in a scratch directory, and a record of the changes that are not yet durable.
//!
//! The real files act as the page cache, so reads, locks and metadata need no model. A power failure undoes a
//! random subset of the recorded changes.

mod entry_log;
mod file_history;
mod recovery;
mod scratch;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::io;
use std::ops::{Range, RangeInclusive};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ae_core::Time;
use fastrand::Rng;

use crate::random::RngExt;
use entry_log::EntryLog;
pub(crate) use entry_log::{Backup, EntryChange};
use file_history::FileHistory;
pub(crate) use scratch::ScratchDirectory;

const SYNC_LATENCY: RangeInclusive<Duration> =
    Duration::from_micros(100)..=Duration::from_millis(10);
/// Of a call that the page cache serves.
const CACHED_LATENCY: RangeInclusive<Duration> =
    Duration::from_micros(2)..=Duration::from_micros(50);

/// Orders the changes of one disk.
pub(crate) type ChangeNumber = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallKind {
    Read,
    Write,
    Sync,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CrashKind {
    /// The host loses its page cache and its connections.
    PowerFailure,
    /// Only the process ends.
    Kill,
}

impl CrashKind {
    /// What the host does, for the trace.
    pub(crate) fn describe(self) -> &'static str {
        match self {
            Self::PowerFailure => "crashes",
            Self::Kill => "is killed",
        }
    }
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct DiskFaults {
    /// The probability that a read or a write fails with `EIO`.
    pub(crate) error_probability: f64,
    pub(crate) fails_syncs: bool,
    pub(crate) is_full: bool,
    /// Replaces the default latency of writes and syncs.
    pub(crate) latency: Option<RangeInclusive<Duration>>,
    /// When they end. A loop that retries a call runs ahead of the simulation, and would never see a repair.
    pub(crate) end_time: Option<Time>,
}

/// A crash that is to happen in the middle of the host's code.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CrashTrigger {
    pub(crate) kind: CrashKind,
    /// How many more writes and syncs complete before it.
    pub(crate) remaining_calls: u64,
}

pub(crate) struct Disk {
    pub(crate) faults: DiskFaults,
    pub(crate) crash_trigger: Option<CrashTrigger>,
    pub(crate) rng: Rng,
    /// It contains `data_directory`, and the backups of removed files.
    root: PathBuf,
    data_directory: PathBuf,
    /// By inode number.
    histories: BTreeMap<u64, FileHistory>,
    /// The inode numbers of the files that the current process has opened.
    opened_inodes: BTreeSet<u64>,
    entry_log: EntryLog,
    next_number: ChangeNumber,
}

impl Disk {
    /// Creates an empty disk in `root`, which must not exist.
    pub(crate) fn create(root: PathBuf, rng: Rng) -> io::Result<Self> {
        let data_directory = root.join("data");
        fs::create_dir_all(&data_directory)?;
        Ok(Self {
            faults: DiskFaults::default(),
            crash_trigger: None,
            rng,
            root,
            data_directory,
            histories: BTreeMap::new(),
            opened_inodes: BTreeSet::new(),
            entry_log: EntryLog::default(),
            next_number: 0,
        })
    }

    pub(crate) fn data_directory(&self) -> &Path {
        &self.data_directory
    }

    /// Returns the name that the trace has for `path`, which is the same in every run.
    pub(crate) fn describe_path(&self, path: &Path) -> String {
        match path.strip_prefix(&self.data_directory) {
            Ok(relative_path) if relative_path.as_os_str().is_empty() => "\".\"".into(),
            Ok(relative_path) => format!("{relative_path:?}"),
            Err(_) => "a removed file".into(),
        }
    }

    /// The number of the next change. A sync covers only the changes before the number at its start.
    pub(crate) fn next_number(&self) -> ChangeNumber {
        self.next_number
    }

    fn allocate_number(&mut self) -> ChangeNumber {
        self.next_number += 1;
        self.next_number - 1
    }

    pub(crate) fn expire_faults(&mut self, now: Time) {
        if self.faults.end_time.is_some_and(|end_time| end_time <= now) {
            self.faults = DiskFaults::default();
        }
    }

    pub(crate) fn sample_latency(&mut self, kind: CallKind) -> Duration {
        match (kind, &self.faults.latency) {
            (CallKind::Write | CallKind::Sync, Some(latency)) => self.rng.sample_duration(latency),
            (CallKind::Sync, None) => self.rng.sample_log_duration(SYNC_LATENCY),
            _ => self.rng.sample_duration(&CACHED_LATENCY),
        }
    }

    /// Counts a write or a sync, and returns the crash that is to happen instead of it.
    pub(crate) fn count_call(&mut self) -> Option<CrashKind> {
        let trigger = self.crash_trigger.as_mut()?;
        if trigger.remaining_calls > 0 {
            trigger.remaining_calls -= 1;
            return None;
        }
        self.crash_trigger.take().map(|trigger| trigger.kind)
    }

    pub(crate) fn record_open(&mut self, metadata: &Metadata, is_new: bool) {
        if is_new {
            // The kernel reuses inode numbers.
            self.histories.remove(&metadata.ino());
        }
        self.opened_inodes.insert(metadata.ino());
    }

    /// Must precede a write to `range` of `file`, which is open for reading if the range has contents.
    pub(crate) fn record_write(
        &mut self,
        file: &File,
        metadata: &Metadata,
        range: Range<u64>,
    ) -> io::Result<()> {
        let number = self.allocate_number();
        match self.get_history(metadata) {
            Some(history) => history.record_write(number, file, metadata.len(), range),
            None => Ok(()),
        }
    }

    /// Must precede a change of the length of `file` to `new_len`.
    pub(crate) fn record_resize(
        &mut self,
        file: &File,
        metadata: &Metadata,
        new_len: u64,
    ) -> io::Result<()> {
        let number = self.allocate_number();
        match self.get_history(metadata) {
            Some(history) => history.record_resize(number, file, metadata.len(), new_len),
            None => Ok(()),
        }
    }

    /// A file without a name or a backup needs no history, since no crash can bring it back.
    fn get_history(&mut self, metadata: &Metadata) -> Option<&mut FileHistory> {
        self.opened_inodes.insert(metadata.ino());
        (metadata.nlink() > 0).then(|| self.histories.entry(metadata.ino()).or_default())
    }

    /// Links the file at `path`, if there is one, so that a crash can undo its removal.
    pub(crate) fn create_backup(&mut self, path: &Path) -> io::Result<Option<Backup>> {
        let Ok(metadata) = fs::symlink_metadata(path) else { return Ok(None) };
        if metadata.is_dir() {
            return Ok(Some(Backup::EmptyDirectory(metadata.ino())));
        }
        let number = self.allocate_number();
        let backup_path = self.root.join(format!("removed-{number}"));
        fs::hard_link(path, &backup_path)?;
        Ok(Some(Backup::File(backup_path)))
    }

    pub(crate) fn delete_backup(&mut self, backup: &Backup) -> io::Result<()> {
        let Backup::File(path) = backup else { return Ok(()) };
        let metadata = fs::symlink_metadata(path)?;
        if metadata.nlink() == 1 {
            self.histories.remove(&metadata.ino());
            self.opened_inodes.remove(&metadata.ino());
        }
        fs::remove_file(path)
    }

    /// Must follow `change`.
    pub(crate) fn record_entry_change(&mut self, change: EntryChange) -> io::Result<()> {
        let number = self.allocate_number();
        self.entry_log.push(number, change)
    }

    /// Makes the changes before `end` of a file, or of a directory's entries, durable.
    pub(crate) fn commit(&mut self, metadata: &Metadata, end: ChangeNumber) -> io::Result<()> {
        if metadata.is_dir() {
            return self.commit_entries(Some(metadata.ino()), end);
        }
        if let Some(history) = self.histories.get_mut(&metadata.ino()) {
            history.commit(end);
            if history.is_empty() {
                self.histories.remove(&metadata.ino());
            }
        }
        Ok(())
    }

    /// Makes every change before `end` durable.
    pub(crate) fn commit_all(&mut self, end: ChangeNumber) -> io::Result<()> {
        self.histories.retain(|_, history| {
            history.commit(end);
            !history.is_empty()
        });
        self.commit_entries(None, end)
    }

    fn commit_entries(&mut self, directory: Option<u64>, end: ChangeNumber) -> io::Result<()> {
        for change in self.entry_log.take_synced(directory, end) {
            if let Some(backup) = change.backup() {
                self.delete_backup(backup)?;
            }
        }
        Ok(())
    }

    /// Records that the writeback of a file's changes before `end` has failed.
    pub(crate) fn record_failed_sync(&mut self, metadata: &Metadata, end: ChangeNumber) {
        if let Some(history) = self.histories.get_mut(&metadata.ino()) {
            history.abandon(end);
        }
    }
}
