//! `write_timeout` on streams.

use crate::fixture::*;
use crate::support::*;

const WRITE_TIMEOUT: Duration = Duration::from_secs(8);

#[test]
fn write_times_out_when_peer_sends_but_never_reads() {
    run_in_simulation(|_| async {
        let (mut client, server) =
            create_stream_pair_with(Settings::default().write_timeout(WRITE_TIMEOUT)).await?;
        spawn(async move {
            while client.write_all(b"request\n").await.is_ok() {
                sleep(200 * MILLISECOND).await;
            }
        });
        let (reader, mut writer) = server.split();
        spawn(read_to_end(reader));

        let start = ae_async::now();
        let result = timeout(3 * WRITE_TIMEOUT, writer.write_all(&vec![0; 4 * MIB])).await;
        assert_eq!(result.expect("the write to fail").unwrap_err().kind(), ErrorKind::TimedOut);
        // The peer makes progress for some milliseconds, until its receive buffer is full.
        let expected = WRITE_TIMEOUT..WRITE_TIMEOUT * 5 / 4 + SECOND / 4;
        let elapsed = ae_async::now() - start;
        assert!(expected.contains(&elapsed), "failed after {elapsed:?}");
        Ok(())
    });
}

#[test]
fn write_to_slow_reader_does_not_time_out() {
    ae_sim::check(SEED_COUNT, |sim| {
        sim.set_buffers(64 * KIB..=64 * KIB);
        let service = ae_async::service(|_, mut stream| async move {
            stream.write_all(&generate_payload(MIB)).await
        });
        start_server(sim, service.write_timeout(WRITE_TIMEOUT));
        let mut client = sim.connect("server:80").unwrap();
        let mut received = vec![0; MIB];
        for chunk in received.chunks_mut(64 * KIB) {
            sim.run_for(WRITE_TIMEOUT / 2);
            client.read_exact(chunk).unwrap();
        }
        assert!(received == generate_payload(MIB));
    });
}
