//! Assigns the server programs to their subjects.

use super::{ae, external, raw, tokio};
use crate::subjects::subject::{Category, Subject};
use crate::workloads::programs::Launcher::{BuiltIn, External};
use crate::workloads::programs::ServerKind::{
    Echo, EchoOnWorkers, File, Http, Kv, Relay, TlsEcho, TlsKv,
};
use crate::workloads::programs::{Program, create_nginx_command};

/// Appends the external servers to `subjects`, and sets each subject's `program`.
pub(crate) fn register_programs(subjects: &mut Vec<Subject>) {
    for name in ["redis-server", "haproxy", "nginx"] {
        subjects.push(Subject::unsupported(name, Category::Peer, "a server, not a library"));
    }
    for subject in subjects {
        subject.program = find_program(subject.name);
    }
}

fn find_program(subject_name: &str) -> Option<Program> {
    let program = match subject_name {
        "ae-net" => Program {
            server_kinds: &[Echo, EchoOnWorkers, TlsEcho, Kv, TlsKv, Relay, File],
            launcher: BuiltIn(ae::run_server::<false>),
        },
        "ae-net-uring" => Program {
            server_kinds: &[Echo, EchoOnWorkers, TlsEcho, Kv, TlsKv, Relay, File, Http],
            launcher: BuiltIn(ae::run_server::<true>),
        },
        "ae-async" => Program { server_kinds: &[Http], launcher: BuiltIn(ae::run_server::<false>) },
        "raw" => Program { server_kinds: &[Echo], launcher: BuiltIn(raw::run_server) },
        "tokio" => Program {
            server_kinds: &[Echo, EchoOnWorkers, TlsEcho, Relay, File, Http],
            launcher: BuiltIn(tokio::run_server),
        },
        "redis-server" => Program {
            server_kinds: &[Kv, TlsKv],
            launcher: External(external::create_redis_command),
        },
        "haproxy" => {
            Program { server_kinds: &[Relay], launcher: External(external::create_haproxy_command) }
        }
        "nginx" => Program {
            server_kinds: &[File],
            launcher: External(|_, environment| create_nginx_command(environment)),
        },
        _ => return None,
    };
    Some(program)
}
