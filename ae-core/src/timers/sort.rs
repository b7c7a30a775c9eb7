//! Sorts the timers that are due in one iteration: by deadline, then by creation order.
//!
//! A comparison sort of random deadlines mispredicts half of its branches, which would dominate the cost
//! of a timer. A large batch is therefore distributed into buckets by key first.

use std::mem;

/// Up to this length, the standard library's sort is as fast as the bucket sort.
const SMALL_SORT_LEN: usize = 48;

/// More buckets would not stay in the L1 cache while they are filled.
const MAX_BUCKETS: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct DueTimer {
    pub(super) deadline: u64,
    /// The timer's serial and flags. Serials increase in creation order, so this breaks ties.
    pub(super) tag: u64,
    pub(super) slot: u32,
}

impl DueTimer {
    fn key(&self) -> u128 {
        (u128::from(self.deadline) << 64) | u128::from(self.tag)
    }
}

/// Sorts `timers`, earliest first. `scratch` is a reusable buffer.
pub(super) fn sort_timers(timers: &mut [DueTimer], scratch: &mut Vec<DueTimer>) {
    if timers.len() <= SMALL_SORT_LEN {
        timers.sort_unstable_by_key(DueTimer::key);
        return;
    }

    // Timers with equal timeouts form a few long sorted runs, which the stable sort merges in linear time.
    let mut descents = timers.windows(2).filter(|pair| pair[0].key() > pair[1].key());
    if descents.nth(timers.len() / SMALL_SORT_LEN).is_none() {
        timers.sort_by_key(DueTimer::key);
        return;
    }

    scratch.resize(scratch.len().max(timers.len()), DueTimer::default());
    bucket_sort(timers, &mut scratch[..timers.len()]);
}

/// The recursion is shallow, because each level divides the key range by at least `SMALL_SORT_LEN`.
fn bucket_sort(timers: &mut [DueTimer], scratch: &mut [DueTimer]) {
    let mut min_key = u128::MAX;
    let mut max_key = 0;
    for key in timers.iter().map(DueTimer::key) {
        min_key = min_key.min(key);
        max_key = max_key.max(key);
    }

    let bucket_count = timers.len().next_power_of_two().min(MAX_BUCKETS);
    let key_bits = (max_key - min_key).ilog2() + 1;
    let shift = key_bits.saturating_sub(bucket_count.ilog2());
    let get_bucket = |timer: &DueTimer| ((timer.key() - min_key) >> shift) as usize % MAX_BUCKETS;

    // Each entry holds its bucket's length, then its start offset, and finally its end offset.
    let mut offsets = [0u32; MAX_BUCKETS];
    for timer in timers.iter() {
        offsets[get_bucket(timer)] += 1;
    }

    let mut prefix_sum = 0;
    for offset in &mut offsets[..bucket_count] {
        let bucket_len = mem::replace(offset, prefix_sum);
        prefix_sum += bucket_len;
    }

    for timer in timers.iter() {
        let offset = &mut offsets[get_bucket(timer)];
        scratch[*offset as usize] = *timer;
        *offset += 1;
    }

    let mut start = 0;
    for end in offsets[..bucket_count].iter().map(|&end| end as usize) {
        if end - start > SMALL_SORT_LEN {
            bucket_sort(&mut scratch[start..end], &mut timers[start..end]);
        }
        start = end;
    }

    // Copy back with an insertion sort. An entry moves only within its bucket, which is small or sorted.
    for (mut index, timer) in scratch.iter().enumerate() {
        while index > 0 && timers[index - 1].key() > timer.key() {
            timers[index] = timers[index - 1];
            index -= 1;
        }
        timers[index] = *timer;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash_index(index: u64) -> u64 {
        index
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .rotate_left(23)
            .wrapping_mul(0x2545_f491_4f6c_dd1d)
    }

    #[test]
    fn sort_matches_standard_sort_for_every_key_distribution() {
        // Each function maps an index to a deadline and a tag.
        let distributions: [fn(u64) -> (u64, u64); 7] = [
            |index| (hash_index(index), index),
            |index| (hash_index(index) % 100, index),
            |index| (7, hash_index(index)),
            |index| (7, index.wrapping_sub(40)),
            |index| (u64::MAX - index, index),
            |index| (hash_index(index) % 5000 + (index % 2) * (1 << 60), index),
            |index| (1 << (hash_index(index) % 64), hash_index(index)),
        ];

        let mut scratch = Vec::new();
        for generate_key in distributions {
            for len in [0, 1, 48, 49, 60_000, 700] {
                let create_timer = |slot| {
                    let (deadline, tag) = generate_key(u64::from(slot));
                    DueTimer { deadline, tag, slot }
                };
                let mut timers: Vec<_> = (0..len).map(create_timer).collect();
                let mut expected = timers.clone();
                expected.sort_by_key(|timer| (timer.deadline, timer.tag));

                sort_timers(&mut timers, &mut scratch);
                assert!(timers == expected);
            }
        }
    }
}
