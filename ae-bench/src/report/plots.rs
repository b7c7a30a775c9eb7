//! SVG plots: each subject's cost by size, and a summary of the ratios to the best peer.

use std::fs;
use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::numbers::{format_size, format_value};
use crate::measure::Row;
use crate::subjects::{Category, Subject, get_subjects};

const FONT: &str = "sans-serif";
const GRID_COLOR: RGBColor = RGBColor(225, 225, 225);
const LOSS_COLOR: RGBColor = RGBColor(214, 39, 40);
const WIN_COLOR: RGBColor = RGBColor(44, 160, 44);

/// The workload name, size and label of each bar in `peers.svg`.
const SUMMARY_WORKLOADS: [(&str, usize, &str); 11] = [
    ("kv", 50, "A Redis-like server"),
    ("kv-tls", 50, "The same with TLS"),
    ("hyper", 50, "HTTP with hyper"),
    ("relay", 50, "A TCP proxy"),
    ("send-file", 50, "Serving a file"),
    ("churn", 50, "Short connections"),
    ("replies-async", 50, "Pipelined replies from a task"),
    ("echo-async", 1000, "An echo task for each of 1,000 clients"),
    ("timer-reset", 1000, "Resetting a timeout"),
    ("timer-heartbeat", 100_000, "100,000 heartbeats"),
    ("simulate", 4, "A simulated test"),
];

/// One bar of `peers.svg`.
struct SummaryBar {
    label: &'static str,
    peer_name: &'static str,
    /// The best peer's cost divided by ae's.
    ratio: f64,
}

/// Writes `NAME.svg` to `output_directory` for each workload that ran at several sizes. Also writes
/// `peers.svg` if any of that plot's workloads ran with a peer.
///
/// # Errors
/// Creating `output_directory` or writing a file fails.
pub fn write_plots(rows: &[Row], output_directory: &Path) -> Result<()> {
    fs::create_dir_all(output_directory)?;
    for workload_rows in rows.chunk_by(|a, b| a.workload.name == b.workload.name) {
        if workload_rows.len() > 1 {
            let path = output_directory.join(workload_rows[0].workload.name).with_extension("svg");
            plot_cost_by_size(workload_rows, &path)?;
        }
    }

    let bars = collect_summary_bars(rows);
    if !bars.is_empty() {
        plot_summary(&bars, &output_directory.join("peers.svg"))?;
    }
    Ok(())
}

fn collect_summary_bars(rows: &[Row]) -> Vec<SummaryBar> {
    let mut bars = Vec::new();
    for (name, size, label) in SUMMARY_WORKLOADS {
        if let Some(row) = rows.iter().find(|row| row.workload.name == name && row.size == size)
            && let Some(baseline) = row.find_baseline()
            && let Some(peer) = row.find_best_peer()
        {
            let ratio = peer.value / baseline.value;
            bars.push(SummaryBar { label, peer_name: peer.subject_name, ratio });
        }
    }
    bars
}

/// Returns a warm color for an ae subject, black or gray for a raw one, and a cool color for a peer.
fn select_color(subject: &Subject) -> RGBColor {
    let palette: &[(u8, u8, u8)] = match subject.category {
        Category::Ae => &[
            (214, 39, 40),
            (255, 152, 0),
            (227, 119, 194),
            (140, 86, 75),
            (188, 170, 0),
            (255, 200, 160),
            (130, 0, 20),
            (250, 220, 60),
        ],
        Category::Raw => &[(0, 0, 0), (80, 80, 80)],
        Category::Peer => &[
            (130, 130, 130),
            (31, 119, 180),
            (23, 190, 207),
            (44, 160, 44),
            (20, 40, 110),
            (148, 103, 189),
            (150, 200, 90),
        ],
    };
    let index_in_category = get_subjects()
        .iter()
        .filter(|candidate| candidate.category == subject.category)
        .take_while(|candidate| candidate.name != subject.name)
        .count();

    let (red, green, blue) = palette[index_in_category % palette.len()];
    RGBColor(red, green, blue)
}

/// Returns the minimum and the maximum of `values`.
fn find_bounds(values: impl Iterator<Item = f64> + Clone) -> (f64, f64) {
    let min = values.clone().fold(f64::MAX, f64::min);
    let max = values.fold(f64::MIN_POSITIVE, f64::max);
    (min, max)
}

