//! What a crash, a kill and an exit leave on a disk.

use std::fs::{self, File};
use std::io::BufWriter;
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};

use crate::support::*;

pub(crate) fn add_host_with_disk(sim: &mut Sim) -> (Host<EventLog>, PathBuf) {
    let directory = sim.create_disk("db");
    (add_idle_host(sim, "db"), directory)
}

pub(crate) fn sync_path(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Returns each file as `path=contents`, and each directory as `path/`.
fn describe_tree(directory: &Path) -> String {
    let mut descriptions = Vec::new();
    for entry in walkdir::WalkDir::new(directory).min_depth(1).sort_by_file_name() {
        let path = entry.unwrap().into_path();
        let name = path.strip_prefix(directory).unwrap().display();
        descriptions.push(match fs::read_to_string(&path) {
            Ok(contents) => format!("{name}={contents}"),
            Err(_) => format!("{name}/"),
        });
    }
    descriptions.join(" ")
}

/// The disk has the durable file `old` with the contents `1`. Runs `change` in the host, crashes it, and asserts
/// that exactly the `expected` trees occur.
#[track_caller]
fn assert_crash_outcomes(expected: &[&str], change: fn(&Path) -> io::Result<()>) {
    let outcomes = collect_outcomes(150, |sim| {
        let (host, directory) = add_host_with_disk(sim);
        fs::write(directory.join("old"), "1").unwrap();
        sim.with(host, |_, _| change(&directory)).unwrap();
        sim.crash("db");
        let tree = describe_tree(&directory);
        sim.crash("db");
        assert_eq!(describe_tree(&directory), tree, "a second crash has changed the disk");
        assert_eq!(
            fs::read_dir(directory.parent().unwrap()).unwrap().count(),
            1,
            "a backup remains"
        );
        tree
    });
    assert_eq!(outcomes, expected.iter().map(|tree| tree.to_string()).collect());
}

#[test]
fn new_file_needs_a_sync_of_itself_and_of_its_directory() {
    assert_crash_outcomes(&["old=1", "new= old=1", "new=\0 old=1", "new=2 old=1"], |directory| {
        fs::write(directory.join("new"), "2")
    });
    assert_crash_outcomes(&["old=1", "new=2 old=1"], |directory| {
        fs::write(directory.join("new"), "2")?;
        sync_path(&directory.join("new"))
    });
    assert_crash_outcomes(&["new=2 old=1"], |directory| {
        fs::write(directory.join("new"), "2")?;
        sync_path(&directory.join("new"))?;
        sync_path(directory)
    });
}

#[test]
fn overwrite_in_place_can_leave_an_empty_file() {
    assert_crash_outcomes(&["old=1", "old=", "old=\0", "old=2"], |directory| {
        fs::write(directory.join("old"), "2")
    });
}

#[test]
fn rename_is_atomic_and_exposes_unsynced_contents() {
    assert_crash_outcomes(&["old=1", "new=2 old=1", "old=2"], |directory| {
        fs::write(directory.join("new"), "2")?;
        sync_path(&directory.join("new"))?;
        fs::rename(directory.join("new"), directory.join("old"))
    });
    assert_crash_outcomes(&["old=", "old=\0", "old=2"], |directory| {
        fs::write(directory.join("new"), "2")?;
        fs::rename(directory.join("new"), directory.join("old"))?;
        sync_path(directory)
    });
}

#[test]
fn removal_and_link_can_be_lost_independently() {
    assert_crash_outcomes(&["", "old=1", "link=1", "link=1 old=1"], |directory| {
        fs::hard_link(directory.join("old"), directory.join("link"))?;
        fs::remove_file(directory.join("old"))
    });
}

#[test]
fn synced_file_is_lost_with_its_unsynced_directory() {
    assert_crash_outcomes(&["old=1", "child/ child/new=2 old=1"], |directory| {
        fs::create_dir(directory.join("child"))?;
        fs::write(directory.join("child/new"), "2")?;
        sync_path(&directory.join("child/new"))?;
        sync_path(&directory.join("child"))
    });
}

#[test]
fn removal_of_a_tree_is_undone_in_order() {
    assert_crash_outcomes(&["", "child/", "child/ child/old=1"], |directory| {
        fs::create_dir(directory.join("child"))?;
        fs::rename(directory.join("old"), directory.join("child/old"))?;
        sync_path(directory)?;
        fs::remove_dir_all(directory.join("child"))
    });
}

#[test]
fn copy_is_unsynced_and_synchronous_write_is_durable() {
    assert_crash_outcomes(&["new= old=1", "new=\0 old=1", "new=1 old=1"], |directory| {
        fs::copy(directory.join("old"), directory.join("new"))?;
        sync_path(directory)
    });
    assert_crash_outcomes(&["old=12"], |directory| {
        use std::os::unix::fs::OpenOptionsExt;
        File::options()
            .append(true)
            .custom_flags(libc::O_DSYNC)
            .open(directory.join("old"))?
            .write_all(b"2")
    });
}

#[test]
fn write_is_torn_at_sector_boundaries_in_any_order() {
    let outcomes = collect_outcomes(300, |sim| {
        let (host, directory) = add_host_with_disk(sim);
        let path = directory.join("table");
        fs::write(&path, [1; 2048]).unwrap();
        sim.with(host, |_, _| {
            File::options().write(true).open(&path)?.write_all_at(&[2; 1536], 512)
        })
        .unwrap();
        sim.crash("db");
        let contents = fs::read(&path).unwrap();
        assert!(contents.chunks(512).all(|sector| sector == [sector[0]; 512]));
        Vec::from_iter(contents.chunks(512).map(|sector| sector[0]))
    });
    assert_eq!(outcomes.len(), 8);
    assert!(outcomes.iter().all(|sectors| sectors.len() == 4 && sectors[0] == 1));
}

/// The reference is the history of the real file: each sector must be one of its versions since the last sync.
#[test]
fn random_writes_and_truncations_leave_only_states_that_the_file_has_had() {
    check(300, |sim| {
        let (host, directory) = add_host_with_disk(sim);
        let path = directory.join("table");
        let file = File::options().read(true).write(true).create_new(true).open(&path).unwrap();
        let mut rng = sim.rng();
        let mut versions = vec![Vec::new()];
        for value in 1..=rng.u8(1..20) {
            sim.with(host, |_, _| match rng.u8(..6) {
                0 => file.set_len(rng.u64(..3000)).unwrap(),
                1 => {
                    file.sync_data().unwrap();
                    versions.clear();
                }
                _ => file.write_all_at(&vec![value; rng.usize(1..1200)], rng.u64(..2000)).unwrap(),
            });
            versions.push(fs::read(&path).unwrap());
        }
        sim.crash("db");

        let contents = fs::read(&path).unwrap();
        assert!(
            contents.len().is_multiple_of(512)
                || versions.iter().any(|version| version.len() == contents.len())
        );
        assert!(versions.iter().any(|version| version.len() <= contents.len()));
        for (index, sector) in contents.chunks(512).enumerate() {
            let matches_version = |version: &Vec<u8>| {
                let padded_bytes = version.iter().chain(std::iter::repeat(&0));
                padded_bytes.skip(index * 512).take(sector.len()).eq(sector)
            };
            assert!(versions.iter().any(matches_version), "sector {index}");
        }
    });
}

#[test]
fn kill_keeps_the_page_cache_which_a_later_crash_can_lose() {
    let outcomes = collect_outcomes(30, |sim| {
        let (host, directory) = add_host_with_disk(sim);
        fs::write(directory.join("old"), "1").unwrap();
        sim.with(host, |_, _| {
            File::options().write(true).open(directory.join("old"))?.write_all(b"2")
        })
        .unwrap();
        sim.kill("db");
        assert_eq!(describe_tree(&directory), "old=2");
        sim.restart("db");
        sim.crash("db");
        describe_tree(&directory)
    });
    assert_eq!(outcomes, ["old=1", "old=2"].map(String::from).into());
}

#[test]
fn buffered_writer_reaches_its_file_only_after_an_exit() {
    type EndProcess = fn(&mut Sim, Host<BufWriter<File>>);
    let cases: [(EndProcess, &str); 3] = [
        (|sim, _| sim.crash("db"), ""),
        (|sim, _| sim.kill("db"), ""),
        (|sim, host| sim.with(host, |el, _| el.stop()), "buffered"),
    ];
    let real_directory = tempfile::tempdir().unwrap();
    for (end_process, expected) in cases {
        for is_on_disk in [true, false] {
            let mut sim = Sim::new(0);
            let directory = sim.create_disk("db");
            let parent: &Path = if is_on_disk { &directory } else { real_directory.path() };
            let path = parent.join("log");
            fs::write(&path, "").unwrap();
            let host_path = path.clone();
            let host = sim.host("db", move |_| {
                File::options().append(true).open(&host_path).map(BufWriter::new)
            });
            sim.with(host, |_, writer| writer.write_all(b"buffered")).unwrap();
            end_process(&mut sim, host);
            sim.run_for(SECOND);
            sim.restart("db");
            assert_eq!(fs::read_to_string(path).unwrap(), expected);
        }
    }
}

#[test]
fn locks_of_a_dead_process_are_released_even_if_it_leaks_them() {
    let mut sim = Sim::new(0);
    let path = sim.create_disk("db").join("lock");
    fs::write(&path, "").unwrap();
    let host = sim.host("db", move |_| {
        let file = File::open(&path)?;
        let is_locked = file.try_lock().is_ok();
        std::mem::forget(file);
        Ok(is_locked)
    });
    sim.kill("db");
    sim.restart("db");
    assert!(sim.with(host, |_, is_locked| *is_locked));
}

#[test]
fn crash_falls_between_any_two_calls_of_a_job_or_a_callback() {
    for is_job in [true, false] {
        for call_count in 0..6 {
            let mut sim = Sim::new(call_count);
            let (host, directory) = add_host_with_disk(&mut sim);
            let path = directory.join("log");
            let mut file = File::create(&path).unwrap();
            let mut append_records = move || {
                for _ in 0..3 {
                    file.write_all(b"x").unwrap();
                    file.sync_all().unwrap();
                }
            };
            sim.crash_after_disk_calls("db", call_count);
            sim.with(host, |el, _| {
                if is_job {
                    el.spawn_blocking(append_records, |_, _, _| unreachable!());
                } else {
                    el.call_after(SECOND, move |_, _| append_records());
                }
            });
            sim.run_for(HOUR);
            assert!(!sim.is_running("db") && sim.trace().contains("db crashes in a disk call"));
            let len = fs::metadata(path).unwrap().len();
            assert!(
                (call_count / 2..=call_count.div_ceil(2)).contains(&len),
                "{len} after {call_count} calls"
            );
        }
    }
}

#[test]
fn sync_does_not_cover_a_write_made_while_it_is_in_progress() {
    let outcomes = collect_outcomes(40, |sim| {
        let (host, directory) = add_host_with_disk(sim);
        let path = directory.join("log");
        let file = File::create(&path).unwrap();
        sim.with(host, |el, _| {
            file.write_all_at(b"1", 0).unwrap();
            el.spawn_blocking(move || sync_path(&path), |_, _, result| result.unwrap().unwrap());
        });
        sim.set_disk_latency("db", HOUR..=HOUR);
        sim.run_for(SECOND);
        sim.repair_disk("db");
        sim.with(host, |_, _| file.write_all_at(b"2", 0)).unwrap();
        sim.run_for(2 * HOUR);
        sim.crash("db");
        describe_tree(&directory)
    });
    assert_eq!(outcomes, ["log=1", "log=2"].map(String::from).into());
}

#[test]
fn trace_shows_syncs_and_losses_without_the_scratch_path() {
    let traces = collect_outcomes(20, |sim| {
        let (host, directory) = add_host_with_disk(sim);
        sim.with(host, |_, _| {
            fs::write(directory.join("log"), "1")?;
            sync_path(&directory.join("log"))?;
            sync_path(&directory)?;
            fs::write(directory.join("new"), "")?;
            File::options().append(true).open(directory.join("log"))?.write_all(b"2")
        })
        .unwrap();
        sim.note(directory.display());
        sim.crash("db");
        sim.trace()
    });
    let traces = String::from_iter(traces);
    for expected in [
        "db syncs \"log\"\n",
        "db syncs the directory \".\"\n",
        "db loses the creation of \"new\", since the directory was not synced\n",
        "db loses writes to 1 of 1 unsynced sectors of \"log\", which had 2 bytes and now has 1\n",
        "-- <disks>/db/data\n",
    ] {
        assert!(traces.contains(expected), "{expected}");
    }
}

#[test]
fn files_outside_the_disk_are_never_rewritten_or_deleted() {
    let outside = tempfile::tempdir().unwrap();
    for seed in 0..30 {
        let outside = outside.path();
        fs::write(outside.join("linked"), "1").unwrap();
        fs::write(outside.join("new"), "1").unwrap();
        let mut sim = Sim::new(seed);
        let (host, directory) = add_host_with_disk(&mut sim);
        fs::hard_link(outside.join("linked"), directory.join("linked")).unwrap();
        fs::create_dir(directory.join("child")).unwrap();
        sim.with(host, |_, _| {
            symlink(outside, directory.join("symlink"))?;
            fs::write(directory.join("symlink/through-symlink"), "2")?;
            fs::write(directory.join("linked"), "2")?;
            fs::write(directory.join("child/new"), "2")?;
            let error = fs::rename(outside.join("new"), directory.join("moved")).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::CrossesDevices);
            io::Result::Ok(())
        })
        .unwrap();
        fs::remove_dir_all(directory.join("child")).unwrap();
        symlink(outside, directory.join("child")).unwrap();
        sim.crash("db");
        drop(sim);
        assert_eq!(describe_tree(outside), "linked=2 new=1 through-symlink=2");
        assert!(!directory.exists());
    }
}
