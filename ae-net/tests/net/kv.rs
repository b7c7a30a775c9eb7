//! The kv example, run as a child process.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::*;

fn connect_client(kv: &ServerProcess) -> TcpStream {
    let client = TcpStream::connect(kv.address).unwrap();
    client.set_read_timeout(Some(120 * SECOND)).unwrap();
    client.set_nodelay(true).unwrap();
    client
}

#[track_caller]
fn assert_reply(mut client: &TcpStream, request: &str, expected_reply: &str) {
    client.write_all(request.as_bytes()).unwrap();
    let mut received = vec![0; expected_reply.len()];
    client.read_exact(&mut received).unwrap();
    assert_eq!(String::from_utf8_lossy(&received), expected_reply);
}

fn request_line(mut client: &TcpStream, request: &str) -> String {
    client.write_all(request.as_bytes()).unwrap();
    let mut line = String::new();
    std::io::BufRead::read_line(&mut std::io::BufReader::new(client), &mut line).unwrap();
    line
}

#[test]
fn commands_can_be_pipelined_or_arrive_byte_by_byte() {
    let kv = ServerProcess::start_example("kv", &[]);
    let client = connect_client(&kv);
    let requests = "PING\r\n\r\n*0\r\n*3\r\n$3\r\nset\r\n$1\r\nk\r\n$4\r\na\r\nb\r\nGET k\r\nECHO hi\n\
                    INCR n\nINCR n\nDEL k n absent\nGET k\n";
    let replies = "+PONG\r\n+OK\r\n$4\r\na\r\nb\r\n$2\r\nhi\r\n:1\r\n:2\r\n:2\r\n$-1\r\n";

    assert_reply(&client, requests, replies);
    for byte in requests.bytes() {
        (&client).write_all(&[byte]).unwrap();
        std::thread::sleep(Duration::from_millis(1));
    }
    assert_reply(&client, "", replies);
}

#[test]
fn keys_expire_unless_they_are_set_again() {
    let kv = ServerProcess::start_example("kv", &[]);
    let client = connect_client(&kv);
    let requests = "SET keep 1 PX 200\nSET keep 2\nSET far 3 EX 9223372036854775807\nSET temp 4 px 200\nINCR temp\n";

    assert_reply(&client, requests, "+OK\r\n+OK\r\n+OK\r\n+OK\r\n:5\r\n");
    std::thread::sleep(Duration::from_millis(200));
    // Two round trips span a complete iteration, so the due timers have run.
    for _ in 0..2 {
        assert_reply(&client, "PING\n", "+PONG\r\n");
    }
    assert_reply(&client, "GET temp\nGET keep\nGET far\n", "$-1\r\n$1\r\n2\r\n$1\r\n3\r\n");
}

#[test]
fn invalid_command_returns_error_and_invalid_framing_closes() {
    let kv = ServerProcess::start_example("kv", &[]);
    let client = connect_client(&kv);
    assert_reply(&client, "SET text +1\nSET top 9223372036854775807\n", "+OK\r\n+OK\r\n");

    for request in
        ["FLUSHALL", "GET", "SET k v EX 0", "SET k v PX x", "SET k v NX", "INCR text", "INCR top"]
    {
        assert!(request_line(&client, &format!("{request}\n")).starts_with("-ERR "), "{request}");
    }
    assert_reply(&client, "GET k\n", "$-1\r\n");

    for request in [
        "*x",
        "*1025\r\n",
        "*1\r\n:1\r\n",
        "*1\r\n$-1\r\n",
        "*1\r\n$1\r\nabc",
        "*1\r\n$9999999999",
        "*1\r\n$999999999\r\n",
    ] {
        let mut client = connect_client(&kv);
        assert!(request_line(&client, request).starts_with("-ERR protocol error"), "{request}");
        assert_eq!(client.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn subscribers_receive_messages_until_sigterm() {
    let mut kv = ServerProcess::start_example("kv", &[]);
    let publisher = connect_client(&kv);
    let mut subscriber = connect_client(&kv);
    let format_confirmation =
        |channel, count| format!("*3\r\n$9\r\nsubscribe\r\n$1\r\n{channel}\r\n:{count}\r\n");

    assert_reply(
        &subscriber,
        "SUBSCRIBE a b\n",
        &(format_confirmation('a', 1) + &format_confirmation('b', 2)),
    );
    assert_reply(&publisher, "PUBLISH b hi\nPUBLISH c hi\n", ":1\r\n:0\r\n");
    assert_reply(&subscriber, "", "*3\r\n$7\r\nmessage\r\n$1\r\nb\r\n$2\r\nhi\r\n");

    kill(Pid::from_raw(kv.process.id() as i32), Signal::SIGTERM).unwrap();
    assert_eq!(subscriber.read(&mut [0]).unwrap(), 0);
    drop((publisher, subscriber));
    assert!(kv.process.wait().unwrap().success());
}
