//! The data, and the lines that carry it: a command and two numbers.

use ae_net::Input;

/// A later version compares as greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Account {
    /// Payments are numbered from 1, so this is also the number of the last one.
    pub(crate) payment_count: u64,
    pub(crate) total: u64,
}

impl Account {
    pub(crate) fn format_line(self, command: &str) -> String {
        format!("{command} {} {}\n", self.payment_count, self.total)
    }
}

/// Passes the numbers of the first line to `handle`, and returns how many bytes of `input` it has consumed.
pub(crate) fn parse_line(input: &Input<'_>, handle: impl FnOnce(u64, u64)) -> usize {
    let Some(line) = input.line() else { return 0 };
    let text = String::from_utf8_lossy(line);
    let mut numbers = text.split_whitespace().filter_map(|word| word.parse().ok());
    if let (Some(first), Some(second)) = (numbers.next(), numbers.next()) {
        handle(first, second);
    }
    line.len()
}
