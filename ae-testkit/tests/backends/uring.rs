//! Cases specific to io_uring: completion queue overflow, threads, setup errors, and unnecessary
//! system calls.

use std::process::Command;
use std::sync::Mutex;
use std::{env, thread};

use ae_uring::Uring;
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long};

use super::*;

on_listed_backends!(
    [uring]:
    backend_can_move_between_threads_that_exit,
    deletion_on_another_thread_releases_file,
    creation_error_describes_its_cause,
    tests_are_skipped_with_message_when_io_uring_is_forbidden,
    transient_registration_and_idle_poll_make_no_system_call,
    closed_fd_is_reported_as_failure_by_poll,
);

mod completion_queue_overflow_loses_no_event {
    use std::io::{self, Write};

    #[test]
    fn uring() {
        let required_fd_count = super::OVERFLOW_FD_COUNT + 64;
        ae_testkit::set_fd_limit(10_240);
        let fd_limit = ae_testkit::get_fd_limit();
        if fd_limit < required_fd_count {
            // The test harness captures `eprintln!` and discards the output of a passing test.
            let message = format!(
                "skipped {}: requires {required_fd_count} fds, but the limit is {fd_limit}\n",
                module_path!()
            );
            io::stderr().write_all(message.as_bytes()).unwrap();
            return;
        }

        let body = super::completion_queue_overflow_loses_no_event;
        ae_testkit::run_isolated(module_path!(), "uring", body);
    }
}

/// Exceeds the completion queue's 2,048 entries.
const OVERFLOW_FD_COUNT: usize = 3000;

/// Installs a seccomp filter, as a container runtime does, that makes the system call
/// `call_number` fail with `errno`. It applies to this thread and to the threads and processes that
/// it starts.
fn deny_system_call(call_number: c_long, errno: i32) {
    let create_instruction =
        |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut instructions = [
        create_instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        create_instruction(BPF_JMP | BPF_JEQ | BPF_K, 1, call_number as u32),
        create_instruction(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ERRNO | errno as u32),
        create_instruction(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program =
        libc::sock_fprog { len: instructions.len() as u16, filter: instructions.as_mut_ptr() };

    nix::sys::prctl::set_no_new_privs().unwrap();
    let mode = c_long::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: `program` and `instructions` outlive the call.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }, 0);
}

fn run_on_new_thread<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(body).join().unwrap())
}

fn completion_queue_overflow_loses_no_event() {
    let mut backend = create_backend::<Uring>();
    let (socket, peer) = create_socket_pair();
    // One byte completes the poll requests of all duplicates at the same time.
    let duplicates: Vec<_> = (0..OVERFLOW_FD_COUNT).map(|_| socket.try_clone().unwrap()).collect();
    let mut expected = Vec::new();
    for duplicate in &duplicates {
        let fd = register_fd(&mut backend, duplicate, READ);
        expected.push((fd, READ));
    }
    assert_eq!(poll_events(&mut backend, Wait::No), []);

    send_byte(&peer);
    assert_eq!(poll_events(&mut backend, Wait::No), expected);
    drain_input(&socket);
    assert_eq!(poll_events(&mut backend, Wait::No), []);

    backend.api_flush(&mut FiredQueue::default()).unwrap();
    send_byte(&peer);
    backend.api_flush(&mut FiredQueue::default()).unwrap();
    assert_eq!(poll_events(&mut backend, Wait::Forever), expected);
}

fn backend_can_move_between_threads_that_exit() {
    let mut backend = run_on_new_thread(create_backend::<Uring>);
    let (socket, peer) = create_socket_pair();
    let fd = run_on_new_thread(|| register_fd(&mut backend, &socket, READ));

    for _ in 0..5 {
        assert_eq!(run_on_new_thread(|| poll_events(&mut backend, Wait::No)), []);
        send_byte(&peer);
        assert_eq!(poll_events(&mut backend, Wait::No), [(fd, READ)]);
        drain_input(&socket);
        assert_eq!(poll_events(&mut backend, Wait::No), []);
    }
}

