//! TCP, Unix and TLS streams, listeners and UDP sockets.

// Each module imports only from those before it.
#[cfg(feature = "hyper")]
pub(crate) mod hyper_role;
mod read;
mod write;

mod stream;

mod connect;
mod listener;
mod relay;
mod shutdown;
mod udp;

pub use connect::{connect, connect_with};
pub use listener::{Listener, listen, listen_with, service};
pub use read::ReadHalf;
pub use relay::relay;
pub use shutdown::{shutdown, wait_for_shutdown_start, with_shutdown_hook};
pub use stream::Stream;
pub use udp::{UdpSocket, bind_udp};
pub use write::WriteHalf;
