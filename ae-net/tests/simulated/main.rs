//! Runs the examples in ae-sim, under faults that are sampled from the seed. `ci/soak --seeds` runs many more seeds.

mod kv;
mod proxy;

use std::sync::LazyLock;
use std::time::Duration;

use ae_core::EventLoop;
use ae_net::{Conn, Net};
use ae_sim::Rng;

const SEED_COUNT: u64 = 300;

const SECOND: Duration = Duration::from_secs(1);

/// Longer than every timeout of TCP and of the examples.
const MAX_CLEANUP_TIME: Duration = Duration::from_secs(3600);

/// Returns a length that is usually short, and occasionally exceeds any socket buffer.
fn sample_len(rng: &mut Rng) -> usize {
    if rng.u8(..30) == 0 { rng.usize(..1 << 20) } else { rng.usize(..4000) >> rng.u32(..12) }
}

/// Returns `len` bytes at `offset` of a fixed pseudorandom sequence.
fn get_payload(offset: usize, len: usize) -> &'static [u8] {
    static PAYLOAD: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut bytes = vec![0; 2 << 20];
        Rng::with_seed(1).fill(&mut bytes);
        bytes
    });
    &PAYLOAD[offset..][..len]
}

/// With a probability of 1 in 20, pauses reading on `conn` for up to 3 seconds.
fn pause_randomly<S: 'static>(el: &mut EventLoop<S>, conn: Conn, rng: &mut Rng) {
    if rng.u8(..20) == 0 {
        el.pause_reading(conn);
        let delay = Duration::from_millis(rng.u64(..3000));
        el.call_after(delay, move |el, _| el.resume_reading(conn));
    }
}
