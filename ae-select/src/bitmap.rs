//! A set of fds with the layout of `fd_set`, but of any length.

use std::os::fd::RawFd;

/// The element type of this system's `fd_set`.
#[cfg(any(target_vendor = "apple", target_os = "netbsd", target_os = "openbsd"))]
pub(crate) type Word = u32;
#[cfg(not(any(target_vendor = "apple", target_os = "netbsd", target_os = "openbsd")))]
pub(crate) type Word = libc::c_ulong;

const WORD_BITS: usize = Word::BITS as usize;

/// The last word is never zero, so the length is determined by the highest fd.
#[derive(Debug, Default)]
pub(crate) struct Bitmap(Vec<Word>);

/// Returns the word index and the bit mask of `fd`.
fn locate_bit(fd: RawFd) -> (usize, Word) {
    (fd as usize / WORD_BITS, 1 << (fd as usize % WORD_BITS))
}

impl Bitmap {
    pub(crate) fn contains(&self, fd: RawFd) -> bool {
        let (index, bit) = locate_bit(fd);
        self.0.get(index).is_some_and(|word| word & bit != 0)
    }

    pub(crate) fn set(&mut self, fd: RawFd, is_present: bool) {
        let (index, bit) = locate_bit(fd);
        if is_present {
            self.0.resize(self.0.len().max(index + 1), 0);
            self.0[index] |= bit;
        } else if let Some(word) = self.0.get_mut(index) {
            *word &= !bit;
            while self.0.pop_if(|word| *word == 0).is_some() {}
        }
    }

    /// Returns the highest fd plus one, or 0 if the set is empty.
    pub(crate) fn fd_bound(&self) -> usize {
        self.0.last().map_or(0, |last| self.0.len() * WORD_BITS - last.leading_zeros() as usize)
    }

    /// Copies this set to `destination`, with enough words for all fds below `fd_bound`.
    pub(crate) fn copy_to(&self, destination: &mut Vec<Word>, fd_bound: usize) {
        destination.clear();
        destination.extend_from_slice(&self.0);
        destination.resize(fd_bound.div_ceil(WORD_BITS), 0);
    }
}

/// Calls `visit` for each fd in either set, with whether it is in `first` and whether it is in `second`.
pub(crate) fn for_each_in_union(
    first: &[Word],
    second: &[Word],
    mut visit: impl FnMut(RawFd, bool, bool),
) {
    for (index, (first, second)) in first.iter().zip(second).enumerate() {
        let mut remaining_bits = first | second;
        while remaining_bits != 0 {
            let offset = remaining_bits.trailing_zeros();
            remaining_bits &= remaining_bits - 1;
            let fd = (index * WORD_BITS) as RawFd + offset as RawFd;
            visit(fd, (first >> offset) & 1 != 0, (second >> offset) & 1 != 0);
        }
    }
}
