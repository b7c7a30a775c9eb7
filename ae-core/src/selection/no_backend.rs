//! The placeholder for the default backend if no feature selects one.

use std::io;
use std::os::fd::RawFd;

use ae_backend::{Added, ApiBackend, FiredQueue, Mask, Wait};

/// No feature selects a backend, so this type is uninhabited.
#[derive(Debug)]
pub enum DefaultBackend {}

impl ApiBackend for DefaultBackend {
    const NAME: &'static str = "none";

    fn api_create(_: usize) -> io::Result<Self> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "enable ae-core's feature `native`"))
    }

    fn api_add_event(&mut self, _: RawFd, _: Mask, _: Mask) -> io::Result<Added> {
        match *self {}
    }

    fn api_del_event(&mut self, _: RawFd, _: Mask, _: Mask) -> io::Result<()> {
        match *self {}
    }

    fn api_poll(&mut self, _: Wait, _: &mut FiredQueue) -> io::Result<()> {
        match *self {}
    }
}
