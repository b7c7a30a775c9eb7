//! The workloads whose server is a separate process. A sample is the server's CPU time per request.

mod clients;
mod environment;
mod job;

pub(crate) use environment::{Environment, LARGE_FILE, SMALL_FILE, create_nginx_command};
pub(crate) use job::{Launcher, LoadGenerator, Program, ProgramJob, ServerKind, run_server};
