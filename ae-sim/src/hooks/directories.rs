//! Hooks for the calls that take a path.

use std::ffi::CStr;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::{io, ptr};

use libc::{AT_FDCWD, FILE, c_char, c_int, c_uint, mode_t, off_t};

use super::disk_access::{DiskAccess, reject_if_dead, resolve_path, should_fake_success};
use super::file_calls::DiskFile;
use super::{fail_with, from_c_result, to_c_result};
use crate::disk::{CallKind, EntryChange};
use crate::process::{Context, with_context};

/// A path as the `*at` functions take it.
#[derive(Clone, Copy)]
struct PathArgument(c_int, *const c_char);

/// The functions below are `unsafe` because each `PathArgument` must hold a C string.
impl PathArgument {
    unsafe fn find<'a>(
        self,
        context: &'a Context<'a>,
        follows_link: bool,
    ) -> Option<DiskAccess<'a>> {
        // SAFETY: the caller passes a C string.
        DiskAccess::for_path(context, unsafe {
            resolve_path(context, self.0, self.1, follows_link)
        }?)
    }
}

fn exists(access: &DiskAccess<'_>) -> bool {
    fs::symlink_metadata(&access.path).is_ok()
}

/// Simulates a `call` that creates the entry at the path of `access`.
fn create_entry(access: &DiskAccess<'_>, call: impl FnOnce() -> c_int) -> io::Result<c_int> {
    access.begin_call(CallKind::Write)?;
    if exists(access) {
        return from_c_result(call());
    }
    access.require_space()?;
    let result = from_c_result(call())?;
    let metadata = fs::symlink_metadata(&access.path)?;
    let mut disk = access.lock_disk();
    if metadata.is_file() && metadata.nlink() == 1 {
        disk.record_open(&metadata, true);
    }
    disk.record_entry_change(EntryChange::Create { path: access.path.clone() })?;
    Ok(result)
}

/// Simulates a `call` that removes the entry at the path of `access`, or renames `from` to it.
fn replace_entry(
    access: &DiskAccess<'_>,
    from: Option<PathBuf>,
    call: impl FnOnce() -> c_int,
) -> io::Result<c_int> {
    access.begin_call(CallKind::Write)?;
    let path = access.path.clone();
    let mut disk = access.lock_disk();
    let backup = disk.create_backup(&path)?;
    let result = from_c_result(call());
    // A rename between two links to one file succeeds, and does nothing.
    let has_effect =
        result.is_ok() && from.as_ref().is_none_or(|from| fs::symlink_metadata(from).is_err());
    match (from, backup) {
        (Some(from), replaced) if has_effect => {
            disk.record_entry_change(EntryChange::Rename { from, to: path, replaced })?;
        }
        (None, Some(backup)) if has_effect => {
            disk.record_entry_change(EntryChange::Remove { path, backup })?;
        }
        (_, Some(backup)) => disk.delete_backup(&backup)?,
        (_, None) => {}
    }
    result
}

/// Returns the accesses of a call's two paths. The simulated disk is a file system of its own, so a call that
/// has only one path on it fails with `EXDEV`.
fn require_same_disk<'a>(
    from: Option<DiskAccess<'a>>,
    to: Option<DiskAccess<'a>>,
) -> Option<io::Result<(DiskAccess<'a>, DiskAccess<'a>)>> {
    match (from, to) {
        (Some(from), Some(to)) => Some(Ok((from, to))),
        (None, None) => None,
        _ => Some(Err(io::Error::from_raw_os_error(libc::EXDEV))),
    }
}

unsafe fn simulate_open(
    context: &Context<'_>,
    path: PathArgument,
    flags: c_int,
    mode: mode_t,
) -> Option<c_int> {
    if flags & libc::O_ACCMODE != libc::O_RDONLY && should_fake_success(context) {
        return Some(to_c_result(File::create("/dev/null").map(File::into_raw_fd)));
    }
    // Also outside the disk, where the write that follows would fail.
    if flags & (libc::O_CREAT | libc::O_TRUNC) != 0
        && let Err(error) = reject_if_dead(context)
    {
        return Some(to_c_result(Err(error)));
    }
    let follows_link = flags & (libc::O_NOFOLLOW | libc::O_EXCL) == 0;
    // SAFETY: the caller passes a C string.
    let access = unsafe { path.find(context, follows_link) }?;
    if flags & libc::O_TMPFILE == libc::O_TMPFILE {
        return Some(fail_with(libc::EOPNOTSUPP));
    }
    // The truncation is made separately, once the old contents have been recorded.
    // SAFETY: as above.
    let open = || unsafe { libc::openat(path.0, path.1, flags & !libc::O_TRUNC, mode) };
    Some(to_c_result(open_file(&access, flags, open)))
}

