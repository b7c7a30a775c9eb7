//! UDP sockets.

use crate::support::*;

#[test]
fn datagrams_arrive_intact_and_full_receive_queue_counts_drops() {
    run_in_simulation(|_| async {
        let sender = ae_async::bind_udp("127.0.0.1:0")?;
        let receiver = ae_async::bind_udp("127.0.0.1:0")?;
        assert!(timeout(SECOND, receiver.receive()).await.is_err());
        for len in [0, 65_507] {
            sender.send_to(receiver.address(), &generate_payload(len)).await?;
            let (bytes, from) = receiver.receive().await?;
            assert!(bytes == generate_payload(len) && from.address == sender.address());
        }
        for _ in 0..100 {
            sender.send_to(receiver.address(), &[0; 60_000]).await?;
            sleep(MILLISECOND).await;
        }
        let mut received_count = 0;
        while timeout(SECOND, receiver.receive()).await.is_ok() {
            received_count += 1;
        }
        assert_eq!((received_count, receiver.missed()), (70, 30));
        let address = receiver.address();
        drop(receiver);
        sleep(MILLISECOND).await;
        ae_async::bind_udp(address).map(drop)
    });
}

#[test]
fn receive_fails_immediately_outside_its_loop() {
    let mut el = create_loop();
    let socket = el.block_on(&mut (), |_| async { ae_async::bind_udp("127.0.0.1:0") }).unwrap();
    let receive = async { timeout(HOUR, socket.unwrap().receive()).await.unwrap() };
    assert!(block_on(receive).unwrap_err().to_string().contains("its ae event loop"));
}

#[test]
fn send_to_waits_for_capacity_without_timer_and_drops_nothing() {
    run_in_simulation(|task| async move {
        let socket = Rc::new(ae_async::bind_udp("127.0.0.1:0")?);
        let start_time = task.with(|el, _| el.now());
        // Each sender alone exceeds the 4 MiB queue.
        let senders = [Rc::clone(&socket), Rc::clone(&socket)].map(|socket| {
            spawn(async move {
                for _ in 0..100 {
                    socket.send_to(socket.address(), &[0; 60_000]).await?;
                }
                io::Result::Ok(())
            })
        });
        for sender in senders {
            sender.await??;
        }
        let elapsed = task.with(|el, _| el.now()) - start_time;
        sleep(SECOND).await;
        let counters = task.with(|el, _| el.counters());
        assert_eq!((counters.datagrams_sent, counters.datagrams_dropped), (200, 0));
        assert!(elapsed < MILLISECOND, "the senders waited {elapsed:?} of virtual time");
        Ok(())
    });
}
