//! Under random faults, `kv` sends only correct replies, never truncates a stream without a reset, and leaks no
//! connection or timer.

#[path = "../../examples/kv/main.rs"]
#[expect(dead_code, reason = "the simulator replaces `main`")]
mod example;

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::time::Duration;

use ae_core::EventLoop;
use ae_core::signal::SIGTERM;
use ae_net::{Conn, Net, Reason, Service};
use ae_sim::{Faults, Rng, Sim};

use crate::{MAX_CLEANUP_TIME, SECOND, SEED_COUNT, get_payload, pause_randomly, sample_len};

type Loop = EventLoop<Client>;

struct Client {
    rng: Rng,
    /// The number of completed pipelines, or of messages that a subscriber has received.
    completed_count: usize,
    /// The last sequence number from each of the publisher's connections, on the current subscription.
    last_sequence_numbers: BTreeMap<u64, u64>,
}

/// Per-connection data: the replies to its pipeline.
struct ExpectedReplies {
    bytes: Vec<u8>,
    received_len: usize,
}

fn encode_bulk_string(bytes: &[u8]) -> Vec<u8> {
    [format!("${}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
}

fn encode_command(words: &[&[u8]]) -> Vec<u8> {
    let mut command = format!("*{}\r\n", words.len()).into_bytes();
    for word in words {
        command.extend(encode_bulk_string(word));
    }
    command
}

/// Returns random requests on keys that no other connection uses, and their expected replies.
fn generate_pipeline(rng: &mut Rng) -> (Vec<u8>, Vec<u8>) {
    let key = format!("key{}", rng.u64(..));
    let counter_key = format!("counter{}", rng.u64(..));
    let mut stored_value = None;
    let mut counter = 0;
    let mut requests = Vec::new();
    let mut replies = Vec::new();

    for _ in 0..rng.usize(1..20) {
        match rng.u8(..6) {
            0 | 1 => {
                let value = get_payload(rng.usize(..1000), sample_len(rng));
                stored_value = Some(value);
                requests.extend(encode_command(&[b"SET", key.as_bytes(), value, b"EX", b"1000"]));
                replies.extend(b"+OK\r\n");
            }
            2 | 3 => {
                requests.extend(encode_command(&[b"GET", key.as_bytes()]));
                match stored_value {
                    Some(value) => replies.extend(encode_bulk_string(value)),
                    None => replies.extend(b"$-1\r\n"),
                }
            }
            4 => {
                let deleted_count = usize::from(stored_value.is_some());
                stored_value = None;
                write!(requests, "DEL {key}\r\n").unwrap();
                write!(replies, ":{deleted_count}\r\n").unwrap();
            }
            _ => {
                counter += 1;
                writeln!(requests, "INCR {counter_key}").unwrap();
                write!(replies, ":{counter}\r\n").unwrap();
            }
        }
    }
    (requests, replies)
}

/// Connects now, and again after a random delay each time that the connection closes.
fn connect_repeatedly(el: &mut Loop, create_service: fn() -> Service<Client>) {
    let service = create_service().on_close(move |el, client, conn, reason| {
        if let Some(expected) = el.take_data::<ExpectedReplies>(conn) {
            let is_complete = expected.received_len == expected.bytes.len();
            assert!(
                is_complete || !matches!(reason, Reason::PeerClosed),
                "the replies were truncated without a reset"
            );
            client.completed_count += usize::from(is_complete);
        }

        let delay = Duration::from_millis(client.rng.u64(..2000));
        el.call_after(delay, move |el, _| connect_repeatedly(el, create_service));
    });
    el.connect("kv:6379", 5 * SECOND, &service).unwrap();
}

fn create_pipeline_service() -> Service<Client> {
    Service::<Client>::new(|el, client, conn, input| {
        let expected = el.data::<ExpectedReplies>(conn).unwrap();
        let offset = expected.received_len;
        assert!(expected.bytes[offset..].starts_with(input), "wrong reply at offset {offset}");
        expected.received_len += input.len();
        if expected.received_len == expected.bytes.len() {
            el.close(conn);
        }

        pause_randomly(el, conn, &mut client.rng);
        input.len()
    })
    .on_open(|el, client, conn| {
        let (requests, replies) = generate_pipeline(&mut client.rng);
        el.send(conn, requests);
        el.set_data(conn, ExpectedReplies { bytes: replies, received_len: 0 });
        if client.rng.bool() {
            el.close_write(conn);
        }
    })
}

fn publish_periodically(el: &mut Loop, conn: Conn, stream_id: u64, sequence_number: u64) {
    if el.send(conn, format!("PUBLISH chan {stream_id:020}-{sequence_number:06}\n")) {
        el.call_after(SECOND / 4, move |el, _| {
            publish_periodically(el, conn, stream_id, sequence_number + 1);
        });
    }
}

fn create_publisher_service() -> Service<Client> {
    Service::<Client>::new(|_, _, _, input| input.len())
        .on_open(|el, client, conn| publish_periodically(el, conn, client.rng.u64(..), 0))
}

fn create_subscriber_service() -> Service<Client> {
    const CONFIRMATION: &[u8] = b"*3\r\n$9\r\nsubscribe\r\n$4\r\nchan\r\n:1\r\n";
    const MESSAGE_HEADER: &[u8] = b"*3\r\n$7\r\nmessage\r\n$4\r\nchan\r\n$27\r\n";

    Service::<Client>::new(|el, client, conn, input| {
        if input.starts_with(CONFIRMATION) {
            return CONFIRMATION.len();
        }

        // 27 bytes of text and CRLF follow the header.
        let Some(message) = input.get(..MESSAGE_HEADER.len() + 29) else { return 0 };
        let text = str::from_utf8(message.strip_prefix(MESSAGE_HEADER).unwrap()).unwrap();
        let stream_id = text[..20].parse().unwrap();
        let sequence_number = text[21..27].parse().unwrap();

        let previous = client.last_sequence_numbers.insert(stream_id, sequence_number);
        assert!(
            previous.is_none_or(|previous| previous + 1 == sequence_number),
            "sequence number {sequence_number} follows {previous:?}"
        );
        client.completed_count += 1;

        pause_randomly(el, conn, &mut client.rng);
        message.len()
    })
    .on_open(|el, client, conn| {
        client.last_sequence_numbers.clear();
        el.send(conn, "SUBSCRIBE chan\n");
    })
}

fn run_scenario(sim: &mut Sim) {
    let server = sim.host("kv", |el| {
        example::start_server(el, ":6379", &example::service())?;
        Ok(Default::default())
    });

    let mut add_client = |name, create_service: fn() -> Service<Client>| {
        let mut rng = sim.rng();
        sim.host(name, move |el| {
            connect_repeatedly(el, create_service);
            Ok(Client {
                rng: rng.fork(),
                completed_count: 0,
                last_sequence_numbers: BTreeMap::new(),
            })
        })
    };
    let client_1 = add_client("client-1", create_pipeline_service);
    let client_2 = add_client("client-2", create_pipeline_service);
    add_client("publisher", create_publisher_service);
    let subscriber_1 = add_client("subscriber-1", create_subscriber_service);
    let subscriber_2 = add_client("subscriber-2", create_subscriber_service);
    sim.run_with_faults(15 * SECOND, &Faults::all().every(SECOND / 2));

    // Every client makes progress once the faults have ended.
    for host in [client_1, client_2, subscriber_1, subscriber_2] {
        let initial_count = sim.with(host, |_, client| client.completed_count);
        sim.run_until(host, |client| client.completed_count > initial_count);
    }

    // The server releases the connections, timers and subscriptions of crashed clients.
    for name in ["client-1", "client-2", "publisher", "subscriber-1", "subscriber-2"] {
        sim.crash(name);
    }
    sim.run_for(MAX_CLEANUP_TIME);
    sim.with(server, |el, _| assert_eq!((el.counters().open, el.metrics().timers), (0, 0)));

    let mut stream = sim.connect("kv:6379").unwrap();
    let mut reply = [0; 4];
    stream.write_all(b"PUBLISH chan payload\n").unwrap();
    stream.read_exact(&mut reply).unwrap();
    assert_eq!(&reply, b":0\r\n");

    // SIGTERM causes a graceful shutdown.
    sim.signal("kv", SIGTERM);
    assert_eq!(stream.read(&mut reply).unwrap(), 0);
    sim.run_for(SECOND / 2);
    assert!(!sim.is_running("kv"));
}

#[test]
fn replies_are_correct_under_random_faults() {
    ae_sim::check(SEED_COUNT, run_scenario);
}
