//! `relay` between two streams.

use crate::support::*;

#[test]
fn relay_forwards_buffered_input_and_each_eof() {
    run_in_simulation(|_| async {
        let (mut client, mut inbound) = create_stream_pair().await?;
        let (outbound, mut server) = create_stream_pair().await?;
        client.write_all(b"route\nahead ").await?;
        assert_eq!(read_line(&mut inbound).await?, "route\n");
        let relay = spawn(ae_async::relay(inbound, outbound));
        client.write_all(b"later").await?;
        client.close_write().await?;
        assert_eq!(read_to_end(&mut server).await?, b"ahead later");
        spawn(async move { server.write_all(&generate_payload(500_000)).await.unwrap() });
        assert!(read_to_end(client).await? == generate_payload(500_000));
        relay.await?
    });
}

#[test]
fn relay_that_fails_or_is_cancelled_resets() {
    run_in_simulation(|_| async {
        let (client, inbound) = create_stream_pair().await?;
        let (outbound, server) = create_stream_pair().await?;
        client.abort();
        assert_eq!(
            ae_async::relay(inbound, outbound).await.unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
        assert_eq!(read_to_end(server).await.unwrap_err().kind(), ErrorKind::ConnectionReset);

        let (client, inbound) = create_stream_pair().await?;
        let (outbound, server) = create_stream_pair().await?;
        assert!(timeout(SECOND, ae_async::relay(inbound, outbound)).await.is_err());
        for stream in [client, server] {
            assert_eq!(read_to_end(stream).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        }
        Ok(())
    });
}
