//! The I/O traits of tokio.

use std::io::{IoSlice, Result};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use ae_net::ShutdownPolicy;
use ae_net::system::ReadBuffer;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

use super::halves::{as_read_half, as_write_half};
use crate::net::{ReadHalf, Stream, WriteHalf};

/// Libraries on these traits, such as hyper, keep a read pending while they process a request.
const SHUTDOWN_POLICY: ShutdownPolicy = ShutdownPolicy::FailAnsweredReads;

#[inline]
fn poll_read(
    half: &mut ReadHalf,
    cx: &mut Context<'_>,
    read_buf: &mut ReadBuf<'_>,
) -> Poll<Result<()>> {
    // SAFETY: a `ReadBuffer` never de-initialises a byte.
    let mut buffer = ReadBuffer::uninit(unsafe { read_buf.unfilled_mut() });
    let len = ready!(half.poll_read(cx, &mut buffer, SHUTDOWN_POLICY))?;
    // SAFETY: the read has initialised the first `len` unfilled bytes.
    unsafe { read_buf.assume_init(len) };
    read_buf.advance(len);
    Poll::Ready(Ok(()))
}

macro_rules! impl_read_traits {
    ($($Type:ty),*) => {$(
        impl AsyncRead for $Type {
            fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, read_buf: &mut ReadBuf<'_>) -> Poll<Result<()>> {
                poll_read(as_read_half(self), cx, read_buf)
            }
        }

        impl AsyncBufRead for $Type {
            fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<&[u8]>> {
                as_read_half(self).poll_fill_buf(cx, SHUTDOWN_POLICY)
            }

            fn consume(self: Pin<&mut Self>, len: usize) {
                as_read_half(self).consume(len);
            }
        }
    )*};
}
impl_read_traits!(Stream, ReadHalf);

macro_rules! impl_write_trait {
    ($($Type:ty),*) => {$(
        impl AsyncWrite for $Type {
            fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<Result<usize>> {
                as_write_half(self).poll_write(cx, &[IoSlice::new(bytes)])
            }

            fn poll_write_vectored(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                slices: &[IoSlice<'_>],
            ) -> Poll<Result<usize>> {
                as_write_half(self).poll_write(cx, slices)
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
                as_write_half(self).poll_flush(cx)
            }

            fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
                as_write_half(self).poll_shutdown(cx)
            }
        }
    )*};
}
impl_write_trait!(Stream, WriteHalf);
