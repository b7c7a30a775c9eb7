//! A write that returned `Ok` is delivered when the program ends or drops the stream.

use std::net::TcpStream;
use std::os::unix::net::UnixListener;
use std::sync::mpsc;
use std::thread;

use ae_core::Rearm;
use ae_net::Workers;

use crate::fixture::*;
use crate::support::*;

#[test]
fn block_on_delivers_tls_output_before_loop_is_dropped() {
    run_with_watchdog(|| {
        let tls = TlsConfigs::new();
        let (address, reader) = tls.spawn_reader();
        let settings = Settings::default().tls(tls.client);
        let mut el = EventLoop::unbounded().unwrap();
        let write = async move {
            let mut stream = ae_async::connect_with(address, HOUR, settings).await?;
            stream.write_all(&generate_payload(200_000)).await
        };
        el.block_on(&mut (), |_| write).unwrap().unwrap();
        drop(el);
        // A dropped stream sends no `close_notify`.
        reader
            .join()
            .unwrap()
            .assert_is(&generate_payload(200_000), Some(ErrorKind::UnexpectedEof));
    });
}

#[test]
fn block_on_waits_for_reader_of_20_kib_per_second() {
    run_with_watchdog(|| {
        // A Unix socket has no timers of its own, so virtual time is exact.
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        let listener = UnixListener::bind(&path).unwrap();
        let mut el = create_loop::<Vec<u8>>();
        let mut received = Vec::new();
        let peer = el.block_on(&mut received, |task| async move {
            let mut stream = ae_async::connect(path.as_path()).await.unwrap();
            let (peer, _) = listener.accept().unwrap();
            peer.set_nonblocking(true).unwrap();
            let reader = peer.try_clone().unwrap();
            task.with(|el, _| {
                el.create_time_event(SECOND, move |_, received, _| {
                    _ = (&reader).take(20 * KIB as u64).read_to_end(received);
                    Rearm::After(SECOND)
                })
            });
            stream.write_all(&generate_payload(4 * MIB)).await.unwrap();
            peer
        });
        drop(el);
        let reader = received.as_slice().chain(peer.unwrap());
        Received::read_from(reader).assert_is(&generate_payload(4 * MIB), None);
    });
}

#[test]
fn block_on_keeps_queue_of_held_stream_whose_peer_stalls() {
    run_with_watchdog(|| {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        let listener = UnixListener::bind(&path).unwrap();
        let mut el = create_loop::<()>();
        let fill_socket = async move {
            let mut stream = ae_async::connect(path.as_path()).await.unwrap();
            let mut len = 0;
            while timeout(SECOND, stream.flush()).await.is_ok() {
                stream.write_all(&[7; KIB]).await.unwrap();
                len += KIB;
            }
            (stream, len)
        };
        let (mut stream, len) = el.block_on(&mut (), |_| fill_socket).unwrap();
        assert!(el.unsent(stream.conn()) > 0);

        // The socket has capacity before the loop runs again, so that virtual time does not advance.
        let (mut peer, _) = listener.accept().unwrap();
        let mut received = vec![0; len - el.unsent(stream.conn())];
        peer.read_exact(&mut received).unwrap();
        el.block_on(&mut (), |_| async move { stream.close_write().await }).unwrap().unwrap();
        Received::read_from(received.as_slice().chain(peer)).assert_is(&vec![7; len], None);
    });
}

#[test]
#[ignore = "takes over a minute, since `run` has no virtual clock"]
fn run_waits_for_reader_of_20_kib_per_second() {
    run_with_watchdog(|| {
        let (listener, address) = bind_loopback();
        let reader = thread::spawn(move || {
            let (peer, _) = listener.accept().unwrap();
            let mut received = Vec::new();
            for _ in 0..70 {
                (&peer).take(20 * KIB as u64).read_to_end(&mut received).unwrap();
                thread::sleep(SECOND);
            }
            Received::read_from(received.as_slice().chain(peer))
        });
        ae_async::run(async move {
            let mut stream = ae_async::connect(address).await.unwrap();
            stream.write_all(&generate_payload(4 * MIB)).await.unwrap();
        });
        reader.join().unwrap().assert_is(&generate_payload(4 * MIB), None);
    });
}

#[test]
fn run_delivers_output_of_stream_that_main_returns() {
    run_with_watchdog(|| {
        let (listener, address) = bind_loopback();
        let stream = ae_async::run(async move {
            let mut stream = ae_async::connect(address).await.unwrap();
            stream.write_all(b"message").await.unwrap();
            stream
        });
        drop(stream);
        Received::read_from(listener.accept().unwrap().0).assert_is(b"message", None);
    });
}

