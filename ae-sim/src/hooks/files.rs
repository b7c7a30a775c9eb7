//! Hooks for the calls that take an fd.

use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::{io, slice};

use libc::{c_int, c_uint, c_void, iovec, off_t, size_t, ssize_t};

use super::disk_access::{DiskAccess, reject_if_dead, should_fake_success};
use super::file_calls::{DiskFile, sync_disk};
use super::{fail_with, to_c_result};
use crate::disk::CallKind;
use crate::process::{Context, lock};

/// The offset that selects a file's position, in `pwritev2`.
const CURRENT_POSITION: off_t = -1;

/// The major number, and the minor numbers, of `/dev/random` and `/dev/urandom`.
const RANDOM_DEVICES: [libc::dev_t; 2] = [libc::makedev(1, 8), libc::makedev(1, 9)];

fn get_status(fd: c_int) -> Option<libc::stat> {
    let mut status = MaybeUninit::uninit();
    // SAFETY: `fstat` initializes `status` if it succeeds.
    unsafe { (libc::fstat(fd, status.as_mut_ptr()) == 0).then(|| status.assume_init()) }
}

fn is_regular_file(fd: c_int) -> bool {
    get_status(fd).is_some_and(|status| status.st_mode & libc::S_IFMT == libc::S_IFREG)
}

/// `get_bytes` is not called if the write is forwarded.
fn simulate_write<B: AsRef<[u8]>>(
    context: &Context<'_>,
    fd: c_int,
    offset: off_t,
    extra_flags: c_int,
    get_bytes: impl FnOnce() -> B,
) -> Option<ssize_t> {
    if fd <= libc::STDERR_FILENO || offset < CURRENT_POSITION || !is_regular_file(fd) {
        return None;
    }
    if should_fake_success(context) {
        return Some(get_bytes().as_ref().len() as ssize_t);
    }
    // Also outside the disk, so that the destructor of a `BufWriter` saves nothing from a crash.
    if let Err(error) = reject_if_dead(context) {
        return Some(to_c_result(Err(error)));
    }
    let file = DiskFile::find(context, fd)?;
    Some(to_c_result(file.write(get_bytes().as_ref(), offset.try_into().ok(), extra_flags)))
}

/// # Safety
/// `buffer` must be valid for reads of `len` bytes.
unsafe fn to_slice<'a>(buffer: *const c_void, len: size_t) -> &'a [u8] {
    // SAFETY: see above. An empty buffer may be null.
    if len == 0 { &[] } else { unsafe { slice::from_raw_parts(buffer.cast(), len) } }
}

/// # Safety
/// `slices` must point to `count` valid buffers.
unsafe fn concatenate(slices: *const iovec, count: c_int) -> Vec<u8> {
    let mut bytes = Vec::new();
    for index in 0..count.max(0) as usize {
        // SAFETY: see above.
        unsafe {
            let iovec { iov_base, iov_len } = *slices.add(index);
            bytes.extend_from_slice(to_slice(iov_base, iov_len));
        }
    }
    bytes
}

fn to_status_flags(write_flags: c_int) -> c_int {
    let mut flags = 0;
    if write_flags & (libc::RWF_SYNC | libc::RWF_DSYNC) != 0 {
        flags |= libc::O_DSYNC;
    }
    if write_flags & libc::RWF_APPEND != 0 {
        flags |= libc::O_APPEND;
    }
    flags
}

/// Returns a result only if the read fails. Otherwise libc reads the real file.
fn inject_read_error(context: &Context<'_>, fd: c_int) -> Option<ssize_t> {
    let error = DiskAccess::for_fd(context, fd)?.begin_call(CallKind::Read).err()?;
    Some(to_c_result(Err(error)))
}

/// Fails a copy within the kernel as an unsupported one, so that the caller falls back to `read` and `write`.
fn reject_kernel_copy(context: &Context<'_>, input: c_int, output: c_int) -> Option<ssize_t> {
    DiskAccess::for_fd(context, output).or_else(|| DiskAccess::for_fd(context, input))?;
    Some(fail_with(libc::EINVAL))
}

fn check_mapping(
    context: &Context<'_>,
    protection: c_int,
    flags: c_int,
    fd: c_int,
) -> Option<*mut c_void> {
    if protection & libc::PROT_WRITE == 0 || flags & libc::MAP_SHARED == 0 {
        return None;
    }
    let access = DiskAccess::for_fd(context, fd)?;
    // SQLite's index of its write-ahead log, which it rebuilds after a crash.
    if access.path.as_os_str().as_bytes().ends_with(b"-shm") {
        return None;
    }
    access.reject_unsupported("creates a writable shared mapping of");
    fail_with::<c_int>(libc::ENODEV);
    Some(libc::MAP_FAILED)
}