/// Plots one line per subject, on logarithmic axes. All `rows` belong to the same workload.
fn plot_cost_by_size(rows: &[Row], path: &Path) -> Result<()> {
    let iter_points = |column: usize| {
        rows.iter()
            .filter_map(move |row| Some((row.size as f64, row.cells[column].median()?.value)))
    };
    let all_points: Vec<_> = (0..rows[0].cells.len()).flat_map(iter_points).collect();
    if all_points.is_empty() {
        return Ok(());
    }

    let (min_size, max_size) = find_bounds(all_points.iter().map(|&(size, _)| size));
    let (min_cost, max_cost) = find_bounds(all_points.iter().map(|&(_, cost)| cost));
    let size_range = min_size / 1.2..max_size * 1.2;
    let cost_range = min_cost / 1.5..max_cost * 1.5;
    let size_ticks = rows.iter().map(|row| row.size as f64).collect();
    let cost_ticks = (0..10)
        .flat_map(|exponent| [1.0, 2.0, 5.0].map(|mantissa| mantissa * 10f64.powi(exponent)))
        .filter(|cost| cost_range.contains(cost))
        .collect();

    let area = SVGBackend::new(path, (720, 400)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(format!("{} (lower is better)", rows[0].workload.name), (FONT, 20))
        .margin(12)
        .margin_right(120)
        .x_label_area_size(40)
        .y_label_area_size(75)
        .build_cartesian_2d(
            size_range.log_scale().with_key_points(size_ticks),
            cost_range.log_scale().with_key_points(cost_ticks),
        )?;
    chart
        .configure_mesh()
        .bold_line_style(GRID_COLOR)
        .light_line_style(TRANSPARENT)
        .label_style((FONT, 15))
        .x_desc("size")
        .y_desc(rows[0].workload.unit)
        .x_label_formatter(&|size| format_size(size.round() as usize))
        .y_label_formatter(&|cost| indicatif::HumanCount(cost.round() as u64).to_string())
        .draw()?;

    let mut legend_y = 55;
    for (column, cell) in rows[0].cells.iter().enumerate() {
        if iter_points(column).next().is_none() {
            continue;
        }
        let color = select_color(cell.subject);
        let markers = iter_points(column).map(|point| Circle::new(point, 3, color.filled()));
        chart.draw_series(LineSeries::new(iter_points(column), color.stroke_width(2)))?;
        chart.draw_series(markers)?;
        draw_legend_entry(&area, cell.subject, (615, legend_y))?;
        legend_y += 22;
    }
    Ok(area.present()?)
}

fn create_label_style(anchor: HPos) -> TextStyle<'static> {
    TextStyle::from((FONT, 15)).pos(Pos::new(anchor, VPos::Center))
}

fn draw_legend_entry(
    area: &DrawingArea<SVGBackend<'_>, plotters::coord::Shift>,
    subject: &Subject,
    (x, y): (i32, i32),
) -> Result<()> {
    area.draw(&Circle::new((x, y), 5, select_color(subject).filled()))?;
    Ok(area.draw_text(subject.name, &create_label_style(HPos::Left), (x + 10, y))?)
}

/// Draws each bar from 1 to its `ratio`, on a logarithmic axis.
fn plot_summary(bars: &[SummaryBar], path: &Path) -> Result<()> {
    const ROW_HEIGHT: i32 = 26;
    const TOP: i32 = 60;
    let compute_x = |ratio: f64| 400 + (ratio.clamp(0.4, 16.0).log2() * 70.0) as i32;
    let bottom = TOP + ROW_HEIGHT * bars.len() as i32;

    let area = SVGBackend::new(path, (860, bottom as u32 + 25)).into_drawing_area();
    area.fill(&WHITE)?;
    let title = "The best peer's CPU time divided by ae's: right of 1x, ae wins";
    let title_style = TextStyle::from((FONT, 19)).pos(Pos::new(HPos::Center, VPos::Center));
    area.draw_text(title, &title_style, (430, 20))?;

    for ratio in [0.5, 1.0, 2.0, 4.0, 8.0, 16.0] {
        let x = compute_x(ratio);
        let color = if ratio == 1.0 { BLACK } else { GRID_COLOR };
        area.draw(&PathElement::new([(x, TOP - 15), (x, bottom - 10)], color))?;
        area.draw_text(&format!("{ratio}x"), &create_label_style(HPos::Center), (x, bottom + 4))?;
    }

    for (index, bar) in bars.iter().enumerate() {
        let y = TOP + ROW_HEIGHT * index as i32;
        let color = if bar.ratio < 1.0 { LOSS_COLOR } else { WIN_COLOR };
        let corners = [(compute_x(1.0), y - 8), (compute_x(bar.ratio), y + 8)];
        let annotation = format!("{}x {}", format_value(bar.ratio), bar.peer_name);

        area.draw_text(bar.label, &create_label_style(HPos::Right), (290, y))?;
        area.draw(&Rectangle::new(corners, color.filled()))?;
        area.draw_text(&annotation, &create_label_style(HPos::Left), (700, y))?;
    }
    Ok(area.present()?)
}
