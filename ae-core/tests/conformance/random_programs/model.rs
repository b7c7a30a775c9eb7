//! The reference model. Kernels report fds in any order, so the model does not predict callbacks. It
//! checks that each callback is allowed when it runs, and that no required callback is still pending
//! at the end of an iteration.

use std::io::Read;
use std::vec;

use super::Step;
use crate::support::*;

type ModelLoop = Loop<Model>;

const MAX_NESTING_DEPTH: usize = 4;
const INITIAL_SET_SIZE: usize = 200;

struct FileState {
    id: FileId<UnixStream, DropTracker>,
    /// `None` once the file is closed.
    peer: Option<UnixStream>,
    drop_count: Counter,
    mask: Mask,
    is_readable: bool,
    /// Some kernels report the readiness that they last observed, even if the input has been
    /// drained since.
    was_ever_readable: bool,
    /// The ids of the read handler and the write handler. The file's initial handler has id 0.
    handler_ids: [usize; 2],
    is_running: bool,
    /// The directions that the last poll may have reported, and that have not been dispatched.
    allowed_events: Mask,
    /// The subset of `allowed_events` that the last poll must have reported.
    required_events: Mask,
}

struct TimerState {
    id: TimerId,
    /// `None` while the handler runs, unless the timer has been reset.
    deadline: Option<Time>,
    is_active: bool,
    is_running: bool,
    is_due: bool,
    finalizer_count: Counter,
}

pub(super) struct Model {
    steps: vec::IntoIter<Step>,
    files: Vec<FileState>,
    timers: Vec<TimerState>,
    set_size: usize,
    /// The flags of the iterations in progress, outermost first.
    iteration_stack: Vec<Flags>,
    callback_count: usize,
}

/// Converts `age`, which counts back from the last item and wraps, to an index. Returns `None` if
/// `items` is empty.
fn get_index_by_age<T>(items: &[T], age: usize) -> Option<usize> {
    let offset = age.checked_rem(items.len())?;
    Some(items.len() - 1 - offset)
}

fn select_by_age<T>(items: &mut [T], age: usize) -> Option<&mut T> {
    let index = get_index_by_age(items, age)?;
    items.get_mut(index)
}

impl FileState {
    fn is_open(&self) -> bool {
        self.peer.is_some()
    }

    fn set_mask(&mut self, mask: Mask) {
        if self.is_open() {
            self.mask = mask;
            self.required_events &= mask;
        }
    }
}

impl Model {
    /// Runs the program `steps`, and returns the number of callbacks that it triggered.
    pub(super) fn check_program(steps: Vec<Step>) -> usize {
        let mut model = Model {
            steps: steps.into_iter(),
            files: Vec::new(),
            timers: Vec::new(),
            set_size: INITIAL_SET_SIZE,
            iteration_stack: Vec::new(),
            callback_count: 0,
        };
        let mut el = ModelLoop::with_backend(model.set_size).unwrap();
        el.use_virtual_time(Advance::Manually);
        el.set_after_sleep(|el, model| model.record_poll(el.now()));

        while model.steps.len() > 0 {
            catch_injected_panic(|| model.execute_until_return(&mut el));
        }

        drop(el);
        assert!(model.files.iter().all(|file| file.drop_count.get() == 1));
        assert!(model.timers.iter().all(|timer| timer.finalizer_count.get() == 1));
        model.callback_count
    }

    fn execute_until_return(&mut self, el: &mut ModelLoop) {
        while let Some(step) = self.steps.next() {
            if matches!(step, Step::Return) {
                break;
            }
            self.execute_step(el, step);

            for file in &self.files {
                assert_eq!(el.get_file_events(file.id), file.mask);
                let should_be_dropped = !file.is_open() && !file.is_running;
                assert_eq!(file.drop_count.get(), usize::from(should_be_dropped));
            }
        }
    }

