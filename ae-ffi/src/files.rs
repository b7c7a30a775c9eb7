//! The C functions for file events, which identify a file by its fd.

use std::os::fd::RawFd;
use std::ptr;

use ae_core::backend::is_open;
use ae_core::{ApiBackend, Bindings, DefaultBackend, Mask};
use libc::{c_int, c_longlong, c_void};
use nix::errno::Errno;

use crate::dispatch::dispatch_file_event;
use crate::errno::{AE_ERR, AE_OK, to_errno, unwrap_or_set_errno};
use crate::shared::{Core, FileProc, Loop, with_loop};
use crate::watches::{UnownedFd, Watch};

pub(crate) const IS_URING: bool = matches!(DefaultBackend::NAME.as_bytes(), b"uring");

fn convert_c_mask(mask: c_int) -> Mask {
    Mask::from_bits_truncate(mask as u8) & (Mask::BOTH | Mask::BARRIER)
}

/// io_uring receives an fd only at the next poll, too late for `aeCreateFileEvent` to report `EBADF`.
fn check_fd_is_open(fd: RawFd) -> nix::Result<()> {
    if IS_URING && !is_open(fd) {
        return Err(Errno::EBADF);
    }
    Ok(())
}

/// Adds `mask` to the fd's interest in the core, and returns `watch` with `proc` as the handler of
/// those directions.
fn add_interest(
    core: &mut Core,
    mut watch: Watch<FileProc>,
    mask: Mask,
    proc: FileProc,
) -> nix::Result<Watch<FileProc>> {
    let current_interest = core.get_file_events(watch.id);
    let mut mask_to_register = mask;

    let handlers = [(Mask::READABLE, &mut watch.on_read), (Mask::WRITABLE, &mut watch.on_write)];
    for (direction, handler) in handlers {
        if mask.contains(direction) {
            *handler = proc;
        } else if ptr::fn_addr_eq(*handler, proc) {
            // When both directions are ready, the core makes a single call only if they were
            // registered together, so a direction that has the same `proc` is registered again.
            mask_to_register |= direction & current_interest;
        }
    }

    core.add_reentrant_file_event(watch.id, mask_to_register, dispatch_file_event)
        .map_err(to_errno)?;
    Ok(watch)
}

/// Adds `mask` to the mask of `fd`, with `proc` as the handler of those directions.
///
/// # Safety
/// `el` is null or a live loop, and `proc` is safe to call with the fd's latest `data`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aeCreateFileEvent(
    el: *mut Loop,
    fd: c_int,
    mask: c_int,
    proc: Option<FileProc>,
    data: *mut c_void,
) -> c_int {
    let mask = convert_c_mask(mask);
    let create_event = |shared: &Loop, core: &mut Core| {
        let fd_index = usize::try_from(fd).map_err(|_| Errno::EBADF)?;
        if fd_index >= core.set_size() {
            return Err(Errno::ERANGE);
        }
        let proc = proc.ok_or(Errno::EINVAL)?;
        check_fd_is_open(fd)?;

        if let Some(watch) = shared.get_watch(fd) {
            let watch = add_interest(core, Watch { data, ..watch }, mask, proc)?;
            shared.update_watches(|watches| watches.insert(watch))?;
        } else if mask.intersects(Mask::BOTH) {
            // Register with the kernel first, so that the table never grows for a closed fd.
            let id = core
                .create_reentrant_file_event(UnownedFd(fd), mask, dispatch_file_event)
                .map_err(to_errno)?;

            let watch = Watch { id, on_read: proc, on_write: proc, data };
            if let Err(errno) = shared.update_watches(|watches| watches.insert(watch)) {
                core.close_file(id);
                return Err(errno);
            }
        }
        Ok(AE_OK)
    };
    // SAFETY: the caller guarantees that `el` is null or live.
    unsafe { with_loop(el, AE_ERR, create_event) }
}

/// Removes `mask` from the mask of `fd`.
///
/// # Safety
/// `el` is null or a live loop.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aeDeleteFileEvent(el: *mut Loop, fd: c_int, mask: c_int) {
    let delete_event = |shared: &Loop, core: &mut Core| {
        if let Some(Watch { id, .. }) = shared.get_watch(fd) {
            core.delete_file_event(id, convert_c_mask(mask));
            shared.remove_file_if_unwatched(core, id);
        }
        Ok(())
    };
    // SAFETY: the caller guarantees that `el` is null or live.
    unsafe { with_loop(el, (), delete_event) }
}

/// Returns the mask of `fd`, or `AE_NONE` if it is not watched.
///
/// # Safety
/// `el` is null or a live loop.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aeGetFileEvents(el: *mut Loop, fd: c_int) -> c_int {
    let get_mask = |shared: &Loop, core: &mut Core| match shared.get_watch(fd) {
        Some(watch) => Ok(core.get_file_events(watch.id).bits().into()),
        None => Ok(0),
    };
    // SAFETY: the caller guarantees that `el` is null or live.
    unsafe { with_loop(el, 0, get_mask) }
}

/// Returns the client data of `fd`, or null if it is not watched.
///
/// # Safety
/// `el` is null or a live loop.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aeGetFileClientData(el: *mut Loop, fd: c_int) -> *mut c_void {
    let get_data = |shared: &Loop, _: &mut Core| match shared.get_watch(fd) {
        Some(watch) => Ok(watch.data),
        None => Ok(ptr::null_mut()),
    };
    // SAFETY: the caller guarantees that `el` is null or live.
    unsafe { with_loop(el, ptr::null_mut(), get_data) }
}

/// Waits up to `milliseconds` for `fd`, and returns its ready directions. An error or a hang-up is
/// reported as writable.
#[unsafe(no_mangle)]
pub extern "C" fn aeWait(fd: c_int, mask: c_int, milliseconds: c_longlong) -> c_int {
    let result = poll_fd(fd, convert_c_mask(mask), milliseconds).map(|ready| {
        let mut directions = ready.directions();
        if ready.intersects(Mask::HANGUP | Mask::ERROR) {
            directions |= Mask::WRITABLE;
        }
        directions.bits().into()
    });
    unwrap_or_set_errno(result, AE_ERR)
}

/// Unlike `ae_core::wait`, this returns `EINTR` and does not report a hang-up alone as readable, as
/// C programs expect.
fn poll_fd(fd: RawFd, mask: Mask, mut remaining_ms: c_longlong) -> nix::Result<Mask> {
    if fd < 0 {
        return Err(Errno::EBADF);
    }

    let mut entry = libc::pollfd { fd, events: mask.to_poll_events(), revents: 0 };
    loop {
        let timeout_ms = remaining_ms.clamp(-1, c_int::MAX.into());
        // SAFETY: `entry` is one valid `pollfd`, and `nfds` is 1.
        let ready_count = Errno::result(unsafe { libc::poll(&mut entry, 1, timeout_ms as c_int) })?;
        remaining_ms -= timeout_ms;

        if entry.revents & libc::POLLNVAL != 0 {
            return Err(Errno::EBADF);
        }
        if ready_count > 0 || remaining_ms == 0 {
            return Ok(Mask::from_poll_events(entry.revents));
        }
    }
}
