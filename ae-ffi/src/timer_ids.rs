//! Maps the timer ids of the C API, which count up from 0, to the core's ids.
//!
//! A hash table rehashes all its entries when it grows, which is a long pause for a million timers.
//! The map is therefore split into many small shards. Blocks of consecutive ids go to the same
//! shard, so that the shards do not all grow within the same few calls.

use ae_core::TimerId;
use nix::errno::Errno;
use rustc_hash::FxHashMap;

/// A prime, so that long-lived timers whose ids have a regular stride still spread over all shards.
const SHARD_COUNT: usize = 127;
const IDS_PER_BLOCK: usize = 64;

/// A shard shrinks when its capacity exceeds both `MAX_RETAINED_CAPACITY` and `SHRINK_FACTOR` times
/// its length.
const MAX_RETAINED_CAPACITY: usize = 256;
const SHRINK_FACTOR: usize = 32;

#[derive(Debug)]
pub(crate) struct TimerIds {
    next_id: i64,
    shards: [FxHashMap<i64, TimerId>; SHARD_COUNT],
}

impl TimerIds {
    pub(crate) fn new() -> Self {
        Self { next_id: 0, shards: std::array::from_fn(|_| FxHashMap::default()) }
    }

    /// Passes the next id to `create_timer`, and returns that id. If its shard cannot grow, fails with
    /// `ENOMEM` without calling `create_timer`.
    #[inline]
    pub(crate) fn insert_with(
        &mut self,
        create_timer: impl FnOnce(i64) -> TimerId,
    ) -> nix::Result<i64> {
        let id = self.next_id;
        let shard = self.get_shard_mut(id);
        shard.try_reserve(1).map_err(|_| Errno::ENOMEM)?;
        shard.insert(id, create_timer(id));
        self.next_id += 1;
        Ok(id)
    }

    #[inline]
    pub(crate) fn remove(&mut self, id: i64) -> Option<TimerId> {
        let shard = self.get_shard_mut(id);
        let timer = shard.remove(&id)?;
        if shard.capacity() > MAX_RETAINED_CAPACITY.max(shard.len() * SHRINK_FACTOR) {
            shard.shrink_to_fit();
        }
        Some(timer)
    }

    pub(crate) fn into_values(self) -> impl Iterator<Item = TimerId> {
        self.shards.into_iter().flat_map(FxHashMap::into_values)
    }

    fn get_shard_mut(&mut self, id: i64) -> &mut FxHashMap<i64, TimerId> {
        &mut self.shards[id as usize / IDS_PER_BLOCK % SHARD_COUNT]
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use ae_core::EventLoop;

    use super::*;

    fn create_timer_id() -> TimerId {
        EventLoop::<()>::new(0).unwrap().call_after(Duration::ZERO, |_, _| {})
    }

    #[test]
    fn strided_ids_spread_over_the_shards_and_are_removed_once() {
        let timer = create_timer_id();
        for stride in [1, 2, 10, 64, 100, 128] {
            let mut ids = TimerIds::new();
            let id_count = 10_000 * stride;
            for id in 0..id_count {
                assert_eq!(ids.insert_with(|_| timer), Ok(id));
                if id % stride != 0 {
                    assert!(ids.remove(id).is_some());
                }
            }
            assert!(ids.shards.iter().all(|shard| shard.len() <= 200), "stride = {stride}");

            for id in (0..id_count).step_by(stride as usize) {
                assert_eq!(ids.remove(id), Some(timer));
                assert_eq!(ids.remove(id), None);
            }
            assert_eq!(ids.into_values().count(), 0);
        }
    }

    #[test]
    fn shards_shrink_after_all_ids_are_removed() {
        let timer = create_timer_id();
        let mut ids = TimerIds::new();
        let inserted_ids: Vec<_> =
            (0..300_000).map(|_| ids.insert_with(|_| timer).unwrap()).collect();

        for id in inserted_ids {
            assert!(ids.remove(id).is_some());
        }
        assert!(ids.shards.iter().all(|shard| shard.capacity() <= MAX_RETAINED_CAPACITY));
    }
}
