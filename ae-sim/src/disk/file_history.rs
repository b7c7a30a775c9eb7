//! The unsynced changes of one file, and the state that a power failure leaves it in.
//!
//! A sector is written atomically, but sectors reach the disk in any order, and independently of the file's
//! length. A truncation is atomic, and nothing that follows it is durable unless it is.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use fastrand::Rng;

use super::ChangeNumber;

pub(super) const SECTOR_SIZE: u64 = 512;

#[derive(Debug)]
struct Change {
    number: ChangeNumber,
    len_before: u64,
    len_after: u64,
    /// The indexes of the sectors that it writes.
    sectors: Range<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum VersionKind {
    Write,
    Truncation,
    /// The writeback failed. Linux then marks the page clean, so no later sync writes it.
    FailedWriteback,
}

/// The contents of a sector before the change `number`.
#[derive(Debug)]
struct Version {
    number: ChangeNumber,
    kind: VersionKind,
    /// The remainder of the sector is zeros.
    bytes: Vec<u8>,
}

#[derive(Debug, Default)]
pub(super) struct FileHistory {
    changes: Vec<Change>,
    /// By sector index, oldest first.
    versions: BTreeMap<u64, Vec<Version>>,
}

/// What to apply to a file's cached state to get its state after a power failure.
#[derive(Debug)]
pub(super) struct Rollback {
    pub(super) len: u64,
    /// Sector indexes, and their contents without trailing zeros.
    pub(super) sectors: Vec<(u64, Vec<u8>)>,
    pub(super) unsynced_sector_count: usize,
}

/// Which changes reach the disk. An index is a position in `FileHistory::changes`.
#[derive(Clone, Copy)]
enum Writeback {
    /// Those before `index`, and of that change the sectors before `torn_sector`.
    InOrder { index: usize, torn_sector: u64 },
    /// Each sector has its own cutoff.
    Unordered,
}

fn to_sector_range(bytes: Range<u64>) -> Range<u64> {
    bytes.start / SECTOR_SIZE..bytes.end.div_ceil(SECTOR_SIZE)
}

impl FileHistory {
    pub(super) fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.versions.is_empty()
    }

    pub(super) fn record_write(
        &mut self,
        number: ChangeNumber,
        file: &File,
        len: u64,
        range: Range<u64>,
    ) -> io::Result<()> {
        let len_after = len.max(range.end);
        let sectors = to_sector_range(range);
        self.save_sectors(number, VersionKind::Write, file, len, sectors.clone())?;
        self.changes.push(Change { number, len_before: len, len_after, sectors });
        Ok(())
    }

    pub(super) fn record_resize(
        &mut self,
        number: ChangeNumber,
        file: &File,
        len: u64,
        new_len: u64,
    ) -> io::Result<()> {
        if new_len < len {
            let sectors = to_sector_range(new_len..len);
            self.save_sectors(number, VersionKind::Truncation, file, len, sectors)?;
        }
        self.changes.push(Change { number, len_before: len, len_after: new_len, sectors: 0..0 });
        Ok(())
    }

    fn save_sectors(
        &mut self,
        number: ChangeNumber,
        kind: VersionKind,
        file: &File,
        len: u64,
        sectors: Range<u64>,
    ) -> io::Result<()> {
        let start = (sectors.start * SECTOR_SIZE).min(len);
        let end = (sectors.end * SECTOR_SIZE).min(len);
        let mut contents = vec![0; (end - start) as usize];
        file.read_exact_at(&mut contents, start)?;
        let mut chunks = contents.chunks(SECTOR_SIZE as usize);
        for sector in sectors {
            let bytes = chunks.next().unwrap_or_default().to_vec();
            self.versions.entry(sector).or_default().push(Version { number, kind, bytes });
        }
        Ok(())
    }

    /// Makes the changes before `end` durable.
    pub(super) fn commit(&mut self, end: ChangeNumber) {
        self.changes.retain(|change| change.number >= end);
        self.versions.retain(|_, versions| {
            let is_dirty = versions.iter().any(|version| {
                version.number < end && version.kind != VersionKind::FailedWriteback
            });
            if is_dirty {
                versions.retain(|version| version.number >= end);
            }
            !versions.is_empty()
        });
    }

