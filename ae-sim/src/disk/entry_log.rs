//! The unsynced changes of directory entries.
//!
//! Each change is atomic, and is durable once a directory that it affects is synced. Unrelated changes reach
//! the disk in any order. A change to a path implies the earlier changes to that path and below it.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io, iter, mem};

use fastrand::Rng;

use super::ChangeNumber;

/// What a removed or replaced entry referred to.
#[derive(Debug)]
pub(crate) enum Backup {
    /// A hard link to it.
    File(PathBuf),
    /// With its inode number.
    EmptyDirectory(u64),
}

/// The paths are canonical as of the change.
#[derive(Debug)]
pub(crate) enum EntryChange {
    Create { path: PathBuf },
    Remove { path: PathBuf, backup: Backup },
    Rename { from: PathBuf, to: PathBuf, replaced: Option<Backup> },
}

impl EntryChange {
    pub(super) fn paths(&self) -> impl Iterator<Item = &Path> {
        let (path, second_path) = match self {
            Self::Create { path } | Self::Remove { path, .. } => (path, None),
            Self::Rename { from, to, .. } => (from, Some(to)),
        };
        iter::once(path).chain(second_path).map(PathBuf::as_path)
    }

    pub(super) fn backup(&self) -> Option<&Backup> {
        match self {
            Self::Create { .. } => None,
            Self::Remove { backup, .. } => Some(backup),
            Self::Rename { replaced, .. } => replaced.as_ref(),
        }
    }

    /// Reverses the change. Every later change to its paths must have been reversed.
    pub(super) fn undo(&self) -> io::Result<()> {
        let restored_path = match self {
            Self::Create { path } if fs::symlink_metadata(path)?.is_dir() => {
                return fs::remove_dir_all(path);
            }
            Self::Create { path } => return fs::remove_file(path),
            Self::Remove { path, .. } => path,
            Self::Rename { from, to, .. } => {
                fs::rename(to, from)?;
                to
            }
        };
        match self.backup() {
            Some(Backup::File(backup_path)) => fs::rename(backup_path, restored_path),
            Some(Backup::EmptyDirectory(_)) => fs::create_dir(restored_path),
            None => Ok(()),
        }
    }
}

#[derive(Debug)]
struct Record {
    number: ChangeNumber,
    /// The inode numbers of the directories that it affects, which may be renamed before they are synced.
    directories: Vec<u64>,
    change: EntryChange,
}

#[derive(Debug, Default)]
pub(super) struct EntryLog(Vec<Record>);

impl EntryLog {
    pub(super) fn push(&mut self, number: ChangeNumber, change: EntryChange) -> io::Result<()> {
        // The kernel may give the number to a new directory, whose sync must not cover the old one's changes.
        if let Some(&Backup::EmptyDirectory(inode)) = change.backup() {
            for record in &mut self.0 {
                record.directories.retain(|&directory| directory != inode);
            }
        }
        let mut directories = Vec::new();
        for directory in change.paths().filter_map(Path::parent) {
            directories.push(fs::metadata(directory)?.ino());
        }
        self.0.push(Record { number, directories, change });
        Ok(())
    }

    /// Removes the changes before `end` that a sync of `directory`, or of all directories, makes durable.
    pub(super) fn take_synced(
        &mut self,
        directory: Option<u64>,
        end: ChangeNumber,
    ) -> Vec<EntryChange> {
        self.take_with_dependencies(|record| {
            record.number < end && directory.is_none_or(|inode| record.directories.contains(&inode))
        })
    }

    /// Empties the log. Returns the changes that survive a power failure, and the others, newest first.
    pub(super) fn sample_survivors(
        &mut self,
        rng: &mut Rng,
    ) -> (Vec<EntryChange>, Vec<EntryChange>) {
        let survival_probability = [0.0, 0.5, 0.5, 1.0][rng.usize(..4)];
        let survivors = self.take_with_dependencies(|_| rng.f64() < survival_probability);
        let lost_changes = self.0.drain(..).rev().map(|record| record.change).collect();
        (survivors, lost_changes)
    }

    fn take_with_dependencies(
        &mut self,
        mut is_selected: impl FnMut(&Record) -> bool,
    ) -> Vec<EntryChange> {
        let mut taken_changes = Vec::new();
        // Earlier changes are taken too if they are at or below the former, or exactly at the latter.
        let mut taken_trees = BTreeSet::<PathBuf>::new();
        let mut taken_directories = BTreeSet::<PathBuf>::new();
        for record in mem::take(&mut self.0).into_iter().rev() {
            let is_dependency = record.change.paths().any(|path| {
                taken_directories.contains(path)
                    || path.ancestors().any(|ancestor| taken_trees.contains(ancestor))
            });
            if !is_selected(&record) && !is_dependency {
                self.0.push(record);
                continue;
            }
            taken_trees.extend(record.change.paths().map(PathBuf::from));
            // Otherwise a file could be moved into a directory that a crash then removes, and have no name.
            if let EntryChange::Rename { from, to, .. } = &record.change
                && from.parent() != to.parent()
            {
                taken_directories.extend(from.ancestors().chain(to.ancestors()).map(PathBuf::from));
            }
            taken_changes.push(record.change);
        }
        self.0.reverse();
        taken_changes
    }
}
