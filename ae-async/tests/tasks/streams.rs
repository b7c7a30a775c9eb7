//! Streams, on the simulated network unless they need a kernel.

use ae_testkit::{TestBackend, on_every_backend};

use crate::support::*;

on_every_backend!(
    large_full_duplex_transfer_completes_on_kernel_sockets,
    writes_in_one_iteration_are_coalesced
);

async fn echo_large_payload() -> io::Result<()> {
    let (client, server) = create_stream_pair().await?;
    let (mut server_reader, mut server_writer) = server.split();
    spawn(
        async move { futures_lite::io::copy(&mut server_reader, &mut server_writer).await.unwrap() },
    );
    let (reader, mut writer) = client.split();
    spawn(async move { writer.write_all(&generate_payload(3 << 20)).await.unwrap() });
    assert!(read_to_end(reader).await? == generate_payload(3 << 20));
    Ok(())
}

#[test]
fn large_full_duplex_transfer_completes_in_simulation() {
    run_in_simulation(|_| echo_large_payload());
}

fn large_full_duplex_transfer_completes_on_kernel_sockets() {
    let mut el = EventLoop::<(), TestBackend>::with_backend(1000).unwrap();
    el.block_on(&mut (), |_| echo_large_payload()).unwrap().unwrap();
}

fn writes_in_one_iteration_are_coalesced() {
    let mut el = EventLoop::<(), TestBackend>::with_backend(1000).unwrap();
    el.block_on(&mut (), |task| async move {
        let (mut client, mut server) = create_stream_pair().await.unwrap();
        for _ in 0..16 {
            client.write_all(b"x").await.unwrap();
        }
        assert_eq!(task.with(|el, _| el.unsent(client.conn())), 16);
        assert_eq!(server.read(&mut [0; 64]).await.unwrap(), 16);
    })
    .unwrap();
}

#[test]
fn read_line_and_read_exact_interleave_and_last_line_needs_no_newline() {
    run_in_simulation(|_| async {
        let (mut client, mut server) = create_stream_pair().await?;
        client.write_all(b"one\n\xff\nabcdetwo\nthree").await?;
        drop(client);
        assert_eq!(read_line(&mut server).await?, "one\n");
        assert_eq!(read_line(&mut server).await.unwrap_err().kind(), ErrorKind::InvalidData);
        let mut buffer = [0; 5];
        server.read_exact(&mut buffer[..2]).await?;
        assert_eq!(&buffer[..2], b"\xff\n");
        server.read_exact(&mut buffer).await?;
        assert_eq!((&buffer, &*read_line(&mut server).await?), (b"abcde", "two\n"));
        let error = server.read_exact(&mut [0; 6]).await.unwrap_err();
        assert_eq!(error.to_string(), "unexpected EOF after 5 of 6 bytes");
        assert_eq!(
            (read_line(&mut server).await?, read_line(&mut server).await?),
            ("three".into(), "".into())
        );
        Ok(())
    });
}

#[test]
fn cancelled_read_loses_no_input() {
    run_in_simulation(|_| async {
        let (mut client, mut server) = create_stream_pair().await?;
        client.write_all(b"ab").await?;
        assert!(timeout(SECOND, read_line(&mut server)).await.is_err());
        assert!(timeout(SECOND, server.read_exact(&mut [0; 3])).await.is_err());
        client.write_all(b"cd").await?;
        assert!(timeout(SECOND, read_line(&mut server)).await.is_err());
        let mut buffer = [0; 3];
        server.read_exact(&mut buffer).await?;
        client.write_all(b"e\n").await?;
        assert_eq!((&buffer, &*read_line(&mut server).await?), (b"abc", "de\n"));
        assert!(timeout(SECOND, server.read(&mut buffer)).await.is_err());
        client.write_all(b"f").await?;
        drop(client);
        sleep(HOUR).await;
        assert_eq!(read_to_end(server).await?, b"f");
        Ok(())
    });
}

#[test]
fn dropped_stream_delivers_its_output_and_closes() {
    run_in_simulation(|task| async move {
        let (mut client, server) = create_stream_pair().await?;
        client.write_all(&generate_payload(200_000)).await?;
        drop(client);
        sleep(SECOND).await;
        assert!(read_to_end(server).await? == generate_payload(200_000));
        sleep(SECOND).await;
        assert_eq!(task.with(|el, _| el.counters().open), 0);
        Ok(())
    });
}

