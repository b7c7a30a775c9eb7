//! The database, and the commands that operate on it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::mem;
use std::time::Duration;

use ae_core::{Rearm, TimerId};
use ae_net::{Bytes, Conn, Net};

use super::Loop;
use super::resp::{encode_bulk_string, encode_number_line, parse_integer};

#[derive(Default)]
pub(crate) struct Database {
    entries: HashMap<Vec<u8>, Entry>,
    /// The subscribers of each channel. Each set is ordered, so that a simulation of this server is deterministic.
    subscribers: HashMap<Vec<u8>, BTreeSet<Conn>>,
}

struct Entry {
    value: Bytes,
    expiry_timer: Option<TimerId>,
}

/// Per-connection data: the channels that the connection has subscribed to.
#[derive(Default)]
struct Subscriptions {
    channels: HashSet<Vec<u8>>,
}

/// Executes the command `name`, and sends its reply to `conn`. The caller sends the reply for an error.
pub(crate) fn execute_command(
    el: &mut Loop,
    database: &mut Database,
    conn: Conn,
    name: &[u8],
    arguments: &[&[u8]],
) -> Result<(), &'static str> {
    let is_command = |expected: &str| name.eq_ignore_ascii_case(expected.as_bytes());

    match *arguments {
        [] if is_command("PING") => {
            el.send(conn, "+PONG\r\n");
        }
        [text] if is_command("PING") || is_command("ECHO") => {
            el.send(conn, encode_bulk_string(text));
        }
        [key] if is_command("GET") => send_value(el, database, conn, key),
        [key, value, ref options @ ..] if is_command("SET") => {
            let time_to_live = parse_time_to_live(options)?;
            set_value(el, database, key, value, time_to_live);
            el.send(conn, "+OK\r\n");
        }
        [_, ..] if is_command("DEL") => {
            let deleted_count = delete_keys(el, database, arguments);
            el.send(conn, encode_number_line(':', deleted_count));
        }
        [key] if is_command("INCR") => {
            let new_value = increment_value(el, database, key)?;
            el.send(conn, encode_number_line(':', new_value));
        }
        [_, ..] if is_command("SUBSCRIBE") => add_subscriber(el, database, conn, arguments),
        [channel, text] if is_command("PUBLISH") => {
            let receiver_count = publish_message(el, database, channel, text);
            el.send(conn, encode_number_line(':', receiver_count));
        }
        _ => return Err("unknown command, or wrong number of arguments"),
    }
    Ok(())
}

fn send_value(el: &mut Loop, database: &Database, conn: Conn, key: &[u8]) {
    let Some(entry) = database.entries.get(key) else {
        el.send(conn, "$-1\r\n");
        return;
    };

    // The three sends are coalesced into one write, and a large value is not copied.
    el.send(conn, encode_number_line('$', entry.value.len()));
    el.send_shared(conn, &entry.value);
    el.send(conn, "\r\n");
}

/// Parses the `options` of SET: none, `EX seconds` or `PX milliseconds`.
fn parse_time_to_live(options: &[&[u8]]) -> Result<Option<Duration>, &'static str> {
    match *options {
        [] => Ok(None),
        [name, amount] if name.eq_ignore_ascii_case(b"EX") => {
            let seconds = parse_expiry_amount(amount)?;
            Ok(Some(Duration::from_secs(seconds)))
        }
        [name, amount] if name.eq_ignore_ascii_case(b"PX") => {
            let milliseconds = parse_expiry_amount(amount)?;
            Ok(Some(Duration::from_millis(milliseconds)))
        }
        _ => Err("SET takes one option, EX seconds or PX milliseconds"),
    }
}

fn parse_expiry_amount(bytes: &[u8]) -> Result<u64, &'static str> {
    let amount = parse_integer(bytes)?;
    if amount <= 0 {
        return Err("the time to live must be above zero");
    }
    Ok(amount.unsigned_abs())
}

