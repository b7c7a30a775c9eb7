//! Makes one payment after another, retries each until it is confirmed, and checks the total in each reply.

use std::io;
use std::time::Duration;

use ae_core::EventLoop;
use ae_net::{Conn, Net, Service};
use fastrand::Rng;

use crate::account::{Account, parse_line};

const TIMEOUT: Duration = Duration::from_millis(500);
const REQUEST_INTERVAL: Duration = Duration::from_millis(200);

type Loop = EventLoop<Client>;

pub(crate) struct Client {
    pub(crate) confirmed_account: Account,
    next_amount: u64,
    rng: Rng,
}

pub(crate) fn start(el: &mut Loop, rng: Rng) -> io::Result<Client> {
    connect_to_primary(el);
    Ok(Client { confirmed_account: Account::default(), next_amount: 1, rng })
}

fn connect_to_primary(el: &mut Loop) {
    let service = Service::<Client>::new(|el, client, conn, input| {
        parse_line(input, |payment_count, total| {
            handle_reply(el, client, conn, Account { payment_count, total });
        })
    })
    .on_open(send_payment)
    .idle_timeout(TIMEOUT)
    .on_close(|el, _, _, _| schedule_reconnect(el));
    if el.connect("primary:7000", TIMEOUT, &service).is_err() {
        schedule_reconnect(el);
    }
}

fn handle_reply(el: &mut Loop, client: &mut Client, conn: Conn, account: Account) {
    if account.payment_count <= client.confirmed_account.payment_count {
        return;
    }
    let expected_total = client.confirmed_account.total + client.next_amount;
    assert_eq!(account.total, expected_total, "a confirmed payment is missing");
    client.confirmed_account = account;
    client.next_amount = client.rng.u64(1..100);
    el.call_after(REQUEST_INTERVAL, move |el, client| send_payment(el, client, conn));
}

fn send_payment(el: &mut Loop, client: &mut Client, conn: Conn) {
    let payment_number = client.confirmed_account.payment_count + 1;
    el.send(conn, format!("PAY {payment_number} {}\n", client.next_amount));
}

fn schedule_reconnect(el: &mut Loop) {
    el.call_after(REQUEST_INTERVAL, |el, _| connect_to_primary(el));
}
