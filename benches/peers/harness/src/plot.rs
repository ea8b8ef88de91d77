//! Draws one plot as SVG, on logarithmic axes: a line through the medians, and a bar between the quartiles.

use std::path::Path;

use anyhow::Result;
use plotters::coord::combinators::BindKeyPoints;
use plotters::element::DashedPathElement;
use plotters::prelude::*;

use crate::results::Plot;
use crate::trial::Gap;

/// From Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 4] =
    [RGBColor(213, 94, 0), RGBColor(0, 114, 178), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];
const FONT: &str = "sans-serif";
/// A dash longer than any curve, in pixels.
const SOLID: u32 = 10_000;

pub fn draw(plot: &Plot, directory: &Path) -> Result<()> {
    let points = || plot.curves.iter().flat_map(|curve| &curve.points);
    let steps: Vec<_> = plot.curves[0].points.iter().map(|point| point.x as f64).collect();
    let summaries = || points().filter_map(|point| point.y.as_ref().ok());
    let low = summaries().map(|y| y.lower_quartile).reduce(f64::min).unwrap_or(1.0);
    let high = summaries().map(|y| y.upper_quartile).reduce(f64::max).unwrap_or(1.0);
    // Whole decades, so that there are always labelled ticks.
    let y_range = 10_f64.powf(low.log10().floor())..10_f64.powf(high.log10().floor() + 1.0);
    let x_range = steps[0] / 1.2..steps[steps.len() - 1] * 1.2;

    let path = directory.join(format!("{}.svg", plot.id));
    let page = SVGBackend::new(&path, (900, 480)).into_drawing_area();
    page.fill(&WHITE)?;
    let (area, legend) = page.split_horizontally(690);
    let mut chart = ChartBuilder::on(&area)
        .caption(&plot.title, (FONT, 22))
        .margin(16)
        .x_label_area_size(48)
        .y_label_area_size(64)
        .build_cartesian_2d(x_range.log_scale().with_key_points(steps), y_range.log_scale())?;
    chart
        .configure_mesh()
        .light_line_style(BLACK.mix(0.04))
        .label_style((FONT, 16))
        .x_desc(&plot.x_label)
        .x_label_formatter(&|x| plot.x_unit.format(*x))
        .y_label_formatter(&|y| plot.y_unit.format(*y))
        .draw()?;

    let mut programs: Vec<_> = plot.curves.iter().map(|curve| &curve.program).collect();
    programs.dedup();
    for (line, curve) in (0..).zip(&plot.curves) {
        let colour = COLOURS
            [programs.iter().take_while(|&&name| *name != curve.program).count() % COLOURS.len()];
        let (stroke, dash) = (colour.stroke_width(2), if curve.tail { 5 } else { SOLID });
        let measured = || {
            curve.points.iter().filter_map(|point| Some((point.x as f64, point.y.as_ref().ok()?)))
        };
        chart.draw_series(DashedLineSeries::new(
            measured().map(|(x, y)| (x, y.median)),
            dash,
            4,
            stroke,
        ))?;
        chart
            .draw_series(measured().map(|(x, y)| Circle::new((x, y.median), 3, colour.filled())))?;
        chart.draw_series(measured().map(|(x, y)| {
            PathElement::new([(x, y.lower_quartile), (x, y.upper_quartile)], colour)
        }))?;

        let remark = match curve.gap() {
            Some(Gap::Missing(_)) => " (missing)",
            Some(Gap::Failed(_)) => " (failed)",
            None => "",
        };
        let top = 60 + 24 * line;
        legend.draw(&DashedPathElement::new([(0, top + 6), (24, top + 6)], dash, 4, stroke))?;
        legend.draw(&Text::new(format!("{}{remark}", curve.label), (30, top), (FONT, 16)))?;
    }
    Ok(page.present()?)
}