fn to_errno(result: io::Result<c_int>) -> c_int {
    result.unwrap_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO))
}

define_hooks! {
    fn [write](fd: c_int, buffer: *const c_void, len: size_t) -> ssize_t =
        |context| simulate_write(context, fd, CURRENT_POSITION, 0, || to_slice(buffer, len));

    fn [pwrite, pwrite64](fd: c_int, buffer: *const c_void, len: size_t, offset: off_t) -> ssize_t =
        |context| match offset {
            0.. => simulate_write(context, fd, offset, 0, || to_slice(buffer, len)),
            _ => None,
        };

    fn [writev](fd: c_int, slices: *const iovec, count: c_int) -> ssize_t =
        |context| simulate_write(context, fd, CURRENT_POSITION, 0, || concatenate(slices, count));

    fn [pwritev, pwritev64](fd: c_int, slices: *const iovec, count: c_int, offset: off_t) -> ssize_t =
        |context| match offset {
            0.. => simulate_write(context, fd, offset, 0, || concatenate(slices, count)),
            _ => None,
        };

    fn [pwritev2, pwritev64v2](
        fd: c_int, slices: *const iovec, count: c_int, offset: off_t, flags: c_int
    ) -> ssize_t = |context| {
        simulate_write(context, fd, offset, to_status_flags(flags), || concatenate(slices, count))
    };

    fn [read](fd: c_int, buffer: *mut c_void, len: size_t) -> ssize_t = |context| {
        let status = get_status(fd)?;
        if status.st_mode & libc::S_IFMT == libc::S_IFCHR && RANDOM_DEVICES.contains(&status.st_rdev) {
            return Some(context.enter(|| libc::getrandom(buffer, len, 0)));
        }
        inject_read_error(context, fd)
    };

    fn [pread, pread64](fd: c_int, _buffer: *mut c_void, _len: size_t, _offset: off_t) -> ssize_t =
        |context| inject_read_error(context, fd);

    fn [readv](fd: c_int, _slices: *const iovec, _count: c_int) -> ssize_t =
        |context| inject_read_error(context, fd);

    fn [preadv, preadv64](fd: c_int, _slices: *const iovec, _count: c_int, _offset: off_t) -> ssize_t =
        |context| inject_read_error(context, fd);

    fn [preadv2, preadv64v2](
        fd: c_int, _slices: *const iovec, _count: c_int, _offset: off_t, _flags: c_int
    ) -> ssize_t = |context| inject_read_error(context, fd);

    fn [ftruncate, ftruncate64](fd: c_int, len: off_t) -> c_int =
        |context| Some(to_c_result(DiskFile::find(context, fd)?.set_len(len)));

    fn [fallocate, fallocate64](fd: c_int, mode: c_int, offset: off_t, len: off_t) -> c_int =
        |context| Some(to_c_result(DiskFile::find(context, fd)?.allocate(mode, offset, len)));

    fn [posix_fallocate, posix_fallocate64](fd: c_int, offset: off_t, len: off_t) -> c_int =
        |context| Some(to_errno(DiskFile::find(context, fd)?.allocate(0, offset, len)));

    fn [fsync, fdatasync](fd: c_int) -> c_int = |context| {
        if should_fake_success(context) {
            return Some(0);
        }
        Some(to_c_result(DiskFile::find(context, fd)?.sync()))
    };

    fn [syncfs](fd: c_int) -> c_int =
        |context| Some(to_c_result(sync_disk(&DiskAccess::for_fd(context, fd)?)));

    fn [sync]() -> () = |context| {
        let directory = lock(context.process.machine.disk.get()?).data_directory().into();
        // `sync` reports no error.
        _ = sync_disk(&DiskAccess::for_path(context, directory)?);
        Some(())
    };

    fn [copy_file_range, splice](
        input: c_int,
        _input_offset: *mut off_t,
        output: c_int,
        _output_offset: *mut off_t,
        _len: size_t,
        _flags: c_uint
    ) -> ssize_t = |context| reject_kernel_copy(context, input, output);

    fn [sendfile, sendfile64](output: c_int, input: c_int, _offset: *mut off_t, _len: size_t) -> ssize_t =
        |context| reject_kernel_copy(context, input, output);

    fn [mmap, mmap64](
        _address: *mut c_void, _len: size_t, protection: c_int, flags: c_int, fd: c_int, _offset: off_t
    ) -> *mut c_void = |context| check_mapping(context, protection, flags, fd);
}
