//! The accounting and the slices of an output queue.

use bytes::Bytes;

use super::fixture::open_null_file;
use crate::connection::memory_usage::MemoryUsage;
use crate::connection::output::OutputQueue;

fn get_counts(queue: &OutputQueue) -> (u64, usize, u64, usize) {
    (queue.len(), queue.len_in_memory(), queue.reply_len(), queue.file_count())
}

#[test]
fn queue_counts_its_replies_and_files_as_it_advances() {
    let mut queue = OutputQueue::default();
    let usage = &mut MemoryUsage::default();
    for is_reply in [true, false, true] {
        queue.push(b"12", None, is_reply, usage).unwrap();
    }
    for _ in 0..2 {
        queue.push_file(open_null_file(), 0..10, false, usage);
    }
    queue.append_with(|bytes| bytes.push(0), usage);
    for (count, expected) in [(1, (26, 6, 3, 2)), (3, (23, 3, 2, 2)), (3, (20, 1, 0, 2))] {
        queue.advance(count, usage);
        assert_eq!(get_counts(&queue), expected);
    }
    queue.load_file_contents(Bytes::from_static(&[0; 9]), usage);
    assert_eq!(get_counts(&queue), (20, 10, 0, 1));
    queue.advance(19, usage);
    assert_eq!(get_counts(&queue), (1, 1, 0, 0));
    queue.advance(1, usage);
    assert_eq!(usage.total(), 0);
}

#[test]
fn write_has_at_most_1024_slices_and_no_empty_one() {
    let payload = Bytes::from_static(&[0; 1024]);
    let usage = &mut MemoryUsage::default();
    for has_separators in [false, true] {
        let mut queue = OutputQueue::default();
        for _ in 0..600 {
            if has_separators {
                queue.push(b"x", None, false, usage).unwrap();
            }
            queue.push(&payload, Some(&payload), false, usage).unwrap();
        }
        let mut slice_lens = Vec::new();
        queue.for_each_slice(|slice| slice_lens.push(slice.len()));
        assert!((500..=1024).contains(&slice_lens.len()), "{} slices", slice_lens.len());
        assert!(!slice_lens.contains(&0));
    }
}