/// Reads only what the writer needs to complete its flush, so that the remainder stays in the kernel.
fn read_until_flushed(peer: &TcpStream, flush_receiver: &mpsc::Receiver<()>) -> Vec<u8> {
    let mut received = Vec::new();
    while flush_receiver.recv_timeout(50 * MILLISECOND) == Err(mpsc::RecvTimeoutError::Timeout) {
        peer.take(64 * KIB as u64).read_to_end(&mut received).unwrap();
    }
    received
}

#[test]
fn run_preserves_flushed_output_that_peer_reads_after_close_timeout() {
    run_with_watchdog(|| {
        let (listener, address) = bind_loopback();
        let (flush_sender, flush_receiver) = mpsc::channel();
        let writer = thread::spawn(move || {
            ae_async::run(async move {
                let settings = Settings::default().close_timeout(50 * MILLISECOND);
                let mut stream = ae_async::connect_with(address, HOUR, settings).await.unwrap();
                stream.write_all(&generate_payload(MIB)).await.unwrap();
                stream.flush().await.unwrap();
                flush_sender.send(()).unwrap();
            });
        });
        let (peer, _) = listener.accept().unwrap();
        let received = read_until_flushed(&peer, &flush_receiver);
        writer.join().unwrap();
        Received::read_from(received.as_slice().chain(peer))
            .assert_is(&generate_payload(MIB), None);
    });
}

#[test]
fn dropping_workers_preserves_flushed_output() {
    run_with_watchdog(|| {
        let (flush_sender, flush_receiver) = mpsc::channel();
        let workers = Workers::start("127.0.0.1:0", 1, move |_: &mut EventLoop<()>, _| {
            let flush_sender = flush_sender.clone();
            let service = ae_async::service(move |_, mut stream| {
                let flush_sender = flush_sender.clone();
                async move {
                    stream.write_all(&generate_payload(MIB)).await.unwrap();
                    stream.flush().await.unwrap();
                    flush_sender.send(()).unwrap();
                    // The stream is still open when the worker stops.
                    pending::<()>().await;
                }
            });
            Ok(((), service.close_timeout(SECOND / 4)))
        })
        .unwrap();
        let client = TcpStream::connect(workers.address().to_string()).unwrap();
        let received = read_until_flushed(&client, &flush_receiver);
        drop(workers);
        Received::read_from(received.as_slice().chain(client))
            .assert_is(&generate_payload(MIB), None);
    });
}

/// The server flushes more than the client's receive buffer holds, and then awaits `end_stream`. The
/// client starts to read after 70 seconds, which is over twice the close timeout.
fn assert_late_reader_gets_flushed_output<F: Future<Output = ()> + 'static>(
    settings: Settings,
    end_stream: fn(Stream) -> F,
) {
    ae_sim::check(SEED_COUNT, |sim| {
        sim.set_buffers(128 * KIB..=128 * KIB);
        let service = ae_async::service(move |_, mut stream| async move {
            stream.write_all(&generate_payload(200_000)).await.unwrap();
            stream.flush().await.unwrap();
            end_stream(stream).await;
        });
        start_server(sim, service.settings(settings.clone()));
        let client = sim.connect("server:80").unwrap();
        sim.run_for(70 * SECOND);
        Received::read_from(client).assert_is(&generate_payload(200_000), None);
    });
}

#[test]
fn dropping_stream_preserves_flushed_output() {
    assert_late_reader_gets_flushed_output(Settings::default(), |stream| async { drop(stream) });
}

#[test]
fn dropping_stream_delivers_unflushed_output_to_reader_that_pauses_for_minute() {
    // Slightly more than the two socket buffers hold.
    const LEN: usize = 280_000;
    ae_sim::check(SEED_COUNT, |sim| {
        sim.set_buffers(128 * KIB..=128 * KIB);
        let service = ae_async::service(|_, mut stream| async move {
            stream.write_all(&generate_payload(LEN)).await
        });
        start_server(sim, service);
        let client = sim.connect("server:80").unwrap();
        sim.run_for(70 * SECOND);
        Received::read_from(client).assert_is(&generate_payload(LEN), None);
    });
}

#[test]
fn idle_timeout_preserves_flushed_output() {
    let settings = Settings::default().idle_timeout(SECOND);
    assert_late_reader_gets_flushed_output(settings, |mut stream| async move {
        assert_eq!(stream.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::TimedOut);
    });
}

#[test]
fn shutdown_deadline_preserves_flushed_output() {
    assert_late_reader_gets_flushed_output(Settings::default(), |stream| async {
        let _open_stream = stream;
        ae_async::shutdown(SECOND).unwrap();
        pending::<()>().await;
    });
}
