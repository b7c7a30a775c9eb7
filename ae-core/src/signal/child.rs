//! Callbacks for the exit of child processes.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::process::{Child, ExitStatus};
use std::sync::{Arc, Mutex};

use ae_backend::{ApiBackend, Mask};
use ae_signal::{Subscription, await_on_thread, is_reaped, open_pidfd};
use nix::errno::Errno;

use super::{SIGCHLD, subscribe_to_signal};
use crate::error::{Error, Refused, Result};
use crate::event_loop::EventLoop;
use crate::iteration::Stage;
use crate::serial::Serial;

type ExitHandler<S, B> = Box<dyn FnOnce(&mut EventLoop<S, B>, io::Result<ExitStatus>)>;

/// Identifies a child process passed to [`EventLoop::watch_child`]. Unlike a pid, it is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChildId {
    serial: Serial,
    pid: u32,
}

impl ChildId {
    /// Returns the child's pid, for logging. To signal the child, use [`EventLoop::signal_child`].
    #[must_use]
    pub fn pid(self) -> u32 {
        self.pid
    }
}

pub(super) struct WatchedChild<S, B: ApiBackend> {
    child: Child,
    handler: ExitHandler<S, B>,
}

pub(super) struct Children<S, B: ApiBackend> {
    pub(super) running: BTreeMap<ChildId, WatchedChild<S, B>>,
    pidfds: BTreeMap<RawFd, (OwnedFd, ChildId)>,
    /// For each child without a pidfd, a thread waits for the exit and then appends the id here.
    exited_ids: Arc<Mutex<Vec<ChildId>>>,
    /// Held while any child runs, because the kernel discards exit statuses if SIGCHLD is ignored.
    sigchld: Option<Subscription>,
}

impl<S, B: ApiBackend> Children<S, B> {
    pub(super) fn new() -> Self {
        Self {
            running: BTreeMap::new(),
            pidfds: BTreeMap::new(),
            exited_ids: Arc::default(),
            sigchld: None,
        }
    }
}

impl<S, B: ApiBackend> Drop for Children<S, B> {
    fn drop(&mut self) {
        // Reap the children that have exited, so that they do not remain zombies. The others keep
        // running, as a dropped `Child` does.
        for watched in self.running.values_mut() {
            _ = watched.child.try_wait();
        }
    }
}

impl<S, B: ApiBackend> EventLoop<S, B> {
    /// Takes ownership of `child`, reaps it when it exits, and passes its exit status to `handler`.
    ///
    /// It also works if `child` has already exited, and does not affect other child processes. Like
    /// `Child::wait`, it closes the child's piped stdin, so first take the pipes that you need.
    /// The pipes may still contain output when `handler` runs, so read them until EOF.
    /// The status is an error if other code has reaped the child.
    ///
    /// ```
    /// let mut el = ae_core::EventLoop::<()>::unbounded()?;
    /// let child = std::process::Command::new("true").spawn()?;
    /// el.watch_child(child, |el, _, status| {
    ///     assert!(status.unwrap().success());
    ///     el.stop();
    /// })?;
    /// el.run(&mut ())?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    /// Neither a pidfd nor a thread can be created to watch `child`. The error contains `child`.
    #[doc(alias = "waitpid")]
    pub fn watch_child(
        &mut self,
        mut child: Child,
        handler: impl FnOnce(&mut Self, &mut S, io::Result<ExitStatus>) + 'static,
    ) -> Result<ChildId, Refused<Child>> {
        let id = ChildId { serial: self.serials.allocate(), pid: child.id() };
        // If the child has been reaped, its pid may have been reused and must not be watched.
        let status = child.try_wait().transpose();

        let mut result = self.after_fork();
        if result.is_ok() && status.is_none() {
            result = self.watch_exit(id);
        }
        if let Err(error) = result {
            return Err(Refused { error, io: child, data: () });
        }
        child.stdin = None;

        // Each handler is deferred separately, so that it can run the loop to wait for another child.
        let handler: ExitHandler<S, B> = Box::new(|el, status| {
            el.defer_to(Stage::AfterEvents, |el, state| handler(el, state, status));
        });
        if let Some(status) = status {
            handler(self, status);
        } else {
            self.signals.children.running.insert(id, WatchedChild { child, handler });
        }
        Ok(id)
    }

