//! Each subject's servers, for the workloads that run one as a separate process.

mod ae;
mod external;
mod file_reply;
mod list;
mod raw;
mod tokio;

#[path = "../../../../ae-async/examples/http.rs"]
#[expect(dead_code, reason = "the benchmark replaces `main`")]
mod http;

pub(super) use list::register_programs;
