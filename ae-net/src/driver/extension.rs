//! Stores the driver as an extension of its loop.

use std::mem::DropGuard;

use ae_core::{ApiBackend, EventLoop};

use super::state::Driver;

/// It is empty while the driver calls the loop, during which no application code runs.
struct DriverSlot(Option<Box<Driver>>);

impl Default for DriverSlot {
    fn default() -> Self {
        Self(Some(Box::default()))
    }
}

#[inline(always)]
pub(crate) fn driver_mut<S, B: ApiBackend>(el: &mut EventLoop<S, B>) -> &mut Driver {
    el.extension::<DriverSlot>().0.as_mut().expect("the driver is not borrowed")
}

/// Returns `None` if the loop has not used ae-net yet.
#[inline]
pub(crate) fn get_driver<S, B: ApiBackend>(el: &EventLoop<S, B>) -> Option<&Driver> {
    el.get_extension::<DriverSlot>()?.0.as_deref()
}

/// Borrows the driver and its loop at once.
#[inline(always)]
pub(super) fn split_driver<S, B: ApiBackend, R>(
    el: &mut EventLoop<S, B>,
    body: impl FnOnce(&mut Driver, &mut EventLoop<S, B>) -> R,
) -> R {
    let driver = el.extension::<DriverSlot>().0.take().expect("the driver is not borrowed");
    let mut guard = DropGuard::new((el, driver), |(el, driver)| {
        el.extension::<DriverSlot>().0 = Some(driver);
    });
    let (el, driver) = &mut *guard;
    body(driver, el)
}