fn open_file(
    access: &DiskAccess<'_>,
    flags: c_int,
    open: impl FnOnce() -> c_int,
) -> io::Result<c_int> {
    let truncates = flags & libc::O_TRUNC != 0 && flags & libc::O_ACCMODE != libc::O_RDONLY;
    let fd = if flags & libc::O_CREAT != 0 && !exists(access) {
        create_entry(access, open)?
    } else if access.path.is_dir() {
        // The directory of a file in use is cached, so this cannot fail with `EIO`. SQLite relies on that.
        from_c_result(open())?
    } else {
        access.begin_call(if truncates { CallKind::Write } else { CallKind::Read })?;
        from_c_result(open())?
    };
    // SAFETY: the fd has just been opened.
    let file = unsafe { File::from_raw_fd(fd) };
    let metadata = file.metadata()?;
    if metadata.is_file() {
        access.lock_disk().record_open(&metadata, false);
        if truncates
            && metadata.len() > 0
            && let Some(disk_file) = DiskFile::find(access.context, fd)
        {
            disk_file.resize(flags, 0)?;
        }
    }
    Ok(file.into_raw_fd())
}

unsafe fn simulate_rename(
    context: &Context<'_>,
    from: PathArgument,
    to: PathArgument,
    flags: c_uint,
) -> Option<c_int> {
    if should_fake_success(context) {
        return Some(0);
    }
    if let Err(error) = reject_if_dead(context) {
        return Some(to_c_result(Err(error)));
    }
    // SAFETY: the caller passes C strings.
    let (from_path, to_path) = unsafe {
        (resolve_path(context, from.0, from.1, false)?, resolve_path(context, to.0, to.1, false)?)
    };
    let accesses = require_same_disk(
        DiskAccess::for_path(context, from_path),
        DiskAccess::for_path(context, to_path),
    )?;
    // As many file systems do, it supports no other flag.
    if flags & !libc::RENAME_NOREPLACE != 0 {
        return Some(fail_with(libc::EINVAL));
    }
    // SAFETY: as above.
    let rename = || unsafe { libc::renameat2(from.0, from.1, to.0, to.1, flags) };
    Some(to_c_result(accesses.and_then(|(from, to)| replace_entry(&to, Some(from.path), rename))))
}

unsafe fn simulate_link(
    context: &Context<'_>,
    from: PathArgument,
    to: PathArgument,
    flags: c_int,
) -> Option<c_int> {
    let follows_link = flags & libc::AT_SYMLINK_FOLLOW != 0;
    // SAFETY: the caller passes C strings.
    let (from_path, to_path) = unsafe {
        (
            resolve_path(context, from.0, from.1, follows_link)?,
            resolve_path(context, to.0, to.1, false)?,
        )
    };
    let accesses = require_same_disk(
        DiskAccess::for_path(context, from_path),
        DiskAccess::for_path(context, to_path),
    )?;
    // SAFETY: as above.
    let link = || unsafe { libc::linkat(from.0, from.1, to.0, to.1, flags) };
    Some(to_c_result(accesses.and_then(|(_, to)| create_entry(&to, link))))
}

unsafe fn simulate_create(
    context: &Context<'_>,
    path: PathArgument,
    call: impl FnOnce() -> c_int,
) -> Option<c_int> {
    // SAFETY: the caller passes a C string.
    let access = unsafe { path.find(context, false) }?;
    Some(to_c_result(create_entry(&access, call)))
}

unsafe fn simulate_remove(
    context: &Context<'_>,
    path: PathArgument,
    call: impl FnOnce() -> c_int,
) -> Option<c_int> {
    // SAFETY: the caller passes a C string.
    let access = unsafe { path.find(context, false) }?;
    if should_fake_success(context) {
        return Some(0);
    }
    Some(to_c_result(replace_entry(&access, None, call)))
}

/// Defines `open` or `openat`, whose last argument is present only if the call can create a file.
macro_rules! define_open_hooks {
    ($($name:ident($($fd:ident)?) at $directory_fd:expr;)+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            $($fd: c_int,)?
            path: *const c_char,
            flags: c_int,
            mut list: ...
        ) -> c_int {
            declare_resolver!(
                get_original,
                $name,
                unsafe extern "C" fn($($fd: c_int,)? *const c_char, c_int, ...) -> c_int
            );
            let has_mode = flags & libc::O_CREAT != 0 || flags & libc::O_TMPFILE == libc::O_TMPFILE;
            // SAFETY: the caller passes a C string, and a mode if `flags` requires one.
            unsafe {
                let mode = if has_mode { list.next_arg::<mode_t>() } else { 0 };
                let argument = PathArgument($directory_fd, path);
                match with_context(|context| simulate_open(context, argument, flags, mode)).flatten() {
                    Some(result) => result,
                    None => get_original()($($fd,)? path, flags, mode),
                }
            }
        }
    )+};
}

