//! Accepts payments, and confirms each once the backup has it. After a crash it loads the backup's account.

use std::io;
use std::time::Duration;

use ae_core::EventLoop;
use ae_net::{Conn, Net, Service};

use crate::account::{Account, parse_line};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const RECONNECT_DELAY: Duration = Duration::from_millis(100);

type Loop = EventLoop<Primary>;

pub(crate) struct Primary {
    /// `None` until the backup has replied.
    account: Option<Account>,
    backup: Option<Conn>,
    /// The client that waits for the backup to store the account.
    waiting_client: Option<Conn>,
    has_bug: bool,
}

pub(crate) fn start(el: &mut Loop, has_bug: bool) -> io::Result<Primary> {
    let service = Service::<Primary>::new(|el, primary, client, input| {
        parse_line(input, |number, amount| handle_payment(el, primary, client, number, amount))
    });
    el.listen(":7000", &service)?;
    connect_to_backup(el);
    Ok(Primary { account: None, backup: None, waiting_client: None, has_bug })
}

fn handle_payment(el: &mut Loop, primary: &mut Primary, client: Conn, number: u64, amount: u64) {
    let Some(account) = &mut primary.account else {
        return el.close(client);
    };
    // An attempt that its client has abandoned.
    if number < account.payment_count {
        return el.close(client);
    }
    // The bug: a retry is confirmed at once, since its payment has been applied. But the first attempt may have
    // had no reply precisely because the backup does not have that payment yet.
    if primary.has_bug && number == account.payment_count {
        el.send(client, account.format_line("PAID"));
        return;
    }

    if number > account.payment_count {
        *account = Account { payment_count: number, total: account.total + amount };
    }
    primary.waiting_client = Some(client);
    replicate_account(el, primary);
}

fn replicate_account(el: &mut Loop, primary: &Primary) {
    if let Some(backup) = primary.backup {
        el.send(backup, primary.account.unwrap_or_default().format_line("STORE"));
    }
}

fn handle_backup_reply(el: &mut Loop, primary: &mut Primary, stored_account: Account) {
    primary.account = primary.account.max(Some(stored_account));
    if primary.account == Some(stored_account)
        && let Some(client) = primary.waiting_client.take()
    {
        el.send(client, stored_account.format_line("PAID"));
    }
}

fn connect_to_backup(el: &mut Loop) {
    let service = Service::<Primary>::new(|el, primary, _, input| {
        parse_line(input, |payment_count, total| {
            handle_backup_reply(el, primary, Account { payment_count, total });
        })
    })
    .on_open(|el, primary, conn| {
        primary.backup = Some(conn);
        replicate_account(el, primary);
    })
    .on_close(|el, _, _, _| schedule_reconnect(el));
    if el.connect("backup:7001", CONNECT_TIMEOUT, &service).is_err() {
        schedule_reconnect(el);
    }
}

fn schedule_reconnect(el: &mut Loop) {
    el.call_after(RECONNECT_DELAY, |el, _| connect_to_backup(el));
}
