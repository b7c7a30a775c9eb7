//! The path of a Unix listener. It is replaced if it is stale, and removed when the listener closes.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{self, Path, PathBuf};
use std::{io, process};

use socket2::Type;

use super::syscalls::create_socket;
use crate::system::address::Address;

/// Removes its path when dropped, unless another file has replaced it or this process is a forked child.
#[derive(Debug)]
pub(super) struct OwnedPath {
    path: PathBuf,
    identity: PathIdentity,
}

/// Identifies a file, and the process that owns its path.
#[derive(Debug, PartialEq, Eq)]
struct PathIdentity {
    device: u64,
    inode: u64,
    process_id: u32,
}

impl PathIdentity {
    fn new(metadata: &fs::Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino(), process_id: process::id() }
    }
}

impl OwnedPath {
    /// Removes a stale socket at `path`, and then calls `bind`.
    pub(super) fn claim(path: &Path, bind: impl FnOnce() -> io::Result<()>) -> io::Result<Self> {
        let _lock = lock_path(path)?;
        if is_stale(path) {
            fs::remove_file(path)?;
        }
        bind()?;

        let absolute_path = path::absolute(path)?;
        let identity = PathIdentity::new(&fs::symlink_metadata(path)?);
        Ok(Self { path: absolute_path, identity })
    }

    fn is_still_owned(&self) -> bool {
        fs::symlink_metadata(&self.path)
            .is_ok_and(|metadata| PathIdentity::new(&metadata) == self.identity)
    }
}

impl Drop for OwnedPath {
    fn drop(&mut self) {
        if self.is_still_owned() {
            _ = fs::remove_file(&self.path);
        }
    }
}

/// Locks `<path>.ae-lock`, so that two servers that start concurrently cannot both find `path` stale. The second
/// fails without waiting, since it would get `EADDRINUSE` after the wait.
fn lock_path(path: &Path) -> io::Result<(OwnedPath, File)> {
    let mut lock_name = path.as_os_str().to_owned();
    lock_name.push(".ae-lock");
    let flags = libc::O_CREAT | libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().write(true).custom_flags(flags).open(&lock_name)?;

    // Other errors are ignored: on a file system without locks, only that rare race remains.
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        return Err(io::Error::from_raw_os_error(libc::EADDRINUSE));
    }

    let identity = PathIdentity::new(&file.metadata()?);
    let owned_path = OwnedPath { path: lock_name.into(), identity };
    // The previous holder removes the lock file, and may have done so since it was opened here.
    if !owned_path.is_still_owned() {
        return Err(io::Error::from_raw_os_error(libc::EADDRINUSE));
    }
    Ok((owned_path, file))
}

/// Probes with a datagram socket, which gets `EPROTOTYPE` from any live stream socket. A stream socket would also
/// get `ECONNREFUSED` from an owner that is not listening yet, and on some systems from one whose backlog is full.
fn is_stale(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|metadata| metadata.file_type().is_socket())
        && create_socket(&Address::Unix(path.into()), Type::DGRAM)
            .and_then(|(probe, address)| probe.connect(&address))
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}
