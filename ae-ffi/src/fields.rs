//! The leading fields of a loop, which C programs access through the struct in their `ae.h`.
//!
//! The layout is Redis 8's. The structs of Redis 7 and wrk are shorter, and match it up to
//! `timeEventNextId`. The library reads only `stop`, so no write to these fields can corrupt the
//! loop.

use std::cell::Cell;
use std::sync::atomic::AtomicI32;

use libc::{c_int, c_longlong};

/// A pointer-sized field that the C program may write. It is initially null.
type Word = Cell<usize>;

#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct PublicFields {
    pub(crate) maxfd: Cell<c_int>,
    pub(crate) setsize: Cell<c_int>,
    pub(crate) timeEventNextId: Cell<c_longlong>,
    /// Redis stores its event tables here.
    reserved1: [Word; 4],
    pub(crate) stop: AtomicI32,
    /// Redis stores its backend state, hooks and flags here.
    reserved2: [Word; 4],
    privdata: [Word; 2],
}
