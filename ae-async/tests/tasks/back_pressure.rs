//! A stream buffers a bounded amount in each direction.

use futures_lite::AsyncWriteExt;

use crate::fixture::*;
use crate::support::*;

fn create_echo_service() -> Service {
    ae_async::service(|_, stream| async move {
        let (mut reader, mut writer) = stream.split();
        futures_lite::io::copy(&mut reader, &mut writer).await
    })
}

#[test]
fn echo_clients_that_read_late_stay_within_memory_budget() {
    let mut sim = Sim::new(0);
    sim.set_buffers(64 * KIB..=64 * KIB);
    let server = start_server(&mut sim, create_echo_service());
    sim.with(server, |el, ()| el.set_memory_budget(4 * MIB));
    let clients = sim.host("clients", |el| {
        for _ in 0..4 {
            el.spawn(|task| async move {
                let (reader, mut writer) = ae_async::connect("server:80").await?.split();
                spawn(async move { writer.write_all(&generate_payload(3 * MIB)).await });
                sleep(10 * SECOND).await;
                assert!(read_to_end(reader).await? == generate_payload(3 * MIB));
                task.with(|_, finished_count| *finished_count += 1);
                io::Result::Ok(())
            });
        }
        Ok(0)
    });
    sim.run_for(5 * SECOND);
    let counters = sim.with(server, |el, ()| el.counters());
    let closes: Vec<_> = counters.closes().filter(|&(_, count)| count > 0).collect();
    assert_eq!(closes, []);
    sim.run_until(clients, |&finished_count| finished_count == 4);
}

#[test]
fn stream_whose_write_is_blocked_reads_at_most_one_buffer_ahead() {
    ae_sim::check(SEED_COUNT, |sim| {
        let service =
            ae_async::service(
                |_, mut stream| async move { stream.write_all(&vec![0; 4 * MIB]).await },
            );
        let server = start_server(sim, service);
        run_on_host(sim, "client", |_| async {
            let mut stream = ae_async::connect("server:80").await?;
            spawn(async move {
                stream.write_all(&vec![0; 4 * MIB]).await.unwrap();
                pending::<()>().await;
            });
            sleep(10 * SECOND).await;
            Ok(())
        });
        let received_len = sim.with(server, |el, ()| el.counters().bytes_received);
        assert!(received_len <= 256 * KIB as u64, "{received_len} bytes were read ahead");
    });
}

#[test]
fn dropped_stream_stops_its_sender() {
    run_in_simulation(|_| async {
        let (mut client, mut server) = create_stream_pair().await?;
        spawn(async move { client.read_exact(&mut [0; KIB]).await });
        let chunk = vec![0; 64 * KIB];
        let mut written_len = 0;
        while timeout(HOUR, server.write_all(&chunk)).await?.is_ok() {
            written_len += chunk.len();
            assert!(written_len < 8 * MIB, "the dropped stream still receives its input");
        }
        Ok(())
    });
}

const OUTPUT_LIMIT: usize = 1000;
const PAYLOAD_LEN: usize = 100_000;

/// Writes a payload, and checks `unsent` after each write.
async fn write_within_output_limit<S: 'static>(task: Task<S>, mut stream: Stream) {
    let payload = generate_payload(PAYLOAD_LEN);
    let mut unwritten = &payload[..];
    while !unwritten.is_empty() {
        let written_len = stream.write(unwritten).await.unwrap();
        unwritten = &unwritten[written_len..];
        let unsent = task.with(|el, _| el.unsent(stream.conn()));
        assert!(unsent <= OUTPUT_LIMIT, "unsent = {unsent}, output_limit = {OUTPUT_LIMIT}");
    }
}

/// `start_writer` starts a host that writes the payload, and returns the peer of its stream.
fn assert_output_limit_makes_writes_wait(start_writer: fn(&mut Sim) -> ae_sim::Stream) {
    ae_sim::check(SEED_COUNT, |sim| {
        sim.set_buffers(4 * KIB..=16 * KIB);
        let peer = start_writer(sim);
        sim.run_for(SECOND);
        Received::read_from(peer).assert_is(&generate_payload(PAYLOAD_LEN), None);
    });
}

#[test]
fn output_limit_of_listen_with_applies_back_pressure() {
    assert_output_limit_makes_writes_wait(|sim| {
        sim.host("server", |el| {
            el.spawn(|task| async move {
                let settings = Settings::default().output_limit(OUTPUT_LIMIT);
                let listener = ae_async::listen_with(":80", settings).unwrap();
                write_within_output_limit(task, listener.accept().await.unwrap()).await;
            });
            Ok(())
        });
        sim.run_for(SECOND);
        sim.connect("server:80").unwrap()
    });
}

#[test]
fn output_limit_of_connect_with_applies_back_pressure() {
    assert_output_limit_makes_writes_wait(|sim| {
        let listener = sim.listen(":80").unwrap();
        sim.host("client", |el| {
            el.spawn(|task| async move {
                let settings = Settings::default().output_limit(OUTPUT_LIMIT);
                let stream = ae_async::connect_with("test:80", HOUR, settings).await.unwrap();
                write_within_output_limit(task, stream).await;
            });
            Ok(())
        });
        listener.accept().unwrap()
    });
}

#[test]
fn output_limit_of_service_applies_back_pressure() {
    assert_output_limit_makes_writes_wait(|sim| {
        start_server(sim, ae_async::service(write_within_output_limit).output_limit(OUTPUT_LIMIT));
        sim.connect("server:80").unwrap()
    });
}