#[test]
fn stalled_reader_applies_back_pressure_to_writer() {
    run_in_simulation(|task| async move {
        let (mut client, mut server) = create_stream_pair().await?;
        let conn = client.conn();
        let written_len = Rc::new(Cell::new(0));
        let shared_len = written_len.clone();
        let writer = spawn(async move {
            while shared_len.get() < 4 << 20 {
                client.write_all(&[7; 1024]).await.unwrap();
                shared_len.update(|len| len + 1024);
            }
        });
        server.read_exact(&mut [0]).await?;
        sleep(HOUR).await;
        assert!(written_len.get() < 2 << 20 && task.with(|el, _| el.unsent(conn)) <= 65 << 10);
        assert_eq!(read_to_end(server).await?.len() + 1, 4 << 20);
        Ok(writer.await?)
    });
}

#[test]
fn flush_waits_for_all_output_and_fails_after_reset() {
    run_in_simulation(|task| async move {
        let (mut client, mut server) = create_stream_pair().await?;
        let mut len = 0;
        while poll_once(client.flush()).await.is_some() {
            client.write_all(&[0; 10_000]).await?;
            len += 10_000;
        }
        server.read_exact(&mut vec![0; len]).await?;
        sleep(SECOND).await;
        // The completion of the cancelled flush must not complete this one.
        client.write_all(b"b").await?;
        client.flush().await?;
        assert_eq!(task.with(|el, _| el.unsent(client.conn())), 0);

        server.read_exact(&mut [0]).await?;
        let write_until_error = async {
            loop {
                client.write_all(&[0; 9999]).await?;
            }
        };
        let reset_later = async {
            sleep(SECOND).await;
            server.abort();
        };
        let (result, ()): (io::Result<()>, ()) = zip(write_until_error, reset_later).await;
        assert!(result.is_err() && client.flush().await.is_err());
        assert_eq!(read_line(&mut client).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        Ok(())
    });
}

#[test]
fn half_close_leaves_other_direction_open() {
    run_in_simulation(|_| async {
        let (mut client, mut server) = create_stream_pair().await?;
        client.write_all(b"question").await?;
        client.close_write().await?;
        assert_eq!(client.write_all(b"more").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        assert_eq!(read_to_end(&mut server).await?, b"question");
        sleep(HOUR).await;
        server.write_all(b"answer").await?;
        server.close_write().await?;
        assert_eq!(read_to_end(client).await?, b"answer");
        server.close_write().await
    });
}

#[test]
fn panic_resets_its_stream_and_earlier_output_is_readable() {
    run_in_simulation(|_| async {
        let (mut client, mut server) = create_stream_pair().await?;
        let task = spawn(async move {
            server.write_all(b"first\nhalf a").await.unwrap();
            sleep(SECOND).await;
            std::panic::resume_unwind(Box::new("injected panic"))
        });
        assert!(task.await.is_err());
        sleep(SECOND).await;
        assert_eq!(read_line(&mut client).await?, "first\n");
        for _ in 0..2 {
            let error = read_line(&mut client).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        }
        Ok(())
    });
}

#[test]
fn input_limit_idle_timeout_and_memory_budget_apply() {
    run_in_simulation(|task| async move {
        let (mut client, mut server) =
            create_stream_pair_with(Settings::default().input_limit(100)).await?;
        client.write_all(&[b'x'; 1000]).await?;
        let error = read_line(&mut server).await.unwrap_err();
        assert_eq!(error.to_string(), "a message is over the limit of 100 bytes");
        assert_eq!(error.kind(), ErrorKind::InvalidData);

        // Only the time in which a read is pending counts as idle.
        let (_client, mut server) =
            create_stream_pair_with(Settings::default().idle_timeout(SECOND)).await?;
        sleep(HOUR).await;
        let start = ae_async::now();
        assert_eq!(read_line(&mut server).await.unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!((ae_async::now() - start).as_secs(), 1);

        let (mut client, _server) = create_stream_pair().await?;
        task.with(|el, _| el.set_memory_budget(1000));
        let write_and_flush =
            async { client.write_all(&[0; 2000]).await.and(client.flush().await) };
        assert_eq!(write_and_flush.await.unwrap_err().kind(), ErrorKind::OutOfMemory);
        Ok(())
    });
}

#[test]
fn failed_connect_names_address_and_cancelled_one_closes_its_socket() {
    ae_sim::check(SEED_COUNT, |sim| {
        sim.host("crashed", |_| Ok(()));
        sim.crash("crashed");
        run_on_host(sim, "host", |task| async move {
            let refused_error = ae_async::connect("127.0.0.1:9").await.unwrap_err();
            assert_eq!(refused_error.kind(), ErrorKind::ConnectionRefused);
            assert!(refused_error.to_string().contains("127.0.0.1:9"), "{refused_error}");
            let dns_error = ae_async::connect("unknown:9").await.unwrap_err();
            assert!(dns_error.to_string().contains("look up unknown"), "{dns_error}");
            assert_eq!(dns_error.to_string().matches("connect to").count(), 0, "{dns_error}");
            let timeout_error = ae_async::connect("crashed:9").await.unwrap_err();
            assert!(
                timeout_error.kind() == ErrorKind::TimedOut
                    && timeout_error.to_string().contains("crashed:9")
            );

            assert!(timeout(SECOND, ae_async::connect("crashed:9")).await.is_err());
            sleep(MILLISECOND).await;
            assert_eq!(task.with(|el, _| el.counters().open), 0);
            Ok(())
        });
    });
}

#[test]
fn clients_wait_in_backlog_until_accept_is_called() {
    run_in_simulation(|task| async move {
        let listener = ae_async::listen("127.0.0.1:0")?;
        let mut clients = Vec::new();
        for _ in 0..200 {
            clients.push(ae_async::connect(listener.address()).await?);
        }
        sleep(SECOND).await;
        assert_eq!(task.with(|el, _| el.counters().open), 200 + 64);
        for _ in 0..150 {
            listener.accept().await?;
        }
        sleep(SECOND).await;
        drop(listener);
        let mut reset_count = 0;
        for client in clients {
            reset_count += usize::from(read_to_end(client).await.is_err());
        }
        sleep(SECOND).await;
        assert_eq!((reset_count, task.with(|el, _| el.counters().open)), (50, 0));
        Ok(())
    });
}

#[test]
fn stream_fails_outside_its_loop_and_still_delivers_its_output() {
    let mut el = EventLoop::unbounded().unwrap();
    let (mut client, server) = el
        .block_on(&mut (), |_| async {
            let (mut client, server) = create_stream_pair().await.unwrap();
            client.write_all(b"last message").await.unwrap();
            (client, server)
        })
        .unwrap();
    let other_thread = std::thread::spawn(move || {
        let error = futures_lite::future::block_on(client.read(&mut [0])).unwrap_err();
        assert!(error.to_string().contains("its ae event loop"));
        assert!(block_on(async move { client.write_all(b"?").await }).is_err());
    });
    other_thread.join().unwrap();
    assert_eq!(el.block_on(&mut (), |_| read_to_end(server)).unwrap().unwrap(), b"last message");
    assert!(ae_async::listen("127.0.0.1:0").is_err());
}

#[test]
fn service_runs_on_workers_and_panic_resets_one_connection() {
    let workers = ae_net::Workers::start("127.0.0.1:0", 1, |_: &mut EventLoop<u32>, _| {
        let counter = ae_async::service(|task, mut stream| async move {
            assert_eq!(read_line(&mut stream).await?, "count\n");
            let count = task.with(|_, count: &mut u32| {
                *count += 1;
                *count
            });
            stream.write_all(count.to_string().as_bytes()).await
        });
        Ok((0, counter))
    })
    .unwrap();
    let send_request = |request: &str| {
        let mut stream = std::net::TcpStream::connect(workers.address().to_string())?;
        stream.write_all(request.as_bytes())?;
        io::read_to_string(stream)
    };
    let replies = ["count\n", "panic\n", "count\n"]
        .map(|request| send_request(request).map_err(|error| error.kind()));
    assert_eq!(replies, [Ok("1".into()), Err(ErrorKind::ConnectionReset), Ok("2".into())]);
    workers.stop(SECOND).unwrap();

    let service: Service = ae_async::service(|_, _| async {});
    assert_panics("those of the library", || service.on_close(|_, _, _, _| {}));
}

#[test]
fn send_file_is_ordered_with_writes() {
    run_in_simulation(|_| async {
        let (mut client, server) = create_stream_pair().await?;
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
        let reader = spawn(read_to_end(server));
        client.write_all(b"<").await?;
        client.send_file(std::fs::File::open(path)?, 1..8).await?;
        client.write_all(b">").await?;
        client.close_write().await?;
        assert_eq!(reader.await??, b"<package>");
        Ok(())
    });
}

#[test]
fn tokio_traits_work_without_tokio_runtime() {
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
    run_in_simulation(|_| async {
        let (mut client, server) = create_stream_pair().await?;
        let (mut server_reader, mut server_writer) = server.split();
        spawn(async move { tokio::io::copy(&mut server_reader, &mut server_writer).await });
        let slices = [b"one\n", b"two\n"].map(|line| io::IoSlice::new(line));
        assert_eq!(client.write_vectored(&slices).await?, 8);
        client.shutdown().await?;
        let mut lines = client.lines();
        for expected in [Some("one"), Some("two"), None] {
            assert_eq!(lines.next_line().await?.as_deref(), expected);
        }
        Ok(())
    });
}

#[test]
fn tls_setting_verifies_certificate_and_transfers_data() {
    use rustls::crypto::aws_lc_rs::default_provider;
    use rustls::pki_types::PrivateKeyDer;
    use rustls::{ClientConfig, RootCertStore, ServerConfig};

    run_in_simulation(|task| async move {
        let certified = rcgen::generate_simple_self_signed(["host".into()]).unwrap();
        let key = PrivateKeyDer::Pkcs8(certified.signing_key.serialize_der().into());
        let server_config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certified.cert.der().clone()], key)
            .unwrap();

        let mut roots = RootCertStore::empty();
        roots.add(certified.cert.der().clone()).unwrap();
        let client_config = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        let client_settings = Settings::default().tls(client_config);

        let listener = ae_async::listen_with(":443", Settings::default().tls(server_config))?;
        let name_error = ae_async::connect_with("localhost:443", HOUR, client_settings.clone())
            .await
            .unwrap_err();
        assert!(name_error.to_string().contains("certificate"), "{name_error}");
        let mut stream = ae_async::connect_with("host:443", HOUR, client_settings).await?;
        assert!(task.with(|el, _| el.tls(stream.conn()).is_some()));
        spawn(async move {
            stream.write_all(&generate_payload(300_000)).await?;
            stream.close_write().await
        });
        assert!(read_to_end(listener.accept().await?).await? == generate_payload(300_000));
        Ok(())
    });
}

#[test]
fn stream_job_and_timeout_futures_are_send() {
    fn require_send<T: Send>(future: T) -> T {
        future
    }
    let line = block_on(require_send(async {
        let (mut client, mut server) = create_stream_pair().await?;
        client.write_all(b"\n").await?;
        ae_async::spawn_blocking(|| ()).await?;
        timeout(HOUR, read_line(&mut server)).await?
    }));
    assert_eq!(line.unwrap(), "\n");
}

#[test]
fn block_on_sends_its_last_write() {
    let mut el = create_loop();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let peer = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (socket, _) = listener.accept().unwrap();

    let (stream_sender, stream_receiver) = async_channel::unbounded();
    let service =
        ae_async::service(move |_, stream| std::future::ready(stream_sender.try_send(stream)));
    el.adopt(socket, &service).unwrap();
    let write = |_| async move { stream_receiver.recv().await.unwrap().write_all(b"last").await };
    el.block_on(&mut (), write).unwrap().unwrap();
    drop(el);
    assert_eq!(io::read_to_string(peer).unwrap(), "last");
}

#[test]
fn error_for_invalid_file_range_or_datagram_names_its_cause() {
    run_in_simulation(|_| async {
        let (mut client, _server) = create_stream_pair().await?;
        let error =
            client.send_file(std::fs::File::open("Cargo.toml")?, ..u64::MAX).await.unwrap_err();
        assert!(error.to_string().contains("is not within"), "{error}");

        let socket = ae_async::bind_udp("127.0.0.1:0")?;
        let error = socket.send_to(socket.address(), &[0; 70_000]).await.unwrap_err();
        assert_eq!(error.to_string(), "a datagram of 70000 bytes exceeds the UDP limit of 65507");
        let ipv6_address: std::net::SocketAddr = "[::1]:9".parse().unwrap();
        assert_eq!(
            socket.send_to(ipv6_address, b"").await.unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
        for _ in 0..200 {
            socket.send_to(socket.address(), &[0; 60_000]).await?;
        }
        Ok(())
    });
}
