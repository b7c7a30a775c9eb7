//! Runs a program on ae.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::time::Duration;

use ae_async::{JoinHandle, ReadHalf, Settings, Spawn, WriteHalf};
use ae_core::EventLoop;
use ae_net::Net;
use futures_lite::io as futures;
use socket2::SockRef;

use crate::interpreter::run_program;
use crate::outcome::Log;
use crate::runtime::{
    Context, Endpoint, IoFuture, LISTEN_ADDRESS, Reader, Runtime, Stream, Writer,
    read_exact_in_parts, record_write, set_buffer_sizes, write_all_in_parts,
};
use crate::scenario::{Api, EntryPoint, Setup};
use crate::tls;

/// Longer than any run, so that only the hang guard bounds time.
const OPEN_TIMEOUT: Duration = Duration::from_secs(3600);

pub(crate) fn run_on_ae(context: Context, endpoint: Endpoint, is_batched: bool) -> io::Result<()> {
    let setup = context.scenario.setup;
    let has_before_sleep_hook = match setup.entry_point {
        EntryPoint::Run if !is_batched => {
            let connection = ae_async::run(async move {
                let stream = open_stream(setup, endpoint).await?;
                io::Result::Ok(run_program::<Ae>(context, Box::new(stream)).await)
            })?;
            drop(connection);
            return Ok(());
        }
        // The loop of `run` cannot be configured for batches.
        EntryPoint::Run => false,
        EntryPoint::BlockOn { has_before_sleep_hook } => has_before_sleep_hook,
    };

    let mut el = EventLoop::<()>::unbounded()?;
    #[cfg(feature = "uring")]
    el.use_system(ae_net::system::Kernel::default().smallest_batch(is_batched.then_some(1)))?;
    if has_before_sleep_hook {
        // Any hook makes output wait for it, which is another write path.
        el.set_before_sleep(|_, ()| {});
    }
    let connection = el.block_on(&mut (), |task| async move {
        let stream = open_stream(setup, endpoint).await?;
        task.with(|el, ()| {
            let socket = el.socket(stream.conn()).expect("an open stream has a socket");
            set_buffer_sizes(&SockRef::from(&socket), setup)
        })?;
        io::Result::Ok(run_program::<Ae>(context, Box::new(stream)).await)
    })??;
    drop(el);
    drop(connection);
    Ok(())
}

async fn open_stream(setup: Setup, endpoint: Endpoint) -> io::Result<ae_async::Stream> {
    let mut settings = Settings::default();
    if let Some(timeout) = setup.close_timeout {
        settings = settings.close_timeout(timeout);
    }
    if let Some(configs) = setup.tls.map(tls::get_configs) {
        settings = if setup.is_server {
            settings.tls(Arc::clone(&configs.server))
        } else {
            settings.tls(Arc::clone(&configs.client))
        };
        settings = settings.handshake_timeout(OPEN_TIMEOUT);
    }
    match endpoint {
        Endpoint::Connect(address) => ae_async::connect_with(address, OPEN_TIMEOUT, settings).await,
        Endpoint::Listen(sender) => {
            let listener = ae_async::listen_with(LISTEN_ADDRESS, settings)?;
            sender.send(listener.address().to_string().parse().unwrap()).unwrap();
            listener.accept().await
        }
    }
}

struct Ae;

impl Runtime for Ae {
    const IS_AE: bool = true;
    type Task<T: 'static> = JoinHandle<T>;

    fn spawn<T: 'static>(future: impl Future<Output = T> + 'static) -> JoinHandle<T> {
        ae_async::spawn(future)
    }

    async fn join<T: 'static>(task: JoinHandle<T>) -> T {
        task.await.unwrap()
    }

    async fn cancel(task: JoinHandle<()>) {
        task.cancel();
        assert!(task.await.unwrap_err().is_cancelled());
    }

    async fn sleep(duration: Duration) {
        ae_async::sleep(duration).await;
    }

    async fn timeout<T>(duration: Duration, future: impl Future<Output = T>) -> Option<T> {
        ae_async::timeout(duration, future).await.ok()
    }

    fn shutdown(grace_period: Duration) {
        ae_async::shutdown(grace_period).unwrap();
    }
}

