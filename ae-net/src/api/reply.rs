//! The guard of a deferred reply.

use std::fmt;
use std::sync::Arc;

use crate::driver::Conn;

/// Marks a connection as having a deferred reply, until it is dropped. See
/// [`Net::owe_reply`](crate::Net::owe_reply).
///
/// It is `Send`. Its drop takes effect after every callback that the same thread has already posted to the loop. If it
/// is dropped during a panic, the connection is reset.
#[must_use = "dropping it marks the reply as sent"]
#[doc(alias = "PendingReply")]
pub struct Reply {
    pub(super) conn: Conn,
    pub(super) complete: Arc<dyn Fn(Conn) + Send + Sync>,
}

impl Reply {
    /// Returns the connection that the reply is for.
    #[must_use]
    pub fn conn(&self) -> Conn {
        self.conn
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        (self.complete)(self.conn);
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reply").field(&self.conn).finish()
    }
}
