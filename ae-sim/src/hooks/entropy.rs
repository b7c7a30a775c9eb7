//! Hooks for random bytes. A host's follow from the seed, and so do those of the thread on which `check` runs
//! a test, since std and other libraries seed their thread-local generators from whichever code requests it first.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::slice;

use fastrand::Rng;
use libc::{c_int, c_uint, c_void, size_t, ssize_t};

use crate::process::{lock, with_context};

thread_local! {
    /// The state of the generator for the test's own code.
    static TEST_STATE: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Makes the entropy of this thread follow from `seed`, also outside the hosts.
pub(crate) fn seed_test_thread(seed: u64) {
    TEST_STATE.set(Some(seed));
}

/// Returns `false` if the calling code is not simulated.
///
/// # Safety
/// `buffer` must be null, or valid for writes of `len` bytes.
pub(super) unsafe fn fill_simulated(buffer: *mut c_void, len: size_t) -> bool {
    if buffer.is_null() {
        return false;
    }
    // SAFETY: see above.
    let buffer = unsafe { slice::from_raw_parts_mut(buffer.cast::<MaybeUninit<u8>>(), len) };
    let mut fill = |rng: &mut Rng| buffer.fill_with(|| MaybeUninit::new(rng.u8(..)));
    if with_context(|context| fill(&mut lock(&context.process.entropy))).is_some() {
        return true;
    }
    let Some(state) = TEST_STATE.get() else { return false };
    let mut rng = Rng::with_seed(state);
    fill(&mut rng);
    TEST_STATE.set(Some(rng.get_seed()));
    true
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut c_void, len: size_t, flags: c_uint) -> ssize_t {
    declare_resolver!(
        get_original,
        getrandom,
        unsafe extern "C" fn(*mut c_void, size_t, c_uint) -> ssize_t
    );
    // SAFETY: the caller passes a valid buffer.
    unsafe {
        if fill_simulated(buffer, len) {
            len as ssize_t
        } else {
            get_original()(buffer, len, flags)
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getentropy(buffer: *mut c_void, len: size_t) -> c_int {
    declare_resolver!(get_original, getentropy, unsafe extern "C" fn(*mut c_void, size_t) -> c_int);
    // SAFETY: the caller passes a valid buffer.
    unsafe { if fill_simulated(buffer, len) { 0 } else { get_original()(buffer, len) } }
}
