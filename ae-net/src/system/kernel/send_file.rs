//! sendfile(2), whose signature differs between systems.

use std::fs::File;
use std::io;

use socket2::Socket;

/// Returns `None` if the system has no sendfile, or does not support it for this type of file or socket.
pub(super) fn send_file(
    socket: &Socket,
    file: &File,
    offset: u64,
    len: usize,
) -> Option<io::Result<usize>> {
    let result = call_sendfile(socket, file, offset, len)?;
    match result.as_ref().err().and_then(io::Error::raw_os_error) {
        Some(libc::EINVAL | libc::ENOSYS | libc::EOPNOTSUPP | libc::ENOTSOCK) => None,
        _ => Some(result),
    }
}

cfg_select! {
    any(target_os = "linux", target_os = "android") => {
        fn call_sendfile(socket: &Socket, file: &File, offset: u64, len: usize) -> Option<io::Result<usize>> {
            let offset = isize::try_from(offset).ok()?.unsigned_abs();
            let write = || socket.sendfile(file, offset, len.try_into().ok());
            Some(super::sigpipe::suppress_sigpipe(len, write))
        }
    }
    any(target_os = "freebsd", target_os = "macos") => {
        fn call_sendfile(socket: &Socket, file: &File, offset: u64, len: usize) -> Option<io::Result<usize>> {
            use std::os::fd::AsRawFd;

            let file_fd = file.as_raw_fd();
            let socket_fd = socket.as_raw_fd();
            let no_headers = std::ptr::null_mut();
            let offset = libc::off_t::try_from(offset).ok()?;
            let mut sent_len: libc::off_t = if cfg!(target_os = "macos") { len as _ } else { 0 };
            // SAFETY: `sent_len` outlives the call, and the headers may be null.
            #[cfg(target_os = "freebsd")]
            let status = unsafe { libc::sendfile(file_fd, socket_fd, offset, len, no_headers, &mut sent_len, 0) };
            // SAFETY: `sent_len` outlives the call, and the headers may be null.
            #[cfg(target_os = "macos")]
            let status = unsafe { libc::sendfile(file_fd, socket_fd, offset, &mut sent_len, no_headers, 0) };

            if status < 0 {
                let error = io::Error::last_os_error();
                // `EAGAIN` and `EINTR` can accompany a partial write.
                let may_be_partial = matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EINTR));
                if sent_len == 0 || !may_be_partial {
                    return Some(Err(error));
                }
            }
            Some(Ok(sent_len as usize))
        }
    }
    _ => {
        fn call_sendfile(_: &Socket, _: &File, _: u64, _: usize) -> Option<io::Result<usize>> {
            None
        }
    }
}
