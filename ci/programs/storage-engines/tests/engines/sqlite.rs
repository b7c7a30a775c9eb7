//! SQLite, in its write-ahead and rollback modes.

use std::path::Path;

use ae_sim::{Fault, Sim, check, check_isolated};
use rusqlite::Connection;

use crate::workload::{
    Database, LOST_COMMIT, Result, SEED_COUNT, assert_fails_with, generate_value, run_workload,
};

const CRASHES: [Fault; 2] = [Fault::Crash, Fault::Kill];

impl Database for Connection {
    fn insert_row(&mut self, index: u64) -> Result<()> {
        let transaction = self.transaction()?;
        transaction
            .execute("INSERT INTO rows VALUES (?, ?)", (index as i64, generate_value(index)))?;
        transaction.execute("UPDATE counter SET count = count + 1", [])?;
        Ok(transaction.commit()?)
    }

    fn verify_rows(&mut self) -> Result<u64> {
        let integrity: String = self.query_row("PRAGMA integrity_check", [], |row| row.get(0))?;
        assert_eq!(integrity, "ok");
        let mut statement = self.prepare("SELECT id, value FROM rows ORDER BY id")?;
        let mut row_count = 0;
        for row in statement.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))? {
            let (id, value): (i64, Vec<u8>) = row?;
            assert!(
                id as u64 == row_count && value == generate_value(row_count),
                "row {id} is wrong"
            );
            row_count += 1;
        }
        let counter: i64 = self.query_row("SELECT count FROM counter", [], |row| row.get(0))?;
        assert_eq!(counter as u64, row_count, "a transaction is not atomic");
        Ok(row_count)
    }
}

fn open_database(directory: &Path, journal_mode: &str, synchronous: &str) -> Result<Connection> {
    let connection = Connection::open(directory.join("db"))?;
    // The checkpoint interval is short, so that crashes also fall inside checkpoints.
    connection.execute_batch(&format!(
        "PRAGMA synchronous = {synchronous};
         PRAGMA journal_mode = {journal_mode};
         PRAGMA wal_autocheckpoint = 20;
         BEGIN;
         CREATE TABLE IF NOT EXISTS rows (id INTEGER PRIMARY KEY, value BLOB);
         CREATE TABLE IF NOT EXISTS counter AS SELECT 0 AS count;
         COMMIT;"
    ))?;
    Ok(connection)
}

fn run_sqlite(
    sim: &mut Sim,
    kinds: &[Fault],
    journal_mode: &'static str,
    synchronous: &'static str,
) {
    run_workload(sim, kinds, move |directory| open_database(directory, journal_mode, synchronous));
}

#[test]
fn wal_mode_loses_no_commit() {
    check(SEED_COUNT, |sim| run_sqlite(sim, &CRASHES, "WAL", "EXTRA"));
}

#[test]
fn rollback_mode_loses_no_commit() {
    check(SEED_COUNT, |sim| run_sqlite(sim, &CRASHES, "DELETE", "EXTRA"));
}

/// SQLite does not claim to survive a failed sync.
#[test]
fn io_errors_and_a_full_or_slow_disk_lose_no_commit() {
    let kinds = [Fault::Crash, Fault::DiskError, Fault::DiskFull, Fault::SlowDisk];
    for journal_mode in ["WAL", "DELETE"] {
        check_isolated(SEED_COUNT / 4, |sim| run_sqlite(sim, &kinds, journal_mode, "EXTRA"));
    }
}

#[test]
fn without_syncs_a_kill_loses_no_commit() {
    check(SEED_COUNT / 10, |sim| run_sqlite(sim, &[Fault::Kill], "WAL", "OFF"));
}

#[test]
fn without_syncs_a_crash_loses_a_commit() {
    for journal_mode in ["WAL", "DELETE"] {
        assert_fails_with(LOST_COMMIT, || {
            check(200, |sim| run_sqlite(sim, &CRASHES, journal_mode, "OFF"))
        });
    }
}

/// SQLite documents this: with FULL, the removal of the journal that commits a transaction is not synced.
#[test]
fn full_instead_of_extra_loses_a_commit_in_rollback_mode() {
    assert_fails_with(LOST_COMMIT, || {
        check(200, |sim| run_sqlite(sim, &CRASHES, "DELETE", "FULL"))
    });
}
