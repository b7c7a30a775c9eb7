//! The calls on an open file of a simulated disk.

use std::fs::{File, Metadata};
use std::io::{self, Seek, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;

use libc::c_int;

use super::disk_access::{DiskAccess, get_fd_path};
use super::from_c_result;
use crate::disk::CallKind;
use crate::process::Context;

/// A full disk still has space up to the end of a file's last block.
const BLOCK_SIZE: u64 = 4096;

pub(super) struct DiskFile<'a> {
    pub(super) access: DiskAccess<'a>,
    file: ManuallyDrop<File>,
}

impl<'a> DiskFile<'a> {
    /// Returns `None` unless `fd` is on the host's disk.
    pub(super) fn find(context: &'a Context<'a>, fd: c_int) -> Option<Self> {
        let access = DiskAccess::for_fd(context, fd)?;
        // SAFETY: `fd` has a path, so it is open, and `ManuallyDrop` leaves it so.
        let file = ManuallyDrop::new(unsafe { File::from_raw_fd(fd) });
        Some(Self { access, file })
    }

    /// Returns the status flags of the fd, or `errno` if it is not open for writing.
    fn require_writable(&self, errno: i32) -> io::Result<c_int> {
        // SAFETY: `F_GETFL` takes no argument.
        let flags = from_c_result(unsafe { libc::fcntl(self.file.as_raw_fd(), libc::F_GETFL) })?;
        match flags & libc::O_ACCMODE {
            libc::O_RDONLY => Err(io::Error::from_raw_os_error(errno)),
            _ => Ok(flags),
        }
    }

    /// Calls `record` with a handle from which the file's old contents can be read.
    fn with_reader(
        &self,
        flags: c_int,
        record: impl FnOnce(&File, &Metadata) -> io::Result<()>,
    ) -> io::Result<()> {
        let metadata = self.file.metadata()?;
        if flags & libc::O_ACCMODE == libc::O_RDWR {
            record(&self.file, &metadata)
        } else {
            record(&File::open(get_fd_path(self.file.as_raw_fd()))?, &metadata)
        }
    }

    /// Writes at `offset`, or else at the file's position. `extra_flags` are added to the fd's status flags.
    pub(super) fn write(
        &self,
        mut bytes: &[u8],
        offset: Option<u64>,
        extra_flags: c_int,
    ) -> io::Result<isize> {
        let flags = self.require_writable(libc::EBADF)? | extra_flags;
        self.access.begin_call(CallKind::Write)?;
        let mut file: &File = &self.file;
        let len = file.metadata()?.len();
        let start = match offset {
            // On Linux, even `pwrite` appends then.
            _ if flags & libc::O_APPEND != 0 => len,
            Some(offset) => offset,
            None => file.stream_position()?,
        };

        let allocated_len = len.next_multiple_of(BLOCK_SIZE).saturating_sub(start);
        if bytes.len() as u64 > allocated_len {
            if allocated_len == 0 {
                self.access.require_space()?;
            } else if self.access.lock_disk().faults.is_full {
                bytes = &bytes[..allocated_len as usize];
            }
        }
        if bytes.is_empty() {
            return Ok(0);
        }

        let range = start..start + bytes.len() as u64;
        self.with_reader(flags, |reader, metadata| {
            self.access.lock_disk().record_write(reader, metadata, range)
        })?;
        let written_len = match offset {
            Some(_) => file.write_at(bytes, start)?,
            None => {
                file.seek(io::SeekFrom::Start(start))?;
                file.write(bytes)?
            }
        };
        // `O_SYNC` includes this bit.
        if flags & libc::O_DSYNC != 0 {
            self.sync()?;
        }
        Ok(written_len as isize)
    }

    pub(super) fn set_len(&self, len: i64) -> io::Result<c_int> {
        let flags = self.require_writable(libc::EINVAL)?;
        let len = u64::try_from(len).map_err(|_| io::Error::from_raw_os_error(libc::EINVAL))?;
        self.access.begin_call(CallKind::Write)?;
        self.resize(flags, len)
    }

    pub(super) fn resize(&self, flags: c_int, len: u64) -> io::Result<c_int> {
        self.with_reader(flags, |reader, metadata| {
            self.access.lock_disk().record_resize(reader, metadata, len)
        })?;
        self.file.set_len(len).map(|()| 0)
    }

    /// Simulates `fallocate`. As many file systems do, it supports only the modes that change no data.
    pub(super) fn allocate(&self, mode: c_int, offset: i64, len: i64) -> io::Result<c_int> {
        let flags = self.require_writable(libc::EBADF)?;
        let end = match offset.checked_add(len) {
            Some(end) if offset >= 0 && len > 0 => end as u64,
            _ => return Err(io::Error::from_raw_os_error(libc::EINVAL)),
        };
        if mode & !libc::FALLOC_FL_KEEP_SIZE != 0 {
            return Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP));
        }
        self.access.begin_call(CallKind::Write)?;
        if end <= self.file.metadata()?.len() {
            return Ok(0);
        }
        self.access.require_space()?;
        if mode == 0 { self.resize(flags, end) } else { Ok(0) }
    }

    /// Simulates `fsync`, which does not cover what other threads write while it is in progress.
    pub(super) fn sync(&self) -> io::Result<c_int> {
        let end = self.access.lock_disk().next_number();
        self.access.begin_call(CallKind::Sync)?;
        let metadata = self.file.metadata()?;
        let fails = self.access.lock_disk().faults.fails_syncs;
        if fails {
            self.access.lock_disk().record_failed_sync(&metadata, end);
            return Err(self.access.inject_error(libc::EIO, "sync"));
        }
        self.access.lock_disk().commit(&metadata, end)?;
        let kind = if metadata.is_dir() { "the directory " } else { "" };
        self.access.record_event(format!("syncs {kind}{}", self.access.describe_path()));
        Ok(0)
    }
}

/// Simulates `sync` and `syncfs`.
pub(super) fn sync_disk(access: &DiskAccess<'_>) -> io::Result<c_int> {
    let end = access.lock_disk().next_number();
    access.begin_call(CallKind::Sync)?;
    let fails = access.lock_disk().faults.fails_syncs;
    if fails {
        return Err(access.inject_error(libc::EIO, "sync"));
    }
    access.lock_disk().commit_all(end)?;
    access.record_event("syncs its disk".into());
    Ok(0)
}
