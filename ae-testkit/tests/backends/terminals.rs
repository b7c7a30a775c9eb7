//! Pseudoterminals, on every backend and model.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::os::fd::FromRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;

use ae_testkit::{TestBackend, on_every_backend};
use nix::errno::Errno;

use super::*;

on_every_backend!(terminal_hangup_is_reported_by_every_poll);

/// Returns the master and the terminal that it controls.
fn open_pseudoterminal() -> (File, File) {
    // SAFETY: the new fd has no other owner. Each test runs in a separate process, so no other
    // thread overwrites the static buffer that `ptsname` returns.
    let (master, path) = unsafe {
        let fd = Errno::result(libc::posix_openpt(libc::O_RDWR | libc::O_NOCTTY)).unwrap();
        Errno::result(libc::grantpt(fd)).unwrap();
        Errno::result(libc::unlockpt(fd)).unwrap();
        let path = libc::ptsname(fd);
        assert!(!path.is_null(), "ptsname failed: {}", Errno::last());
        (File::from_raw_fd(fd), OsStr::from_bytes(CStr::from_ptr(path).to_bytes()))
    };

    let terminal = File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(path);
    (master, terminal.unwrap())
}

fn terminal_hangup_is_reported_by_every_poll() {
    for mask in [READ, WRITE, Mask::BOTH] {
        let mut backend = create_backend::<TestBackend>();
        let (master, terminal) = open_pseudoterminal();
        let fd = register_fd(&mut backend, &terminal, mask);

        drop(master);
        for _ in 0..5 {
            assert_reports_hangup(&mut backend, fd);
        }
        backend.api_del_event(fd, mask, mask).unwrap();
    }
}