define_open_hooks! {
    open() at AT_FDCWD;
    open64() at AT_FDCWD;
    openat(fd) at fd;
    openat64(fd) at fd;
}

define_hooks! {
    // What `_FORTIFY_SOURCE` makes of an `open` without a mode.
    fn [__open_2, __open64_2](path: *const c_char, flags: c_int) -> c_int =
        |context| simulate_open(context, PathArgument(AT_FDCWD, path), flags, 0);

    fn [__openat_2, __openat64_2](fd: c_int, path: *const c_char, flags: c_int) -> c_int =
        |context| simulate_open(context, PathArgument(fd, path), flags, 0);

    fn [creat, creat64](path: *const c_char, mode: mode_t) -> c_int = |context| {
        let flags = libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC;
        simulate_open(context, PathArgument(AT_FDCWD, path), flags, mode)
    };

    // glibc's stdio calls no hook.
    fn [fopen, fopen64](path: *const c_char, mode: *const c_char) -> *mut FILE = |context| {
        let access = PathArgument(AT_FDCWD, path).find(context, true)?;
        CStr::from_ptr(mode).to_bytes().iter().find(|letter| b"wa+".contains(letter))?;
        access.reject_unsupported("calls fopen on");
        fail_with::<c_int>(libc::EACCES);
        Some(ptr::null_mut())
    };

    fn [truncate, truncate64](path: *const c_char, len: off_t) -> c_int = |context| {
        let access = PathArgument(AT_FDCWD, path).find(context, true)?;
        let file = File::options().write(true).open(&access.path).ok()?;
        Some(to_c_result(DiskFile::find(context, file.as_raw_fd())?.set_len(len)))
    };

    fn [mkdir](path: *const c_char, mode: mode_t) -> c_int =
        |context| simulate_create(context, PathArgument(AT_FDCWD, path), || libc::mkdir(path, mode));

    fn [mkdirat](fd: c_int, path: *const c_char, mode: mode_t) -> c_int =
        |context| simulate_create(context, PathArgument(fd, path), || libc::mkdirat(fd, path, mode));

    fn [symlink](target: *const c_char, path: *const c_char) -> c_int =
        |context| simulate_create(context, PathArgument(AT_FDCWD, path), || libc::symlink(target, path));

    fn [symlinkat](target: *const c_char, fd: c_int, path: *const c_char) -> c_int =
        |context| simulate_create(context, PathArgument(fd, path), || libc::symlinkat(target, fd, path));

    fn [link](from: *const c_char, to: *const c_char) -> c_int =
        |context| simulate_link(context, PathArgument(AT_FDCWD, from), PathArgument(AT_FDCWD, to), 0);

    fn [linkat](
        from_fd: c_int, from: *const c_char, to_fd: c_int, to: *const c_char, flags: c_int
    ) -> c_int =
        |context| simulate_link(context, PathArgument(from_fd, from), PathArgument(to_fd, to), flags);

    fn [unlink](path: *const c_char) -> c_int =
        |context| simulate_remove(context, PathArgument(AT_FDCWD, path), || libc::unlink(path));

    fn [unlinkat](fd: c_int, path: *const c_char, flags: c_int) -> c_int =
        |context| simulate_remove(context, PathArgument(fd, path), || libc::unlinkat(fd, path, flags));

    fn [rmdir](path: *const c_char) -> c_int =
        |context| simulate_remove(context, PathArgument(AT_FDCWD, path), || libc::rmdir(path));

    fn [remove](path: *const c_char) -> c_int =
        |context| simulate_remove(context, PathArgument(AT_FDCWD, path), || libc::remove(path));

    fn [rename](from: *const c_char, to: *const c_char) -> c_int =
        |context| simulate_rename(context, PathArgument(AT_FDCWD, from), PathArgument(AT_FDCWD, to), 0);

    fn [renameat](from_fd: c_int, from: *const c_char, to_fd: c_int, to: *const c_char) -> c_int =
        |context| simulate_rename(context, PathArgument(from_fd, from), PathArgument(to_fd, to), 0);

    fn [renameat2](
        from_fd: c_int, from: *const c_char, to_fd: c_int, to: *const c_char, flags: c_uint
    ) -> c_int =
        |context| simulate_rename(context, PathArgument(from_fd, from), PathArgument(to_fd, to), flags);
}
