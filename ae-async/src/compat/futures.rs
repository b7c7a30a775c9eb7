//! The I/O traits of futures-io.

use std::io::{IoSlice, Result};
use std::pin::Pin;
use std::task::{Context, Poll};

use ae_net::ShutdownPolicy;
use ae_net::system::ReadBuffer;
use futures_io::{AsyncBufRead, AsyncRead, AsyncWrite};

use super::halves::{as_read_half, as_write_half};
use crate::net::{ReadHalf, Stream, WriteHalf};

macro_rules! impl_read_traits {
    ($($Type:ty),*) => {$(
        impl AsyncRead for $Type {
            fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
                as_read_half(self).poll_read(cx, &mut ReadBuffer::new(buffer, 0), ShutdownPolicy::FailIdleReads)
            }
        }

        impl AsyncBufRead for $Type {
            fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<&[u8]>> {
                as_read_half(self).poll_fill_buf(cx, ShutdownPolicy::FailIdleReads)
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

            fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
                as_write_half(self).poll_flush(cx)
            }

            fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
                as_write_half(self).poll_shutdown(cx)
            }
        }
    )*};
}
impl_write_trait!(Stream, WriteHalf);
