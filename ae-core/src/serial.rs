//! Serial numbers for ids. Each is unique within the process, so a stale id never becomes valid again and
//! an id has no effect on another loop. Only simulated loops repeat serials, from one run to the next.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) type Serial = NonZeroU64;

/// The low bits are zero in every serial, so that a table can pack flags into the same word.
pub(crate) const RESERVED_BITS: u64 = 0b111;

const STEP: u64 = RESERVED_BITS + 1;

/// Serials are allocated in blocks, so that loops on different threads do not contend for a cache line.
const BLOCK_SIZE: u64 = STEP << 12;

static NEXT_BLOCK: AtomicU64 = AtomicU64::new(BLOCK_SIZE);

/// The start of the range for simulated loops. Each has 2^36 serials, at an offset given by its number.
const SIMULATED_BASE: u64 = 1 << 63;
const SIMULATED_BLOCK_SIZE: u64 = STEP << 36;

/// Allocates serials in increasing order.
#[derive(Debug, Default)]
pub(crate) struct SerialAllocator {
    next: u64,
}

impl SerialAllocator {
    /// Creates an allocator whose serials depend only on `loop_number`, so that a simulation is
    /// reproducible. Returns `None` if `loop_number` is 2^24 or more.
    pub(crate) fn new_simulated(loop_number: u32) -> Option<Self> {
        let offset = SIMULATED_BLOCK_SIZE.checked_mul(loop_number.into())?;
        Some(Self { next: SIMULATED_BASE.checked_add(offset)? })
    }

    #[inline]
    pub(crate) fn allocate(&mut self) -> Serial {
        if self.next.is_multiple_of(BLOCK_SIZE) && self.next < SIMULATED_BASE {
            self.next = NEXT_BLOCK.fetch_add(BLOCK_SIZE, Ordering::Relaxed);
        }

        let serial = self.next;
        self.next += STEP;
        Serial::new(serial).expect("a process allocates fewer than 2^60 serials")
    }

    /// Returns a value that is greater than every past serial and not greater than any future one.
    pub(crate) fn watermark(&self) -> u64 {
        self.next
    }
}