    /// Applies `step` to both the loop and the model. Returns `None` if the step has no file or
    /// timer to operate on.
    fn execute_step(&mut self, el: &mut ModelLoop, step: Step) -> Option<()> {
        match step {
            Step::OpenFile { mask, is_readable } => self.open_file(el, mask, is_readable),
            Step::AddHandler(age, mask) => {
                let index = get_index_by_age(&self.files, age)?;
                self.add_handler(el, index, mask);
            }
            Step::SetMask(age, mask) => {
                let file = select_by_age(&mut self.files, age)?;
                assert_eq!(el.set_file_events(file.id, mask).is_ok(), file.is_open());
                file.set_mask(mask);
            }
            Step::DeleteMask(age, mask) => {
                let file = select_by_age(&mut self.files, age)?;
                assert_eq!(el.delete_file_event(file.id, mask), file.is_open());
                let removed_mask = if mask.contains(W) { mask | Mask::BARRIER } else { mask };
                file.set_mask(file.mask - removed_mask);
            }
            Step::CloseFile(age) => {
                let file = select_by_age(&mut self.files, age)?;
                file.set_mask(Mask::NONE);
                assert_eq!(el.close_file(file.id), file.is_open());
                file.peer = None;
            }
            Step::SendByte(age) => {
                let file = select_by_age(&mut self.files, age)?;
                send_byte(file.peer.as_ref()?);
                file.is_readable = true;
                file.was_ever_readable = true;
            }
            Step::DrainInput(age) => {
                let file = select_by_age(&mut self.files, age)?;
                assert_eq!(el.file(file.id)?.read(&mut [0; 1024]).is_ok(), file.is_readable);
                file.is_readable = false;
                file.required_events -= R;
            }
            Step::ResizeSet(set_size) => {
                let do_all_fds_fit = self
                    .files
                    .iter()
                    .all(|file| !file.is_open() || (file.id.fd() as usize) < set_size);
                assert_eq!(el.resize_set_size(set_size).is_ok(), do_all_fds_fit);
                if do_all_fds_fit {
                    self.set_size = set_size;
                }
            }
            Step::CreateTimer { delay, rearm } => self.create_timer(el, ms(delay), rearm),
            Step::ResetTimer(age, delay) => {
                let timer = select_by_age(&mut self.timers, age)?;
                assert_eq!(el.reset_time_event(timer.id, ms(delay)), timer.is_active);
                timer.deadline = Some(el.now() + ms(delay));
                timer.is_due = false;
            }
            Step::DeleteTimer(age) => {
                let timer = select_by_age(&mut self.timers, age)?;
                let initial_finalizer_count = timer.finalizer_count.get();
                assert_eq!(el.delete_time_event(timer.id), timer.is_active);
                assert_eq!(timer.finalizer_count.get(), initial_finalizer_count);
                timer.is_active = false;
                timer.is_due = false;
            }
            Step::AdvanceTime(delay) => el.advance_time(ms(delay)),
            Step::RunIteration { flags, should_catch } => {
                if self.iteration_stack.len() < MAX_NESTING_DEPTH {
                    self.run_iteration(el, flags, should_catch);
                }
            }
            Step::Panic => inject_panic(),
            Step::Return => {}
        }
        Some(())
    }

    fn open_file(&mut self, el: &mut ModelLoop, mask: Mask, is_readable: bool) {
        let (socket, peer) = if is_readable { create_ready_pair() } else { create_socket_pair() };
        let index = self.files.len();
        let drop_count = Counter::default();
        let does_fd_fit = (socket.as_raw_fd() as usize) < self.set_size;

        let data = drop_count.create_drop_tracker();
        let result = el.create_file_event_with(socket, data, mask, move |el, model, event| {
            model.on_file_event(el, index, 0, event.ready);
        });
        assert_eq!(result.is_ok(), does_fd_fit);

        if let Ok(id) = result {
            self.files.push(FileState {
                id,
                peer: Some(peer),
                drop_count,
                mask,
                is_readable,
                was_ever_readable: is_readable,
                handler_ids: [0; 2],
                is_running: false,
                allowed_events: Mask::NONE,
                required_events: Mask::NONE,
            });
        }
    }

    fn add_handler(&mut self, el: &mut ModelLoop, index: usize, mask: Mask) {
        // The number of remaining steps is different for each call, so the id is unique and nonzero.
        let handler_id = self.steps.len() + 1;
        let file = &mut self.files[index];
        let result = el.add_file_event(file.id, mask, move |el, model, event| {
            model.on_file_event(el, index, handler_id, event.ready);
        });
        assert_eq!(result.is_ok(), file.is_open());

        file.set_mask(file.mask | mask);
        for (slot, direction) in file.handler_ids.iter_mut().zip([R, W]) {
            if mask.contains(direction) {
                *slot = handler_id;
            }
        }
    }

    fn create_timer(&mut self, el: &mut ModelLoop, delay: Duration, rearm: Rearm) {
        let index = self.timers.len();
        let finalizer_count = Counter::default();
        let id = el.create_time_event(delay, move |el, model, _| model.on_timer(el, index, rearm));
        el.set_time_finalizer(id, finalizer_count.create_finalizer());

        self.timers.push(TimerState {
            id,
            deadline: Some(el.now() + delay),
            is_active: true,
            is_running: false,
            is_due: false,
            finalizer_count,
        });
    }

