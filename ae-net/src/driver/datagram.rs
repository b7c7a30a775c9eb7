//! UDP sockets: a callback for each datagram, and a queue that is sent after the before-sleep hook.

use std::any::Any;
use std::io::{self, ErrorKind};
use std::mem;
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::{Context, Poll};

use ae_core::Mask;

use super::bind::bind_all;
use super::reactor::Reactor;
use super::state::Driver;
use super::udp_entry::{BoundSocket, Udp, UdpEntry, select_socket};
use super::wakers::WakerSet;
use crate::system::{Address, Datagrams, Options, Peer, Target};

impl Driver {
    /// `callback` is the `OnDatagram<S, B>` for the loop's types.
    pub(crate) fn bind_udp(
        &mut self,
        reactor: &mut dyn Reactor,
        requested: &Address,
        options: &Options,
        callback: Rc<dyn Any>,
    ) -> io::Result<Udp> {
        let bound =
            bind_all(&mut *self.sockets.system, requested, &|system, address| match address {
                Address::Tcp(address) => system.bind(*address, options),
                _ => Err(io::Error::new(ErrorKind::InvalidInput, "UDP needs a host and a port")),
            })?;
        let mut sockets = Vec::new();
        for (socket, address) in bound {
            if let Address::Tcp(address) = address {
                sockets.push(BoundSocket::new(socket, address));
            }
        }
        let send_wakers = WakerSet::default();
        let entry =
            UdpEntry { sockets, send_wakers, callback, is_changed: false, is_closing: false };
        let udp = Udp(self.udp.insert(entry));
        if let Err(error) = self.update_udp_interest(reactor, udp) {
            self.remove_udp(reactor, udp);
            return Err(error);
        }
        Ok(udp)
    }

    pub(crate) fn get_udp_addresses(&self, udp: Udp) -> Vec<SocketAddr> {
        let sockets = self.udp.get(udp.0).into_iter().flat_map(|entry| &entry.sockets);
        sockets.map(|bound| bound.address).collect()
    }

    pub(super) fn has_unsent_datagrams(&self) -> bool {
        self.udp.iter().any(|(_, entry)| entry.has_unsent())
    }

    #[inline]
    pub(crate) fn send_to(&mut self, udp: Udp, peer: Peer, bytes: &[u8]) -> bool {
        let Some(entry) = self.udp.get_mut(udp.0).filter(|entry| !entry.is_closing) else {
            return false;
        };
        match select_socket(&mut entry.sockets, peer) {
            Some(bound) if bound.has_capacity(bytes.len()) => bound.push(peer, bytes),
            _ => {
                self.counters.datagrams_dropped += 1;
                return false;
            }
        }
        if !entry.is_changed {
            self.mark_udp_changed(udp);
        }
        true
    }

    /// As [`Net::send_to`](crate::Net::send_to), but if the queue is full it drops nothing, returns `Pending`, and
    /// wakes `cx` once datagrams have left the queue or the socket has closed.
    ///
    /// ```
    /// use std::task::{Context, Poll, Waker};
    ///
    /// use ae_net::Net;
    ///
    /// let mut el = ae_core::EventLoop::<()>::unbounded()?;
    /// let udp = el.bind_udp("127.0.0.1:0", |_, _, _, _, _| {})?;
    /// let address = el.udp_addresses(udp)[0];
    /// let mut cx = Context::from_waker(Waker::noop());
    /// while el.driver().poll_send_to(udp, &mut cx, address.into(), &[0; 1000]) == Poll::Ready(true) {}
    /// assert_eq!(el.counters().datagrams_dropped, 0);
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn poll_send_to(
        &mut self,
        udp: Udp,
        cx: &mut Context<'_>,
        peer: Peer,
        bytes: &[u8],
    ) -> Poll<bool> {
        // A datagram that does not fit in an empty queue would wait forever.
        if let Some(entry) = self.udp.get_mut(udp.0)
            && !entry.is_closing
            && let Some(bound) = select_socket(&mut entry.sockets, peer)
            && !bound.has_capacity(bytes.len())
            && bound.has_unsent()
        {
            entry.send_wakers.register(cx.waker());
            return Poll::Pending;
        }
        Poll::Ready(self.send_to(udp, peer, bytes))
    }

    /// As [`Net::close_udp`](crate::Net::close_udp).
    pub fn close_udp(&mut self, udp: Udp) -> bool {
        self.mark_udp_changed(udp);
        let Some(entry) = self.udp.get_mut(udp.0) else { return false };
        let was_closing = mem::replace(&mut entry.is_closing, true);
        !was_closing
    }

    pub(super) fn mark_udp_changed(&mut self, udp: Udp) {
        if let Some(entry) = self.udp.get_mut(udp.0)
            && !entry.is_changed
        {
            entry.is_changed = true;
            self.changed_udp.push(udp);
        }
    }

    pub(super) fn flush_udp(&mut self, reactor: &mut dyn Reactor) {
        for index in 0..self.changed_udp.len() {
            let udp = self.changed_udp[index];
            let Some(entry) = self.udp.get_mut(udp.0) else { continue };
            entry.is_changed = false;
            for bound in &mut entry.sockets {
                if bound.send_queued(&mut *self.sockets.system, &mut self.counters) {
                    entry.send_wakers.move_to(&mut self.wakers);
                }
            }
            if entry.is_closing && !entry.has_unsent() {
                self.remove_udp(reactor, udp);
            } else {
                // The sockets are registered, so a failure is reported as readiness.
                _ = self.update_udp_interest(reactor, udp);
            }
        }
        self.changed_udp.clear();
    }

    fn update_udp_interest(&mut self, reactor: &mut dyn Reactor, udp: Udp) -> io::Result<()> {
        let Some(entry) = self.udp.get(udp.0) else { return Ok(()) };
        for bound in &entry.sockets {
            let mut interest = Mask::NONE;
            interest.set(Mask::READABLE, !entry.is_closing);
            // A flush leaves in the queue only what the socket did not accept.
            interest.set(Mask::WRITABLE, bound.has_unsent());
            self.sockets.set_interest(reactor, bound.socket, interest, Target::Udp(udp.0.slot))?;
        }
        Ok(())
    }

    fn remove_udp(&mut self, reactor: &mut dyn Reactor, udp: Udp) {
        let Some(mut entry) = self.udp.remove(udp.0) else { return };
        entry.send_wakers.move_to(&mut self.wakers);
        for bound in entry.sockets {
            self.sockets.close(reactor, bound.socket);
        }
    }

    /// Returns the callback of a socket that is not closing.
    #[inline]
    pub(super) fn get_udp_callback(&self, udp: Udp) -> Option<&Rc<dyn Any>> {
        self.udp.get(udp.0).filter(|entry| !entry.is_closing).map(|entry| &entry.callback)
    }

    /// Receives on one socket of `udp`, if it has one at `socket_index`. The list is in reverse order. The buffer
    /// is moved out, since a callback may run a nested iteration.
    pub(super) fn receive_datagrams(&mut self, udp: Udp, socket_index: usize) -> Option<Datagrams> {
        let entry = self.udp.get(udp.0).filter(|entry| !entry.is_closing)?;
        let socket = entry.sockets.get(socket_index)?.socket;
        let mut datagrams = mem::take(&mut self.datagrams);
        // An error concerns an earlier datagram, and leaves the socket usable.
        _ = self.sockets.system.receive_from(socket, &mut datagrams);
        self.counters.datagrams_received += datagrams.list.len() as u64;
        datagrams.list.reverse();
        Some(datagrams)
    }
}
