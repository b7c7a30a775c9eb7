//! The subset of RESP, the Redis protocol, that the server needs.

use std::fmt::Display;
use std::io::Write;

use ae_net::Input;
use smallvec::SmallVec;

/// Bounds the work of parsing an incomplete command again each time that more of it arrives.
const MAX_WORD_COUNT: usize = 1024;

/// The service's input limit.
pub(crate) const MAX_COMMAND_LEN: usize = 16 << 20;

/// The maximum number of digits in a length, so that it cannot overflow.
const MAX_LENGTH_DIGITS: usize = 9;

/// A command's name, followed by its arguments.
pub(crate) type Words<'a> = SmallVec<&'a [u8], 8>;

pub(crate) enum ParseError {
    Incomplete,
    Malformed(&'static str),
}

const TOO_MANY_WORDS: ParseError = ParseError::Malformed("more than 1024 words in a command");

/// Parses the first command in `input`, and returns its words and its length in bytes.
pub(crate) fn parse_command<'a>(input: &'a Input<'_>) -> Result<(Words<'a>, usize), ParseError> {
    if input[0] == b'*' { parse_array_command(input) } else { parse_inline_command(input) }
}

/// Parses a line of words, such as `GET key\r\n`.
fn parse_inline_command<'a>(input: &'a Input<'_>) -> Result<(Words<'a>, usize), ParseError> {
    let line = input.line().ok_or(ParseError::Incomplete)?;
    let words: Words<'a> = line
        .split(u8::is_ascii_whitespace)
        .filter(|word| !word.is_empty())
        .take(MAX_WORD_COUNT + 1)
        .collect();

    if words.len() > MAX_WORD_COUNT {
        return Err(TOO_MANY_WORDS);
    }
    Ok((words, line.len()))
}

/// Parses an array of bulk strings, such as `*2\r\n$3\r\nGET\r\n$3\r\nkey\r\n`.
fn parse_array_command(input: &[u8]) -> Result<(Words<'_>, usize), ParseError> {
    let mut remainder = input;
    let word_count = parse_length_line(&mut remainder, b'*')?;
    if word_count > MAX_WORD_COUNT {
        return Err(TOO_MANY_WORDS);
    }

    let mut words = Words::new();
    for _ in 0..word_count {
        let word_len = parse_length_line(&mut remainder, b'$')?;
        let parsed_len = input.len() - remainder.len();
        if parsed_len + word_len + 2 > MAX_COMMAND_LEN {
            return Err(ParseError::Malformed("a command of more than 16 MiB"));
        }

        let word = remainder.split_off(..word_len).ok_or(ParseError::Incomplete)?;
        let terminator = remainder.split_off(..2).ok_or(ParseError::Incomplete)?;
        if terminator != b"\r\n" {
            return Err(ParseError::Malformed("a bulk string is longer than its declared length"));
        }
        words.push(word);
    }
    Ok((words, input.len() - remainder.len()))
}

/// Parses a line such as `$5\r\n`, and advances `remainder` past it.
fn parse_length_line(remainder: &mut &[u8], expected_prefix: u8) -> Result<usize, ParseError> {
    const EXPECTED_LENGTH: ParseError = ParseError::Malformed("expected a length");

    let (&prefix, after_prefix) = remainder.split_first().ok_or(ParseError::Incomplete)?;
    if prefix != expected_prefix {
        return Err(EXPECTED_LENGTH);
    }

    let digit_count = after_prefix
        .iter()
        .take(MAX_LENGTH_DIGITS)
        .take_while(|byte| byte.is_ascii_digit())
        .count();
    let (digits, after_digits) = after_prefix.split_at(digit_count);
    match after_digits {
        [] | [b'\r'] => Err(ParseError::Incomplete),
        [b'\r', b'\n', after_line @ ..] if !digits.is_empty() => {
            *remainder = after_line;
            Ok(digits.iter().fold(0, |length, digit| length * 10 + usize::from(digit - b'0')))
        }
        _ => Err(EXPECTED_LENGTH),
    }
}

/// Parses a decimal integer in canonical form, without a plus sign or leading zeros.
pub(crate) fn parse_integer(bytes: &[u8]) -> Result<i64, &'static str> {
    let is_canonical = matches!(bytes, [b'0'] | [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..]);
    if is_canonical
        && let Ok(text) = str::from_utf8(bytes)
        && let Ok(value) = text.parse()
    {
        return Ok(value);
    }
    Err("the value is not a 64-bit integer")
}

/// Encodes a line such as `:42\r\n` or `$5\r\n`.
pub(crate) fn encode_number_line(prefix: char, value: impl Display) -> SmallVec<u8, 24> {
    let mut line = SmallVec::new();
    write!(line, "{prefix}{value}\r\n").expect("a write to a SmallVec cannot fail");
    line
}

pub(crate) fn encode_bulk_string(bytes: &[u8]) -> Vec<u8> {
    [&encode_number_line('$', bytes.len()), bytes, b"\r\n"].concat()
}
