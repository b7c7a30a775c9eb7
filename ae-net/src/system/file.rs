//! Classifies the files that connections send.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

/// procfs reports a length of 0 for its files, and sysfs the page size, whatever they contain.
const MAX_GENERATED_FILE_LEN: u64 = 64 << 10;

/// The result of [`System::inspect_file`](super::System::inspect_file).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    /// A file on disk, which is read while it is being sent.
    Stored {
        /// Its length in bytes.
        len: u64,
        /// The handle permits writes, so the contents are copied. After a zero-copy send the socket refers to
        /// the file's pages until the peer has read them, and a write would change bytes that count as sent.
        is_writable: bool,
    },
    /// A file whose metadata may not have its length, as in procfs, so it is read to EOF immediately.
    Generated,
}

pub(super) fn inspect_file(file: &File) -> io::Result<FileKind> {
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::new(ErrorKind::InvalidInput, "the file is not a regular file"));
    }
    if metadata.blocks() == 0 && metadata.len() <= MAX_GENERATED_FILE_LEN {
        return Ok(FileKind::Generated);
    }
    Ok(FileKind::Stored { len: metadata.len(), is_writable: !is_read_only(file) })
}

fn is_read_only(file: &File) -> bool {
    // SAFETY: the command takes no argument, and `file` keeps the fd open.
    let flags = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETFL) };
    flags >= 0 && flags & libc::O_ACCMODE == libc::O_RDONLY
}
