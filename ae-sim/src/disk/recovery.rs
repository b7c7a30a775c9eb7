//! Puts the real files into their state after a crash.
//!
//! Each file that the process has opened is replaced with a copy. Whatever the dead process still holds (fds,
//! locks, mappings, SQLite's cache of open inodes) then refers to a deleted file, and affects nobody.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::mem;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::entry_log::EntryChange;
use super::file_history::{Rollback, SECTOR_SIZE};
use super::{CrashKind, Disk};

impl Disk {
    /// Returns a line for the trace about each loss.
    pub(crate) fn recover(&mut self, kind: CrashKind) -> io::Result<Vec<String>> {
        let mut losses = Vec::new();
        if kind == CrashKind::PowerFailure {
            self.roll_back_entries(&mut losses)?;
        }

        let mut histories = mem::take(&mut self.histories);
        let opened_inodes = mem::take(&mut self.opened_inodes);
        for (inode, paths) in self.list_files()? {
            let history = histories.remove(&inode);
            match (kind, history) {
                (CrashKind::PowerFailure, Some(history)) => {
                    let cached_len = fs::metadata(&paths[0])?.len();
                    let rollback = history.sample_rollback(cached_len, &mut self.rng);
                    losses.extend(self.describe_rollback(&paths[0], cached_len, &rollback));
                    self.replace_with_copy(&paths, Some(rollback))?;
                }
                (CrashKind::Kill, Some(history)) => {
                    let new_inode = self.replace_with_copy(&paths, None)?;
                    self.histories.insert(new_inode, history);
                }
                (_, None) if opened_inodes.contains(&inode) => {
                    self.replace_with_copy(&paths, None)?;
                }
                (_, None) => {}
            }
        }
        Ok(losses)
    }

    fn roll_back_entries(&mut self, losses: &mut Vec<String>) -> io::Result<()> {
        let (survivors, lost_changes) = self.entry_log.sample_survivors(&mut self.rng);
        for change in lost_changes {
            if !change.paths().all(is_parent_canonical) {
                continue;
            }
            match change.undo() {
                Ok(()) => losses.push(self.describe_lost_change(&change)),
                // The test itself has changed the entry since.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        for backup in survivors.iter().filter_map(EntryChange::backup) {
            self.delete_backup(backup)?;
        }
        Ok(())
    }

    /// Returns the inode number and the paths of each regular file, ordered by the first path.
    fn list_files(&self) -> io::Result<Vec<(u64, Vec<PathBuf>)>> {
        let mut files: Vec<(u64, Vec<PathBuf>)> = Vec::new();
        let mut index_by_inode = BTreeMap::new();
        for entry in WalkDir::new(&self.root).follow_root_links(false).sort_by_file_name() {
            let entry = entry?;
            if !entry.file_type().is_file() {
                continue;
            }
            let inode = entry.metadata()?.ino();
            let index = *index_by_inode.entry(inode).or_insert(files.len());
            if index == files.len() {
                files.push((inode, Vec::new()));
            }
            files[index].1.push(entry.into_path());
        }
        Ok(files)
    }

    /// Gives `paths`, which are links to one file, a new inode, and returns its number. The old inode is not
    /// modified, so neither is a hard link to it from outside the disk.
    fn replace_with_copy(&self, paths: &[PathBuf], rollback: Option<Rollback>) -> io::Result<u64> {
        let mut original = File::open(&paths[0])?;
        let metadata = original.metadata()?;
        let copy_path = self.root.join("copy");
        let mut copy = File::create_new(&copy_path)?;
        io::copy(&mut original, &mut copy)?;
        if let Some(rollback) = rollback {
            for (sector, mut bytes) in rollback.sectors {
                bytes.resize(SECTOR_SIZE as usize, 0);
                copy.write_all_at(&bytes, sector * SECTOR_SIZE)?;
            }
            copy.set_len(rollback.len)?;
        }
        copy.set_modified(metadata.modified()?)?;
        copy.set_permissions(metadata.permissions())?;
        for path in paths {
            fs::remove_file(path)?;
            fs::hard_link(&copy_path, path)?;
        }
        fs::remove_file(copy_path)?;
        Ok(copy.metadata()?.ino())
    }

    fn describe_lost_change(&self, change: &EntryChange) -> String {
        let change = match change {
            EntryChange::Create { path } => format!("creation of {}", self.describe_path(path)),
            EntryChange::Remove { path, .. } => format!("removal of {}", self.describe_path(path)),
            EntryChange::Rename { from, to, .. } => {
                format!("rename of {} to {}", self.describe_path(from), self.describe_path(to))
            }
        };
        format!("loses the {change}, since the directory was not synced")
    }

    fn describe_rollback(
        &self,
        path: &Path,
        cached_len: u64,
        rollback: &Rollback,
    ) -> Option<String> {
        if rollback.sectors.is_empty() && rollback.len == cached_len {
            return None;
        }
        Some(format!(
            "loses writes to {} of {} unsynced sectors of {}, which had {cached_len} bytes and now has {}",
            rollback.sectors.len(),
            rollback.unsynced_sector_count,
            self.describe_path(path),
            rollback.len,
        ))
    }
}

/// Returns `false` if a directory above `path` is missing or has been replaced with a symbolic link, which could
/// lead outside the disk.
fn is_parent_canonical(path: &Path) -> bool {
    path.parent().is_some_and(|parent| parent.canonicalize().is_ok_and(|real| real == parent))
}