    /// Sends `signal` to a watched child, without the risk that its pid has been reused.
    ///
    /// # Errors
    /// [`Error::DeadId`] if the child has been reaped, or kill(2) fails.
    #[doc(alias = "kill")]
    pub fn signal_child(&mut self, id: ChildId, signal: i32) -> Result<()> {
        self.send_signal(id, id.pid as libc::pid_t, signal)
    }

    /// As [`signal_child`](Self::signal_child), but signals the process group of a child that was spawned
    /// with `Command::process_group(0)`. If the child is a shell, that includes its commands.
    ///
    /// # Errors
    /// As [`signal_child`](Self::signal_child), or the child is not a process group leader.
    #[doc(alias = "killpg")]
    pub fn signal_child_group(&mut self, id: ChildId, signal: i32) -> Result<()> {
        self.send_signal(id, -(id.pid as libc::pid_t), signal)
    }

    fn send_signal(&self, id: ChildId, target: libc::pid_t, signal: i32) -> Result<()> {
        // Other code may have reaped the child since the last iteration.
        if !self.signals.children.running.contains_key(&id) || is_reaped(id.pid) {
            return Err(Error::DeadId);
        }

        // SAFETY: the call takes no pointer. nix's wrapper does not support real-time signals.
        Errno::result(unsafe { libc::kill(target, signal) }).map_err(|errno| {
            Error::os(format_args!("send signal {signal} to process {}", id.pid), errno)
        })?;
        Ok(())
    }

    fn watch_exit(&mut self, id: ChildId) -> Result<()> {
        let waker = self.remote.share_waker();
        let pidfd = open_pidfd(id.pid, self.set_size());
        let children = &mut self.signals.children;
        if children.sigchld.is_none() {
            children.sigchld = Some(subscribe_to_signal(SIGCHLD, Arc::clone(&waker))?);
        }

        if let Some(pidfd) = pidfd
            && self.files.add_to_backend(pidfd.as_raw_fd(), Mask::NONE, Mask::READABLE).is_ok()
        {
            children.pidfds.insert(pidfd.as_raw_fd(), (pidfd, id));
            return Ok(());
        }

        let exited_ids = Arc::clone(&children.exited_ids);
        let on_exit = move || {
            if let Ok(mut exited_ids) = exited_ids.lock() {
                exited_ids.push(id);
            }
            waker.wake();
        };
        await_on_thread(id.pid, on_exit)
            .map_err(|source| Error::os(format_args!("watch process {}", id.pid), source))
    }

    pub(crate) fn pidfds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.signals.children.pidfds.values().map(|(pidfd, _)| pidfd.as_fd())
    }

    /// If `fd` is the pidfd of a child that has exited, reaps that child.
    pub(crate) fn handle_pidfd_event(&mut self, fd: RawFd) {
        if let Some(&(_, id)) = self.signals.children.pidfds.get(&fd)
            && self.try_reap_child(id)
        {
            self.files.remove_from_backend(fd, Mask::READABLE);
            self.signals.children.pidfds.remove(&fd);
        }
    }

    /// Reaps the children whose exit a waiting thread has reported.
    pub(super) fn reap_exited_children(&mut self) {
        let exited_ids = match self.signals.children.exited_ids.lock() {
            Ok(mut ids) => ids.split_off(0),
            Err(_) => return,
        };
        for id in exited_ids {
            self.try_reap_child(id);
        }
    }

    /// Returns `true` if the child has exited.
    fn try_reap_child(&mut self, id: ChildId) -> bool {
        let children = &mut self.signals.children;
        let Some(watched) = children.running.get_mut(&id) else { return false };
        let Some(status) = watched.child.try_wait().transpose() else { return false };

        let watched = children.running.remove(&id).expect("`running` contains `id`");
        if children.running.is_empty() {
            children.sigchld = None;
        }
        (watched.handler)(self, status);
        true
    }

    /// Called after a fork, because the watched children belong to the parent process.
    pub(crate) fn clear_children(&mut self) {
        self.signals.children = Children::new();
    }
}
