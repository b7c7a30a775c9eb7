//! Formats results as JSON, as tables, or as plots.

mod numbers;
mod plots;
mod rows;
mod table;

pub use plots::write_plots;
pub use table::{format_markdown_report, format_text_report};
