//! Stores the latest version of the account that it has received, and replies with that.

use std::io;

use ae_core::EventLoop;
use ae_net::{Net, Service};

use crate::account::{Account, parse_line};

pub(crate) fn start(el: &mut EventLoop<Account>) -> io::Result<Account> {
    let service = Service::<Account>::new(|el, stored_account, conn, input| {
        parse_line(input, |payment_count, total| {
            *stored_account = Account { payment_count, total }.max(*stored_account);
            el.send(conn, stored_account.format_line("STORED"));
        })
    });
    el.listen(":7001", &service)?;
    Ok(Account::default())
}
