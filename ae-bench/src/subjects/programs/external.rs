//! Third-party servers, each configured for one thread and for throughput.

use std::fs;
use std::process::Command;

use anyhow::Result;

use crate::workloads::programs::{Environment, ServerKind};

pub(super) fn create_redis_command(
    server_kind: ServerKind,
    environment: &Environment,
) -> Result<Command> {
    let port = environment.address.port().to_string();
    let mut command = Command::new("redis-server");
    command.args(["--bind", "127.0.0.1", "--save", ""]);
    if server_kind == ServerKind::TlsKv {
        command.args(["--port", "0", "--tls-port", &port, "--tls-auth-clients", "no"]);
        command.args(["--tls-cert-file", "cert.pem", "--tls-key-file", "key.pem"]);
    } else {
        command.args(["--port", &port]);
    }
    Ok(command)
}

pub(super) fn create_haproxy_command(_: ServerKind, environment: &Environment) -> Result<Command> {
    let Environment { directory, address, upstream } = environment;
    let config = format!(
        "global\n nbthread 1\n maxconn 3000\n tune.pipesize 262144
        listen relay\n mode tcp\n bind {address}\n server only {upstream}\n option splice-response
        timeout connect 30s\n timeout client 600s\n timeout server 600s\n"
    );
    fs::write(directory.join("haproxy.conf"), config)?;

    let mut command = Command::new("haproxy");
    command.args(["-db", "-f", "haproxy.conf"]);
    Ok(command)
}
