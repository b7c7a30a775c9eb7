//! Number formatting for tables and plots.

/// Formats `value` with at least three significant digits, and with thousands separators.
pub(super) fn format_value(value: f64) -> String {
    match value {
        ..9.995 => format!("{value:.2}"),
        ..99.95 => format!("{value:.1}"),
        _ => indicatif::HumanCount(value.round() as u64).to_string(),
    }
}

/// Formats `size` as `50`, `8k` or `1M`.
pub(super) fn format_size(size: usize) -> String {
    match size {
        1.. if size.is_multiple_of(1_000_000) => format!("{}M", size / 1_000_000),
        1.. if size.is_multiple_of(1000) => format!("{}k", size / 1000),
        _ => size.to_string(),
    }
}
