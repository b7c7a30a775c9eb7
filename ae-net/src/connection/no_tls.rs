//! The TLS session type without the feature `tls`. It is uninhabited, so none of its methods can run.

use std::io;

use super::input::InputBuffer;
use super::output::OutputQueue;

#[derive(Debug)]
pub(crate) enum Tls {}

impl Tls {
    pub(super) fn is_handshaking(&self) -> bool {
        match *self {}
    }
    pub(super) fn decrypt(&mut self, _: &[u8], _: &mut InputBuffer) -> io::Result<bool> {
        match *self {}
    }
    pub(super) fn encrypt(&mut self, _: &OutputQueue) -> io::Result<usize> {
        match *self {}
    }
    pub(super) fn send_close_notify(&mut self) {
        match *self {}
    }
    pub(super) fn has_records(&self) -> bool {
        match *self {}
    }
    pub(super) fn take_records(&mut self, _: &mut Vec<u8>) {
        match *self {}
    }
}
