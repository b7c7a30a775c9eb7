//! Shared code of the adapters for C libraries.
//!
//! The libraries are loaded at run time with local symbol scope, because libev also exports
//! libevent's symbols, and Redis's ae.c exports the same symbols as ae's C library.

use std::cell::RefCell;
use std::ffi::c_void;
use std::time::Duration;

pub(super) type Pointer = *mut c_void;

/// Declares a table of C functions, and `load_functions`, which fills it from a shared library.
macro_rules! c_functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)+) => {
        #[allow(non_snake_case, reason = "these are the C names")]
        pub(super) struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)+
        }

        fn load_functions(file_name: &str) -> Result<Functions, String> {
            // SAFETY: the library's initializers have no preconditions, its header declares these
            // signatures, and it is never unloaded.
            let load_library = || unsafe {
                let library = std::mem::ManuallyDrop::new(libloading::Library::new(file_name)?);
                Ok(Functions { $($name: *library.get(stringify!($name))?,)+ })
            };
            load_library().map_err(|_: libloading::Error| {
                format!("cannot load {file_name}; ci/bench-peers provides it")
            })
        }
    };
}
pub(super) use c_functions;

/// Contiguous storage for structs whose size is known only at run time, like an array in a C program.
pub(super) struct Arena {
    words: Vec<u64>,
    stride_in_words: usize,
}

impl Arena {
    pub(super) fn new(count: usize, element_size: usize) -> Self {
        let stride_in_words = element_size.div_ceil(size_of::<u64>());
        Self { words: vec![0; count * stride_in_words], stride_in_words }
    }

    pub(super) fn stride_in_bytes(&self) -> usize {
        self.stride_in_words * size_of::<u64>()
    }

    #[inline]
    pub(super) fn element_ptr(&mut self, index: usize) -> Pointer {
        debug_assert!(index * self.stride_in_words < self.words.len());
        self.words.as_mut_ptr().wrapping_add(index * self.stride_in_words).cast()
    }
}

/// State that C callbacks access through their user-data pointer.
pub(super) struct Context<T>(std::rc::Rc<RefCell<T>>);

impl<T> Context<T> {
    pub(super) fn new(value: T) -> Self {
        Self(RefCell::new(value).into())
    }

    #[inline]
    pub(super) fn as_ptr(&self) -> Pointer {
        self.0.as_ptr().cast()
    }

    #[inline]
    pub(super) fn with<R>(&self, callback: impl FnOnce(&mut T) -> R) -> R {
        callback(&mut self.0.borrow_mut())
    }
}

/// Converts `delay` for a library whose timers have millisecond resolution.
pub(super) fn round_up_to_millis(delay: Duration) -> u64 {
    delay.as_nanos().div_ceil(1_000_000) as u64
}
