//! A graceful shutdown lets tasks complete their pending replies, and does not wait for idle tasks.

use ae_core::signal::SIGTERM;

use crate::support::*;

/// Forwards each line to the database after a second, and replies with the database's response.
async fn run_frontend() -> io::Result<()> {
    let sigterm = ae_async::watch_signal(SIGTERM)?;
    let listener = ae_async::listen(":80")?;
    spawn(async move {
        sigterm.raised().await?;
        ae_async::shutdown(HOUR)?;
        io::Result::Ok(())
    });

    while let Ok(mut stream) = listener.accept().await {
        spawn(async move {
            let mut db = ae_async::connect("db:7").await?;
            while let request @ [_, ..] = read_line(&mut stream).await?.as_bytes() {
                sleep(SECOND).await;
                db.write_all(request).await?;
                stream.write_all(read_line(&mut db).await?.as_bytes()).await?;
            }
            io::Result::Ok(())
        });
    }
    Ok(())
}

fn start_db(sim: &mut Sim) {
    sim.host("db", |el| {
        let echo = Service::new(|el, (), conn, input| {
            el.send(conn, input);
            input.len()
        });
        el.listen(":7", &echo).map(drop)
    });
}

#[test]
fn request_in_progress_completes_and_idle_streams_do_not_delay_shutdown() {
    ae_sim::check(SEED_COUNT, |sim| {
        start_db(sim);
        sim.host("frontend", |el| {
            el.spawn(|_| run_frontend());
            el.spawn(|_| async {
                let _pooled_stream = ae_async::connect("db:7").await;
                pending::<()>().await;
            });
            Ok(())
        });
        sim.run_for(SECOND);
        let mut busy_client = sim.connect("frontend:80").unwrap();
        let idle_client = sim.connect("frontend:80").unwrap();
        busy_client.write_all(b"request\n").unwrap();
        sim.run_for(SECOND / 2);
        sim.signal("frontend", SIGTERM);
        assert_eq!(io::read_to_string(idle_client).unwrap(), "");
        assert_eq!(io::read_to_string(busy_client).unwrap(), "request\n");
        sim.run_for(SECOND);
        assert!(!sim.is_running("frontend"));
    });
}

#[test]
fn task_that_sleeps_during_shutdown_keeps_its_outbound_stream() {
    ae_sim::check(SEED_COUNT, |sim| {
        start_db(sim);
        run_on_host(sim, "host", |task| async move {
            let mut stream = ae_async::connect("db:7").await?;
            ae_async::shutdown(HOUR)?;
            sleep(10 * SECOND).await;
            stream.write_all(b"last entry\n").await?;
            stream.flush().await?;
            assert_eq!(task.with(|el, _| el.counters().bytes_sent), 11);
            Ok(())
        });
    });
}

#[test]
fn waiting_tasks_are_notified_and_stream_can_keep_reading() {
    ae_sim::check(SEED_COUNT, |sim| {
        start_db(sim);
        run_on_host(sim, "host", |_| async {
            let listener = ae_async::listen(":80")?;
            let waiter = spawn(ae_async::wait_for_shutdown_start());
            let (mut client, mut server) = create_stream_pair().await?;
            let (default_client, mut default_server) = create_stream_pair().await?;
            client.keep_reading_during_shutdown();
            server.keep_reading_during_shutdown();

            let (accept_result, shutdown_result) =
                zip(listener.accept(), async { ae_async::shutdown(HOUR) }).await;
            shutdown_result?;
            assert_eq!(accept_result.unwrap_err().to_string(), "closed for shutdown");
            waiter.await?;
            ae_async::wait_for_shutdown_start().await;
            assert!(listener.accept().await.is_err());
            assert_eq!(
                read_line(&mut default_server).await.unwrap_err().to_string(),
                "closed for shutdown"
            );
            drop((default_client, default_server));

            let mut db = ae_async::connect("db:7").await?;
            for _ in 0..2 {
                sleep(SECOND).await;
                client.write_all(b"late\n").await?;
                db.write_all(read_line(&mut server).await?.as_bytes()).await?;
                assert_eq!(read_line(&mut db).await?, "late\n");
            }
            Ok(())
        });
    });
}

#[test]
fn run_delivers_output_of_its_tasks() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let peer = std::thread::spawn(move || {
        let mut bytes = Vec::new();
        listener.accept().unwrap().0.read_to_end(&mut bytes).map(|_| bytes)
    });
    ae_async::run(async move {
        let mut stream = ae_async::connect(address).await.unwrap();
        stream.write_all(&generate_payload(8 << 20)).await.unwrap();
        spawn(async move {
            let _open_stream = stream;
            pending::<()>().await;
        });
    });
    assert!(peer.join().unwrap().unwrap() == generate_payload(8 << 20));
}

#[test]
fn run_waits_for_shutdown_in_progress() {
    let reply = Rc::new(Cell::new(String::new()));
    let shared_reply = reply.clone();
    ae_async::run(async move {
        let (mut client, mut server) = create_stream_pair().await.unwrap();
        client.keep_reading_during_shutdown();
        spawn(async move {
            sleep(10 * MILLISECOND).await;
            server.write_all(b"pending\n").await
        });
        spawn(async move { shared_reply.set(read_line(&mut client).await.unwrap()) });
        ae_async::shutdown(HOUR).unwrap();
    });
    assert_eq!(reply.take(), "pending\n");
}

#[test]
fn stream_that_connects_during_shutdown_stays_open_when_all_others_have_closed() {
    ae_sim::check(SEED_COUNT, |sim| {
        start_db(sim);
        run_on_host(sim, "host", |_| async {
            ae_async::shutdown(HOUR)?;
            let mut db = ae_async::connect("db:7").await?;
            sleep(SECOND).await;
            db.write_all(b"goodbye\n").await?;
            assert_eq!(read_line(&mut db).await?, "goodbye\n");
            Ok(())
        });
    });
}

#[test]
fn upload_completes_during_shutdown() {
    ae_sim::check(SEED_COUNT, |sim| {
        let listener = sim.listen(":80").unwrap();
        sim.host("uploader", |el| {
            el.spawn(|_| async {
                let mut stream = ae_async::connect("test:80").await?;
                stream.write_all(b"one ").await?;
                ae_async::shutdown(HOUR)?;
                sleep(SECOND).await;
                stream.write_all(b"two").await
            });
            Ok(())
        });
        assert_eq!(io::read_to_string(listener.accept().unwrap()).unwrap(), "one two");
    });
}

#[test]
fn completed_shutdown_is_observed_only_in_same_block_on() {
    let mut el = create_loop();
    let wait_after_shutdown = async {
        ae_async::shutdown(HOUR).unwrap();
        sleep(SECOND).await;
        timeout(HOUR, ae_async::wait_for_shutdown_start()).await
    };
    assert!(el.block_on(&mut (), |_| wait_after_shutdown).unwrap().is_ok());

    let wait_again = |_| timeout(HOUR, ae_async::wait_for_shutdown_start());
    assert!(el.block_on(&mut (), wait_again).unwrap().is_err());
}
