//! Counts the heap usage of all threads, since a child process without a pidfd is watched by a separate thread.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

struct CountingAllocator(AtomicUsize);

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator(AtomicUsize::new(0));

// SAFETY: every call is forwarded to the system allocator unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), SeqCst);
        // SAFETY: the caller guarantees the preconditions, which `System` shares.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), SeqCst);
        // SAFETY: the caller guarantees the preconditions, which `System` shares.
        unsafe { System.dealloc(pointer, layout) }
    }
}

pub(crate) fn get_allocated_bytes() -> usize {
    ALLOCATOR.0.load(SeqCst)
}
