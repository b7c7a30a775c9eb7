//! `send_file` of procfs and sysfs files, whose reported size is not the length of their contents.

use std::fs::{self, File};
use std::ops::RangeBounds;

use crate::support::*;

on_every_network!(
    procfs_file_is_sent_completely,
    sysfs_file_is_sent_completely,
    range_of_a_procfs_file_is_sent,
    range_of_a_sysfs_file_is_sent,
);

/// Its reported size is 0.
const PROCFS_PATH: &str = "/proc/version";
/// Its reported size is one page.
const SYSFS_PATH: &str = "/sys/class/net/lo/address";

fn assert_range_is_sent(path: &str, range: impl RangeBounds<u64> + Clone) {
    let contents = fs::read(path).unwrap();
    let start = range.start_bound().map(|&offset| offset as usize);
    let end = range.end_bound().map(|&offset| offset as usize);
    let expected = [b"<", &contents[(start, end)], b">"].concat();

    let send_and_compare = |fixture: &mut Fixture, conn: Conn, peer: &mut dyn Read| {
        fixture.el.send(conn, "<");
        let is_queued = fixture.el.send_file(conn, File::open(path).unwrap(), range.clone());
        assert!(is_queued, "send_file rejected {start:?} to {end:?} of {path}");
        fixture.el.send(conn, ">");
        fixture.el.close(conn);
        let received = fixture.read_to_end(peer);
        assert_eq!(String::from_utf8_lossy(&received), String::from_utf8_lossy(&expected));
    };
    for kind in ALL_KINDS {
        let mut fixture = Fixture::new();
        let (conn, mut peer) = fixture.open_connection(kind, &create_echo_service());
        send_and_compare(&mut fixture, conn, &mut peer);
    }

    #[cfg(feature = "tls")]
    {
        let mut fixture = Fixture::new();
        let (conn, mut peer) = fixture.open_tls(create_echo_service());
        send_and_compare(&mut fixture, conn, &mut peer);
    }
}

fn procfs_file_is_sent_completely() {
    assert_range_is_sent(PROCFS_PATH, ..);
}

fn sysfs_file_is_sent_completely() {
    assert_range_is_sent(SYSFS_PATH, ..);
}

fn range_of_a_procfs_file_is_sent() {
    assert_range_is_sent(PROCFS_PATH, 2..9);
    assert_range_is_sent(PROCFS_PATH, 2..);
}

fn range_of_a_sysfs_file_is_sent() {
    assert_range_is_sent(SYSFS_PATH, 2..9);
    assert_range_is_sent(SYSFS_PATH, 2..);
}
