//! A host that commits numbered rows for ever, and checks its database whenever it starts.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, panic};

use ae_core::EventLoop;
use ae_core::simulation::require_reachable;
use ae_sim::{Fault, Faults, Sim};

pub const SEED_COUNT: u64 = 1000;
pub const LOST_COMMIT: &str = "a commit is lost";

const COMMIT_INTERVAL: Duration = Duration::from_millis(50);

pub type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

pub trait Database: Send + 'static {
    /// Commits row `index`, whose value is [`generate_value`]'s.
    fn insert_row(&mut self, index: u64) -> Result<()>;

    /// Checks the structure of the database and each row's value, and returns the number of rows.
    fn verify_rows(&mut self) -> Result<u64>;
}

/// The lengths range from a few bytes to several pages.
pub fn generate_value(index: u64) -> Vec<u8> {
    vec![index as u8; (index * 997 % 9000) as usize]
}

struct Writer<D> {
    database: Arc<Mutex<D>>,
    next_index: u64,
    /// The number of commits that have returned, in any process of the host.
    committed_count: Arc<AtomicU64>,
    uses_jobs: bool,
}

fn commit_next_row<D: Database>(el: &mut EventLoop<Writer<D>>, writer: &mut Writer<D>) {
    let database = Arc::clone(&writer.database);
    let index = writer.next_index;
    let commit = move || database.lock().unwrap().insert_row(index);
    if writer.uses_jobs {
        el.spawn_blocking(commit, |el, writer, result| finish_commit(el, writer, result.unwrap()));
    } else {
        finish_commit(el, writer, commit());
    }
}

fn finish_commit<D: Database>(
    el: &mut EventLoop<Writer<D>>,
    writer: &mut Writer<D>,
    result: Result<()>,
) {
    result.expect("cannot commit");
    writer.next_index += 1;
    writer.committed_count.fetch_max(writer.next_index, Ordering::Relaxed);
    el.call_after(COMMIT_INTERVAL, commit_next_row);
}

/// Even seeds commit in blocking jobs, and odd seeds on the loop.
pub fn run_workload<D: Database>(
    sim: &mut Sim,
    kinds: &[Fault],
    open: impl Fn(&Path) -> Result<D> + 'static,
) {
    let directory: PathBuf = sim.create_disk("db");
    let uses_jobs = sim.seed().is_multiple_of(2);
    let committed_count = Arc::new(AtomicU64::new(0));
    let host = sim.host("db", move |el| {
        let mut database = open(&directory).map_err(io::Error::other)?;
        let row_count = database.verify_rows().map_err(io::Error::other)?;
        let expected_count = committed_count.load(Ordering::Relaxed);
        assert!(
            row_count >= expected_count,
            "{LOST_COMMIT}: {row_count} of {expected_count} remain"
        );
        require_reachable("an interrupted commit survives", row_count > expected_count);
        el.call_after(COMMIT_INTERVAL, commit_next_row);
        Ok(Writer {
            database: Arc::new(Mutex::new(database)),
            next_index: row_count,
            committed_count: Arc::clone(&committed_count),
            uses_jobs,
        })
    });

    let faults = Faults::only(kinds.iter().copied());
    let faults = faults.every(Duration::from_millis(400)).lasting(Duration::from_millis(300));
    sim.run_with_faults(Duration::from_secs(4), &faults);
    if !kinds.contains(&Fault::Crash) {
        sim.kill("db");
    }
    // The new process has had no disk error, so a failed check fails the run.
    sim.restart("db");
    let row_count = sim.with(host, |_, writer| writer.next_index);
    sim.run_until(host, |writer| writer.next_index > row_count);
}

#[track_caller]
pub fn assert_fails_with(expected: &str, test: impl FnOnce() + panic::UnwindSafe) {
    let payload = panic::catch_unwind(test).expect_err("expected a seed to fail");
    let report = payload.downcast::<String>().unwrap();
    assert!(report.contains(expected) && !report.contains("does not repeat"), "{report}");
    println!("{report}");
}