fn set_value(
    el: &mut Loop,
    database: &mut Database,
    key: &[u8],
    value: &[u8],
    time_to_live: Option<Duration>,
) {
    let expiry_timer = time_to_live.map(|delay| start_expiry_timer(el, key.to_vec(), delay));
    let new_entry = Entry { value: Bytes::copy_from_slice(value), expiry_timer };

    // An existing entry is replaced in place, which avoids a copy of the key.
    if let Some(entry) = database.entries.get_mut(key) {
        let old_entry = mem::replace(entry, new_entry);
        cancel_expiry_timer(el, &old_entry);
    } else {
        database.entries.insert(key.to_vec(), new_entry);
    }
}

fn start_expiry_timer(el: &mut Loop, key: Vec<u8>, delay: Duration) -> TimerId {
    el.create_time_event(delay, move |_, database, _| {
        database.entries.remove(&key);
        Rearm::NoMore
    })
}

fn cancel_expiry_timer(el: &mut Loop, entry: &Entry) {
    if let Some(timer) = entry.expiry_timer {
        el.delete_time_event(timer);
    }
}

/// Returns the number of `keys` that existed.
fn delete_keys(el: &mut Loop, database: &mut Database, keys: &[&[u8]]) -> usize {
    let mut deleted_count = 0;
    for &key in keys {
        if let Some(entry) = database.entries.remove(key) {
            cancel_expiry_timer(el, &entry);
            deleted_count += 1;
        }
    }
    deleted_count
}

/// Returns the new value. A missing `key` counts as 0.
fn increment_value(
    el: &mut Loop,
    database: &mut Database,
    key: &[u8],
) -> Result<i64, &'static str> {
    let Some(entry) = database.entries.get_mut(key) else {
        set_value(el, database, key, b"1", None);
        return Ok(1);
    };

    let old_value = parse_integer(&entry.value)?;
    let new_value = old_value.checked_add(1).ok_or("the value would overflow")?;
    entry.value = Bytes::copy_from_slice(new_value.to_string().as_bytes());
    Ok(new_value)
}

/// Subscribes `conn` to each of `channels`, and sends it a confirmation for each.
fn add_subscriber(el: &mut Loop, database: &mut Database, conn: Conn, channels: &[&[u8]]) {
    for &channel in channels {
        database.subscribers.entry(channel.to_vec()).or_default().insert(conn);

        let mut subscriptions = el.take_data::<Subscriptions>(conn).unwrap_or_default();
        subscriptions.channels.insert(channel.to_vec());
        let channel_count = subscriptions.channels.len();
        el.set_data(conn, subscriptions);

        let header = b"*3\r\n$9\r\nsubscribe\r\n".as_slice();
        let confirmation =
            [header, &encode_bulk_string(channel), &encode_number_line(':', channel_count)]
                .concat();
        if !el.send(conn, confirmation) {
            // The connection is closing.
            break;
        }
    }
}

/// Unsubscribes `conn` from all of its channels.
pub(crate) fn remove_subscriber(el: &mut Loop, database: &mut Database, conn: Conn) {
    let subscriptions = el.take_data::<Subscriptions>(conn).unwrap_or_default();
    for channel in subscriptions.channels {
        let Some(subscribers) = database.subscribers.get_mut(&channel) else { continue };
        subscribers.remove(&conn);
        if subscribers.is_empty() {
            database.subscribers.remove(&channel);
        }
    }
}

/// Returns the number of subscribers whose connections have accepted the message.
fn publish_message(el: &mut Loop, database: &Database, channel: &[u8], text: &[u8]) -> usize {
    let Some(subscribers) = database.subscribers.get(channel) else { return 0 };

    // All subscribers share one buffer.
    let header = b"*3\r\n$7\r\nmessage\r\n".as_slice();
    let message =
        Bytes::from([header, &encode_bulk_string(channel), &encode_bulk_string(text)].concat());

    let mut receiver_count = 0;
    for &subscriber in subscribers {
        if el.send_shared(subscriber, &message) {
            receiver_count += 1;
        }
    }
    receiver_count
}
