//! The minimal subset of HTTP that responds to every request with the same file.

use std::fs::File;

use anyhow::Result;

use crate::workloads::programs::{Environment, LARGE_FILE};

pub(super) struct FileReply {
    /// The status line and the headers.
    pub(super) head: String,
    pub(super) file: File,
    pub(super) file_len: usize,
}

impl FileReply {
    pub(super) fn open(environment: &Environment) -> Result<Self> {
        let file = File::open(environment.directory.join(LARGE_FILE))?;
        let file_len = usize::try_from(file.metadata()?.len())?;
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {file_len}\r\n\r\n");
        Ok(Self { head, file, file_len })
    }
}

/// Returns the length of the first request in `input`, or `None` if that request is incomplete.
pub(super) fn find_request_len(input: &[u8]) -> Option<usize> {
    memchr::memmem::find(input, b"\r\n\r\n").map(|offset| offset + 4)
}
