//! The application's callbacks, which name the loop's types.

use std::rc::Rc;
use std::{fmt, io};

use ae_core::{ApiBackend, EventLoop};

use super::config::ServiceConfig;
use super::connection_table::Conn;
use super::udp_entry::Udp;
use crate::connection::{Input, Reason};
use crate::system::Peer;

type OnEvent<S, B> = Rc<dyn Fn(&mut EventLoop<S, B>, &mut S, Conn)>;
type OnInput<S, B, R> = Rc<dyn Fn(&mut EventLoop<S, B>, &mut S, Conn, &Input<'_>) -> R>;
type OnClose<S, B> = Rc<dyn Fn(&mut EventLoop<S, B>, &mut S, Conn, Reason)>;
type OnSent<S, B> = Box<dyn FnOnce(&mut EventLoop<S, B>, &mut S, bool)>;
type OnError<S, B> = Rc<dyn Fn(&mut EventLoop<S, B>, &mut S, &io::Error)>;
pub(crate) type OnDatagram<S, B> = Box<dyn Fn(&mut EventLoop<S, B>, &mut S, Udp, &[u8], Peer)>;

/// Stored in a connection's data: the callbacks that wait for its output queue to be empty.
pub(crate) struct SentCallbacks<S, B: ApiBackend>(pub(crate) Vec<OnSent<S, B>>);

pub(crate) struct Callbacks<S, B: ApiBackend> {
    pub(crate) data: OnInput<S, B, usize>,
    pub(crate) open: Option<OnEvent<S, B>>,
    pub(crate) drained: Option<OnEvent<S, B>>,
    pub(crate) end: Option<OnInput<S, B, ()>>,
    pub(crate) shutdown: Option<OnEvent<S, B>>,
    pub(crate) close: Option<OnClose<S, B>>,
    pub(crate) accept_error: Option<OnError<S, B>>,
    /// A library has set the callbacks, and depends on them.
    pub(crate) is_sealed: bool,
}

impl<S: 'static, B: ApiBackend> Callbacks<S, B> {
    #[inline]
    pub(crate) fn from_config(config: &ServiceConfig) -> &Self {
        config
            .callbacks
            .downcast_ref()
            .expect("the service's types S and B match those of the loop")
    }

    pub(crate) fn new(data: OnInput<S, B, usize>) -> Self {
        Self {
            data,
            open: None,
            drained: None,
            end: None,
            shutdown: None,
            close: None,
            accept_error: None,
            is_sealed: false,
        }
    }
}

// Deriving would require `S` and `B` to be `Clone`.
impl<S, B: ApiBackend> Clone for Callbacks<S, B> {
    fn clone(&self) -> Self {
        Self {
            data: self.data.clone(),
            open: self.open.clone(),
            drained: self.drained.clone(),
            end: self.end.clone(),
            shutdown: self.shutdown.clone(),
            close: self.close.clone(),
            accept_error: self.accept_error.clone(),
            is_sealed: self.is_sealed,
        }
    }
}

/// For libraries: how ae-net reaches the executor that runs a loop's tasks. See
/// [`Net::set_executor`](crate::Net::set_executor).
pub struct Executor<S, B: ApiBackend> {
    /// Called before tasks are woken, so that their wakers need not post to the loop.
    pub schedule: fn(&mut EventLoop<S, B>),
    /// Polls the woken tasks now. It is called after a batch of reads, while their buffers are in the cache.
    pub run: fn(&mut EventLoop<S, B>, &mut S),
}

impl<S, B: ApiBackend> Default for Executor<S, B> {
    fn default() -> Self {
        Self { schedule: |_| {}, run: |_, _| {} }
    }
}

impl<S, B: ApiBackend> fmt::Debug for Executor<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executor").finish_non_exhaustive()
    }
}
