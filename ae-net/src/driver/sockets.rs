//! A system, and the registrations of its sockets with the loop.

use std::io;

use ae_core::{FileId, Mask};

use super::reactor::Reactor;
use super::table::SideTable;
use crate::system::{Kernel, Socket, System, Target, Token, WatchedFd};

pub(super) struct Sockets {
    pub(super) system: Box<dyn System>,
    /// By socket number.
    files: SideTable<Option<FileId<WatchedFd>>>,
}

impl Default for Sockets {
    fn default() -> Self {
        Self { system: Box::new(Kernel::default()), files: SideTable::default() }
    }
}

impl Sockets {
    /// Sets the `interest` of `socket`. Its readiness is reported for `target`, which must not change between calls.
    pub(super) fn set_interest(
        &mut self,
        reactor: &mut dyn Reactor,
        socket: Socket,
        interest: Mask,
        target: Target,
    ) -> io::Result<()> {
        if let Some(&Some(file)) = self.files.get(socket.0) {
            return reactor.set_fd_interest(file, interest);
        }
        let Some(fd) = self.system.fd(socket) else {
            return self.system.set_interest(socket, interest, Token(target));
        };
        let file = reactor.register_fd(WatchedFd::new(fd), interest, Token(target))?;
        *self.files.get_or_default(socket.0) = Some(file);
        Ok(())
    }

    pub(super) fn close(&mut self, reactor: &mut dyn Reactor, socket: Socket) {
        if let Some(file) = self.files.take(socket.0) {
            reactor.unregister_fd(file);
        }
        self.system.close(socket);
    }
}