fn deletion_on_another_thread_releases_file() {
    let mut backend = create_backend::<Uring>();
    for should_poll_on_new_thread in [false, true].repeat(10) {
        let (socket, mut peer) = create_socket_pair();
        let fd = register_fd(&mut backend, &socket, READ);
        if should_poll_on_new_thread {
            assert_eq!(run_on_new_thread(|| poll_events(&mut backend, Wait::No)), []);
        } else {
            assert_eq!(poll_events(&mut backend, Wait::No), []);
        }

        run_on_new_thread(|| {
            backend.api_del_event(fd, READ, READ).unwrap();
            drop(socket);
            assert_eq!(peer.read(&mut [0]).unwrap(), 0);
        });
    }
}

fn creation_error_describes_its_cause() {
    for (errno, expected_kind, expected_text) in [
        (libc::EPERM, ErrorKind::PermissionDenied, "io_uring is forbidden"),
        (libc::ENOSYS, ErrorKind::Unsupported, "io_uring is missing"),
        (libc::EINVAL, ErrorKind::Unsupported, "io_uring is too old"),
        (libc::ENOMEM, ErrorKind::OutOfMemory, "locked memory"),
    ] {
        deny_system_call(libc::SYS_io_uring_setup, errno);
        let error = Uring::api_create(64).unwrap_err();
        assert!(
            error.kind() == expected_kind && error.to_string().contains(expected_text),
            "{error:?}"
        );
    }
}

fn tests_are_skipped_with_message_when_io_uring_is_forbidden() {
    deny_system_call(libc::SYS_io_uring_setup, libc::EPERM);
    for (no_skip_value, should_pass, expected_text) in
        [("0", true, "skipped uring::"), ("1", false, "forbids skipping")]
    {
        let output = Command::new(env::current_exe().unwrap())
            .arg("closed_fd_is_reported_as_failure_by_poll")
            .env_remove("AE_TEST_BACKEND")
            .env("AE_TEST_NO_SKIP", no_skip_value)
            .output()
            .unwrap();

        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.success() == should_pass && text.contains(expected_text), "{text}");
    }
}

fn transient_registration_and_idle_poll_make_no_system_call() {
    let mut backend = create_backend::<Uring>();
    let (active_socket, idle_socket) = create_socket_pair();
    let fd = register_fd(&mut backend, &active_socket, WRITE);
    register_fd(&mut backend, &idle_socket, READ);
    assert_eq!(poll_events(&mut backend, Wait::No), [(fd, WRITE)]);

    deny_system_call(libc::SYS_io_uring_enter, libc::EIO);
    deny_system_call(libc::SYS_fcntl, libc::EIO);
    backend.api_del_event(fd, WRITE, WRITE).unwrap();
    register_fd(&mut backend, &active_socket, READ);
    backend.api_del_event(fd, READ, READ).unwrap();
    assert_eq!(poll_events(&mut backend, Wait::No), []);

    // A poll that does need a system call fails, which proves that the seccomp filter is active.
    register_fd(&mut backend, &active_socket, READ);
    let error = backend.api_poll(Wait::No, &mut FiredQueue::default()).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EIO));

    // The fds are leaked, because a debug build validates each fd with fcntl(2) when it closes it.
    // The static keeps them reachable, so a leak checker does not report them.
    static LEAKED: Mutex<Option<Box<dyn Send>>> = Mutex::new(None);
    *LEAKED.lock().unwrap() = Some(Box::new((backend, active_socket, idle_socket)));
}

fn closed_fd_is_reported_as_failure_by_poll() {
    let mut backend = create_backend::<Uring>();
    let (socket, _peer) = create_socket_pair();
    let fd = register_fd(&mut backend, &socket, READ);

    drop(socket);
    let expected = ae_backend::Failure { fd, errno: libc::EBADF };
    assert_eq!(poll_once(&mut backend, Wait::Forever).failures, [expected]);
    assert_eq!(poll_events(&mut backend, Wait::No), []);
}
