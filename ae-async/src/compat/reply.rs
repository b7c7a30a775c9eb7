//! Reports whether a response was sent completely, which hyper does not expose.

use std::fmt::{self, Display};
use std::io;
use std::mem::DropGuard;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use ae_net::Conn;
use hyper::body::{Body, Buf, Frame, SizeHint};
use hyper::header::CONTENT_LENGTH;
use hyper::{Method, Request, Response, Version};
use pin_project_lite::pin_project;

use crate::context::current;
use crate::context::interface::LoopHandle;

type OnComplete = Box<dyn FnOnce(io::Result<()>) + Send + Sync>;

/// Tracks one of hyper's responses until the kernel has accepted its body, or it is truncated.
///
/// An HTTP/1 response that it reports as truncated also resets its connection.
///
/// ```
/// use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
///
/// async fn echo(stream: ae_async::Stream) -> hyper::Result<()> {
///     let conn = stream.conn();
///     let respond = service_fn(|request: Request<Incoming>| async move {
///         let watch = ae_async::ReplyWatch::new(conn, &request);
///         let uri = request.uri().clone();
///         let response = Response::new(request.into_body());
///         std::io::Result::Ok(watch.follow(response, move |result| println!("{uri}: {result:?}")))
///     });
///     http1::Builder::new().serve_connection(stream, respond).await
/// }
/// ```
#[derive(Debug)]
pub struct ReplyWatch {
    loop_handle: Arc<LoopHandle>,
    conn: Conn,
    is_head: bool,
    /// HTTP/2 resets only the stream of a truncated response, and needs no connection reset.
    is_http1: bool,
}

impl ReplyWatch {
    /// Creates a watch for the response to `request`, which was received on `conn`.
    ///
    /// # Panics
    /// It is called outside a task.
    #[must_use]
    pub fn new<B>(conn: Conn, request: &Request<B>) -> Self {
        let loop_handle = current::expect_context(
            "`ReplyWatch::new`",
            current::with_loop(|el| Arc::clone(el.loop_handle())),
        );
        let is_http1 = request.version() < Version::HTTP_2;
        Self { loop_handle, conn, is_head: request.method() == Method::HEAD, is_http1 }
    }

    /// Wraps `response`, for returning it to hyper. `on_complete` is called exactly once, with an error if the response
    /// is truncated.
    #[doc(alias = "wrap_response")]
    pub fn follow<B: Body>(
        self,
        response: Response<B>,
        on_complete: impl FnOnce(io::Result<()>) + Send + Sync + 'static,
    ) -> Response<WatchedBody<B>> {
        let remaining_len = match response.status().as_u16() {
            100..200 | 204 | 304 => Some(0),
            _ if self.is_head || response.body().is_end_stream() => Some(0),
            _ => response.body().size_hint().exact().or_else(|| parse_content_length(&response)),
        };
        let guard = Arc::new(CompletionGuard {
            watch: self,
            error_message: OnceLock::new(),
            on_complete: Some(Box::new(on_complete)),
        });
        response.map(|body| WatchedBody { body, remaining_len, guard })
    }
}

fn parse_content_length<B>(response: &Response<B>) -> Option<u64> {
    response.headers().get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

/// A body shares it with the chunks that hyper holds, so it is dropped when hyper has released them all.
struct CompletionGuard {
    watch: ReplyWatch,
    error_message: OnceLock<String>,
    on_complete: Option<OnComplete>,
}

const TRUNCATED_MESSAGE: &str = "the response was truncated";

impl CompletionGuard {
    fn record_error(&self, error: impl Display) {
        self.error_message.get_or_init(|| error.to_string());
    }
}

impl Drop for CompletionGuard {
    fn drop(&mut self) {
        let Some(on_complete) = self.on_complete.take() else { return };
        let conn = self.watch.conn;
        let is_http1 = self.watch.is_http1;
        let error_message = self.error_message.take();
        let is_complete = error_message.is_none();

        // A drop guard, so that `on_complete` also runs if the connection is closed or the loop is dropped.
        let mut report = DropGuard::new(false, move |is_sent: bool| {
            if is_sent {
                on_complete(Ok(()));
            } else {
                let message = error_message.unwrap_or_else(|| TRUNCATED_MESSAGE.into());
                on_complete(Err(io::Error::other(message)));
            }
        });
        self.watch.loop_handle.run_or_post(move |el| {
            if is_complete {
                el.when_sent(conn, Box::new(move |is_sent| *report = is_sent));
            } else if is_http1 {
                el.driver().truncate(conn);
            }
        });
    }
}

pin_project! {
    /// The body of a response that a [`ReplyWatch`] tracks.
    pub struct WatchedBody<B> {
        #[pin]
        body: B,
        // hyper stops polling at a known length, and so may never observe the end of the body.
        remaining_len: Option<u64>,
        guard: Arc<CompletionGuard>,
    }

    impl<B> PinnedDrop for WatchedBody<B> {
        fn drop(this: Pin<&mut Self>) {
            if this.remaining_len != Some(0) {
                this.guard.record_error(TRUNCATED_MESSAGE);
            }
        }
    }
}

impl<B: Body<Error: Display>> Body for WatchedBody<B> {
    type Data = WatchedPiece<B::Data>;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Self::Data>, B::Error>>> {
        let mut this = self.project();
        let frame = ready!(this.body.as_mut().poll_frame(cx));
        let frame = match frame {
            Some(Ok(frame)) => frame,
            Some(Err(error)) => {
                this.guard.record_error(&error);
                return Poll::Ready(Some(Err(error)));
            }
            None => {
                this.remaining_len.get_or_insert(0);
                return Poll::Ready(None);
            }
        };

        if let Some(remaining_len) = this.remaining_len {
            if let Some(data) = frame.data_ref() {
                *remaining_len = remaining_len.saturating_sub(data.remaining() as u64);
            }
        } else if !frame.is_data() || this.body.is_end_stream() {
            // A body of unknown length is complete with its trailers or its last chunk.
            *this.remaining_len = Some(0);
        }

        let frame = frame.map_data(|data| WatchedPiece { data, guard: Arc::clone(this.guard) });
        Poll::Ready(Some(Ok(frame)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl<B> fmt::Debug for WatchedBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WatchedBody")
            .field("remaining_len", &self.remaining_len)
            .finish_non_exhaustive()
    }
}

/// A chunk of a [`WatchedBody`]. Its response is incomplete while the chunk is in hyper's buffer.
#[doc(alias = "WatchedChunk")]
pub struct WatchedPiece<D: Buf> {
    data: D,
    guard: Arc<CompletionGuard>,
}

impl<D: Buf> Buf for WatchedPiece<D> {
    fn remaining(&self) -> usize {
        self.data.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.data.chunk()
    }

    fn advance(&mut self, count: usize) {
        self.data.advance(count);
    }
}

impl<D: Buf> Drop for WatchedPiece<D> {
    fn drop(&mut self) {
        if self.data.has_remaining() {
            self.guard.record_error(TRUNCATED_MESSAGE);
        }
    }
}

impl<D: Buf> fmt::Debug for WatchedPiece<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WatchedPiece").field(&self.remaining()).finish()
    }
}
