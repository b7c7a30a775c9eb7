//! Once `send_file` has completed, changes to a writable file do not reach the peer.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::fixture::*;
use crate::support::*;

/// It fits in the socket buffers, so the peer reads nothing until the file has changed.
const FILE_LEN: usize = 16 * KIB;

fn assert_peer_gets_original_bytes(change_file: fn(&File) -> io::Result<()>) {
    run_on_kernel(move |_| async move {
        let file = Arc::new(tempfile::tempfile()?);
        file.write_all_at(&generate_payload(FILE_LEN), 0)?;
        let (listener, address) = bind_loopback();
        let mut stream = ae_async::connect(address).await?;
        stream.send_file(file.clone(), ..).await?;
        change_file(&file)?;
        stream.close_write().await?;

        let (peer, _) = listener.accept()?;
        let received = ae_async::spawn_blocking(|| Received::read_from(peer)).await.unwrap();
        received.assert_is(&generate_payload(FILE_LEN), None);
        Ok(())
    });
}

#[test]
fn overwriting_sent_file_does_not_change_received_bytes() {
    assert_peer_gets_original_bytes(|file| file.write_all_at(&[b'x'; FILE_LEN], 0));
}

#[test]
fn truncating_sent_file_does_not_change_received_bytes() {
    // Within a page, so that the kernel zeroes the remainder of that page.
    assert_peer_gets_original_bytes(|file| file.set_len(10));
}
