//! A write that is interrupted ends in a reset, never in a clean EOF.

use futures_lite::AsyncWriteExt;

use crate::fixture::*;
use crate::support::*;

#[track_caller]
fn assert_is_complete_or_reset(received: &Received, len: usize) {
    let received_len = received.bytes.len();
    assert!(
        received_len == len || received.error == Some(ErrorKind::ConnectionReset),
        "the peer got {received_len} of {len} bytes, and then the error {:?}",
        received.error
    );
}

/// Calls `interrupt` after each number of iterations of one large `write_all`, and drops the loop.
fn assert_interrupting_the_loop_resets(interrupt: fn(&mut EventLoop<()>)) {
    const LEN: usize = 32 * MIB;
    run_with_watchdog(move || {
        for iteration_count in 1..8 {
            let (listener, address) = bind_loopback();
            let mut el = create_loop();
            el.use_virtual_time(Advance::Manually);
            let mut stream = el.block_on(&mut (), |_| ae_async::connect(address)).unwrap().unwrap();
            el.use_virtual_time(Advance::WhenIdle);
            el.spawn(|_| async move { stream.write_all(&vec![0; LEN]).await });

            let (mut peer, _) = listener.accept().unwrap();
            let mut received = Vec::new();
            peer.set_nonblocking(true).unwrap();
            // The peer reads all available input, so at times no output is queued although the write is incomplete.
            for _ in 0..iteration_count {
                run_iteration(&mut el, &mut ());
                _ = peer.read_to_end(&mut received);
            }
            interrupt(&mut el);
            drop(el);
            peer.set_nonblocking(false).unwrap();
            assert_is_complete_or_reset(&Received::read_from(received.as_slice().chain(peer)), LEN);
        }
    });
}

#[test]
fn dropping_loop_during_write_all_resets() {
    assert_interrupting_the_loop_resets(|_| {});
}

#[test]
fn stopping_and_dropping_loop_during_write_all_resets() {
    assert_interrupting_the_loop_resets(|el| {
        el.call_at(el.now(), |el, ()| el.stop());
        el.run(&mut ()).unwrap();
    });
}

#[test]
fn shutdown_deadline_during_write_all_resets() {
    assert_interrupting_the_loop_resets(|el| {
        el.shutdown(Duration::ZERO);
        el.run(&mut ()).unwrap();
    });
}

#[test]
fn shutdown_does_not_truncate_write_all_that_input_has_overlapped() {
    const LEN: usize = 2 * MIB;
    ae_sim::check(SEED_COUNT, |sim| {
        let listener = sim.listen(":80").unwrap();
        let uploader = sim.host("uploader", |el| {
            el.spawn(|_| async {
                let (reader, mut writer) = ae_async::connect("test:80").await?.split();
                spawn(read_to_end(reader));
                writer.write_all(&vec![0; LEN]).await
            });
            Ok(())
        });
        let mut peer = listener.accept().unwrap();
        sim.run_for(SECOND);
        peer.write_all(b"progress report").unwrap();
        sim.run_for(SECOND);
        sim.with(uploader, |el, ()| el.shutdown(HOUR));
        assert_is_complete_or_reset(&Received::read_from(peer), LEN);
    });
}

#[test]
fn cancelled_send_file_resets() {
    run_in_simulation(|_| async {
        let file = tempfile::tempfile()?;
        file.set_len(4 * MIB as u64)?;
        let (mut client, mut server) = create_stream_pair().await?;
        assert!(timeout(SECOND, client.send_file(file, ..)).await.is_err());
        drop(client);

        let received = Received::read_from_stream(&mut server).await;
        let received_len = received.bytes.len();
        assert_eq!(received.error, Some(ErrorKind::ConnectionReset), "after {received_len} bytes");
        assert!(received_len < 4 * MIB, "the whole file was sent");
        Ok(())
    });
}

#[test]
fn reset_follows_bytes_that_were_written() {
    run_in_simulation(|_| async {
        let (mut client, mut server) = create_stream_pair().await?;
        let payload = generate_payload(4 * MIB);
        let mut written_len = 0;
        loop {
            let chunk = &payload[written_len..][..16 * KIB];
            match timeout(SECOND, AsyncWriteExt::write(&mut client, chunk)).await {
                Ok(result) => written_len += result?,
                Err(_) => break,
            }
        }
        drop(client);
        sleep(SECOND).await;
        let received = Received::read_from_stream(&mut server).await;
        received.assert_is(&payload[..written_len], Some(ErrorKind::ConnectionReset));
        Ok(())
    });
}

#[test]
fn cancelled_write_all_does_not_discard_previous_message() {
    run_in_simulation(|_| async {
        let (mut client, mut server) = create_stream_pair().await?;
        client.write_all(b"complete message\n").await?;
        assert!(poll_once(client.write_all(&vec![0; 4 * MIB])).await.is_none());
        drop(client);

        let received = Received::read_from_stream(&mut server).await;
        assert!(received.bytes.starts_with(b"complete message\n"), "the message was discarded");
        assert_eq!(received.error, Some(ErrorKind::ConnectionReset));
        Ok(())
    });
}

#[test]
fn write_all_that_is_cancelled_after_partial_write_resets() {
    const LEN: usize = 3 * MIB;
    run_in_simulation(|_| async {
        let (mut client, server) = create_stream_pair().await?;
        assert!(timeout(SECOND, client.write_all(&[0; LEN])).await.is_err());
        assert!(client.write_all(b"the next message").await.is_err());
        assert_eq!(read_to_end(server).await.unwrap_err().kind(), ErrorKind::ConnectionReset);

        let (mut client, server) = create_stream_pair().await?;
        let writer = spawn(async move { AsyncWriteExt::write_all(&mut client, &[0; LEN]).await });
        sleep(SECOND).await;
        writer.cancel();
        assert_eq!(read_to_end(server).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        Ok(())
    });
}

#[test]
fn dropping_stream_after_partial_or_pending_write_resets() {
    const LEN: usize = 3 * MIB;
    run_in_simulation(|_| async {
        for is_partial in [false, true] {
            let (mut client, server) = create_stream_pair().await?;
            if is_partial {
                assert!(client.write(&vec![0; LEN]).await? < LEN);
            } else {
                while poll_once(client.write(&[0; 10_000])).await.is_some() {}
            }
            drop(client);
            assert_eq!(read_to_end(server).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        }
        Ok(())
    });
}
