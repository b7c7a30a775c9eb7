//! IPv6 addresses whose scope is an interface name, which std does not parse.

use std::ffi::CString;
use std::io;
use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};

/// Parses `[address%interface]:port`. Returns `None` if `text` has another form.
pub(super) fn parse_scoped_address(text: &str) -> Option<io::Result<SocketAddr>> {
    let (host, port) = text.strip_prefix('[')?.rsplit_once("]:")?;
    let (ip, interface) = host.split_once('%')?;
    let ip: Ipv6Addr = ip.parse().ok()?;
    let port = port.parse().ok()?;
    if interface.is_empty() {
        return None;
    }
    Some(match find_interface_index(interface) {
        Ok(index) => Ok(SocketAddrV6::new(ip, port, 0, index).into()),
        Err(error) => {
            let message =
                format!("cannot find the network interface {interface:?} of {text:?}: {error}");
            Err(io::Error::new(io::ErrorKind::InvalidInput, message))
        }
    })
}

fn find_interface_index(name: &str) -> io::Result<u32> {
    let name = CString::new(name)?;
    // SAFETY: `name` is a C string that outlives the call.
    match unsafe { libc::if_nametoindex(name.as_ptr()) } {
        0 => Err(io::Error::last_os_error()),
        index => Ok(index),
    }
}
