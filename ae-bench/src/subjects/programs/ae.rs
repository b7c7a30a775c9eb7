//! The servers on ae. The key-value server, the proxy and the HTTP handler come from the examples.

#[path = "../../../../ae-net/examples/kv/main.rs"]
#[expect(dead_code, unexpected_cfgs, reason = "the benchmark replaces `main`")]
mod kv;
#[path = "../../../../ae-net/examples/proxy.rs"]
#[expect(dead_code, reason = "the benchmark replaces `main`")]
mod proxy;

use std::io;
use std::sync::Arc;

use ae_async::Hyper;
use ae_net::{Address, Net, Service, Workers};
use anyhow::{Result, anyhow};
use hyper::service::service_fn;
use hyper_util::server::conn::auto;

use super::file_reply::{FileReply, find_request_len};
use super::http;
use crate::subjects::net::{configure_batching, create_loop};
use crate::workloads::programs::{Environment, ServerKind};

pub(super) fn run_server<const IS_BATCHED: bool>(
    server_kind: ServerKind,
    environment: &Environment,
) -> Result<()> {
    let service = match server_kind {
        ServerKind::Echo => create_echo_service(),
        ServerKind::TlsEcho => create_echo_service().tls(environment.create_tls_server_config()?),
        ServerKind::Relay => proxy::proxy(Address::Tcp(environment.upstream)),
        ServerKind::File => create_file_service(environment)?,
        ServerKind::Http => ae_async::service(|_, stream| serve_http(stream)),
        ServerKind::Kv => return run_service(environment, &kv::service(), IS_BATCHED),
        ServerKind::TlsKv => {
            let service = kv::service().tls(environment.create_tls_server_config()?);
            return run_service(environment, &service, IS_BATCHED);
        }
        ServerKind::EchoOnWorkers => {
            let set_up_worker = |el: &mut _, _| {
                configure_batching(el, IS_BATCHED).map_err(io::Error::other)?;
                Ok(((), create_echo_service()))
            };
            return Ok(Workers::start(environment.address, 2, set_up_worker)?.join()?);
        }
    };
    run_service(environment, &service, IS_BATCHED)
}

async fn serve_http(stream: ae_async::Stream) -> Result<()> {
    let mut builder = auto::Builder::new(Hyper);
    builder.http1().timer(Hyper);
    let connection = builder.serve_connection(stream, service_fn(http::respond));
    connection.await.map_err(|error| anyhow!(error))
}

fn run_service<S: Default + 'static>(
    environment: &Environment,
    service: &Service<S>,
    is_batched: bool,
) -> Result<()> {
    let mut el = create_loop(is_batched)?;
    el.listen(environment.address, service)?;
    Ok(el.run(&mut S::default())?)
}

fn create_echo_service() -> Service {
    Service::new(|el, (), conn, input| {
        el.send(conn, input);
        input.len()
    })
}

fn create_file_service(environment: &Environment) -> Result<Service> {
    let FileReply { head, file, .. } = FileReply::open(environment)?;
    let file = Arc::new(file);
    Ok(Service::new(move |el, (), conn, input| {
        let Some(request_len) = find_request_len(input) else { return 0 };
        el.send(conn, &head);
        el.send_file(conn, Arc::clone(&file), ..);
        request_len
    }))
}