    fn run_iteration(&mut self, el: &mut ModelLoop, flags: Flags, should_catch: bool) {
        self.iteration_stack.push(flags);
        let has_panicked = catch_injected_panic(|| {
            el.process_events(self, flags | Flags::DONT_WAIT | Flags::CALL_AFTER_SLEEP).unwrap();
        });
        self.iteration_stack.pop();

        if has_panicked {
            // Events that the panic left undispatched are required of the next iteration, and not
            // of an enclosing one.
            for file in &mut self.files {
                file.required_events = Mask::NONE;
            }
            if !should_catch {
                inject_panic();
            }
            return;
        }

        if flags.contains(Flags::FILE_EVENTS) {
            for file in &self.files {
                assert!(
                    file.is_running || file.required_events.is_empty(),
                    "{:?} was not dispatched for fd {}",
                    file.required_events,
                    file.id.fd()
                );
            }
        }

        if flags.contains(Flags::TIME_EVENTS) {
            for timer in &self.timers {
                assert!(!timer.is_due, "timer {:?} was due but did not run", timer.id);
                let should_be_finalized = !timer.is_active && !timer.is_running;
                assert_eq!(timer.finalizer_count.get(), usize::from(should_be_finalized));
            }
        }
    }

    /// Records which callbacks the poll that returned at `now` allows and requires.
    fn record_poll(&mut self, now: Time) {
        let flags = *self.iteration_stack.last().unwrap();

        if flags.contains(Flags::FILE_EVENTS) {
            for file in self.files.iter_mut().filter(|file| !file.is_running) {
                let possible_readiness = if file.was_ever_readable { RW } else { W };
                let current_readiness = if file.is_readable { RW } else { W };
                file.allowed_events = file.mask & possible_readiness;
                file.required_events = file.mask & current_readiness;
            }
        }

        if flags.contains(Flags::TIME_EVENTS) {
            for timer in self.timers.iter_mut().filter(|timer| !timer.is_running) {
                timer.is_due = timer.is_active && timer.deadline <= Some(now);
            }
        }
    }

    fn on_file_event(&mut self, el: &mut ModelLoop, index: usize, handler_id: usize, ready: Mask) {
        self.callback_count += 1;
        assert!(self.iteration_stack.last().unwrap().contains(Flags::FILE_EVENTS));

        let file = &mut self.files[index];
        assert!(!file.is_running);
        assert!(!ready.is_empty());
        assert!((file.mask & file.allowed_events).contains(ready));

        let [read_handler_id, write_handler_id] = file.handler_ids;
        assert!(!ready.contains(R) || handler_id == read_handler_id);
        assert!(!ready.contains(W) || handler_id == write_handler_id);

        // If both directions are still required, this is the file's first callback since the poll.
        if file.required_events == RW {
            let first_direction = if file.mask.contains(Mask::BARRIER) { W } else { R };
            let expected = if read_handler_id == write_handler_id { RW } else { first_direction };
            assert_eq!(ready, expected);
        }

        file.allowed_events -= ready;
        file.required_events -= ready;
        file.is_running = true;
        let has_panicked = catch_injected_panic(|| self.execute_until_return(el));
        self.files[index].is_running = false;
        if has_panicked {
            inject_panic();
        }
    }

    fn on_timer(&mut self, el: &mut ModelLoop, index: usize, rearm: Rearm) -> Rearm {
        self.callback_count += 1;
        let due_timers = self.timers.iter().enumerate().filter(|(_, timer)| timer.is_due);
        let earliest_index =
            due_timers.min_by_key(|(_, timer)| timer.deadline).map(|(index, _)| index);
        assert_eq!(earliest_index, Some(index));

        let timer = &mut self.timers[index];
        let deadline = timer.deadline.take().unwrap();
        timer.is_due = false;
        timer.is_running = true;
        let has_panicked = catch_injected_panic(|| self.execute_until_return(el));

        let timer = &mut self.timers[index];
        let now = el.now();
        assert_eq!(timer.finalizer_count.get(), 0);
        timer.is_running = false;

        let rearm_deadline = match rearm {
            Rearm::NoMore => None,
            Rearm::After(delay) => Some(now + delay),
            Rearm::Every(Duration::ZERO) => Some(now),
            Rearm::Every(period) => {
                (1..).map(|tick_count| deadline + period * tick_count).find(|tick| *tick > now)
            }
            _ => unreachable!("no generated program returns {rearm:?}"),
        };
        // A reset from inside the handler overrides the returned `rearm`.
        timer.deadline = timer.deadline.or(rearm_deadline);
        timer.is_active &= timer.deadline.is_some() && !has_panicked;

        if has_panicked {
            inject_panic();
        }
        rearm
    }
}
