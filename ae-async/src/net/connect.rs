//! Outbound streams.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use ae_net::{Address, Reason, Settings, ToAddress};

use super::stream::Stream;
use crate::context::{budget, current};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Connects to an IP address, a host name or a Unix socket path, as [`Net::connect`](ae_net::Net::connect) does, with
/// a timeout of 30 seconds.
///
/// # Cancel safety
/// Cancelling it closes the connection, whether or not the peer has accepted it. A later call starts a new attempt.
///
/// # Errors
/// `address` is malformed or does not resolve, the connection is refused or times out, or this is awaited outside a
/// task.
pub async fn connect(address: impl ToAddress) -> io::Result<Stream> {
    connect_with(address, CONNECT_TIMEOUT, Settings::default()).await
}

/// As [`connect`], with a `timeout`, and with `settings` for limits and options such as TLS.
///
/// # Cancel safety
/// Cancelling it closes the connection, even during the TLS handshake. A later call starts a new attempt.
///
/// # Errors
/// As [`connect`], or the TLS handshake fails.
pub async fn connect_with(
    address: impl ToAddress,
    timeout: Duration,
    settings: Settings,
) -> io::Result<Stream> {
    // A loop of connects that fail immediately must yield too.
    budget::cooperate(async {}).await;
    let address = address.to_address()?;
    let (loop_handle, conn) = current::open_resource(|el| el.connect(&address, timeout, settings))?;
    // The stream owns the connection before it is open, so that a cancellation closes it.
    let stream = Stream::new_outbound(loop_handle, conn);
    poll_fn(|cx| {
        stream.reader.loop_handle.poll_driver(cx, |driver, cx| driver.poll_open(conn, cx))
    })
    .await
    .map_err(|error| add_address(error, &address))?;
    Ok(stream)
}

fn add_address(source: io::Error, address: &Address) -> io::Error {
    let reason = source.get_ref().and_then(|inner| inner.downcast_ref::<Arc<Reason>>());
    match (address, reason.map(Arc::as_ref)) {
        // `source` already lists the failure of each resolved address.
        (Address::Name(..), Some(Reason::Error(_))) => source,
        _ => ae_core::Error::Os { action: format!("connect to {address}"), source }.into(),
    }
}
