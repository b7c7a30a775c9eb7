//! Linux's inotify fds, on every backend and model.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::FromRawFd;
use std::os::unix::ffi::OsStrExt;
use std::{env, process};

use ae_testkit::{TestBackend, on_every_backend};

use super::*;

on_every_backend!(inotify_fd_is_readable_only_with_pending_event);

fn inotify_fd_is_readable_only_with_pending_event() {
    let path = env::temp_dir().join(format!("ae-inotify-{}", process::id()));
    File::create(&path).unwrap();
    let c_path = CString::new(path.as_os_str().as_bytes()).unwrap();
    // SAFETY: `c_path` outlives the call, and the new fd has no other owner.
    let mut inotify = unsafe {
        let fd = libc::inotify_init1(libc::IN_NONBLOCK);
        assert!(libc::inotify_add_watch(fd, c_path.as_ptr(), libc::IN_DELETE_SELF) >= 0);
        File::from_raw_fd(fd)
    };

    let mut backend = create_backend::<TestBackend>();
    let fd = register_fd(&mut backend, &inotify, READ);
    assert_eq!(poll_events(&mut backend, Wait::No), []);

    fs::remove_file(&path).unwrap();
    assert_eq!(poll_events(&mut backend, Wait::Forever), [(fd, READ)]);

    while inotify.read(&mut [0; 1024]).is_ok() {}
    assert_eq!(poll_events(&mut backend, Wait::No), []);
}
