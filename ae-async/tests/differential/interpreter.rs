//! Executes a program's steps on either runtime.

use std::future::pending;
use std::io::{self, ErrorKind, IoSlice};
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;

use crate::checkpoint::Checkpoint;
use crate::outcome::Log;
use crate::payload::OUTPUT;
use crate::runtime::{Context, Reader, Runtime, Stream, Writer, record_write};
use crate::scenario::{Api, Step};

/// Usually long enough to fill the socket buffers. No expected result depends on that.
const SHORT_DELAY: Duration = Duration::from_millis(3);

/// Returns what the program has not dropped, so that it outlives the runtime.
pub(crate) async fn run_program<R: Runtime>(
    context: Context,
    stream: Box<dyn Stream>,
) -> Connection {
    context.checkpoints.signal(Checkpoint::Connected);
    let scenario = Arc::clone(&context.scenario);
    let connection = Connection { stream: Some(stream), ..Connection::default() };
    let mut interpreter = Interpreter::<R>::new(context, connection);
    interpreter.run_steps(&scenario.program).await;
    interpreter.context.log.lock().current_step = "exit".to_owned();
    interpreter.connection
}

/// A whole stream, or the halves that remain of it.
#[derive(Default)]
pub(crate) struct Connection {
    stream: Option<Box<dyn Stream>>,
    read_half: Option<Box<dyn Reader>>,
    write_half: Option<Box<dyn Writer>>,
}

impl Connection {
    fn reader(&mut self) -> &mut dyn Reader {
        match &mut self.stream {
            Some(stream) => stream.as_mut(),
            None => self.read_half.as_deref_mut().expect("a read step needs the read half"),
        }
    }

    fn writer(&mut self) -> &mut dyn Writer {
        match &mut self.stream {
            Some(stream) => stream.as_mut(),
            None => self.write_half.as_deref_mut().expect("a write step needs the write half"),
        }
    }

    fn split(&mut self) {
        if let Some(stream) = self.stream.take() {
            let (reader, writer) = stream.split();
            self.read_half = Some(reader);
            self.write_half = Some(writer);
        }
    }
}

/// Logs its bytes when it is dropped, so also when the read that fills it is cancelled.
struct ReadOutput {
    bytes: Vec<u8>,
    log: Log,
}

impl Drop for ReadOutput {
    fn drop(&mut self) {
        self.log.lock().received.append(&mut self.bytes);
    }
}

struct Interpreter<R: Runtime> {
    context: Context,
    connection: Connection,
    task: Option<R::Task<()>>,
}

impl<R: Runtime> Interpreter<R> {
    fn new(context: Context, connection: Connection) -> Self {
        Self { context, connection, task: None }
    }

    /// Boxed, because steps nest.
    fn run_steps<'a>(&'a mut self, steps: &'a [Step]) -> Pin<Box<dyn Future<Output = ()> + 'a>> {
        Box::pin(async move {
            for step in steps {
                self.context.log.lock().current_step = format!("{step:?}");
                self.run_step(step).await;
            }
        })
    }

    async fn run_step(&mut self, step: &Step) {
        let checkpoints = Arc::clone(&self.context.checkpoints);
        match *step {
            Step::Read { api, until, buffer_len } => self.read_until(api, until, buffer_len).await,
            Step::ReadToEnd { api, buffer_len } => {
                self.read_until(api, usize::MAX, buffer_len).await
            }
            Step::ReadExact { api, until } | Step::ReadLine { api, until } => {
                self.read_message(api, until, matches!(step, Step::ReadLine { .. })).await;
            }
            Step::ReadIdle { api } => self.read_idle(api).await,
            Step::Write { .. }
            | Step::WriteVectored { .. }
            | Step::WriteAll { .. }
            | Step::WriteOnce { .. }
            | Step::Flush { .. }
            | Step::FlushOnTokio
            | Step::CloseWrite { .. } => {
                // As any program would, it stops writing after a failure.
                let has_failed = self.context.log.lock().write_failure.is_some();
                if !has_failed && let Err(error) = self.run_write_step(step).await {
                    self.context.log.lock().record_write_failure(&error);
                }
            }
            Step::Split => self.connection.split(),
            Step::DropWriteHalf => {
                self.connection.split();
                self.connection.write_half = None;
            }
            Step::Drop => self.connection = Connection::default(),
            Step::Shutdown { grace_period } => R::shutdown(grace_period),
            Step::Timeout { ref step, must_expire } => {
                let steps = std::slice::from_ref(&**step);
                if R::timeout(SHORT_DELAY, self.run_steps(steps)).await.is_some() && must_expire {
                    self.record_error(
                        "a step completed that must stay pending",
                        format!("{step:?}"),
                    );
                }
            }
            Step::Duplex { ref reads, ref writes } => self.run_duplex(reads.clone(), writes).await,
            Step::Spawn(ref steps) => {
                let steps = steps.clone();
                let mut child = Self::new(self.context.clone(), mem::take(&mut self.connection));
                self.task = Some(R::spawn(async move {
                    child.run_steps(&steps).await;
                    pending::<()>().await;
                }));
            }
            Step::CancelTask => R::cancel(self.task.take().expect("a task was spawned")).await,
            Step::SignalIfBlocked { checkpoint, ref steps } => {
                let signal = async {
                    R::sleep(SHORT_DELAY).await;
                    checkpoints.signal(checkpoint);
                    pending::<()>().await;
                };
                or(self.run_steps(steps), signal).await;
            }
            Step::Signal(checkpoint) => checkpoints.signal(checkpoint),
            Step::Wait(checkpoint) => checkpoints.wait_until(checkpoint).await,
            Step::Block(checkpoint) => checkpoints.block_until(checkpoint),
            Step::Sleep => R::sleep(SHORT_DELAY).await,
        }
    }

