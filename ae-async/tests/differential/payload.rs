//! The bytes of each direction. Every transfer continues at its direction's offset, so a receiver
//! must hold a prefix of these, and any loss, repetition or reordering shows as a mismatch.

use std::sync::LazyLock;

/// An offset that no transfer reaches while its receiver is stalled: Linux's default limit for a
/// send buffer is 4 MiB.
pub(crate) const UNREACHABLE_OFFSET: usize = 16 << 20;

/// What the program writes.
pub(crate) static OUTPUT: LazyLock<Vec<u8>> = LazyLock::new(|| generate_lines(1));

/// What the peer writes.
pub(crate) static INPUT: LazyLock<Vec<u8>> = LazyLock::new(|| generate_lines(2));

/// Returns the offset after the first newline of `INPUT` at or after `offset`.
pub(crate) fn find_line_end(offset: usize) -> usize {
    offset + INPUT[offset..].iter().position(|&byte| byte == b'\n').unwrap() + 1
}

fn generate_lines(seed: u64) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut block = Vec::new();
    while block.len() < 1 << 20 {
        // A few lines are longer than any read buffer.
        let max_len = if rng.u32(..1000) == 0 { 100_000 } else { 80 };
        for _ in 0..rng.usize(..max_len) {
            block.push(rng.u8(b' '..=b'~'));
        }
        block.push(b'\n');
    }
    block.repeat(UNREACHABLE_OFFSET.div_ceil(block.len()))
}
