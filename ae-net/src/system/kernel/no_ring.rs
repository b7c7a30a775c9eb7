//! A stub of `Ring`, for builds without the feature `uring` and for systems without io_uring.

use crate::system::requests::{ReadRequest, WriteRequest};

#[derive(Default)]
pub(super) struct Ring {}

impl Ring {
    pub(super) fn batch_size(&mut self) -> usize {
        1
    }

    pub(super) fn read_batch(&mut self, _: &mut [ReadRequest]) -> usize {
        0
    }

    pub(super) fn write_batch(&mut self, _: &mut [WriteRequest<'_>]) -> usize {
        0
    }
}
