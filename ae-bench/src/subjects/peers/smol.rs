//! The adapter for smol's single-threaded executor.

use std::cell::RefCell;
use std::net::TcpStream;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use smol::future::or;
use smol::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufWriter};
use smol::{Async, LocalExecutor, Timer};

use crate::workloads::tasks::{CompletionCounter, Runtime, TASK_BUFFER_LEN, WriteMode};

thread_local! {
    static EXECUTOR: RefCell<LocalExecutor<'static>> = const { RefCell::new(LocalExecutor::new()) };
}

pub(super) struct Smol;

async fn echo_stream(
    mut reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    write_mode: WriteMode,
    counter: Rc<CompletionCounter>,
) -> io::Result<()> {
    let mut buffer = vec![0; TASK_BUFFER_LEN];
    while let len @ 1.. = reader.read(&mut buffer).await? {
        for chunk in write_mode.split_chunks(&buffer[..len]) {
            writer.write_all(chunk).await?;
        }
        writer.flush().await?;
        counter.record_completions(len);
    }
    Ok(())
}

impl Runtime for Smol {
    fn new() -> Result<Self> {
        Ok(Self)
    }

    fn run(&mut self, future: impl Future<Output = ()> + 'static) -> Result<()> {
        EXECUTOR.with_borrow(|executor| smol::block_on(executor.run(executor.spawn(future))));
        Ok(())
    }

    fn spawn(future: impl Future<Output = ()> + 'static) {
        EXECUTOR.with_borrow(|executor| executor.spawn(future).detach());
    }

    async fn timeout(duration: Duration, future: impl Future<Output = ()>) -> bool {
        let completion = async {
            future.await;
            true
        };
        let expiry = async {
            Timer::after(duration).await;
            false
        };
        or(completion, expiry).await
    }

    fn spawn_echo_task(
        &mut self,
        socket: TcpStream,
        write_mode: WriteMode,
        counter: Rc<CompletionCounter>,
    ) -> Result<()> {
        let stream = Async::new(socket)?;
        Self::spawn(async move {
            _ = match write_mode {
                WriteMode::PerMessageBuffered => {
                    echo_stream(&stream, BufWriter::new(&stream), write_mode, counter).await
                }
                _ => echo_stream(&stream, &stream, write_mode, counter).await,
            };
        });
        Ok(())
    }
}

impl Drop for Smol {
    fn drop(&mut self) {
        EXECUTOR.take();
    }
}
