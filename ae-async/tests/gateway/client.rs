//! A blocking HTTPS client on the simulated network.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};

use ae_sim::Sim;
use rustls::{ClientConnection, StreamOwned};

use crate::fixture::{IDENTITIES, parse_content_length};

pub(crate) struct Client {
    pub(crate) stream: BufReader<StreamOwned<ClientConnection, ae_sim::Stream>>,
}

impl Client {
    pub(crate) fn connect(sim: &mut Sim) -> Self {
        Self::connect_with_trust(sim, 0)
    }

    /// Trusts only the certificate of `IDENTITIES[identity_index]`.
    pub(crate) fn connect_with_trust(sim: &mut Sim, identity_index: usize) -> Self {
        let config = IDENTITIES[identity_index].client_config.clone();
        let session = ClientConnection::new(config, "gateway".try_into().unwrap()).unwrap();
        let socket = sim.connect("gateway:443").unwrap();
        Self { stream: BufReader::new(StreamOwned::new(session, socket)) }
    }

    pub(crate) fn write_request(&mut self, request: &str) {
        self.stream.get_mut().write_all(request.as_bytes()).unwrap();
        self.stream.get_mut().flush().unwrap();
    }

    /// Sends `request`, and returns the head of the response.
    pub(crate) fn send_request(&mut self, request: &str) -> String {
        self.write_request(request);
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            let len = self.stream.read_line(&mut head).unwrap();
            assert_ne!(len, 0, "unexpected EOF after {head:?}");
        }
        head
    }

    /// Sends a GET request for `path`, and returns the head of the response.
    pub(crate) fn send_get(&mut self, path: &str) -> String {
        self.send_request(&format!("GET {path} HTTP/1.1\r\nhost: gateway\r\n\r\n"))
    }

    pub(crate) fn read_body(&mut self, head: &str) -> io::Result<Vec<u8>> {
        let mut body = vec![0; parse_content_length(head).unwrap()];
        self.stream.read_exact(&mut body)?;
        Ok(body)
    }

    /// Returns the status and the body of the response to a GET request for `path`.
    pub(crate) fn get(&mut self, path: &str) -> (u16, Vec<u8>) {
        let head = self.send_get(path);
        let status = head[9..12].parse().unwrap();
        (status, self.read_body(&head).unwrap())
    }

    pub(crate) fn read_to_end(&mut self) -> Result<Vec<u8>, ErrorKind> {
        let mut bytes = Vec::new();
        self.stream.read_to_end(&mut bytes).map_err(|error| error.kind())?;
        Ok(bytes)
    }

    /// Resets the connection.
    pub(crate) fn abort(self) {
        self.stream.into_inner().sock.abort();
    }
}
