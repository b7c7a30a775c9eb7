//! redb, a copy-on-write B-tree in one file.

use std::fs::{self, File};
use std::path::Path;

use ae_sim::{Fault, check};
use redb::{Durability, ReadableDatabase, ReadableTable, TableDefinition};

use crate::workload::{
    Database, LOST_COMMIT, Result, SEED_COUNT, assert_fails_with, generate_value, run_workload,
};

const ROWS: TableDefinition<u64, &[u8]> = TableDefinition::new("rows");

struct Redb {
    database: redb::Database,
    durability: Durability,
}

impl Database for Redb {
    fn insert_row(&mut self, index: u64) -> Result<()> {
        let mut transaction = self.database.begin_write()?;
        transaction.set_durability(self.durability)?;
        transaction.open_table(ROWS)?.insert(index, &*generate_value(index))?;
        Ok(transaction.commit()?)
    }

    fn verify_rows(&mut self) -> Result<u64> {
        let mut row_count = 0;
        for row in self.database.begin_read()?.open_table(ROWS)?.iter()? {
            let (index, value) = row?;
            assert!(index.value() == row_count && value.value() == generate_value(row_count));
            row_count += 1;
        }
        Ok(row_count)
    }
}

/// redb neither creates its file atomically nor syncs the directory, so the program does.
fn open_database(directory: &Path, durability: Durability) -> Result<Redb> {
    let path = directory.join("db");
    if !path.exists() {
        let new_path = directory.join("db.new");
        fs::write(&new_path, "")?;
        let database = redb::Database::create(&new_path)?;
        let transaction = database.begin_write()?;
        transaction.open_table(ROWS)?;
        transaction.commit()?;
        drop(database);
        fs::rename(new_path, &path)?;
    }
    File::open(directory)?.sync_all()?;
    Ok(Redb { database: redb::Database::open(path)?, durability })
}

#[test]
fn immediate_durability_loses_no_commit() {
    let open = |directory: &Path| open_database(directory, Durability::Immediate);
    check(SEED_COUNT / 4, |sim| run_workload(sim, &[Fault::Crash, Fault::Kill], open));
}

#[test]
fn no_durability_loses_a_commit() {
    let open = |directory: &Path| open_database(directory, Durability::None);
    assert_fails_with(LOST_COMMIT, || check(200, |sim| run_workload(sim, &[Fault::Crash], open)));
}
