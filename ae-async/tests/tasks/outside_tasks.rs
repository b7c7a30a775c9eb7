//! Calls from outside the task context do not panic the loop or its connections.

use ae_async::Hyper;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response};

use crate::fixture::*;
use crate::support::*;

/// With keep-alive, hyper reads its timer's clock whenever a body yields data.
#[test]
fn http2_body_with_keep_alive_can_be_read_on_another_thread() {
    run_on_kernel(|_| async {
        let (client, server) = create_stream_pair().await?;
        let handler = service_fn(|request: Request<Incoming>| async {
            let read_body = || futures_lite::future::block_on(request.collect());
            let body = ae_async::spawn_blocking(read_body).await.map_err(io::Error::other)?;
            io::Result::Ok(Response::new(body.unwrap()))
        });
        let mut builder = hyper::server::conn::http2::Builder::new(Hyper);
        builder.timer(Hyper).keep_alive_interval(HOUR);
        spawn(builder.serve_connection(server, handler));

        let handshake = hyper::client::conn::http2::handshake(Hyper, client);
        let (mut sender, connection) = handshake.await.unwrap();
        spawn(connection);
        for _ in 0..2 {
            let request = Request::post("http://server/").body("request body".to_owned()).unwrap();
            let response = sender.send_request(request).await.unwrap();
            assert_eq!(response.collect().await.unwrap().to_bytes(), "request body");
        }
        Ok(())
    });
}

#[test]
fn keep_reading_during_shutdown_inside_with_on_reset_stream_leaves_loop_running() {
    run_in_simulation(|task| async move {
        let (client, mut server) = create_stream_pair().await?;
        client.abort();
        assert_eq!(read_line(&mut server).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        task.with(|_, _| server.keep_reading_during_shutdown());
        drop(server);
        sleep(SECOND).await;
        assert_eq!(task.with(|el, _| el.counters().open), 0);
        Ok(())
    });
}
