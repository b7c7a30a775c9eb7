//! The builder methods for limits and options, which `Service` and `Settings` share.

use crate::driver::Settings;

/// Defines the builder methods for a type that has an `update_settings` method.
macro_rules! setters {
    () => {
        /// Sets the maximum length of one message. The default is 16 MiB, and the minimum is 1 byte. A longer message
        /// closes the connection with [`Reason::InputLimit`](crate::Reason::InputLimit).
        #[doc(alias = "max_message_size")]
        pub fn input_limit(self, bytes: usize) -> Self {
            self.update_settings(|settings| settings.limits.max_input_len = bytes.max(1))
        }

        /// Sets the limit on a connection's unsent output. The default is 64 MiB. A `send` that would exceed it closes
        /// the connection, whereas a task's write waits.
        pub fn output_limit(self, bytes: usize) -> Self {
            self.update_settings(|settings| settings.limits.max_output_len = bytes)
        }

        /// Sets the high watermark for back-pressure: a connection's input is not delivered while more than `bytes` of
        /// its replies are unsent. The default is 256 KiB, and the effective value is at most half the output limit.
        /// `None` disables the watermark.
        ///
        /// A reply is output that is sent to a connection from its own data callback, or while it has a [deferred
        /// reply](crate::Net::owe_reply). To avoid a deadlock one endpoint must always read, so back-pressure does not
        /// apply to the outbound connections from [`connect`](crate::Net::connect).
        #[doc(alias("output_high_watermark", "high watermark", "highWaterMark"))]
        #[doc(alias("backpressure", "back-pressure"))]
        pub fn pause_above(self, bytes: impl Into<Option<usize>>) -> Self {
            self.update_settings(|settings| settings.limits.output_high_watermark = bytes.into())
        }

        /// Closes a connection whose peer neither sends nor receives any data for `timeout`. Time in which the
        /// connection waits for the application does not count. There is no idle timeout by default.
        #[doc(alias("read_timeout", "set_read_timeout"))]
        pub fn idle_timeout(self, timeout: std::time::Duration) -> Self {
            self.update_settings(|settings| settings.limits.idle_timeout = Some(timeout))
        }

        /// Closes a connection whose peer has received none of its pending output for `timeout`, even if the peer keeps
        /// sending. It may expire up to 25% late. There is no write timeout by default.
        #[doc(alias = "set_write_timeout")]
        pub fn write_timeout(self, timeout: std::time::Duration) -> Self {
            self.update_settings(|settings| settings.limits.write_timeout = Some(timeout))
        }

        /// Closes a connection on which one message stays incomplete for `timeout`, even if its bytes keep arriving. A
        /// message is incomplete while the data callback returns 0 for it, or a task's `read_line` waits for its
        /// remainder. There is no message timeout by default.
        #[doc(alias = "slowloris")]
        pub fn message_timeout(self, timeout: std::time::Duration) -> Self {
            self.update_settings(|settings| settings.limits.message_timeout = Some(timeout))
        }

        /// Sets how long a closing connection waits for its peer to receive more output, and then for the peer's EOF.
        /// The default is 30 seconds, or 150 seconds for the queued output of a dropped stream.
        #[doc(alias = "linger")]
        pub fn close_timeout(self, timeout: std::time::Duration) -> Self {
            self.update_settings(|settings| settings.limits.close_timeout = Some(timeout))
        }

        /// Sets the `idle_time` after which TCP keep-alive (`SO_KEEPALIVE`) probes the peer. The default is 60 seconds.
        /// The connection fails if the peer does not respond for about twice that time, on Linux also while output is
        /// unacknowledged. `None` leaves the socket's options unchanged.
        #[doc(alias("keepalive", "keep-alive", "set_keepalive", "SO_KEEPALIVE"))]
        pub fn keep_alive(self, idle_time: impl Into<Option<std::time::Duration>>) -> Self {
            self.update_settings(|settings| settings.options.keep_alive = idle_time.into())
        }

        /// Limits each listener to `max_connections` open connections. Further clients wait in its backlog.
        pub fn max_connections(self, max_connections: usize) -> Self {
            self.update_settings(|settings| settings.max_connections = Some(max_connections))
        }

        /// Sets the length of a listener's backlog. The default is the system's maximum.
        pub fn backlog(self, backlog: u32) -> Self {
            self.update_settings(|settings| settings.options.backlog = Some(backlog))
        }

        /// Sets `SO_REUSEPORT`, so that other sockets with that option can bind the same port, for example during a
        /// restart without downtime.
        #[doc(alias("SO_REUSEPORT", "set_reuseport"))]
        pub fn reuse_port(self, reuse: bool) -> Self {
            self.update_settings(|settings| settings.options.reuse_port = reuse)
        }

        /// Sets the permission bits of a Unix listener's path, such as `0o660`. They apply before any client can
        /// connect.
        #[doc(alias = "chmod")]
        pub fn path_mode(self, mode: u32) -> Self {
            self.update_settings(|settings| settings.options.path_mode = Some(mode))
        }

        /// Sets the local address that [`connect`](crate::Net::connect) binds. With port 0, the system assigns an
        /// ephemeral port.
        #[doc(alias = "local_address")]
        pub fn source_address(self, address: impl Into<std::net::SocketAddr>) -> Self {
            self.update_settings(|settings| settings.options.source = Some(address.into()))
        }

        /// Enables TLS, as a server or a client according to `config`. The API is otherwise unchanged, and its lengths
        /// and limits count plaintext. A client verifies the host that it connects to.
        #[cfg(feature = "tls")]
        #[doc(alias = "ssl")]
        pub fn tls(self, config: impl Into<$crate::driver::TlsConfig>) -> Self {
            self.update_settings(|settings| settings.tls = Some(config.into()))
        }

        /// Sets the `timeout` of the TLS handshake. The default is 10 seconds.
        #[cfg(feature = "tls")]
        pub fn handshake_timeout(self, timeout: std::time::Duration) -> Self {
            self.update_settings(|settings| settings.limits.handshake_timeout = timeout)
        }
    };
}
pub(super) use setters;

impl Settings {
    fn update_settings(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    setters!();
}
