//! The names and addresses of hosts.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ae_net::{Address, ToAddress};

use crate::trace::HostId;

const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);

#[derive(Default)]
pub(crate) struct DnsTable {
    /// The names are in lower case.
    by_name: BTreeMap<String, (HostId, Ipv4Addr)>,
    by_address: BTreeMap<Ipv4Addr, HostId>,
    /// The hosts whose names fail to resolve.
    pub(crate) failing_hosts: BTreeSet<HostId>,
}

impl DnsTable {
    /// Assigns the next host its address, which is `name` if that is an address.
    pub(super) fn add_host(&mut self, name: &str) -> Result<Ipv4Addr, String> {
        let host = self.by_name.len();
        let is_reserved = name.ends_with('.') || ["", "localhost"].contains(&&*name.to_lowercase());
        let address = match format!("{name}:1").to_address() {
            Ok(Address::Name(..)) if !is_reserved => self.find_unused_address(),
            Ok(Address::Tcp(address)) => match address.ip() {
                IpAddr::V4(ip) if !ip.is_loopback() && !ip.is_unspecified() => ip,
                _ => return Err(format!("a host cannot have the address {name}")),
            },
            _ => return Err(format!("expected a host name such as \"db-1\", got {name:?}")),
        };
        if self.find_host(name).is_some() {
            return Err(format!("a host named {name:?} already exists"));
        }
        if self.by_address.contains_key(&address) {
            let owner = self.by_name.iter().find(|(_, entry)| entry.1 == address);
            let (owner_name, _) = owner.expect("each address has a name");
            return Err(format!("the host {owner_name:?} already has the address {address}"));
        }
        self.by_name.insert(name.to_lowercase(), (host, address));
        self.by_address.insert(address, host);
        Ok(address)
    }

    fn find_unused_address(&self) -> Ipv4Addr {
        (FIRST_ADDRESS.to_bits() + self.by_name.len() as u32..)
            .map(Ipv4Addr::from_bits)
            .find(|address| !self.by_address.contains_key(address))
            .expect("there are fewer hosts than addresses")
    }

    pub(crate) fn find_host(&self, name: &str) -> Option<HostId> {
        self.by_name.get(&name.to_lowercase()).map(|&(host, _)| host)
    }

    pub(crate) fn describe_unknown_name(&self, name: &str) -> String {
        let known_names: Vec<&str> = self.by_name.keys().map(String::as_str).take(20).collect();
        format!("no simulated host is named {name:?}; there are [{}]", known_names.join(", "))
    }

    pub(crate) fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        let name = name.strip_suffix('.').unwrap_or(name).to_lowercase();
        match self.by_name.get(&name) {
            Some((host, _)) if self.failing_hosts.contains(host) => {
                Err(io::Error::other("the simulated name server does not respond"))
            }
            Some(&(_, address)) => Ok(vec![address.into()]),
            None if name == "localhost" => {
                Ok(vec![Ipv6Addr::LOCALHOST.into(), Ipv4Addr::LOCALHOST.into()])
            }
            None => Err(io::Error::new(ErrorKind::NotFound, self.describe_unknown_name(&name))),
        }
    }

    pub(super) fn find_owner(&self, address: IpAddr) -> io::Result<HostId> {
        if let IpAddr::V4(address) = address
            && let Some(&host) = self.by_address.get(&address)
        {
            return Ok(host);
        }
        let message = format!("no simulated host has the address {address}");
        Err(io::Error::new(ErrorKind::HostUnreachable, message))
    }
}
