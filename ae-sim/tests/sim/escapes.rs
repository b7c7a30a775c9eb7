//! What cannot be simulated fails the run with a message.

use std::fs::File;
use std::os::fd::AsRawFd;

use crate::support::*;

#[test]
fn thread_fails_the_run_even_if_its_error_is_ignored() {
    assert_fails_with(&["\"host\" starts a thread", "spawn_blocking"], || {
        Sim::new(0).host("host", |_| Ok(std::thread::Builder::new().spawn(|| {}).is_ok()))
    });
    let mut sim = Sim::new(0);
    let host = add_idle_host(&mut sim, "host");
    sim.with(host, |el, _| el.spawn_blocking(|| std::thread::spawn(|| {}), |_, _, _| {}));
    assert_fails_with(&["\"host\" starts a thread"], || sim.run_for(SECOND));
}

#[test]
fn real_socket_fails_the_run() {
    assert_fails_with(&["\"host\" opens a socket on the real network"], || {
        Sim::new(0).host("host", |_| std::net::TcpListener::bind("127.0.0.1:0"))
    });
}

#[test]
fn writes_that_the_disk_cannot_see_fail_the_run() {
    let mut sim = Sim::new(0);
    let path = sim.create_disk("host").join("table");
    let host = add_idle_host(&mut sim, "host");
    std::fs::write(&path, [0; 4096]).unwrap();
    let file = File::options().read(true).write(true).open(&path).unwrap();
    // SAFETY: the mapping is never used.
    let map = |protection| unsafe {
        libc::mmap(std::ptr::null_mut(), 4096, protection, libc::MAP_SHARED, file.as_raw_fd(), 0)
    };
    assert_ne!(sim.with(host, |_, _| map(libc::PROT_READ)), libc::MAP_FAILED);
    assert_fails_with(&["writable shared mapping of \"table\""], || {
        sim.with(host, |_, _| map(libc::PROT_WRITE))
    });

    let c_path = std::ffi::CString::new(path.to_str().unwrap()).unwrap();
    assert_fails_with(&["calls fopen on \"table\""], || {
        // SAFETY: both are C strings.
        sim.with(host, |_, _| unsafe { libc::fopen(c_path.as_ptr(), c"a".as_ptr()) })
    });
}

#[test]
fn disk_of_another_host_fails_the_run() {
    let mut sim = Sim::new(0);
    let directory = sim.create_disk("bd");
    assert_fails_with(&["\"db\" uses the disk of the host \"bd\""], || {
        sim.host("db", move |_| File::create(directory.join("log")))
    });
}

#[test]
#[ignore = "run by exit_in_a_host_is_not_a_pass"]
fn exit_scenario() {
    Sim::new(9).host("host", |_| -> io::Result<()> { std::process::exit(0) });
}

#[test]
fn exit_in_a_host_is_not_a_pass() {
    let (has_passed, output) = run_ignored_test("escapes::exit_scenario", &[]);
    assert!(
        !has_passed && output.contains("with seed 9, the host \"host\" calls exit(0)"),
        "{output}"
    );
}

#[test]
#[ignore = "run by deadlock_of_a_loop_is_reported"]
fn deadlock_scenario() {
    Sim::new(0).host("host", |_| {
        let (_sender, receiver) = std::sync::mpsc::channel::<()>();
        Ok(receiver.recv())
    });
}

#[test]
fn deadlock_of_a_loop_is_reported() {
    let (has_passed, output) = run_ignored_test("escapes::deadlock_scenario", &[]);
    assert!(!has_passed && output.contains("blocks its loop on a lock or a channel"), "{output}");
}
