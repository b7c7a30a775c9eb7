//! Received bytes are readable before any error.

use hyper::Response;
use hyper::service::service_fn;

use crate::fixture::*;
use crate::support::*;

async fn read_reply_after_failed_write_all() -> io::Result<()> {
    let (mut client, mut server) = create_stream_pair().await?;
    spawn(async move {
        server.read_exact(&mut [0; KIB]).await.unwrap();
        server.write_all(b"too large\n").await.unwrap();
        server.flush().await.unwrap();
        // The reset must not overtake the reply.
        sleep(50 * MILLISECOND).await;
        server.abort();
    });
    assert!(client.write_all(&vec![0; 64 * MIB]).await.is_err());
    assert_eq!(read_line(&mut client).await?, "too large\n");
    Ok(())
}

#[test]
fn reply_is_readable_after_failed_write_all_in_simulation() {
    run_in_simulation(|_| read_reply_after_failed_write_all());
}

#[test]
fn reply_is_readable_after_failed_write_all_on_kernel_sockets() {
    run_on_kernel(|_| read_reply_after_failed_write_all());
}

#[test]
fn input_is_readable_long_after_write_to_closed_peer() {
    ae_sim::check(SEED_COUNT, |sim| {
        let server = sim.host("server", |el| {
            let service = ae_async::service(|task, mut stream| async move {
                sleep(SECOND).await;
                // The peer's kernel responds to this with a reset.
                stream.write_all(b"greeting").await.unwrap();
                sleep(100 * SECOND).await;
                let received = Received::read_from_stream(&mut stream).await;
                task.with(|_, result| *result = Some(received));
            });
            el.listen(":80", &service)?;
            Ok(None)
        });
        let mut client = sim.connect("server:80").unwrap();
        client.write_all(b"request").unwrap();
        drop(client);
        sim.run_until(server, Option::is_some);
        let received = sim.with(server, |_, result| result.take().unwrap());
        assert_eq!(String::from_utf8_lossy(&received.bytes), "request");
    });
}

#[test]
fn input_is_readable_long_after_reset() {
    run_in_simulation(|_| async {
        let (mut client, mut server) = create_stream_pair().await?;
        client.write_all(b"request").await?;
        sleep(SECOND).await;
        client.abort();
        sleep(100 * SECOND).await;
        let received = Received::read_from_stream(&mut server).await;
        received.assert_is(b"request", Some(ErrorKind::ConnectionReset));
        Ok(())
    });
}

#[test]
fn partial_line_is_readable_after_read_line_fails_with_reset() {
    run_in_simulation(|_| async {
        let (mut client, mut server) = create_stream_pair().await?;
        spawn(async move {
            client.write_all(b"half a line").await.unwrap();
            sleep(SECOND).await;
            client.abort();
        });
        assert_eq!(read_line(&mut server).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        let received = Received::read_from_stream(&mut server).await;
        received.assert_is(b"half a line", Some(ErrorKind::ConnectionReset));
        Ok(())
    });
}

#[test]
fn input_and_fin_that_arrived_before_shutdown_are_readable() {
    ae_sim::check(SEED_COUNT, |sim| {
        let service = ae_async::service(|_, mut stream| async move {
            sleep(2 * SECOND).await;
            let request = read_to_end(&mut stream).await?;
            stream.write_all(&request).await
        });
        let server = start_server(sim, service);
        let mut client = sim.connect("server:80").unwrap();
        client.write_all(b"request").unwrap();
        client.close_write().unwrap();
        sim.run_for(SECOND);
        sim.with(server, |el, ()| el.shutdown(10 * SECOND));
        Received::read_from(client).assert_is(b"request", None);
    });
}

#[test]
fn hyper_on_tokio_io_answers_request_that_is_in_progress_at_shutdown() {
    ae_sim::check(SEED_COUNT, |sim| {
        let service = ae_async::service(|_, stream| {
            let handler = service_fn(|_| async {
                sleep(2 * SECOND).await;
                io::Result::Ok(Response::new("response body".to_owned()))
            });
            create_http1_builder().serve_connection(TokioIo(stream), handler)
        });
        let server = start_server(sim, service);
        let mut client = sim.connect("server:80").unwrap();
        client.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        sim.run_for(SECOND);
        sim.with(server, |el, ()| el.shutdown(10 * SECOND));

        let Received { bytes, error } = Received::read_from(client);
        assert!(bytes.ends_with(b"response body"), "got \"{}\", {error:?}", bytes.escape_ascii());
    });
}

#[test]
fn partial_line_is_readable_after_timeout_and_reset() {
    run_in_simulation(|_| async {
        let (mut client, mut server) = create_stream_pair().await?;
        client.write_all(b"half").await?;
        assert!(timeout(SECOND, read_line(&mut server)).await.is_err());
        client.abort();
        sleep(SECOND).await;
        let mut bytes = [0; 4];
        server.read_exact(&mut bytes).await?;
        assert_eq!(&bytes, b"half");
        assert_eq!(read_line(&mut server).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        Ok(())
    });
}
