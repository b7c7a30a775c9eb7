//! The addresses for `listen` and `connect`.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use super::scope::parse_scoped_address;

/// An IP address and port, a host name and port, or the name of a Unix socket. `Display` writes the string form that
/// [`ToAddress`] parses.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Address {
    /// An IP address and a port.
    Tcp(SocketAddr),
    /// A Unix socket's path. It is empty for an unnamed socket, and starts with NUL for a Linux abstract name.
    Unix(PathBuf),
    /// A host name and a port. For a listener, an empty name means every interface, for IPv4 and IPv6.
    Name(String, u16),
}

impl Address {
    /// Wraps `source` in an error that names `action` and this address.
    pub(crate) fn add_error_context(&self, action: &str, source: io::Error) -> io::Error {
        ae_core::Error::Os { action: format!("{action} {self}"), source }.into()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = match self {
            Self::Tcp(address) => return address.fmt(f),
            Self::Name(host, port) => return format!("{host}:{port}").fmt(f),
            Self::Unix(path) => path.to_string_lossy(),
        };
        match path.strip_prefix('\0') {
            Some(name) => format!("@{name}").fmt(f),
            None if path.is_empty() || path.contains('/') && !path.starts_with('@') => path.fmt(f),
            None => format!("./{path}").fmt(f),
        }
    }
}

/// A value that converts to an [`Address`]: a `SocketAddr`, a `Path`, or a string.
///
/// A string that starts with `@` is an abstract name, and one with a slash in it is a path. The scope of
/// an IPv6 address is an interface index or name, as in `[fe80::1%2]:80` or `[fe80::1%eth0]:80`.
///
/// ```
/// use ae_net::{Address, ToAddress};
///
/// assert!(matches!("[::1]:7000".to_address()?, Address::Tcp(_)));
/// assert!(matches!("./app.sock".to_address()?, Address::Unix(_)));
/// assert!(matches!("localhost:7000".to_address()?, Address::Name(_, 7000)));
/// # Ok::<(), std::io::Error>(())
/// ```
#[doc(alias = "ToSocketAddrs")]
pub trait ToAddress {
    /// Converts this value to an [`Address`], without a DNS lookup.
    ///
    /// # Errors
    /// A string is neither a host with a port nor a path, or names an unknown network interface.
    fn to_address(&self) -> io::Result<Address>;
}

impl ToAddress for str {
    fn to_address(&self) -> io::Result<Address> {
        if let Some(name) = self.strip_prefix('@') {
            return Ok(Address::Unix(format!("\0{name}").into()));
        }
        if self.contains('/') {
            return Path::new(self).to_address();
        }
        if let Ok(address) = self.parse() {
            return Ok(Address::Tcp(address));
        }
        if let Some(result) = parse_scoped_address(self) {
            return result.map(Address::Tcp);
        }
        parse_host_and_port(self).ok_or_else(|| {
            let examples = "127.0.0.1:7000, [::1]:7000, localhost:7000 or ./app.sock";
            let message = format!("{self:?} is not an address such as {examples}");
            io::Error::new(io::ErrorKind::InvalidInput, message)
        })
    }
}

fn parse_host_and_port(text: &str) -> Option<Address> {
    let (host, port) = text.rsplit_once(':')?;
    let is_host_byte = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
    if host.len() > 254 || !host.bytes().all(is_host_byte) {
        return None;
    }
    Some(Address::Name(host.into(), port.parse().ok()?))
}

impl ToAddress for String {
    fn to_address(&self) -> io::Result<Address> {
        self.as_str().to_address()
    }
}

impl ToAddress for Path {
    fn to_address(&self) -> io::Result<Address> {
        Ok(Address::Unix(self.to_owned()))
    }
}

impl ToAddress for PathBuf {
    fn to_address(&self) -> io::Result<Address> {
        self.as_path().to_address()
    }
}

impl ToAddress for SocketAddr {
    fn to_address(&self) -> io::Result<Address> {
        Ok(Address::Tcp(*self))
    }
}

impl ToAddress for Address {
    fn to_address(&self) -> io::Result<Address> {
        Ok(self.clone())
    }
}

impl<T: ToAddress + ?Sized> ToAddress for &T {
    fn to_address(&self) -> io::Result<Address> {
        T::to_address(self)
    }
}

#[test]
fn unix_path_displays_in_its_parsable_form() {
    for (path, expected) in
        [("", ""), ("/a", "/a"), ("a/b", "a/b"), ("a", "./a"), ("@a/b", "./@a/b")]
    {
        assert_eq!(Address::Unix(path.into()).to_string(), expected);
    }
}
