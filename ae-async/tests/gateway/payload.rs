//! The generated bodies of requests, responses and files.

use std::sync::LazyLock;

use ae_sim::Rng;

/// More than the socket buffers and hyper's buffers hold together.
pub(crate) const LARGE_LEN: usize = 2 << 20;

static RANDOM_BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; LARGE_LEN];
    Rng::with_seed(1).fill(&mut bytes);
    bytes
});

/// Returns `len` bytes whose content depends on `len`, so that no payload is a prefix of another.
pub(crate) fn get_payload(len: usize) -> &'static [u8] {
    &RANDOM_BYTES[LARGE_LEN - len..]
}
