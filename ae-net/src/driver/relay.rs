//! Relays two connections, so that the events of each are forwarded to the other.

use super::connection_table::Conn;
use super::state::Driver;
use crate::connection::{Connection, Event, Reason};

/// A sender pauses while its receiver has more than this unsent.
const RELAY_HIGH_WATERMARK: usize = 64 << 10;

impl Driver {
    /// As [`Net::relay`](crate::Net::relay).
    ///
    /// # Panics
    /// `a` or `b` is already relayed.
    #[track_caller]
    pub fn relay(&mut self, a: Conn, b: Conn) -> bool {
        for conn in [a, b] {
            match self.get_connection(conn) {
                Some(connection) if !connection.is_reported() => {
                    assert!(!connection.is_relayed(), "{conn:?} is relayed already");
                }
                _ => {
                    self.abort(a, Reason::Aborted);
                    self.abort(b, Reason::Aborted);
                    return false;
                }
            }
        }
        for (conn, partner) in [(a, b), (b, a)] {
            *self.relay_partners.get_or_default(conn.0.slot) = Some(partner);
            self.update(conn, Connection::begin_relay);
            if self.get_connection(conn).is_some_and(Connection::has_reported_eof) {
                self.update(partner, |connection, _| connection.close_write());
            }
        }
        true
    }

    /// Passes an event of a relayed connection to its partner. Returns it if the application is to see it too.
    #[inline(never)]
    pub(super) fn handle_relay_event(&mut self, conn: Conn, event: Event) -> Option<Event> {
        let Some(&Some(partner)) = self.relay_partners.get(conn.0.slot) else { return Some(event) };
        match event {
            Event::Input(mut input) => {
                self.send(partner, &input, None);
                input.consume(input.len());
                self.buffers.release_input(input);
                if self
                    .get_connection(partner)
                    .is_some_and(|partner| partner.unsent_len() > RELAY_HIGH_WATERMARK)
                {
                    self.update(conn, |connection, _| connection.pause());
                }
            }
            Event::Drained => {
                self.update(partner, |partner, _| partner.resume());
            }
            Event::Eof(_) => {
                self.update(partner, |partner, _| partner.close_write());
            }
            Event::Closed => {
                self.close_partner(conn, partner);
                return Some(event);
            }
            Event::Opened | Event::Sent(_) | Event::Shutdown => return Some(event),
        }
        None
    }

    fn close_partner(&mut self, conn: Conn, partner: Conn) {
        if self.get_connection(conn).is_some_and(|connection| !connection.close_reason().is_clean())
        {
            // After a timeout, this connection's own stream would otherwise end as if it were complete.
            self.abort(conn, Reason::Aborted);
            self.abort(partner, Reason::Aborted);
            return;
        }
        self.update(partner, |partner, buffers| {
            if partner.has_reported_eof() {
                // A close would put a peer that has only output left to receive under the close timeout.
                partner.close_write();
            } else {
                partner.close(buffers);
            }
        });
    }
}
