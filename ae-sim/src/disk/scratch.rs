//! The temporary directory that holds a simulation's disks.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

pub(crate) struct ScratchDirectory(PathBuf);

impl ScratchDirectory {
    /// The name comes from `mkdtemp`, whose randomness does not follow the seed. Runs of the same seed on
    /// other threads therefore do not collide.
    pub(crate) fn create() -> io::Result<Self> {
        let template = env::temp_dir().canonicalize()?.join("ae-sim-XXXXXX");
        Ok(Self(nix::unistd::mkdtemp(&template)?))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// It is not left to `Drop`, since a job that never ends keeps a reference.
    pub(crate) fn delete(&self) {
        // It follows no symbolic link. A failure leaves only temporary files behind.
        _ = fs::remove_dir_all(&self.0);
    }
}
