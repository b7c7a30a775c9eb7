//! The write ends of pipes and FIFOs, on every backend.

use std::fs::{self, File};
use std::io::{self, PipeReader, PipeWriter};
use std::os::unix::fs::OpenOptionsExt;
use std::{env, process, thread};

use ae_testkit::{TestBackend, on_every_backend};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::stat::Mode;

use super::*;

on_every_backend!(
    reader_close_wakes_writer_of_full_pipe,
    reader_close_on_full_pipe_makes_backend_fd_readable,
    broken_pipe_is_reported_by_every_poll,
    broken_pipe_is_reported_after_mask_change,
    non_full_fifo_is_only_writable,
    poll_blocks_until_full_fifo_is_drained,
    full_fifo_does_not_delay_other_fds,
    draining_full_fifo_makes_backend_fd_readable,
);

// macOS does not report that the other end of a FIFO was closed.
#[cfg(not(target_vendor = "apple"))]
on_every_backend!(reader_close_wakes_writer_of_full_fifo);

fn create_full_pipe() -> (PipeReader, PipeWriter) {
    let (reader, writer) = io::pipe().unwrap();
    fcntl(&writer, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
    fill_buffer(&writer);
    (reader, writer)
}

/// Returns the read end and the write end of a new FIFO.
fn create_fifo() -> (File, File) {
    let path = env::temp_dir().join(format!("ae-fifo-{}", process::id()));
    nix::unistd::mkfifo(&path, Mode::S_IRWXU).unwrap();
    let reader = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path);
    let writer = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&path);

    fs::remove_file(&path).unwrap();
    (reader.unwrap(), writer.unwrap())
}

/// Returns a backend that has polled a full FIFO once, and that FIFO's read end and write end.
fn create_backend_with_full_fifo() -> (TestBackend, File, File) {
    let mut backend = create_backend::<TestBackend>();
    let (reader, writer) = create_fifo();
    fill_buffer(&writer);
    register_fd(&mut backend, &writer, WRITE);
    assert_eq!(poll_events(&mut backend, Wait::No), []);
    (backend, reader, writer)
}

/// Calls `blocking_call`, and runs `action` on another thread after a delay that lets it block.
fn run_while_blocked<T>(action: impl FnOnce() + Send, blocking_call: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(20));
            action();
        });
        blocking_call()
    })
}

fn reader_close_wakes_writer_of_full_pipe() {
    for initial_mask in [WRITE, READ, Mask::BOTH] {
        let mut backend = create_backend::<TestBackend>();
        let (reader, writer) = create_full_pipe();
        let fd = register_fd(&mut backend, &writer, initial_mask);
        if initial_mask != WRITE {
            backend.api_change_event(fd, initial_mask, WRITE).unwrap();
        }
        assert_eq!(poll_events(&mut backend, Wait::No), []);

        run_while_blocked(|| drop(reader), || assert_reports_hangup(&mut backend, fd));
        assert_reports_hangup(&mut backend, fd);

        backend.api_del_event(fd, WRITE, WRITE).unwrap();
        assert_eq!(poll_events(&mut backend, Wait::No), []);
    }
}

fn reader_close_on_full_pipe_makes_backend_fd_readable() {
    let mut backend = create_backend::<TestBackend>();
    let (reader, writer) = create_full_pipe();
    let fd = register_fd(&mut backend, &writer, WRITE);
    backend.api_flush(&mut FiredQueue::default()).unwrap();
    assert!(backend.api_fd().is_none() || !is_backend_fd_readable(&backend));

    drop(reader);
    assert!(backend.api_fd().is_none() || is_backend_fd_readable(&backend));
    assert_reports_hangup(&mut backend, fd);
}

fn broken_pipe_is_reported_by_every_poll() {
    let mut backend = create_backend::<TestBackend>();
    let (reader, writer) = io::pipe().unwrap();
    let fd = register_fd(&mut backend, &writer, WRITE);

    drop(reader);
    for _ in 0..4 {
        assert_reports_hangup(&mut backend, fd);
    }
    backend.api_del_event(fd, WRITE, WRITE).unwrap();
}

fn broken_pipe_is_reported_after_mask_change() {
    let mut backend = create_backend::<TestBackend>();
    let (reader, writer) = io::pipe().unwrap();
    let fd = register_fd(&mut backend, &writer, Mask::BOTH);

    drop(reader);
    assert_reports_hangup(&mut backend, fd);

    backend.api_del_event(fd, Mask::BOTH, WRITE).unwrap();
    assert_reports_hangup(&mut backend, fd);
}

fn non_full_fifo_is_only_writable() {
    let mut backend = create_backend::<TestBackend>();
    let (_reader, mut writer) = create_fifo();
    let fd = register_fd(&mut backend, &writer, WRITE);

    for _ in 0..3 {
        assert_eq!(poll_events(&mut backend, Wait::No), [(fd, WRITE)]);
        writer.write_all(b"x").unwrap();
    }
}

fn poll_blocks_until_full_fifo_is_drained() {
    let (mut backend, reader, writer) = create_backend_with_full_fifo();
    let expected = [(writer.as_raw_fd(), WRITE)];
    assert_sleeps(&mut backend);

    let events =
        run_while_blocked(|| drain_input(&reader), || poll_events(&mut backend, Wait::Forever));
    assert_eq!(events, expected);

    fill_buffer(&writer);
    assert_eq!(poll_events(&mut backend, Wait::No), []);

    drain_input(&reader);
    assert_eq!(poll_events(&mut backend, Wait::No), expected);
}

#[cfg(not(target_vendor = "apple"))]
fn reader_close_wakes_writer_of_full_fifo() {
    let (mut backend, reader, mut writer) = create_backend_with_full_fifo();

    let events = run_while_blocked(|| drop(reader), || poll_events(&mut backend, Wait::Forever));
    assert!(matches!(events[..], [(fd, _)] if fd == writer.as_raw_fd()), "{events:?}");
    assert_eq!(writer.write(b"x").unwrap_err().kind(), ErrorKind::BrokenPipe);
}

fn full_fifo_does_not_delay_other_fds() {
    let (mut backend, reader, writer) = create_backend_with_full_fifo();
    let (socket, peer) = create_socket_pair();
    let fd = register_fd(&mut backend, &socket, READ);

    let events =
        run_while_blocked(|| send_byte(&peer), || poll_events(&mut backend, Wait::Forever));
    assert_eq!(events, [(fd, READ)]);

    drain_input(&socket);
    assert_eq!(poll_events(&mut backend, Wait::No), []);

    backend.api_change_event(fd, READ, WRITE).unwrap();
    assert_eq!(poll_events(&mut backend, Wait::Forever), [(fd, WRITE)]);

    backend.api_del_event(writer.as_raw_fd(), WRITE, WRITE).unwrap();
    drain_input(&reader);
    assert_eq!(poll_events(&mut backend, Wait::No), [(fd, WRITE)]);
}

fn draining_full_fifo_makes_backend_fd_readable() {
    let (mut backend, reader, writer) = create_backend_with_full_fifo();
    backend.api_flush(&mut FiredQueue::default()).unwrap();

    drain_input(&reader);
    assert!(backend.api_fd().is_none() || is_backend_fd_readable(&backend));
    assert_eq!(poll_events(&mut backend, Wait::No), [(writer.as_raw_fd(), WRITE)]);
}