    /// Marks the sectors written before `end` as clean, although they may not have reached the disk.
    pub(super) fn abandon(&mut self, end: ChangeNumber) {
        for versions in self.versions.values_mut() {
            let count = versions.partition_point(|version| version.number < end);
            let is_truncated =
                versions[..count].iter().any(|version| version.kind == VersionKind::Truncation);
            if count > 0 && !is_truncated {
                versions.drain(1..count);
                versions[0].kind = VersionKind::FailedWriteback;
            }
        }
    }

    /// Chooses what a power failure discards. `cached_len` is the file's length before it.
    pub(super) fn sample_rollback(self, cached_len: u64, rng: &mut Rng) -> Rollback {
        let (writeback, length_index) = self.sample_writeback(rng);
        let mut len = self.changes.get(length_index).map_or(cached_len, |change| change.len_before);
        if let Writeback::InOrder { index, torn_sector } = writeback
            && let Some(torn_change) = self.changes.get(index)
            && !torn_change.sectors.is_empty()
            && torn_sector > torn_change.sectors.start
        {
            len = len.max(torn_change.len_after.min(torn_sector * SECTOR_SIZE));
        }

        let get_number = |index: usize| match self.changes.get(index) {
            Some(change) => change.number,
            None => ChangeNumber::MAX,
        };
        let length_cutoff = get_number(length_index);
        let first_lost_truncation = self.changes[length_index..]
            .iter()
            .find(|change| change.len_after < change.len_before)
            .map_or(ChangeNumber::MAX, |change| change.number);

        let unsynced_sector_count = self.versions.len();
        let mut sectors = Vec::new();
        for (sector, versions) in self.versions {
            let cutoff = match writeback {
                Writeback::InOrder { index, torn_sector } => {
                    get_number(index).saturating_add(u64::from(sector < torn_sector))
                }
                Writeback::Unordered => {
                    let version = versions.get(rng.usize(..=versions.len()));
                    version.map_or(ChangeNumber::MAX, |version| version.number)
                }
            };
            let cutoff = cutoff.min(first_lost_truncation);
            if let Some(bytes) = select_version(versions, cutoff, length_cutoff, rng) {
                sectors.push((sector, bytes));
            }
        }
        Rollback { len, sectors, unsynced_sector_count }
    }

    /// Also returns the index of the first change whose effect on the length is lost.
    fn sample_writeback(&self, rng: &mut Rng) -> (Writeback, usize) {
        let count = self.changes.len();
        let index = match rng.u8(..8) {
            _ if count == 0 => return (Writeback::InOrder { index: 0, torn_sector: 0 }, 0),
            0 => return (Writeback::InOrder { index: count, torn_sector: 0 }, count),
            1 | 2 => return (Writeback::InOrder { index: 0, torn_sector: 0 }, 0),
            3 | 4 => return (Writeback::Unordered, rng.usize(..=count)),
            _ => rng.usize(..count),
        };
        let sectors = &self.changes[index].sectors;
        let is_tearable = sectors.end - sectors.start > 1;
        let torn_sector = if is_tearable { rng.u64(sectors.start + 1..sectors.end) } else { 0 };
        // The length may be updated before the data, which leaves zeros at the end.
        let length_index = index + usize::from(rng.bool());
        (Writeback::InOrder { index, torn_sector }, length_index)
    }
}

/// Returns a sector's contents if the writes from `cutoff` on and the truncations from `length_cutoff` on are
/// lost, or `None` if those are its cached contents.
fn select_version(
    mut versions: Vec<Version>,
    cutoff: ChangeNumber,
    length_cutoff: ChangeNumber,
    rng: &mut Rng,
) -> Option<Vec<u8>> {
    let last_durable_index = versions.iter().rposition(|version| match version.kind {
        VersionKind::Write => version.number < cutoff,
        VersionKind::Truncation => version.number < length_cutoff,
        VersionKind::FailedWriteback => rng.bool(),
    });
    let index = last_durable_index.map_or(0, |index| index + 1);
    (index < versions.len()).then(|| versions.swap_remove(index).bytes)
}
