//! A sweep as SVG: throughput and median latency, against size or else depth, on log scales.

use super::case::distinct;
use super::report::Report;
use crate::units::{Count, Nanos, Size};
use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use std::ops::Range;

/// Okabe and Ito's colours, which the colour-blind can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

struct Axis {
    title: &'static str,
    value: fn(&Report) -> f64,
    label: fn(&f64) -> String,
}

// A log scale has no 0, so an empty message is drawn as one byte.
const SIZE: Axis =
    Axis { title: "size", value: |it| it.size.max(1) as f64, label: |it| Size(*it).to_string() };
const DEPTH: Axis = Axis { title: "depth", value: |it| it.depth as f64, label: f64::to_string };
const RATE: Axis = Axis {
    title: "operations per second",
    value: |it| it.ops_per_sec,
    label: |it| Count(*it).to_string(),
};
const BANDWIDTH: Axis = Axis {
    title: "bytes per second",
    value: |it| it.bytes_per_sec,
    label: |it| format!("{}B", Count(*it)),
};
const LATENCY: Axis = Axis {
    title: "median latency",
    value: |it| it.p50_ns as f64,
    label: |it| Nanos(*it).to_string(),
};

pub fn svg(reports: &[Report]) -> Result<String> {
    let sweeps_size =
        reports.iter().any(|a| reports.iter().any(|b| a.op == b.op && a.size != b.size));
    let (x, throughput) = if sweeps_size { (SIZE, BANDWIDTH) } else { (DEPTH, RATE) };
    let name = |it: &Report| match sweeps_size {
        true => format!("{}, depth {}", it.op, it.depth),
        false => format!("{}, {}", it.op, Size(it.size as f64)),
    };
    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, (1200, 500)).into_drawing_area();
        page.fill(&WHITE)?;
        let panels =
            page.titled(&reports[0].conditions(), ("sans-serif", 22))?.split_evenly((1, 2));
        for (panel, y) in panels.iter().zip([throughput, LATENCY]) {
            draw(panel, reports, &x, &y, name)?;
        }
        page.present()?;
    }
    Ok(svg)
}

/// Draws a curve for each `name`.
fn draw(
    panel: &DrawingArea<SVGBackend<'_>, Shift>,
    reports: &[Report],
    x: &Axis,
    y: &Axis,
    name: impl Fn(&Report) -> String,
) -> Result<()> {
    let reports: Vec<_> = reports.iter().filter(|it| (y.value)(it) > 0.0).collect();
    let ticks = distinct(reports.iter().map(|it| (x.value)(it)));
    let mut chart = ChartBuilder::on(panel)
        .caption(y.title, ("sans-serif", 18))
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(64)
        .build_cartesian_2d(
            span(&reports, x, 1.5).log_scale().with_key_points(ticks),
            span(&reports, y, 4.0).log_scale(),
        )?;
    (chart.configure_mesh())
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 14))
        .x_desc(x.title)
        .x_label_formatter(&x.label)
        .y_label_formatter(&y.label)
        .draw()?;
    for (curve, colour) in
        distinct(reports.iter().map(|it| name(it))).into_iter().zip(COLOURS.iter().cycle())
    {
        let own = reports.iter().filter(|it| name(it) == curve);
        let mut points: Vec<_> = own.map(|it| ((x.value)(it), (y.value)(it))).collect();
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        let style = colour.stroke_width(2);
        (chart.draw_series(LineSeries::new(points, style).point_size(3))?)
            .label(curve)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    (chart.configure_series_labels())
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 14))
        .background_style(WHITE.mix(0.8))
        .draw()?;
    Ok(())
}

/// The values on `axis`, with room of a factor of `margin` at each end.
fn span(reports: &[&Report], axis: &Axis, margin: f64) -> Range<f64> {
    let values = || reports.iter().map(|it| (axis.value)(it));
    let (least, most) = (values().reduce(f64::min), values().reduce(f64::max));
    least.unwrap_or(1.0) / margin..most.unwrap_or(1.0) * margin
}