    async fn run_duplex(&mut self, reads: Vec<Step>, writes: &[Step]) {
        self.connection.split();
        let read_half = self.connection.read_half.take();
        let connection = Connection { read_half, ..Connection::default() };
        let mut child = Self::new(self.context.clone(), connection);
        let task = R::spawn(async move {
            child.run_steps(&reads).await;
            child.connection.read_half
        });
        self.run_steps(writes).await;
        self.connection.read_half = R::join(task).await;
    }

    async fn read_until(&mut self, api: Api, until: usize, buffer_len: usize) {
        let mut buffer = vec![0; buffer_len];
        while self.get_received_len() < until {
            let max_len = buffer_len.min(until - self.get_received_len());
            match self.connection.reader().read(api, &mut buffer[..max_len]).await {
                Ok(0) => return self.record_read_end(Ok(())),
                Ok(len) => self.context.log.lock().received.extend_from_slice(&buffer[..len]),
                Err(error) => return self.record_read_end(Err(error)),
            }
        }
    }

    /// Makes one call of `read_line` or `read_exact`, which must end at `until` or at the input's end.
    async fn read_message(&mut self, api: Api, until: usize, is_line: bool) {
        let len = until.saturating_sub(self.get_received_len());
        let mut output = ReadOutput { bytes: Vec::new(), log: self.context.log.clone() };
        let reader = self.connection.reader();
        let result = if is_line {
            reader.read_line(api, &mut output.bytes).await
        } else {
            reader.read_exact(api, len, &mut output.bytes).await
        };
        drop(output);

        let end_offset = self.get_received_len();
        let is_ok = result.is_ok();
        if is_ok && end_offset == until {
            return;
        }
        // `UnexpectedEof` does not distinguish a clean EOF from a truncation. The next read does.
        if let Err(error) = result
            && error.kind() != ErrorKind::UnexpectedEof
        {
            self.record_read_end(Err(error));
        }
        // ae's inherent methods consume nothing when they fail, so the partial message is still to read.
        self.read_until(api, until, 4096).await;
        if is_ok && self.get_received_len() != end_offset || end_offset > until {
            let details = format!("expected offset {until}, got {end_offset}");
            self.record_error("a message ended at a wrong offset", details);
        }
    }

    async fn read_idle(&mut self, api: Api) {
        let mut buffer = [0];
        let read = self.connection.reader().read(api, &mut buffer);
        // On tokio it stays pending, and on ae only the hang guard may bound it.
        let result = if R::IS_AE { Some(read.await) } else { R::timeout(SHORT_DELAY, read).await };
        match result {
            None => {}
            Some(Err(_)) => self.context.log.lock().has_idle_read_failed = true,
            Some(Ok(len)) => self.record_error("an idle read succeeded", format!("length {len}")),
        }
    }

    async fn run_write_step(&mut self, step: &Step) -> io::Result<()> {
        let log = &self.context.log;
        let get_offset = || log.lock().written_len;
        let writer = self.connection.writer();
        match *step {
            Step::Write { api, until, chunk_len } => {
                while get_offset() < until {
                    let chunk = &OUTPUT[get_offset()..until.min(get_offset() + chunk_len)];
                    record_write(log, writer.write(api, chunk).await?)?;
                }
            }
            Step::WriteVectored { api, until, slice_len } => {
                while get_offset() < until {
                    // An empty first slice is valid, and must not be taken for an empty write.
                    let mut slices = vec![IoSlice::new(&[])];
                    let chunks = OUTPUT[get_offset()..until].chunks(slice_len);
                    slices.extend(chunks.take(5).map(IoSlice::new));
                    record_write(log, writer.write_vectored(api, &slices).await?)?;
                }
            }
            Step::WriteAll { api, until } => {
                if get_offset() < until {
                    writer.write_all(api, &OUTPUT[get_offset()..until], log).await?;
                }
            }
            Step::WriteOnce { api, len } => {
                record_write(log, writer.write(api, &OUTPUT[get_offset()..][..len]).await?)?;
            }
            Step::Flush { api } => writer.flush(api).await?,
            Step::FlushOnTokio if R::IS_AE => {}
            Step::FlushOnTokio => writer.flush(Api::Tokio).await?,
            Step::CloseWrite { api } => writer.close_write(api).await?,
            _ => unreachable!("expected a write step, got {step:?}"),
        }
        Ok(())
    }

    fn get_received_len(&self) -> usize {
        self.context.log.lock().received.len()
    }

    fn record_read_end(&self, result: io::Result<()>) {
        self.context.log.lock().record_read_end(result, self.context.scenario.setup.tls.is_some());
    }

    fn record_error(&self, kind: &'static str, details: String) {
        self.context.log.lock().errors.push((kind, details));
    }
}
