//! A trace as a sequence diagram in SVG: a lifeline for each host, a row for each event, and an arrow
//! from each departure to its arrivals.

use std::collections::BTreeMap;

use super::event::{Event, HostId, Record, Seconds, Traffic};
use super::log::Trace;

// In pixels.
const LEFT_MARGIN: usize = 130;
const COLUMN_WIDTH: usize = 260;
const ROW_HEIGHT: usize = 20;
const CHARACTER_WIDTH: usize = 8;

/// Viewers reject an image that is much taller.
const MAX_ROWS: usize = 1000;
/// The hosts' names are repeated after this many rows.
const ROWS_PER_PAGE: usize = 40;

const STYLE: &str = "<style>text{font:12px monospace;paint-order:stroke;stroke:white;stroke-width:3}\
    .host{font-weight:bold}.time{fill:#777}.global{fill:#b00}.local{fill:#850}.lifeline{stroke:#bbb}\
    .arrow{stroke:#36c;marker-end:url(#tip)}</style>\
    <marker id='tip' markerWidth='9' markerHeight='6' refX='9' refY='3' orient='auto'>\
    <path d='M0 0L9 3L0 6z' fill='#36c'/></marker><rect width='100%' height='100%' fill='white'/>";

type Point = (usize, usize);

/// Maps a connection's number, the sending side and the first sequence number, to the end of that sequence
/// range and the point at which its arrows start.
type Departures = BTreeMap<(u64, u8, u64), (u64, Point)>;

pub(crate) fn render_diagram(trace: &Trace) -> String {
    let records = trace.records.range(trace.records.len().saturating_sub(MAX_ROWS)..);
    let height = get_row_y(records.len()) + ROW_HEIGHT;
    let mut width = get_column_x(trace.host_names.len());
    let mut lines = String::new();
    let mut labels = String::new();

    for (host, name) in trace.host_names.iter().enumerate() {
        let x = get_column_x(host);
        lines += &render_line("lifeline", (x, ROW_HEIGHT + 6), (x, height));
        for row in (0..=records.len()).step_by(ROWS_PER_PAGE) {
            labels += &render_label("host", (x - 20, get_row_y(row) - ROW_HEIGHT - 4), name);
        }
    }

    let mut departures = Departures::new();
    for (row, Record { time, host, event, .. }) in records.enumerate() {
        let x = host.map_or(LEFT_MARGIN - 20, get_column_x);
        let y = get_row_y(row);
        let class = match event {
            Event::Traffic(traffic, _) => {
                lines += &render_arrows(traffic, (x, y), &mut departures);
                "traffic"
            }
            Event::Text(_) if host.is_some() => "local",
            Event::Text(_) => "global",
        };
        let description = trace.describe_event(event);
        width = width.max(x + (description.len() + 2) * CHARACTER_WIDTH);
        labels += &render_label("time", (0, y), &Seconds(*time).to_string());
        labels += &render_label(class, (x, y), &description);
    }
    let size = format!("width='{width}' height='{height}'");
    format!("<svg xmlns='http://www.w3.org/2000/svg' {size}>\n{STYLE}\n{lines}{labels}</svg>\n")
}

fn get_column_x(host: HostId) -> usize {
    LEFT_MARGIN + host * COLUMN_WIDTH
}

fn get_row_y(row: usize) -> usize {
    (row + row / ROWS_PER_PAGE + 2) * ROW_HEIGHT
}

/// Returns the arrows that end at `point`. A departure has none, and is added to `departures`.
fn render_arrows(traffic: &Traffic, point: Point, departures: &mut Departures) -> String {
    let Traffic { kind, number, sender_side, ref sequence, .. } = *traffic;
    if kind.is_departure() {
        departures.insert((number, sender_side, sequence.start), (sequence.end, point));
        return String::new();
    }
    departures
        .range((number, sender_side, 0)..(number, sender_side, sequence.end))
        .rev()
        .take_while(|(_, (sequence_end, _))| *sequence_end > sequence.start)
        .map(|(_, &(_, start))| render_line("arrow", start, point))
        .collect()
}

fn render_line(class: &str, (x1, y1): Point, (x2, y2): Point) -> String {
    format!("<line class='{class}' x1='{x1}' y1='{y1}' x2='{x2}' y2='{y2}'/>\n")
}

fn render_label(class: &str, (x, y): Point, text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    format!("<text class='{class}' x='{}' y='{}'>{text}</text>\n", x + 12, y + 4)
}
