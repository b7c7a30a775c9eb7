//! Jobs, signals, children and fds.

use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use ae_core::signal::{SIGKILL, SIGUSR1};
use ae_testkit::{TestBackend, on_every_backend};

use crate::support::*;

on_every_backend!(
    signal_and_child_exit_can_be_awaited,
    readiness_wakes_every_waiter_and_then_does_not_busy_loop,
    full_fd_is_not_writable_and_write_to_closed_peer_fails,
);

fn run_on_test_backend<F: Future<Output = io::Result<()>> + 'static>(
    create_task: fn(Task<(), TestBackend>) -> F,
) {
    EventLoop::with_backend(1000).unwrap().block_on(&mut (), create_task).unwrap().unwrap();
}

#[test]
fn job_starts_before_it_is_polled_and_its_panic_is_error() {
    block_on(async {
        let (sender, receiver) = std::sync::mpsc::channel();
        let sending_job = ae_async::spawn_blocking(move || sender.send(7));
        assert_eq!(ae_async::spawn_blocking(move || receiver.recv()).await.unwrap(), Ok(7));
        assert!(sending_job.await.is_ok());
        let error = ae_async::spawn_blocking(|| panic!("injected panic")).await.unwrap_err();
        assert_eq!(error.to_string(), "the job panicked: injected panic");
    });
    assert!(futures_lite::future::block_on(ae_async::spawn_blocking(|| ())).is_err());
}

fn signal_and_child_exit_can_be_awaited() {
    run_on_test_backend(|_| async {
        let watch = ae_async::watch_signal(SIGUSR1)?;
        assert!(poll_once(watch.raised()).await.is_none());
        let process =
            Command::new("sh").args(["-c", "kill -USR1 $PPID; exec sleep 600"]).spawn()?;
        let mut child = ae_async::watch_child(process)?;
        watch.raised().await?;
        assert!(timeout(MILLISECOND, child.exit()).await.is_err());
        child.signal(SIGKILL)?;
        for _ in 0..2 {
            assert_eq!(child.exit().await?.signal(), Some(SIGKILL));
        }
        assert!(child.signal(SIGKILL).is_err() && ae_async::watch_signal(SIGKILL).is_err());
        Ok(())
    });
}

fn readiness_wakes_every_waiter_and_then_does_not_busy_loop() {
    run_on_test_backend(|task| async move {
        let (socket, mut peer) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let watch = Rc::new(ae_async::watch_file(socket)?);
        let waiters = [watch.clone(), watch.clone()]
            .map(|watch| spawn(async move { watch.readable().await }));
        watch.writable().await?;
        yield_now().await;
        assert!(!waiters[0].has_ended());
        peer.write_all(b"!")?;
        for waiter in waiters {
            waiter.await??;
        }

        let get_iteration_count = || task.with(|el, _| el.metrics().turns);
        let initial_count = get_iteration_count();
        sleep(20 * MILLISECOND).await;
        assert!(
            get_iteration_count() - initial_count < 10,
            "the loop spins on an fd with no waiter"
        );
        assert_eq!(watch.read_with(|mut socket| socket.read(&mut [0; 8])).await?, 1);

        let reader = ae_async::spawn_blocking(move || io::copy(&mut peer, &mut io::sink()));
        let mut written_len = 0;
        while written_len < 2 << 20 {
            written_len += watch.write_with(|mut socket| socket.write(&[0; 1 << 16])).await? as u64;
        }
        drop(watch);
        assert_eq!(reader.await??, written_len);
        Ok(())
    });
}

fn full_fd_is_not_writable_and_write_to_closed_peer_fails() {
    run_on_test_backend(|_| async {
        let (mut socket, peer) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        while socket.write(&[0; 1 << 16]).is_ok() {}
        let watch = ae_async::watch_file(socket)?;
        assert!(timeout(MILLISECOND, watch.writable()).await.is_err());
        drop(peer);
        assert!(watch.write_with(|mut socket| socket.write(b"!")).await.is_err());
        Ok(())
    });
}

#[test]
fn signal_is_watched_only_until_its_watch_is_dropped() {
    let mut sim = Sim::new(0);
    sim.host("host", |el| {
        el.spawn(|_| async { ae_async::watch_signal(SIGUSR1)?.raised().await });
        Ok(())
    });
    for is_running_expected in [true, false] {
        sim.run_for(SECOND);
        sim.signal("host", SIGUSR1);
        assert_eq!(sim.is_running("host"), is_running_expected);
    }
}
