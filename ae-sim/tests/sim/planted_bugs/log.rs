//! A server appends records to a log, and replies with their count. That count must never decrease.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::{assert_is_found, assert_passes};
use crate::disk::sync_path;
use crate::support::*;

const RECORD_LEN: usize = 300;

#[derive(Clone, Copy, PartialEq)]
enum Bug {
    None,
    NoFileSync,
    NoDirectorySync,
    TornTailNotHandled,
    AckBeforeSync,
    FailedSyncRetried,
}

struct Server {
    path: PathBuf,
    record_count: usize,
    is_appending: bool,
}

fn encode_record(index: usize) -> [u8; RECORD_LEN] {
    [(index % 255) as u8 + 1; RECORD_LEN]
}

/// Rewrites the valid records, since after a failed sync they may be readable but not durable.
fn recover_log(directory: &Path, bug: Bug) -> io::Result<usize> {
    let mut contents = match fs::read(directory.join("log")) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        result => result?,
    };
    let is_valid = |(index, record): &(usize, &[u8])| *record == encode_record(*index);
    let record_count = contents.chunks(RECORD_LEN).enumerate().take_while(is_valid).count();
    if bug == Bug::TornTailNotHandled {
        assert_eq!(contents.len(), record_count * RECORD_LEN, "the log is corrupt");
    }
    contents.truncate(record_count * RECORD_LEN);
    fs::write(directory.join("log.new"), contents)?;
    sync_path(&directory.join("log.new"))?;
    fs::rename(directory.join("log.new"), directory.join("log"))?;
    if bug != Bug::NoDirectorySync {
        sync_path(directory)?;
    }
    Ok(record_count)
}

fn append_record(path: &Path, index: usize, bug: Bug) -> io::Result<()> {
    let mut file = File::options().append(true).open(path)?;
    file.write_all(&encode_record(index))?;
    if bug == Bug::FailedSyncRetried {
        for _ in 0..100 {
            if file.sync_data().is_ok() {
                return Ok(());
            }
            std::thread::sleep(100 * MILLISECOND);
        }
    }
    if bug == Bug::NoFileSync { Ok(()) } else { file.sync_data() }
}

fn start_server(el: &mut EventLoop<Server>, directory: &Path, bug: Bug) -> io::Result<Server> {
    let record_count = recover_log(directory, bug)?;
    let service = Service::<Server>::new(move |el, server, conn, input| {
        if server.is_appending {
            el.close(conn);
            return input.len();
        }
        server.is_appending = true;
        let path = server.path.clone();
        let index = server.record_count;
        if bug == Bug::AckBeforeSync {
            el.send(conn, format!("{}\n", index + 1));
        }
        el.spawn_blocking(
            move || append_record(&path, index, bug),
            move |el, server, result| {
                result.unwrap().expect("cannot append to the log");
                server.record_count += 1;
                server.is_appending = false;
                if bug != Bug::AckBeforeSync {
                    el.send(conn, format!("{}\n", server.record_count));
                }
            },
        );
        input.len()
    });
    el.listen(":7", &service)?;
    Ok(Server { path: directory.join("log"), record_count, is_appending: false })
}

/// The client's state is the last count that it has received.
fn connect_client(el: &mut EventLoop<usize>) {
    let service = Service::<usize>::new(|el, acknowledged_count, conn, input| {
        let Some(line) = input.line() else { return 0 };
        let count = str::from_utf8(line).unwrap().trim().parse().unwrap();
        assert!(count > *acknowledged_count, "an acknowledged record is lost");
        *acknowledged_count = count;
        el.call_after(200 * MILLISECOND, move |el, _| _ = el.send(conn, "+"));
        line.len()
    })
    .on_open(|el, _, conn| _ = el.send(conn, "+"))
    .idle_timeout(SECOND)
    .on_close(|el, _, _, _| _ = el.call_after(100 * MILLISECOND, |el, _| connect_client(el)));
    el.connect("server:7", SECOND, &service).unwrap();
}

fn run_log(sim: &mut Sim, bug: Bug) {
    run_log_with(sim, bug, Faults::all());
}

fn run_log_with(sim: &mut Sim, bug: Bug, faults: Faults) {
    let directory = sim.create_disk("server");
    sim.host("server", move |el| start_server(el, &directory, bug));
    let client = sim.host("client", |el| {
        connect_client(el);
        Ok(0)
    });
    sim.run_with_faults(20 * SECOND, &faults.exclude_host("client"));
    let final_count = sim.with(client, |_, count| *count);
    sim.run_until(client, |&count| count > final_count);
}

const LOST_RECORD: &str = "an acknowledged record is lost";

#[test]
fn missing_file_sync_is_found() {
    assert_is_found(LOST_RECORD, |sim| run_log(sim, Bug::NoFileSync));
}

#[test]
fn missing_directory_sync_is_found() {
    assert_is_found(LOST_RECORD, |sim| run_log(sim, Bug::NoDirectorySync));
}

#[test]
fn unhandled_torn_tail_is_found() {
    assert_is_found("the log is corrupt", |sim| run_log(sim, Bug::TornTailNotHandled));
    // A short write to a full disk tears a record too.
    assert_is_found("loses writes to", |sim| {
        run_log_with(sim, Bug::TornTailNotHandled, Faults::all().except([Fault::DiskFull]));
    });
}

#[test]
fn acknowledgement_before_the_sync_is_found() {
    assert_is_found(LOST_RECORD, |sim| run_log(sim, Bug::AckBeforeSync));
}

#[test]
fn retry_of_a_failed_sync_is_found() {
    assert_is_found(LOST_RECORD, |sim| run_log(sim, Bug::FailedSyncRetried));
}

#[test]
fn fixed_log_passes() {
    assert_passes(|sim| run_log(sim, Bug::None));
}
