//! The list of subjects.

use std::sync::LazyLock;

use super::subject::Subject;
use super::{ae, net, sim, tasks};

/// Returns every subject of this build. The first is the default backend.
pub fn get_subjects() -> &'static [Subject] {
    static SUBJECTS: LazyLock<Vec<Subject>> = LazyLock::new(create_subjects);
    &SUBJECTS
}

fn create_subjects() -> Vec<Subject> {
    let mut subjects = vec![
        ae::create_subject::<ae_core::DefaultBackend>(),
        ae::create_subject::<ae_core::Select>(),
    ];
    subjects.dedup_by_key(|subject| subject.name);
    #[cfg(all(target_os = "linux", target_pointer_width = "64"))]
    subjects.push(ae::create_subject::<ae_core::Uring>());

    subjects.push(net::create_subject::<false>("ae-net"));
    #[cfg(feature = "peers")]
    subjects.push(net::create_subject::<true>("ae-net-uring"));
    subjects.push(tasks::create_subject::<false>("ae-async"));
    #[cfg(feature = "peers")]
    subjects.push(tasks::create_subject::<true>("ae-async-uring"));
    subjects.push(sim::create_subject());

    #[cfg(target_os = "linux")]
    subjects.push(super::raw::create_subject());
    #[cfg(feature = "peers")]
    {
        subjects.push(super::raw_batched::create_subject());
        subjects.extend(super::peers::create_subjects());
        super::programs::register_programs(&mut subjects);
    }

    subjects.sort_by_key(|subject| subject.category as u8);
    subjects
}

/// Runs one of a subject's servers until the process is killed. `arguments` are the values of
/// `--serve`, with which the benchmark executes itself.
///
/// # Errors
/// `arguments` do not identify a server, or the server fails.
#[cfg(feature = "peers")]
pub fn run_server(arguments: &[String]) -> anyhow::Result<()> {
    let find_program =
        |name: &str| get_subjects().iter().find(|subject| subject.name == name)?.program;
    crate::workloads::programs::run_server(arguments, find_program)
}
