//! Relays data between two streams.

use std::future::poll_fn;
use std::io;
use std::mem::DropGuard;

use ae_net::Reason;

use super::stream::Stream;

/// Forwards each stream's input to the other until both have reached EOF, as [`Net::relay`](ae_net::Net::relay) does.
/// Their buffered input is forwarded first.
///
/// ```no_run
/// ae_async::run(async {
///     let client = ae_async::listen("127.0.0.1:7380")?.accept().await?;
///     ae_async::relay(client, ae_async::connect("localhost:7379").await?).await
/// })?;
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// # Cancel safety
/// It is not cancel safe. Dropping the future, even before its first poll, resets both connections and discards their
/// queued output.
///
/// # Errors
/// Either stream has failed or timed out. Both are then reset.
#[doc(alias = "copy_bidirectional")]
pub fn relay(a: Stream, b: Stream) -> impl Future<Output = io::Result<()>> {
    // An abort has no effect on a stream that has closed.
    let mut streams = DropGuard::new((a, b), |(a, b)| {
        a.abort();
        b.abort();
    });
    async move {
        let (a, b) = &mut *streams;
        for reader in [&mut a.reader, &mut b.reader] {
            let chunk = reader.take_chunk();
            reader.loop_handle.with(|el| {
                if let Some(chunk) = chunk {
                    el.driver().return_input(reader.conn, chunk);
                }
            })?;
        }

        let loop_handle = &a.reader.loop_handle;
        loop_handle.with(|el| el.driver().relay(a.conn(), b.conn()))?;
        let mut failures = Vec::new();
        for conn in [a.conn(), b.conn()] {
            let reason = poll_fn(|cx| {
                loop_handle.poll_driver(cx, |driver, cx| driver.poll_closed(conn, cx))
            })
            .await?;
            if !reason.is_clean() {
                failures.push(reason);
            }
        }

        // The failure of one stream aborts the other, so `Aborted` is the cause only if there is no other reason.
        match failures.iter().min_by_key(|reason| matches!(***reason, Reason::Aborted)) {
            Some(cause) => Err(cause.to_io_error()),
            None => Ok(()),
        }
    }
}
