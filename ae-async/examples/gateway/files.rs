//! Serves static files. They are opened and read in blocking jobs, so that a slow disk does not stall the loop.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use ae_async::spawn_blocking;
use ae_net::Bytes;
use futures_util::stream::try_unfold;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE};
use hyper::{Response, StatusCode};
use percent_encoding::percent_decode_str;

use super::BoxError;
use super::response::{Body, create_empty_response};

const CHUNK_LEN: u64 = 64 << 10;

/// An open file, with its metadata at the start of the response.
struct ServedFile {
    file: File,
    len: u64,
    modified_time: SystemTime,
}

impl ServedFile {
    fn new(file: File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self { file, len: metadata.len(), modified_time: metadata.modified()? })
    }

    /// Reads the chunk at `offset`, which is empty at EOF. Fails if the file has been modified or truncated.
    fn read_chunk(&self, offset: u64) -> Result<Bytes, BoxError> {
        let chunk_len = CHUNK_LEN.min(self.len - offset);
        let mut chunk = vec![0; chunk_len as usize];
        self.file.read_exact_at(&mut chunk, offset)?;
        if self.file.metadata()?.modified()? != self.modified_time {
            return Err("the file has changed".into());
        }
        Ok(chunk.into())
    }
}

/// Responds with the file at `encoded_path`, which is percent-encoded and relative to `root`.
pub(super) async fn serve_file(
    root: PathBuf,
    encoded_path: &str,
) -> Result<Response<Body>, BoxError> {
    let relative_path = percent_decode_str(encoded_path).decode_utf8_lossy().into_owned();
    let content_type = mime_guess::from_path(&relative_path).first_or_octet_stream();

    let Some(file) = spawn_blocking(move || open_file(&root, &relative_path)).await?? else {
        return Ok(create_empty_response(StatusCode::NOT_FOUND));
    };
    let file = ServedFile::new(file)?;

    let response = Response::builder()
        .header(CONTENT_LENGTH, file.len)
        .header(CONTENT_TYPE, content_type.as_ref())
        .body(create_file_body(file))?;
    Ok(response)
}

/// Returns `None` unless `relative_path` resolves to a regular file under `root`.
fn open_file(root: &Path, relative_path: &str) -> io::Result<Option<File>> {
    let Ok(path) = root.join(relative_path).canonicalize() else { return Ok(None) };
    // A `..` or a symbolic link may lead out of `root`, and opening a FIFO would block.
    if !path.starts_with(root) || !path.is_file() {
        return Ok(None);
    }
    File::open(path).map(Some)
}

/// Each chunk is read only when hyper polls for it, so a slow client causes back-pressure.
fn create_file_body(file: ServedFile) -> Body {
    let file = Arc::new(file);
    let frames = try_unfold(0, move |offset| {
        let file = Arc::clone(&file);
        async move {
            let chunk = spawn_blocking(move || file.read_chunk(offset)).await??;
            if chunk.is_empty() {
                return Ok(None);
            }
            let next_offset = offset + chunk.len() as u64;
            Ok(Some((Frame::data(chunk), next_offset)))
        }
    });
    StreamBody::new(frames).boxed_unsync()
}