// Macros, because no trait covers the inherent methods of a stream and of its halves.
macro_rules! impl_reader {
    ($type:ty) => {
        impl Reader for $type {
            fn read<'a>(&'a mut self, api: Api, buffer: &'a mut [u8]) -> IoFuture<'a, usize> {
                match api {
                    Api::Inherent => Box::pin(<$type>::read(self, buffer)),
                    Api::Tokio => Box::pin(tokio::io::AsyncReadExt::read(self, buffer)),
                    Api::FuturesIo => Box::pin(futures::AsyncReadExt::read(self, buffer)),
                }
            }

            fn read_line<'a>(&'a mut self, api: Api, output: &'a mut Vec<u8>) -> IoFuture<'a, ()> {
                Box::pin(async move {
                    let result = match api {
                        Api::Inherent => {
                            let mut line = String::new();
                            let result = <$type>::read_line(self, &mut line).await;
                            output.extend_from_slice(line.as_bytes());
                            result
                        }
                        Api::Tokio => {
                            tokio::io::AsyncBufReadExt::read_until(self, b'\n', output).await
                        }
                        Api::FuturesIo => {
                            futures::AsyncBufReadExt::read_until(self, b'\n', output).await
                        }
                    };
                    assert_eq!(result?, output.len(), "read_line returned a wrong length");
                    Ok(())
                })
            }

            fn read_exact<'a>(
                &'a mut self,
                api: Api,
                len: usize,
                output: &'a mut Vec<u8>,
            ) -> IoFuture<'a, ()> {
                if api != Api::Inherent {
                    return Box::pin(read_exact_in_parts(self, api, len, output));
                }
                Box::pin(async move {
                    let mut buffer = vec![0; len];
                    <$type>::read_exact(self, &mut buffer).await?;
                    output.append(&mut buffer);
                    Ok(())
                })
            }
        }
    };
}

macro_rules! impl_writer {
    ($type:ty) => {
        impl Writer for $type {
            fn write<'a>(&'a mut self, api: Api, bytes: &'a [u8]) -> IoFuture<'a, usize> {
                match api {
                    Api::FuturesIo => Box::pin(futures::AsyncWriteExt::write(self, bytes)),
                    _ => Box::pin(tokio::io::AsyncWriteExt::write(self, bytes)),
                }
            }

            fn write_vectored<'a>(
                &'a mut self,
                api: Api,
                slices: &'a [IoSlice<'a>],
            ) -> IoFuture<'a, usize> {
                match api {
                    Api::FuturesIo => {
                        Box::pin(futures::AsyncWriteExt::write_vectored(self, slices))
                    }
                    _ => Box::pin(tokio::io::AsyncWriteExt::write_vectored(self, slices)),
                }
            }

            fn flush(&mut self, api: Api) -> IoFuture<'_, ()> {
                match api {
                    Api::Inherent => Box::pin(<$type>::flush(self)),
                    Api::Tokio => Box::pin(tokio::io::AsyncWriteExt::flush(self)),
                    Api::FuturesIo => Box::pin(futures::AsyncWriteExt::flush(self)),
                }
            }

            fn close_write(&mut self, api: Api) -> IoFuture<'_, ()> {
                match api {
                    Api::Inherent => Box::pin(<$type>::close_write(self)),
                    Api::Tokio => Box::pin(tokio::io::AsyncWriteExt::shutdown(self)),
                    Api::FuturesIo => Box::pin(futures::AsyncWriteExt::close(self)),
                }
            }

            fn write_all<'a>(
                &'a mut self,
                api: Api,
                bytes: &'a [u8],
                log: &'a Log,
            ) -> IoFuture<'a, ()> {
                if api != Api::Inherent {
                    return Box::pin(write_all_in_parts(self, api, bytes, log));
                }
                Box::pin(async move {
                    <$type>::write_all(self, bytes).await?;
                    record_write(log, bytes.len())
                })
            }
        }
    };
}

impl_reader!(ae_async::Stream);
impl_reader!(ReadHalf);
impl_writer!(ae_async::Stream);
impl_writer!(WriteHalf);

impl Stream for ae_async::Stream {
    fn split(self: Box<Self>) -> (Box<dyn Reader>, Box<dyn Writer>) {
        let (reader, writer) = ae_async::Stream::split(*self);
        (Box::new(reader), Box::new(writer))
    }
}
