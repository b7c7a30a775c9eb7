//! Makes AWS-LC, the default provider of rustls, take all of its entropy from `getentropy`.
//!
//! By default it mixes in `RDRAND` and CPU jitter, which no hook can see, and the length of an ECDSA signature
//! then differs between runs. It exports a function with which tests replace those sources. The symbol has the
//! version of aws-lc-sys as its prefix, so this refers weakly to that of each version, whether linked or not.

use std::arch::global_asm;
use std::ffi::{c_int, c_void};

/// `CTR_DRBG_ENTROPY_LEN`.
const SEED_LEN: usize = 48;

/// The versions 0.40.0 to 0.99.3.
const SYMBOL_COUNT: usize = 60 * 4;

type FillFn = unsafe extern "C" fn(source: *const c_void, seed: *mut c_void) -> c_int;

/// `struct entropy_source_methods`.
#[repr(C)]
struct EntropySourceMethods {
    initialize: extern "C" fn(source: *mut c_void) -> c_int,
    zeroize_thread: extern "C" fn(source: *mut c_void),
    free_thread: extern "C" fn(source: *mut c_void),
    get_seed: FillFn,
    get_extra_entropy: Option<FillFn>,
    get_prediction_resistance: Option<FillFn>,
    id: c_int,
}

static METHODS: EntropySourceMethods = EntropySourceMethods {
    initialize,
    zeroize_thread: release,
    free_thread: release,
    get_seed,
    get_extra_entropy: Some(get_seed),
    get_prediction_resistance: None,
    id: 0,
};

extern "C" fn initialize(_source: *mut c_void) -> c_int {
    1
}

extern "C" fn release(_source: *mut c_void) {}

unsafe extern "C" fn get_seed(_source: *const c_void, seed: *mut c_void) -> c_int {
    // SAFETY: AWS-LC passes a buffer of this length.
    c_int::from(unsafe { libc::getentropy(seed, SEED_LEN) } == 0)
}

global_asm!(
    ".macro ae_sim_weak_override minor, patch",
    ".weak aws_lc_0_\\minor\\()_\\patch\\()_override_entropy_source_method_FOR_TESTING",
    ".quad aws_lc_0_\\minor\\()_\\patch\\()_override_entropy_source_method_FOR_TESTING",
    ".endm",
    ".pushsection .data.rel.ro.ae_sim_aws_lc_overrides, \"aw\"",
    ".balign 8",
    ".globl ae_sim_aws_lc_overrides",
    ".hidden ae_sim_aws_lc_overrides",
    "ae_sim_aws_lc_overrides:",
    ".irp tens, 4, 5, 6, 7, 8, 9",
    ".irp ones, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9",
    ".irp patch, 0, 1, 2, 3",
    "ae_sim_weak_override \\tens\\ones, \\patch",
    ".endr",
    ".endr",
    ".endr",
    ".popsection",
    ".purgem ae_sim_weak_override",
);

type OverrideFn = unsafe extern "C" fn(methods: &'static EntropySourceMethods);

unsafe extern "C" {
    safe static ae_sim_aws_lc_overrides: [Option<OverrideFn>; SYMBOL_COUNT];
}

/// It affects the threads that first use AWS-LC afterwards. Outside a simulation they get the kernel's entropy.
pub(super) fn override_entropy_source() {
    for set_methods in ae_sim_aws_lc_overrides.iter().flatten() {
        // SAFETY: `METHODS` has the layout that the function expects, and is never freed.
        unsafe { set_methods(&METHODS) };
    }
}
