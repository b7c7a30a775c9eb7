//! Lets one implementation of a trait serve a stream and its half.

use std::pin::Pin;

use crate::net::{ReadHalf, Stream, WriteHalf};

/// A stream, or its half for one direction.
pub(super) trait AsHalf<Half> {
    fn as_half(&mut self) -> &mut Half;
}

impl<Half> AsHalf<Half> for Half {
    fn as_half(&mut self) -> &mut Half {
        self
    }
}

impl AsHalf<ReadHalf> for Stream {
    fn as_half(&mut self) -> &mut ReadHalf {
        &mut self.reader
    }
}

impl AsHalf<WriteHalf> for Stream {
    fn as_half(&mut self) -> &mut WriteHalf {
        &mut self.writer
    }
}

pub(super) fn as_read_half(stream: Pin<&mut (impl AsHalf<ReadHalf> + Unpin)>) -> &mut ReadHalf {
    stream.get_mut().as_half()
}

pub(super) fn as_write_half(stream: Pin<&mut (impl AsHalf<WriteHalf> + Unpin)>) -> &mut WriteHalf {
    stream.get_mut().as_half()
}
